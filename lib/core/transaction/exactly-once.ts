import { InvalidOptionsError, ResultNotStoredError } from '../errors.js';
import { awaiting, type Frame } from '../lock/call-chain.js';
import { quote } from '../lock/keys.js';
import type { Lock } from '../lock/lock.js';
import type { LockSettings } from '../lock/lock.options.js';
import type { Locker } from '../lock/locker.js';
import type { ResultCodec } from '../once/stored-result.js';
import { flag, invalid } from '../option-checks.js';
import { textHash } from '../text-hash.js';
import { dialectOf, limitIdleTime, quoteTable, Table, tableOf, type FenceDialect, type RunSql } from './sql.js';
import { currentTransaction, queryOf } from './transaction.js';

/** The options of `once` and `forget` that say where the result is stored. */
export interface OnceTransactionOptions {
  /**
   * `true` stores the result in your database, in the current transaction, so that the work takes effect exactly once. A
   * function does so by running SQL in your transaction. `false` stores it on the lock server, whatever the transaction does.
   */
  transaction?: boolean | RunSql;
  /** By default that of the current transaction, or else `'postgres'`. */
  dialect?: FenceDialect;
  /** The table that `onceSchema` made. `'distributed_once'` by default. */
  table?: string;
}

/** Where a result's row is. Without `query` it is in the current transaction. @internal */
export interface RowSettings {
  readonly query: RunSql | undefined;
  readonly dialect: FenceDialect | undefined;
  readonly table: string;
}

/** The option `transaction`, once it has been checked. @internal */
export type OnceTransaction = RowSettings | false | undefined;

const ONCE_TABLE = 'distributed_once';

/** The SQL that makes the table for `once` with `transaction`, for a migration. It is one statement, and safe to repeat. */
export function onceSchema(dialect: FenceDialect, table: string = ONCE_TABLE): string {
  const checked = dialectOf('dialect', dialect);
  const create = `CREATE TABLE IF NOT EXISTS ${quoteTable(tableOf('table', table), checked)}`;
  // The index is for pruning. In PostgreSQL only a constraint can make one within this statement.
  return checked === 'mysql'
    ? `${create} (
  key_hash CHAR(64) CHARACTER SET ascii PRIMARY KEY,
  result MEDIUMTEXT CHARACTER SET ascii NOT NULL,
  expires_at DATETIME(3) NOT NULL,
  INDEX (expires_at)
) ENGINE = InnoDB;`
    : `${create} (
  key_hash TEXT COLLATE "C" PRIMARY KEY,
  result TEXT NOT NULL,
  expires_at TIMESTAMPTZ NOT NULL,
  UNIQUE (expires_at, key_hash)
);`;
}

/** @internal */
export function checkOnceTransaction(
  where: string,
  { transaction, dialect, table }: { [_ in keyof OnceTransactionOptions]?: unknown },
): OnceTransaction {
  const query = typeof transaction === 'function' ? (transaction as RunSql) : undefined;
  if (typeof transaction === 'object')
    throw invalid(`transaction in ${where}`, transaction, 'true, false, or a function such as (sql) => tx.query(sql)');
  if (query || (transaction !== undefined && flag(`transaction in ${where}`, transaction))) {
    return {
      query,
      dialect: dialect === undefined ? undefined : dialectOf(`dialect in ${where}`, dialect),
      table: tableOf(`table in ${where}`, table ?? ONCE_TABLE),
    };
  }
  if (dialect !== undefined || table !== undefined)
    throw new InvalidOptionsError(
      `dialect and table in ${where} are for a result in your database. Add transaction: true.`,
    );
  return transaction === undefined ? undefined : false;
}

/** Gives a decorator's `transaction` function the object as `this`. @internal */
export function bindOnceTransaction<Settings extends { readonly inTransaction: OnceTransaction }>(
  settings: Settings,
  instance: unknown,
): Settings {
  const row = settings.inTransaction;
  return row && row.query ? { ...settings, inTransaction: { ...row, query: row.query.bind(instance) } } : settings;
}

/** For a call of `once` that lacks the option `transaction`. @internal */
export function refuseInsideTransaction(key: string): void {
  if (!currentTransaction()) return;
  throw new InvalidOptionsError(
    `once for ${quote(key)} did not run: it is inside a transaction, whose rollback would leave the work marked as done. ` +
      'If the work writes to that database, set transaction: true. If its effect is elsewhere, set transaction: false.',
  );
}

/** The frames of the handlers that are running, with their keys. */
const running = new WeakMap<Frame, string>();

/**
 * Runs `handler` unless the user's database has a result for `key`, and stores what it returns in the same transaction.
 * The row's own lock is what makes it exact. Ours spares MySQL the deadlock of several waiters after a rollback.
 * @internal
 */
