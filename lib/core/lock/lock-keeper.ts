import { AsyncResource } from 'node:async_hooks';
import { LockLostError } from '../errors.js';
import type { ConnectedStrategy } from '../server/connected-strategy.js';
import { awaiting, currentFrame, Milestone, nearest, type Frame, type Keeper } from './call-chain.js';
import type { KeyLock } from './key-lock.js';
import { LockEntry } from './lock-entry.js';
import { CallLock } from './lock.js';
import type { LockSettings } from './lock.options.js';

/**
 * Keeps the locks that are taken in a transaction until it has ended. It has the outermost entry of each key, so the calls in
 * the transaction re-enter, and take turns. Make it before the transaction begins.
 */
export class LockKeeper implements Keeper {
  readonly ending = new Milestone();
  readonly #outside = new AsyncResource('DistributedTransaction');
  #caller = currentFrame();
  #entries: Map<ConnectedStrategy, Map<string, LockEntry>> | undefined;
  #loss: { why: string; keys: readonly string[] } | undefined;

  /** `around` is a transaction that goes on keeping this one's locks after it. */
  constructor(private readonly around?: LockKeeper) {}

  /** The keeper of the locks that are taken in `frame`. */
  static of(frame: Frame | undefined): LockKeeper | undefined {
    for (frame = awaiting(frame); frame; frame = awaiting(frame.outer))
      if (frame.keeper instanceof LockKeeper && !frame.keeper.ending.passed) return frame.keeper;
    return undefined;
  }

  /** Who else keeps its locks. A transaction that doesn't await this one keeps none of them. */
  get heir(): LockKeeper | undefined {
    for (let frame = this.around && awaiting(this.#caller); frame; frame = awaiting(frame.outer))
      if (frame.keeper === this.around) return this.around;
    return undefined;
  }

  /** Whether it has been granted a lock. */
  get holds(): boolean {
    return !this.#granted().next().done;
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
      nested: nearest(this.#caller, (frame) => frame instanceof CallLock) !== undefined,
    });
  }

  /**
   * Releases its locks, but not those that a call is still using. It resolves to an error if a release shows that the
   * lock had been lost, which the commit could not know.
   */
  end(): Promise<LockLostError | undefined> | undefined {
    if (this.ending.passed) return undefined;
    const entries = [...(this.#entries?.values() ?? [])].flatMap((byKey) => [...byKey.values()]);
    this.#entries = this.#caller = undefined;
    this.ending.pass();
    if (entries.length === 0) return undefined;
    return Promise.all(entries.map((entry) => entry.end(true))).then(() => {
      const lost = entries.find(({ keyLock }) => keyLock.lossAtRelease)?.keyLock;
      const fate = 'Its transaction has been committed, perhaps beside another holder: check before repeating it.';
      return lost && new LockLostError(`${lost.loss} ${fate}`, { keys: [lost.request.key] });
    });
  }

  runOutside<T>(work: () => T): T {
    return this.#outside.runInAsyncScope(work);
  }

  /**
   * Takes charge of a key as soon as it is asked for, so that a second call doesn't queue behind its own transaction. If the key
   * is held around the transaction, as `outer`, what it keeps is its turn in there.
   */
  keep(keyLock: KeyLock, outer: LockEntry | undefined): LockEntry | undefined {
    if (this.ending.passed) return outer;
    const { strategy, request } = keyLock;
    const byKey = (this.#entries ??= new Map()).get(strategy) ?? new Map<string, LockEntry>();
    const entry = new LockEntry(keyLock, outer);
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

  #findLoss(): { why: string; keys: readonly string[] } | undefined {
    for (const keyLock of this.#granted())
      if (!keyLock.isHeld(performance.now())) return { why: keyLock.loss!, keys: [keyLock.request.key] };
    for (let frame = awaiting(this.#caller); frame; frame = awaiting(frame.outer)) {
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
    const holder = frame.keeper ?? frame;
    const enters =
      (holder instanceof LockKeeper && (reentrant || transaction)) || (holder instanceof CallLock && reentrant);
    const entry = enters ? holder.openEntry(strategy, key) : undefined;
    if (entry || holder === upTo) return entry;
  }
  return undefined;
}
