// Prisma 6, MikroORM 6 and Sequelize 6.
import 'reflect-metadata';
import { CreateRequestContext, EntitySchema, MikroORM, Transactional, TransactionPropagation } from '@mikro-orm/core';
import { MikroOrmModule } from '@mikro-orm/nestjs';
import { PostgreSqlDriver } from '@mikro-orm/postgresql';
import { Sequelize, type Transaction } from 'sequelize';
import { serve } from '../../fixtures/serve.js';
import { byCallback, openBanks, type Library } from '../../transactions/bank.js';
import { PRISMA } from './prisma.js';

const Counter = new EntitySchema<{ name: string; total: number }>({
  name: 'Counter',
  tableName: 'counters',
  properties: { name: { type: 'string', primary: true }, total: { type: 'integer' } },
});

async function mikroOrm(clientUrl: string, onForks: boolean): Promise<Library> {
  const options = { driver: PostgreSqlDriver, clientUrl, entities: [Counter] };
  let orm = onForks ? await MikroORM.init(options) : undefined!;
  const { REQUIRED, NESTED, REQUIRES_NEW, NOT_SUPPORTED } = TransactionPropagation;
  const propagations = { join: REQUIRED, savepoint: NESTED, new: REQUIRES_NEW, none: NOT_SUPPORTED };
  const context = () => (onForks ? orm.em.fork().fork({ useContext: true }) : orm.em);
  class Listener {
    @CreateRequestContext(() => orm)
    async handle(work: () => Promise<unknown>) {
      return work();
    }
  }
  return {
    metadata: onForks
      ? { providers: [{ provide: MikroORM, useValue: orm }] }
      : {
          imports: [MikroOrmModule.forRoot({ ...options, registerRequestContext: false })],
          providers: [{ provide: 'captured', inject: [MikroORM], useFactory: (injected) => void (orm = injected) }],
        },
    Transactional: (name) => Transactional({ context, propagation: propagations[name] }) as MethodDecorator,
    query: (sql) => orm.em.execute(sql),
    inNewContext: (work) => new Listener().handle(work),
    load: (name) => orm.em.findOneOrFail(Counter, name),
    // MikroORM writes the change when the transaction's callback has ended.
    increment: async (name) => void (await orm.em.findOneOrFail(Counter, name)).total++,
  };
}

async function sequelizeAt(url: string): Promise<Library> {
  const sequelize = new Sequelize(url, { logging: false });
  const { Transactional, tx } = byCallback<Transaction>((work, transaction) =>
    sequelize.transaction({ transaction }, work),
  );
  return {
    metadata: { providers: [{ provide: Sequelize, useValue: sequelize }] },
    Transactional,
    query: async (sql) => (await sequelize.query(sql, { transaction: tx() }))[0],
  };
}

serve((urls) =>
  openBanks(urls, {
    ...PRISMA,
    MikroORM: ({ postgres }) => mikroOrm(postgres!, false),
    'MikroORM, on forks': ({ postgres }) => mikroOrm(postgres!, true),
    Sequelize: ({ postgres }) => sequelizeAt(postgres!),
    'Sequelize on MariaDB': ({ mysql }) => sequelizeAt(mysql!),
  }),
);
