import { mkdirSync, writeFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { resolve } from 'node:path';
import { expect, test } from '@jest/globals';
import { validateSync } from 'class-validator';
import { DataSource } from 'typeorm';
import { startApp } from '../support/app.js';
import { onCleanup } from '../support/cleanup.js';
import { blocksOf } from '../support/markdown.js';
import { PostgresServer } from '../support/postgres-server.js';

const require = createRequire(import.meta.url);
const compilerOptions = { ...require('../../tsconfig.json').compilerOptions, module: 'esnext' };

/** The exports of the guide's example that declares this class. */
function recipe(name: string) {
  const { code } = blocksOf('docs/guides/ids.md').find((block) => block.code.includes(`class ${name}`))!;
  const file = resolve(`build/id-recipes/${name}.js`);
  mkdirSync('build/id-recipes', { recursive: true });
  writeFileSync(file, require('typescript').transpileModule(code, { compilerOptions }).outputText);
  return import(file);
}

test("TypeORM's subscriber gives a new row an id, and an upsert leaves the existing row's on the entity", async () => {
  const { Order, OrderIdSubscriber } = await recipe('OrderIdSubscriber');
  const { url } = await PostgresServer.start();
  const database = await new DataSource({ type: 'postgres', url, entities: [Order], synchronize: true }).initialize();
  onCleanup(() => database.destroy());
  await startApp({}, { providers: [OrderIdSubscriber, { provide: DataSource, useValue: database }] });
  const orders = database.getRepository<{ id: string; sku: string }>(Order);

  const hat = await orders.save(orders.create({ sku: 'hat' }));
  const batch = [orders.create({ sku: 'hat' }), orders.create({ sku: 'scarf' })];
  await orders.upsert(batch, ['sku']);
  expect(hat.id).toMatch(/^\d{18,19}$/);
  expect(batch[0]).toEqual(hat);
  expect(await orders.find({ order: { id: 'ASC' } })).toEqual(batch);
  expect((await database.driver.createSchemaBuilder().log()).upQueries).toEqual([]);
});

test('the validator accepts an id only as its plain string', async () => {
  const { RefundDto } = await recipe('RefundDto');
  const accepts = (orderId: unknown) => validateSync(Object.assign(new RefundDto(), { orderId })).length === 0;
  const values = ['129681030499676160', '0', 42, 42n, '007', ' 7', '', '-1', '1e3', '9223372036854775808', null, ['7']];
  expect(values.filter(accepts)).toEqual(['129681030499676160', '0']);
});
