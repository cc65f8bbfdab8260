import { expect, test } from '@jest/globals';
import { Exclude, instanceToPlain } from 'class-transformer';
import { Decimal } from 'decimal.js';
import { postgres } from 'nestjs-distributed/postgres';
import { BaseEntity, Column, DataSource, Entity, ManyToOne, OneToMany, PrimaryGeneratedColumn } from 'typeorm';
import type { Relation } from 'typeorm';
import { startApp } from '../../support/app.js';
import { onCleanup } from '../../support/cleanup.js';
import { PostgresServer } from '../../support/postgres-server.js';

@Entity()
class Customer extends BaseEntity {
  @PrimaryGeneratedColumn() id!: number;
  @Column('text') @Exclude() card!: string;
}

@Entity()
class Invoice extends BaseEntity {
  @PrimaryGeneratedColumn() id!: number;
  @ManyToOne(() => Customer, { lazy: true }) declare customer: Promise<Customer>;
  @OneToMany(() => Line, (line) => line.invoice, { cascade: true }) lines!: Line[];

  get total() {
    return Decimal.sum(...this.lines.map(({ price }) => price));
  }
}

@Entity()
class Line {
  @PrimaryGeneratedColumn() id!: number;
  @Column('numeric', { transformer: { to: String, from: (text) => new Decimal(text) } }) price!: Decimal;
  @ManyToOne(() => Invoice) invoice!: Relation<Invoice>;
}

test('entities come back as themselves in another application, with their relations and cycles', async () => {
  const { url } = await PostgresServer.start();
  const entities = [Customer, Invoice, Line];
  const database = await new DataSource({ type: 'postgres', url, entities, synchronize: true }).initialize();
  onCleanup(() => database.destroy());
  const book = async () => {
    const invoice = new Invoice();
    invoice.customer = Promise.resolve(await Customer.create({ card: '4242' }).save());
    invoice.lines = ['0.1', '0.2'].map((price) => Object.assign(new Line(), { price: new Decimal(price), invoice }));
    return invoice.save();
  };
  const [first, second] = [
    await startApp({ strategy: postgres({ url }) }),
    await startApp({ strategy: postgres({ url }) }),
  ];
  const options = { keep: '400d', classes: [...entities, Decimal] };

  const made = await first.locks.once('invoice', book, options);
  const copy = await second.locks.once('invoice', book, options);
  expect(copy).toStrictEqual(made);
  expect(copy.lines[1]!.invoice).toBe(copy);
  expect(copy.total.toString()).toBe('0.3');
  expect(instanceToPlain(await copy.customer)).toEqual({ id: 1 });
  copy.lines[0]!.price = new Decimal(5);
  await copy.save();
  expect(await database.query('SELECT price FROM line ORDER BY price')).toEqual([{ price: '0.2' }, { price: '5' }]);

  const unlisted = first.locks.once('other', book, { ...options, classes: entities });
  await expect(unlisted).rejects.toThrow(
    'result.lines.0.price is an instance of Decimal, which is not in the option classes',
  );
});
