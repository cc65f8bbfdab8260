import { AsyncLocalStorage } from 'node:async_hooks';
import type { Leave } from '../../../core/lock/lock-keeper.js';
import type { Source } from '../../../core/transaction/transaction.js';
import { hasMethods, probe, wrapInstance, type Method } from '../../instances.js';
import { callAsTransaction, dialectNamed, textAt } from './library.js';

interface Manager {
  query(sql: string): Promise<unknown>;
}

interface DataSource {
  readonly manager: unknown;
}

/**
 * TypeORM's `DataSource`, or a repository with a manager of its own. Every transaction with a callback goes through a manager's
 * method, also those of both libraries of decorators.
 */
export function adoptTypeOrm(instance: object): void {
  const manager = probe(() => (instance as DataSource).manager);
  const source = adoptManager(manager);
  if (!source || !hasMethods(instance, 'createEntityManager')) return;
  // Every query makes a query runner, so their managers share one function, which is cheap to put on them.
  function transaction(this: { queryRunner: { isTransactionActive: boolean } }, ...args: unknown[]): unknown {
    const proceed: Method = (...given) => Object.getPrototypeOf(this).transaction.apply(this, given);
    const isSavepoint = this.queryRunner.isTransactionActive;
    return isSavepoint ? proceed(...args) : callAsTransaction(source!, proceed, args);
  }
  wrapInstance(instance, 'createEntityManager', (proceed, args) => {
    const made = proceed(...args);
    if (args[0]) (made as { transaction: unknown }).transaction = transaction;
    else adoptManager(made);
    return made;
  });
}

/** It leaves one that has a query runner alone. */
function adoptManager(manager: unknown): Source<Manager> | undefined {
  if (!hasMethods(manager, 'transaction') || probe(() => Reflect.get(manager, 'queryRunner'))) return undefined;
  const dataSource = probe<DataSource>(() => Reflect.get(manager, 'dataSource') ?? Reflect.get(manager, 'connection'))!;
  const type = textAt(dataSource, 'options', 'type');
  if (!type) return undefined;
  const source: Source<Manager> = { id: dataSource, dialect: dialectNamed(type), query: (tx, sql) => tx.query(sql) };
  let exit: Leave | undefined;
  // typeorm-transactional makes `manager` a getter for that of the current transaction, which shows when it is suspended.
  const ambient: Source<Manager> = {
    ...source,
    joinsUnseen: true,
    suspended: (tx) => dataSource.manager !== tx,
    leave: (work) => (exit ??= exitOf(dataSource))(work),
  };
  // Only its callback's name tells its transactions from those that the application begins on the same data source.
  const isAmbient = (callback: unknown): boolean =>
    (callback as Function | undefined)?.name === 'transactionCallback' &&
    Object.getOwnPropertyDescriptor(dataSource, 'manager')?.get !== undefined;
  wrapInstance(manager, 'transaction', (proceed, args) =>
    callAsTransaction(isAmbient(args.at(-1)) ? ambient : source, proceed, args),
  );
  return source;
}

/**
 * The way out of typeorm-transactional's store, which it changes in place. Work that kept the store would write to
 * whichever transaction was put there last.
 */
function exitOf(dataSource: DataSource): Leave {
  // The library doesn't expose its AsyncLocalStorage, so we watch which one its getter reads.
  const { prototype } = AsyncLocalStorage;
  const { getStore } = prototype;
  const read: AsyncLocalStorage<unknown>[] = [];
  prototype.getStore = function () {
    read.push(this);
    return getStore.call(this);
  };
  probe(() => dataSource.manager);
  prototype.getStore = getStore;
  const [storage] = read;
  if (storage) return (work) => storage.run(undefined, work);
  // Its other driver is a namespace of cls-hooked.
  const namespace = Reflect.get(process, 'namespaces')?.['@transactional/namespace'];
  return (work) => namespace?.bind(work, Object.create(null))();
}
