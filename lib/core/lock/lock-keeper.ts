import { AsyncResource } from 'node:async_hooks';
import { LockLostError } from '../errors.js';
import type { ConnectedStrategy } from '../server/connected-strategy.js';
import { awaiting, Branch, currentFrame, live, Milestone, type Frame, type Keeper } from './call-chain.js';
import type { KeyLock } from './key-lock.js';
import { LockEntry } from './lock-entry.js';
import { CallLock } from './lock.js';
import type { LockSettings } from './lock.options.js';

/** Runs `work` at once outside a library's transaction, and keeps every other async context. It returns nothing if it can't. */
export type Leave = <T>(work: () => Promise<T>) => Promise<T> | undefined;

/**
 * Keeps the locks that are taken in a transaction until it has ended. It has the outermost entry of each key, so the calls in
 * the transaction re-enter, and take turns. Make it before the transaction begins.
 */
export class LockKeeper implements Keeper {
  readonly ending = new Milestone();
  readonly firstGrant = new Milestone();
  failure: { error: unknown } | undefined;
  readonly #outside = new AsyncResource('DistributedTransaction');
  /** The frames that it began in. A lock among them still counts if its handler has ended because it was lost. */
  readonly #callers: Frame[] = [];
  /** Whether a transaction of another library or data source has begun inside it. */
  #mixed = false;
  #entries: Map<ConnectedStrategy, Map<string, LockEntry>> | undefined;
  #loss: { why: string; keys: readonly string[] } | undefined;

  /** `around` is a transaction that goes on keeping this one's locks after it. */
  constructor(
    private readonly around?: LockKeeper,
    private readonly leave?: Leave,
  ) {
    for (let frame = currentFrame(); frame; frame = live(frame.outer)) this.#callers.push(frame);
  }

  /** The keeper of the locks that are taken in `frame`. */
  static of(frame: Frame | undefined): LockKeeper | undefined {
    for (frame = awaiting(frame); frame; frame = awaiting(frame.outer))
      if (frame.keeper instanceof LockKeeper && !frame.keeper.ending.passed) return frame.keeper;
    return undefined;
  }

  /** The outer transaction that keeps this one's locks after it, provided that it awaits this one. */
  get heir(): LockKeeper | undefined {
    return this.around && this.#awaiters.some(({ keeper }) => keeper === this.around) ? this.around : undefined;
  }