export async function runExactlyOnce(
  locker: Locker,
  key: string,
  settings: LockSettings & { readonly keep: number },
  where: RowSettings,
  codec: ResultCodec,
  handler: (lock: Lock) => unknown,
): Promise<unknown> {
  let result: unknown;
  // The handler returns nothing to the locker, which would keep the lock for a result that is a stream.
  await locker.run(key, settings, async (lock) => {
    for (let frame = awaiting(lock.outer); frame; frame = awaiting(frame.outer)) {
      if (running.get(frame) !== key) continue;
      throw new InvalidOptionsError(
        `once was called for ${quote(key)} inside the handler of that same key, so it would wait for its own result. ` +
          'Give the inner call a key of its own.',
      );
    }
    // Not before now: a call that nobody awaits gets its lock after its caller's transaction has ended.
    const row = new ResultRow(locker, key, where);
    const stored = await row.claim(settings.keep, settings.ttl);
    if (stored !== undefined) return void (result = codec.decode(stored));
    settings.signal?.throwIfAborted();
    lock.assertHeld();
    running.set(lock, key);
    try {
      result = await handler(lock);
    } finally {
      running.delete(lock);
    }
    const encoded = codec.encode(result, lock.fencingToken);
    await row.store(encoded.stored, settings.keep);
    if (!encoded.error) return;
    throw new ResultNotStoredError(
      `The result for ${quote(key)} can't be stored: ${encoded.why} The work counts as done only if its transaction still commits.`,
      { result },
    );
  });
  return result;
}

/** Deletes the row of `key`, and tells whether it had a result. @internal */
export function forgetRow(locker: Locker, key: string, where: RowSettings): Promise<boolean> {
  return new ResultRow(locker, key, where).delete();
}

/** The row of one key. Its result is in base64, and empty until the work is done. */
class ResultRow {
  readonly #table: Table;
  readonly #hash: string;
  readonly #mysql: boolean;
  readonly #now: string;

  constructor({ namespace }: Locker, key: string, { query, dialect, table }: RowSettings) {
    const transaction = currentTransaction();
    query ??= queryOf(
      transaction,
      `The call for ${quote(key)} did not run: it has transaction: true, but`,
      'Put @Transactional above @Once (in an event listener, with the propagation RequiresNew)',
      '{ transaction: % }',
    );
    this.#table = new Table('once', table, dialect ?? transaction?.source.dialect ?? 'postgres', query);
    this.#hash = `'${textHash(JSON.stringify([namespace, key]))}'`;
    this.#mysql = this.#table.dialect === 'mysql';
    this.#now = this.#mysql ? 'UTC_TIMESTAMP(3)' : 'clock_timestamp()';
  }

  /** Locks the row until the transaction ends, and resolves to its result if it has one. */
  async claim(keep: number, ttl: number): Promise<string | undefined> {
    await this.#table.requireTransaction();
    await this.#lock(keep);
    const result = await this.#read(this.#mysql ? '' : `, ${limitIdleTime(ttl)}`);
    return result ? Buffer.from(result, 'base64').toString() : undefined;
  }

  async store(stored: string, keep: number): Promise<void> {
    await this.#table.run(
      `UPDATE ${this.#table.quoted} SET result = '${Buffer.from(stored).toString('base64')}', ` +
        `expires_at = ${this.#expiry(keep)} WHERE key_hash = ${this.#hash}`,
    );
  }

  async delete(): Promise<boolean> {
    await this.#lock(0); // Only an insert waits for the uncommitted row of a run that is under way.
    const result = await this.#read();
    await this.#table.run(`DELETE FROM ${this.#table.quoted} WHERE key_hash = ${this.#hash}`);
    return result !== '';
  }

  /** Inserts an empty row, or locks the one that exists and leaves it as it is. */
  async #lock(keep: number): Promise<void> {
    const lockOnly = this.#mysql
      ? 'ON DUPLICATE KEY UPDATE key_hash = key_hash'
      : `ON CONFLICT (key_hash) DO UPDATE SET result = '' WHERE false`;
    const row = `(${this.#hash}, '', ${this.#expiry(keep)})`;
    await this.#table.run(`INSERT INTO ${this.#table.quoted} (key_hash, result, expires_at) VALUES ${row} ${lockOnly}`);
  }

  /** A locking read sees the latest commit. On MySQL a plain one would also fix the snapshot, ahead of the handler's locks. */
  #read(alsoSelect = ''): Promise<string> {
    const row = `SELECT result FROM ${this.#table.quoted} WHERE key_hash = ${this.#hash} AND expires_at > ${this.#now}`;
    return this.#table.ask(`SELECT COALESCE((${row} FOR UPDATE), '') AS answer${alsoSelect}`);
  }

  #expiry(keep: number): string {
    return `${this.#now} + INTERVAL ${this.#mysql ? `${keep * 1000} MICROSECOND` : `'${keep} milliseconds'`}`;
  }
}
