import type { Source } from '../../../core/transaction/transaction.js';
import { hasMethods, wrapInstance, type Method } from '../../instances.js';
import { callAsTransaction, dialectNamed, textAt } from './library.js';

interface Transactor {
  raw(sql: string): PromiseLike<unknown>;
  commit(value?: unknown): unknown;
  rollback(error: unknown): unknown;
  isCompleted(): boolean;
}

/** A Knex instance. Its callbacks may commit by hand, so `commit` has the check too. */
export function adoptKnex(knex: object): void {
  const dialect = hasMethods(knex, 'transaction', 'transactionProvider') && textAt(knex, 'client', 'dialect');
  if (!dialect) return;
  const source: Source<Transactor> = {
    id: knex,
    dialect: dialectNamed(dialect),
    query: (trx, sql) => trx.raw(sql),
    // Code that follows `trx.commit()` or `trx.executionPromise` runs before we hear of the end.
    suspended: (trx) => trx.isCompleted(),
    guardCommit(trx, check) {
      const { commit } = trx;
      trx.commit = (value) => {
        try {
          check();
        } catch (error) {
          // Knex's own `commit` never rejects, so callbacks don't catch. The transaction's promise has the error.
          return trx.rollback(error);
        }
        return commit(value);
      };
    },
  };
  wrapInstance(knex as Record<'transaction', Method>, 'transaction', (proceed, args) => {
    let emitter: unknown;
    const result = callAsTransaction(source, (...given) => (emitter = proceed(...given)), args);
    if (result === emitter || !emitter) return result;
    // Knex returns an event emitter that can be awaited. Ours settles once the locks have been released too.
    const promise = result as Promise<unknown>;
    return Object.assign(Object.create(emitter), {
      then: promise.then.bind(promise),
      catch: promise.catch.bind(promise),
      finally: promise.finally.bind(promise),
    });
  });
}
