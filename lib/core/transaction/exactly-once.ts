import { InvalidOptionsError, ResultNotStoredError } from '../errors.js';
import { awaiting, currentFrame, type Frame } from '../lock/call-chain.js';
import { quote } from '../lock/keys.js';
import type { CallLock } from '../lock/lock.js';
import type { Locker } from '../lock/locker.js';
import type { OnceSettings } from '../once/once.js';
import type { ResultCodec } from '../once/stored-result.js';
import { flag, invalid } from '../option-checks.js';
import { textHash } from '../text-hash.js';
import { RunningHandlers } from './running-handlers.js';
import { dialectOf, limitIdleTime, quoteTable, Table, tableOf, type FenceDialect, type RunSql } from './sql.js';
import { currentTransaction, queryOf, type Transaction } from './transaction.js';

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

/** For the frame of a transaction or a handler: the names of the rows that it has locked, each with its connection's id. */
const claims = new WeakMap<Frame, Map<string, string>>();

/**
 * Runs `handler` unless the user's database has a result for `key`, and stores what it returns in the same transaction.
 * The row's own lock is what makes it exact. Ours spares MySQL the deadlock of several waiters after a rollback.
 * @internal
 */
export async function runExactlyOnce(
  locker: Locker,
  key: string,
  settings: OnceSettings,
  where: RowSettings,
  codec: ResultCodec,
  handler: (lock: CallLock) => unknown,
): Promise<unknown> {
  let result: unknown;
  let transaction: Transaction | undefined;
  const claimAndRun = async (lock: CallLock, row: ResultRow): Promise<void> => {
    const { stored, connection } = await row.claim(settings.keep, settings.ttl);
    // We can't see when the transaction of a user's function ends, only that it outlasts the handler.
    const holder = transaction ?? lock;
    claims.set(holder, (claims.get(holder) ?? new Map()).set(row.name, connection));
    if (stored) return void (result = codec.decode(stored));
    settings.signal?.throwIfAborted();
    lock.assertHeld();
    if (transaction?.failure) throw transaction.failure.error;
    try {
      result = await handler(lock);
    } finally {
      if (transaction?.over || (transaction?.failure && transaction.suspended))
        settings.strategy.logger.warn(outlived(key));
    }
    const encoded = codec.encode(result, lock.fencingToken);
    await row.store(encoded.stored, settings.keep);
    if (!encoded.error) return;
    throw new ResultNotStoredError(
      `The result for ${quote(key)} can't be stored: ${encoded.why} The work counts as done only if its transaction still commits.`,
      { result },
    );
  };
  try {
    // The handler returns nothing to the locker, which would keep the lock for a result that is a stream.
    await locker.run(key, settings, (lock) => {
      // The transaction is looked up only now, since a call that nobody awaits gets its lock after its caller's has ended.
      const row = new ResultRow(locker, key, where);
      transaction = where.query ? undefined : currentTransaction();
      const handlers = transaction && (transaction.handlers ??= new RunningHandlers());
      handlers?.add(lock);
      return claimAndRun(lock, row).finally(() => handlers?.delete(lock));
    });
  } catch (error) {
    // Some libraries leave their transaction as soon as this error reaches them, before we could have it wait.
    await transaction?.handlers!.ended(currentFrame());
    throw error;
  }
  return result;
}

function outlived(key: string): string {
  return (
    `The transaction of once for ${quote(key)} ended while its method was still running. What the method wrote after that may ` +
    'have stayed, and the next call runs it again. Let every such call settle before the transaction ends, as with Promise.allSettled.'
  );
}

/** Deletes the row of `key`, and tells whether it had a result. @internal */
export async function forgetRow(locker: Locker, key: string, where: RowSettings): Promise<boolean> {
  const row = new ResultRow(locker, key, where);
  // This round trip also gives the caller time to await us. A call that nobody awaits can wait for the transaction's end.
  const connection = await row.connection();
  for (let frame = awaiting(currentFrame()); frame; frame = awaiting(frame.outer)) {
    const lockedOn = claims.get(frame)?.get(row.name);
    if (lockedOn === undefined || lockedOn === connection) continue;
    throw new InvalidOptionsError(
      `forget for ${quote(key)} did not run: its caller's transaction has locked that key's row for once, so on another ` +
        'connection it would wait for its own caller. Run its SQL in that transaction, or call it after that has ended.',
    );
  }
  return await row.delete();
}

/** A row's result, which is empty if it has none, and the id of the connection that read it. */
type RowReading = { stored: string; connection: string };

/** The row of one key. Its result is in base64, and empty until the work is done. */
class ResultRow {
  /** Tells it from the rows of other keys and tables. */
  readonly name: string;
  readonly #table: Table;
  readonly #hash: string;
  readonly #mysql: boolean;
  readonly #now: string;
  readonly #connectionId: string;

  constructor({ namespace }: Locker, key: string, { query, dialect, table }: RowSettings) {
    const transaction = currentTransaction();
    query ??= queryOf(
      transaction,
      `The call for ${quote(key)} did not run: it has transaction: true, but`,
      'Put @Transactional above @Once (in an event listener, with the propagation RequiresNew)',
      '{ transaction: (sql) => tx.query(sql) }',
    );
    this.#table = new Table('once', table, dialect ?? transaction?.source.dialect ?? 'postgres', query);
    this.#hash = `'${textHash(JSON.stringify([namespace, key]))}'`;
    this.#mysql = this.#table.dialect === 'mysql';
    this.#now = this.#mysql ? 'UTC_TIMESTAMP(3)' : 'clock_timestamp()';
    this.#connectionId = this.#mysql ? 'CONNECTION_ID()' : 'pg_backend_pid()';
    this.name = `${table} ${this.#hash}`;
  }

  /** The id of the connection that its SQL runs on. */
  connection(): Promise<string> {
    return this.#table.ask(`SELECT CONCAT(${this.#connectionId}) AS answer`);
  }

  /** Locks the row until the transaction ends, and reads it. */
  async claim(keep: number, ttl: number): Promise<RowReading> {
    await this.#table.requireTransaction();
    await this.#lock(keep);
    return await this.#read(this.#mysql ? '' : `, ${limitIdleTime(ttl)}`);
  }

  async store(stored: string, keep: number): Promise<void> {
    await this.#table.run(
      `UPDATE ${this.#table.quoted} SET result = '${Buffer.from(stored).toString('base64')}', ` +
        `expires_at = ${this.#expiry(keep)} WHERE key_hash = ${this.#hash}`,
    );
  }

  async delete(): Promise<boolean> {
    await this.#lock(0); // Only an insert waits for the uncommitted row of a run that is under way.
    const { stored } = await this.#read();
    await this.#table.run(`DELETE FROM ${this.#table.quoted} WHERE key_hash = ${this.#hash}`);
    return stored !== '';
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
  async #read(alsoSelect = ''): Promise<RowReading> {
    const row = `SELECT result FROM ${this.#table.quoted} WHERE key_hash = ${this.#hash} AND expires_at > ${this.#now}`;
    const both = `CONCAT(${this.#connectionId}, ' ', COALESCE((${row} FOR UPDATE), ''))`;
    const [connection = '', result = ''] = (await this.#table.ask(`SELECT ${both} AS answer${alsoSelect}`)).split(' ');
    return { connection, stored: Buffer.from(result, 'base64').toString() };
  }

  #expiry(keep: number): string {
    return `${this.#now} + INTERVAL ${this.#mysql ? `${keep * 1000} MICROSECOND` : `'${keep} milliseconds'`}`;
  }
}
