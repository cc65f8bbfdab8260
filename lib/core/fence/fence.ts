import { InvalidOptionsError, LockLostError } from '../errors.js';
import { quote } from '../lock/keys.js';
import { CallLock, type Lock } from '../lock/lock.js';
import type { Locker } from '../lock/locker.js';
import { integer, invalid, optionsOf } from '../option-checks.js';
import { textHash } from '../text-hash.js';
import { diagnose, dialectOf, Table, tableOf, type FenceDialect, type RunSql } from '../transaction/sql.js';
import { currentTransaction, queryOf } from '../transaction/transaction.js';
import { FENCE_TABLE, hasStaleSnapshot, recordTokens } from './statements.js';

/** The options of `locks.fence`. */
export interface FenceOptions {
  /** By default that of the current transaction, or else `'postgres'`. */
  dialect?: FenceDialect;
  /** The table that `fenceSchema` made. `'distributed_fence'` by default. Each namespace needs its own. */
  table?: string;
  /** Raise it when tokens start again, as on a new strategy. Instances with a lower one are then refused. 0 by default. */
  generation?: number;
  /** A lock from `acquire`, or an outer handler's, instead of the current one. */
  lock?: Lock;
}

/** Takes `(run, options)`, or `(options)` for the current transaction. @internal */
export async function fence(locker: Locker, first: unknown, second?: unknown): Promise<void> {
  const run = typeof first === 'function' ? (first as RunSql) : undefined;
  if (!run && first !== undefined && (second !== undefined || typeof first !== 'object'))
    throw invalid("fence's first argument", first, 'a function that runs SQL, such as (sql) => manager.query(sql)');
  const options = (run ? second : (first ?? second)) ?? {};
  const given = optionsOf("fence's options", options, ['dialect', 'table', 'generation', 'lock']);
  const transaction = currentTransaction();
  const dialect = dialectOf("dialect in fence's options", given.dialect ?? transaction?.source.dialect ?? 'postgres');
  const name = tableOf("table in fence's options", given.table ?? FENCE_TABLE);
  const generation = integer("generation in fence's options", given.generation ?? 0, 0, Number.MAX_SAFE_INTEGER);
  const lock = lockToFence(given.lock === undefined ? locker.current() : given.lock);
  const keyLocks = lock.keys.map((key) => lock.keyLockOf(key));
  if (keyLocks.some(({ request }) => request.kind === 'limited')) {
    throw new InvalidOptionsError(
      `The lock ${quote(lock.keys[0])} has a limit, so it has several holders at once, and fence() can't tell which of them ` +
        'may write. Take an exclusive lock for the write.',
    );
  }
  const query =
    run ?? queryOf(transaction, 'fence()', 'Call it in a @Transactional method', 'fence((sql) => tx.query(sql))');
  const table = new Table('fence', name, dialect, query);
  // Sorted, so that all transactions lock their rows in one order.
  const keys = keyLocks
    .map(({ request: { key, kind }, token }) => ({ hash: textHash(key), token, exclusive: kind === 'exclusive' }))
    .toSorted((a, b) => (a.hash < b.hash ? -1 : 1));

  lock.assertHeld();
  await table.requireTransaction();
  const stale = dialect === 'mysql' && (await hasStaleSnapshot(table, keys));
  let refusal: Error | undefined;
  try {
    await recordTokens(table, keys, generation, Math.max(...keyLocks.map(({ request }) => request.ttl)));
    if (stale) refusal = staleSnapshot(lock);
  } catch (cause) {
    if (diagnose(cause) !== 'overtaken') throw cause;
    refusal = overtaken(lock, table, cause);
  }
  if (refusal) {
    // MySQL would let the transaction commit if the caller caught the error. `run` may well use another transaction.
    if (transaction && !run) transaction.refusal = refusal;
    throw refusal;
  }
  // A successor's row may have been pruned since, or the statement may have waited for a long time.
  lock.assertHeld();
}

function lockToFence(lock: unknown): CallLock {
  if (lock instanceof CallLock) return lock;
  if (lock !== undefined) throw invalid("lock in fence's options", lock, 'a lock from acquire() or from a handler');
  throw new InvalidOptionsError(
    'fence() was called outside a lock. Call it inside a @WithLock method or a withLock handler, or pass the lock from ' +
      'acquire() as { lock }.',
  );
}

function overtaken(lock: CallLock, table: Table, cause: unknown): LockLostError {
  const advice =
    ` If this keeps happening, ${table.name} has tokens from another source. If two namespaces or lock servers use ` +
    'that table, give each a table of its own, with the option table. Only if one has replaced the other for good, ' +
    'set a higher generation.';
  return new LockLostError(
    `The database has seen a later holder of ${lock.keys.map(quote).join(' or ')}, so this transaction must roll back.` +
      (lock.held ? advice : ''),
    { cause, ...lock.call },
  );
}

function staleSnapshot(lock: CallLock): LockLostError {
  return new LockLostError(
    `This transaction read before it had the lock ${lock.keys.map(quote).join(' and ')}, and its snapshot lacks what ` +
      'the last holder has committed since, so it must roll back. Try it again. To avoid this, take the lock and call ' +
      'fence() before the first read, or use the isolation level READ COMMITTED.',
    lock.call,
  );
}
