import { InvalidOptionsError } from '../errors.js';
import { currentFrame, live, within, type Frame } from '../lock/call-chain.js';
import { LockKeeper, type Leave } from '../lock/lock-keeper.js';
import { invalid, optionsOf } from '../option-checks.js';
import type { RunningHandlers } from './running-handlers.js';
import type { FenceDialect, RunSql } from './sql.js';

/** The options of `locks.transaction`. */
export interface TransactionOptions<Tx> {
  /** Runs one SQL statement in the transaction, for `fence()` and `once`: `(tx, sql) => tx.query(sql)`. */
  query?: (tx: Tx, sql: string) => PromiseLike<unknown>;
}

/** What is known about the library that begins a transaction. `Tx` is what it gives to its callback. @internal */
export interface Source<Tx> {
  /** The same object for all transactions of one data source. */
  readonly id: object;
  readonly dialect?: FenceDialect;
  /** Set for a layer that may have another library, which we also see, begin the transaction. */
  readonly delegates?: boolean;
  /** Set if a method can join an open transaction without our seeing it. */
  readonly joinsUnseen?: boolean;
  query?(tx: Tx, sql: string): PromiseLike<unknown>;
  /** Whether the code that is running has stepped out of the transaction, as under the propagation `NotSupported`. */
  suspended?(tx: Tx): boolean;
  /** For a library that keeps its transaction in the async context. */
  readonly leave?: Leave;
  /** Gets the check that must come before a commit, if the callback can commit by hand. */
  guardCommit?(tx: Tx, check: () => void): void;
}

/** The frame in which a layer has another library begin the transaction, so that the two count as one. */
class Delegation implements Frame {
  over = false;
  begun: Transaction | undefined;

  constructor(
    readonly outer: Frame | undefined,
    readonly keeper: LockKeeper,
    readonly layer: Source<unknown>,
  ) {}
}

/** The frame of a transaction's callback. @internal */
export class Transaction implements Frame {
  over = false;
  /** Set once the fence has refused the transaction, which then can't commit even if that error is caught. */
  refusal: Error | undefined;
  /** Set as soon as its callback has thrown, which is before the rollback. */
  failure: { error: unknown } | undefined;
  handlers: RunningHandlers | undefined;
  #outer: Frame | undefined;

  constructor(
    outer: Frame | undefined,
    readonly keeper: LockKeeper,
    readonly source: Source<unknown>,
    /** The layer that had this transaction begun, such as a `TransactionHost`. */
    private readonly layer: Source<unknown> | undefined,
    private readonly tx: unknown,
  ) {
    this.#outer = outer;
  }

  get outer(): Frame | undefined {
    return (this.#outer = live(this.#outer));
  }

  /** Runs SQL in this transaction, if its library has told us how. */
  get query(): RunSql | undefined {
    const { source, tx } = this;
    return source.query && ((sql) => source.query!(tx, sql));
  }

  get suspended(): boolean {
    return Boolean(this.source.suspended?.(this.tx) || this.layer?.suspended?.(this.tx));
  }

  belongsTo(id: object): boolean {
    return this.source.id === id || this.layer?.id === id;
  }

  /** Whether a new transaction of `source` takes its place. One that is begun past an ambient layer leaves it ambient. */
  isReplacedBy(source: Source<unknown>): boolean {
    if (this.layer) return this.layer.id === source.id;
    return this.source.id === source.id && (!this.source.joinsUnseen || source.joinsUnseen === true);
  }

  checkCommit(): void {
    if (this.refusal) throw this.refusal;
    this.keeper.assertHeld();
  }
}

/** The frame of code that goes back into a transaction from one on another data source. */
class Return implements Frame {
  constructor(
    readonly outer: Frame | undefined,
    readonly transaction: Transaction,
  ) {}

