// The libraries whose transactions are ambient. Before Node 24, jest can't load nestjs-cls, so only fixtures import this.
import { ClsPluginTransactional, Propagation as Cls, Transactional, TransactionHost } from '@nestjs-cls/transactional';
import { TransactionalAdapterTypeOrm } from '@nestjs-cls/transactional-adapter-typeorm';
import { Global, Module } from '@nestjs/common';
import { ClsModule } from 'nestjs-cls';
import * as ambient from 'typeorm-transactional';
import type { Library } from './bank.js';
import { dataSourceAt } from './libraries.js';

let last = 0;

/** Call `initializeTransactionalContext` first. */
export async function typeOrmTransactional(url: string): Promise<Library> {
  const connectionName = `ambient ${++last}`;
  const source = ambient.addTransactionalDataSource({ name: connectionName, dataSource: await dataSourceAt(url) });
  const { REQUIRED, REQUIRES_NEW, NOT_SUPPORTED } = ambient.Propagation;
  // Its NESTED is a new transaction, so it has no savepoints of its own.
  const propagations = { join: REQUIRED, savepoint: REQUIRED, new: REQUIRES_NEW, none: NOT_SUPPORTED };
  return {
    metadata: { providers: [{ provide: connectionName, useValue: source }] },
    Transactional: (name) => ambient.Transactional({ connectionName, propagation: propagations[name] }),
    query: (sql) => source.query(sql),
    beginDirectly: (work) => source.transaction(work),
    close: () => source.destroy(),
  };
}

export async function nestjsCls(url: string): Promise<Library> {
  const [source, connectionName] = [await dataSourceAt(url), `ambient ${++last}`];
  @Global()
  @Module({ providers: [{ provide: connectionName, useValue: source }], exports: [connectionName] })
  class DatabaseModule {}
  const adapter = new TransactionalAdapterTypeOrm({ dataSourceToken: connectionName });
  const plugin = new ClsPluginTransactional({ connectionName, adapter, enableTransactionProxy: true });
  const propagations = { join: Cls.Required, savepoint: Cls.Nested, new: Cls.RequiresNew, none: Cls.NotSupported };
  return {
    metadata: { imports: [DatabaseModule, ClsModule.forRoot({ plugins: [plugin] })] },
    Transactional: (name) => Transactional(connectionName, propagations[name]),
    query: (sql) => TransactionHost.getInstance<TransactionalAdapterTypeOrm>(connectionName).tx.query(sql),
    beginDirectly: (work) => source.transaction(work),
    close: () => source.destroy(),
  };
}
