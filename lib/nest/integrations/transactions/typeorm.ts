import type { Source } from '../../../core/transaction/transaction.js';
import { hasMethods, probe, wrapInstance } from '../integration.js';
import { callAsTransaction, dialectNamed, textAt } from './library.js';

interface Manager {
  query(sql: string): Promise<unknown>;
}

/** TypeORM's `DataSource`. Its own `transaction` and both libraries of decorators go through its manager's. */
export function adoptTypeOrm(instance: object): void {
  const type = hasMethods(instance, 'createQueryRunner', 'transaction') && textAt(instance, 'options', 'type');
  const dataSource = instance as { manager: unknown };
  const manager = type && probe(() => dataSource.manager);
  if (!type || !hasMethods(manager, 'transaction')) return;
  const source: Source<Manager> = { id: instance, dialect: dialectNamed(type), query: (tx, sql) => tx.query(sql) };
  // typeorm-transactional makes `manager` a getter for that of the current transaction, which shows when it is suspended.
  const ambient: Source<Manager> = { ...source, joinsUnseen: true, suspended: (tx) => dataSource.manager !== tx };
  // Only its callback's name tells its transactions from those that the application begins on the same data source.
  const isAmbient = (callback: unknown): boolean =>
    (callback as Function | undefined)?.name === 'transactionCallback' &&
    Object.getOwnPropertyDescriptor(instance, 'manager')?.get !== undefined;
  wrapInstance(manager, 'transaction', (proceed, args) =>
    callAsTransaction(isAmbient(args.at(-1)) ? ambient : source, proceed, args),
  );
}