  get over(): boolean {
    return this.transaction.over;
  }
}

/** The innermost transaction, from `frame` outwards, that passes `test`. */
function findTransaction(frame: Frame | undefined, test: (found: Transaction) => boolean): Transaction | undefined {
  for (; frame; frame = frame.outer) {
    const transaction = frame instanceof Return ? frame.transaction : frame;
    if (transaction instanceof Transaction && !transaction.over && test(transaction)) return transaction;
  }
  return undefined;
}

/** The transaction that the running code writes to. @internal */
export function currentTransaction(): Transaction | undefined {
  return findTransaction(currentFrame(), ({ suspended }) => !suspended);
}

/** How `who` runs SQL in `transaction`. Its error gives `remedy`, and the call to write `byHand`. @internal */
export function queryOf(transaction: Transaction | undefined, who: string, remedy: string, byHand: string): RunSql {
  const mayBeMeant = (other: Transaction): boolean =>
    other.source.joinsUnseen === true && !other.isReplacedBy(transaction!.source) && !other.suspended;
  let problem: string;
  if (!transaction) problem = `is outside any transaction that the module sees. ${remedy}`;
  else if (findTransaction(transaction.outer, mayBeMeant))
    problem = "is in two transactions, and can't tell which is meant. Call it in only one";
  else if (transaction.query) return transaction.query;
  else problem = "can't run SQL in this transaction. Give locks.transaction() its option query";
  throw new InvalidOptionsError(`${who} ${problem}, or pass a function that runs SQL in your transaction: ${byHand}.`);
}

/**
 * Has `begin` start a transaction that runs `work` as a frame of the call chain. Locks that `work` takes are kept until
 * the transaction has ended, and it doesn't commit if one has been lost. A savepoint needs no frame of its own.
 * @internal
 */
export async function runTransaction<Tx>(
  source: Source<Tx>,
  begin: (callback: (tx: Tx) => unknown) => unknown,
  work: (tx: Tx) => unknown,
): Promise<unknown> {
  // Read now, since a library may lose the async context on the way to its callback.
  const outer = currentFrame();
  const delegated = outer instanceof Delegation ? outer : undefined;
  // A locked method may also write to a transaction around this one, such as that of another data source. That one
  // then goes on keeping the locks.
  const around = delegated ?? findTransaction(outer, (found) => !found.isReplacedBy(source));
  const keeper = new LockKeeper(around?.keeper, source.leave);
  if (!delegated) keeper.noteInside();
  const delegation = source.delegates ? new Delegation(outer, keeper, source) : undefined;
  const library = delegation ?? { outer, over: false, hooksOf: keeper };
  let own: Transaction | undefined;

  const callback = (tx: Tx): unknown => {
    if (own) own.over = true; // The library tries again after a conflict.
    const begun = source.query || delegation?.begun?.over ? undefined : delegation?.begun;
    const frame = begun ?? (own = new Transaction(outer, keeper, source, delegated?.layer, tx));
    if (delegated) delegated.begun = frame;
    source.guardCommit?.(tx, () => frame.checkCommit());
    return within(frame, () => checkAfter(work(tx), frame));
  };
  let result: unknown;
  let lost: Error | undefined;
  let failure: { error: unknown } | undefined;
  try {
    result = await within(library, () => Promise.resolve(begin(callback)));
  } catch (error) {
    failure = { error };
    throw error;
  } finally {
    if (own) own.over = true;
    library.over = true;
    const releases = keeper.end(failure);
    if (releases) lost = await releases;
  }
  if (lost) throw lost;
  return result;
}

/** A result that is no promise stays none, since Knex then leaves the commit to the callback. */
function checkAfter(result: unknown, frame: Transaction): unknown {
  const check = (value: unknown): unknown => (frame.checkCommit(), value);
  const awaitable = typeof (result as Partial<PromiseLike<unknown>> | undefined)?.then === 'function';
  if (!awaitable) return check(result);
  // If the library has left the transaction already, waiting would protect nothing.
  const handlersEnded = (): Promise<void> | undefined =>
    frame.handlers && !frame.suspended ? frame.handlers.ended() : undefined;
  return Promise.resolve(result).then(
    (value) => handlersEnded()?.then(() => check(value)) ?? check(value),
    async (error: unknown) => {
      frame.failure = { error };
      await handlersEnded();
      throw error;
    },
  );
}

/** Runs a savepoint, or a method that joins the open transaction of the data source `id`. @internal */
export function joinTransaction<T>(id: object, work: () => T): T {
  const outer = currentFrame();
  const joined = findTransaction(outer, (found) => found.belongsTo(id));
  return !joined || joined === currentTransaction() ? work() : within(new Return(outer, joined), work);
}

/** `locks.transaction`. @internal */
export async function runUsersTransaction(begin: unknown, work: unknown, options: unknown = {}): Promise<unknown> {
  if (typeof begin !== 'function')
    throw invalid("transaction's first argument", begin, 'a function such as (run) => db.transaction(run)');
  if (typeof work !== 'function') throw invalid("transaction's second argument", work, 'the function to run');
  const { query } = optionsOf("transaction's options", options, ['query']);
  if (query !== undefined && typeof query !== 'function')
    throw invalid("query in transaction's options", query, 'a function such as (tx, sql) => tx.query(sql)');

  // We can't tell its data source, so inside another transaction it keeps its locks until that one ends too.
  const source: Source<unknown> = { id: {}, delegates: true, query: query as Source<unknown>['query'] };
  let last: Promise<unknown> | undefined;
  let settled = false;
  const start = (callback: (tx: unknown) => unknown): unknown =>
    begin((tx: unknown) => {
      settled = false;
      return (last = (callback(tx) as Promise<unknown>).finally(() => (settled = true)));
    });
  await runTransaction(source, start, async (tx) => work(tx));
  // Not the client's own result, since some clients drop that of the callback.
  if (settled) return last;
  throw new InvalidOptionsError(
    "transaction's first argument returned before the work had ended, so the work may be running without its locks. " +
      'Return a promise that settles after the commit, as (run) => db.transaction(run) does.',
  );
}
