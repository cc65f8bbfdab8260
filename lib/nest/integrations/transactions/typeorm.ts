import type { Source } from '../../../core/transaction/transaction.js';
import { hasMethods, probe, wrapInstance } from '../../instances.js';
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
  if (!adoptManager(manager) || !hasMethods(instance, 'createEntityManager')) return;
  wrapInstance(instance, 'createEntityManager', (proceed, args) => {
    const made = proceed(...args);
    adoptManager(made);
    return made;
  });
}

function adoptManager(manager: unknown): boolean {
  if (!hasMethods(manager, 'transaction')) return false;
  const dataSource = probe<DataSource>(() => Reflect.get(manager, 'dataSource') ?? Reflect.get(manager, 'connection'))!;
  const type = textAt(dataSource, 'options', 'type');
  if (!type) return false;
  const source: Source<Manager> = { id: dataSource, dialect: dialectNamed(type), query: (tx, sql) => tx.query(sql) };
  // typeorm-transactional makes `manager` a getter for that of the current transaction, which shows when it is suspended.
  const ambient: Source<Manager> = { ...source, joinsUnseen: true, suspended: (tx) => dataSource.manager !== tx };
  // Only its callback's name tells its transactions from those that the application begins on the same data source.
  const isAmbient = (callback: unknown): boolean =>
    (callback as Function | undefined)?.name === 'transactionCallback' &&
    Object.getOwnPropertyDescriptor(dataSource, 'manager')?.get !== undefined;
  wrapInstance(manager, 'transaction', (proceed, args) => {
    const isSavepoint = Reflect.get(manager, 'queryRunner')?.isTransactionActive;
    if (isSavepoint) return proceed(...args);
    return callAsTransaction(isAmbient(args.at(-1)) ? ambient : source, proceed, args);
  });
  return true;
}