  /** The keys that it has been granted. */
  get keys(): string[] {
    return Array.from(this.#granted(), ({ request }) => request.key);
  }

  /** For the moment before the commit. Throws `LockLostError` if a lock inside or around the transaction has been lost. */
  assertHeld(): void {
    const loss = this.#findLoss();
    if (!loss) return;
    throw new LockLostError(`${loss.why} Its transaction was not committed. Work outside it may have happened.`, {
      keys: loss.keys,
      nested: this.#awaiters.some((frame) => frame instanceof CallLock),
    });
  }

  /**
   * Releases its locks, but not those that a call is still using. After a `failure` the calls that still wait in it are given up.
   * After a commit it resolves to an error if a lock has been lost since the check, or its release shows that.
   */
  end(failure?: { error: unknown }): Promise<LockLostError | undefined> | undefined {
    if (this.ending.passed) return undefined;
    const entries = [...(this.#entries?.values() ?? [])].flatMap((byKey) => [...byKey.values()]);
    const lostInCommit = this.#lostKey();
    this.#entries = undefined;
    this.#callers.length = 0;
    this.failure = failure;
    this.ending.pass();
    if (entries.length === 0) return undefined;
    return Promise.all(entries.map((entry) => entry.end(true))).then(() => {
      const lost = lostInCommit ?? entries.find(({ keyLock }) => keyLock.lossAtRelease)?.keyLock;
      const fate = 'Its transaction has been committed, perhaps beside another holder: check before repeating it.';
      return lost && !failure ? new LockLostError(`${lost.loss} ${fate}`, { keys: [lost.request.key] }) : undefined;
    });
  }

  /** A call in it has been granted its keys. */
  granted(): void {
    this.firstGrant.pass();
    this.heir?.granted();
  }

  /** Tells the transactions around it that it has begun. */
  noteInside(): void {
    for (const { keeper } of this.#callers)
      if (keeper instanceof LockKeeper && keeper.leave !== this.leave) keeper.#mixed = true;
  }

  /** Unless the library can leave all that is open, we don't know which async context has a transaction, and put all back. */
  runOutside<T>(work: () => Promise<T>): Promise<T> {
    const left = (): Promise<T> | undefined => this.leave?.(work);
    return (this.#mixed ? undefined : left()) ?? this.#outside.runInAsyncScope(() => left() ?? work());
  }

  /**
   * Takes charge of a key as soon as it is asked for, so that a second call doesn't queue behind its own transaction. If the key
   * is held around the transaction, as `outer`, what it keeps is its turn in there.
   */
  keep(keyLock: KeyLock, outer: LockEntry | undefined): LockEntry | undefined {
    if (this.ending.passed) return outer;
    const { strategy, request } = keyLock;
    const byKey: Map<string, LockEntry> = (this.#entries ??= new Map()).get(strategy) ?? new Map<string, LockEntry>();
    const entry = new LockEntry(keyLock, outer);
    void byKey.get(request.key)?.end(false);
    this.#entries.set(strategy, byKey.set(request.key, entry));
    return entry;
  }

  /** The entry that a later call on `key` would enter. A request that came to nothing has none. */
  openEntry(strategy: ConnectedStrategy, key: string): LockEntry | undefined {
    const entry = this.#entries?.get(strategy)?.get(key);
    return entry && (entry.keyLock.begun || !entry.keyLock.over) ? entry : undefined;
  }

  /** A lock that it doesn't keep, such as one with a limit, was lost inside the transaction. */
  noteLoss(why: string, keys: readonly string[]): void {
    this.#loss ??= { why, keys };
  }

  get #awaiters(): Frame[] {
    const unawaited = this.#callers.findIndex((frame) => frame instanceof Branch && !frame.awaited.passed);
    return unawaited < 0 ? this.#callers : this.#callers.slice(0, unawaited);
  }

  #lostKey(): KeyLock | undefined {
    if (this.#entries) for (const keyLock of this.#granted()) if (!keyLock.isHeld(performance.now())) return keyLock;
    return undefined;
  }

  #findLoss(): { why: string; keys: readonly string[] } | undefined {
    const lost = this.#lostKey();
    if (lost) return { why: lost.loss!, keys: [lost.request.key] };
    for (const frame of this.#awaiters) {
      if (frame.keeper instanceof LockKeeper) return frame.keeper.#findLoss() ?? this.#loss;
      if (frame instanceof CallLock && frame.loss !== undefined) return { why: frame.loss, keys: frame.keys };
    }
    return this.#loss;
  }

  *#granted(): Generator<KeyLock> {
    for (const byKey of this.#entries?.values() ?? [])
      for (const { keyLock } of byKey.values()) if (keyLock.begun) yield keyLock;
  }
}

/**
 * The entry by which a call that is made in `frame` would re-enter `key`, looking no further out than the keeper `upTo`. A call
 * that isn't `reentrant` enters only what its transaction keeps for it.
 */
export function entryHeldBy(
  frame: Frame | undefined,
  { strategy, reentrant, transaction }: Pick<LockSettings, 'strategy' | 'reentrant' | 'transaction'>,
  key: string,
  upTo?: LockKeeper,
): LockEntry | undefined {
  for (frame = awaiting(frame); frame; frame = awaiting(frame.outer)) {
    const holder = frame.keeper ?? frame.hooksOf ?? frame;
    const enters =
      (holder instanceof LockKeeper && (reentrant || transaction)) || (holder instanceof CallLock && reentrant);
    const entry = enters ? holder.openEntry(strategy, key) : undefined;
    if (entry || holder === upTo) return entry;
  }
  return undefined;
}
