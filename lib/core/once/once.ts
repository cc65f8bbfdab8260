import { ignore } from '../caught.js';
import { LockLostError } from '../errors.js';
import { detached } from '../lock/call-chain.js';
import { quote } from '../lock/keys.js';
import type { CallLock } from '../lock/lock.js';
import type { LockSettings, RequestSender } from '../lock/lock.options.js';
import type { Locker } from '../lock/locker.js';
import { backOff } from '../server/back-off.js';
import type { Backend } from '../strategy.js';
import { CallerGroup, type Caller } from './caller-group.js';
import type { ResultCodec } from './stored-result.js';

/** @internal */
export interface OnceSettings extends LockSettings {
  readonly keep: number;
}

type Outcome = { result: unknown } | { error: unknown };

/** After the key has come free this often with no result, a caller queues for it, so that others can't keep taking it first. */
const MAX_MISSES = 3;

/** For the shared lock that only tells when a key has come free. The call's own `Wait` has the deadline. */
const WATCHING = { kind: 'shared', wait: Infinity, onOutage: 'throw', awaitRelease: false, underWay: true } as const;

/**
 * One call of `once`. It asks for the result or the lock. With the lock it runs, and then stores and releases. If the key is
 * taken it waits for a shared lock, which all processes get at the same moment, and asks again.
 * @internal
 */
export class OnceCall {
  readonly #settings: OnceSettings;
  readonly #holdsKey: boolean;
  readonly #group: CallerGroup;
  readonly #caller: Caller;
  #outcome: Outcome | undefined;

  constructor(
    private readonly locker: Locker,
    private readonly key: string,
    settings: OnceSettings,
    private readonly codec: ResultCodec,
    private readonly handler: (lock: CallLock) => unknown,
  ) {
    this.#settings = { ...settings, transaction: false, askedAt: performance.now() };
    this.#holdsKey = locker.holds(key, settings);
    this.#group = this.#holdsKey ? new CallerGroup(key) : CallerGroup.for(settings.strategy, key, settings.wait > 0);
    this.#caller = this.#group.join();
  }

  async run(): Promise<unknown> {
    const caller = this.#caller;
    try {
      const follows = this.#group.first !== caller;
      // The first caller waits a microtask, so that the callers of this same moment share its request.
      await (follows ? this.#follow() : undefined);
      if (caller.stored === undefined) await (this.#holdsKey ? this.#queue() : this.#lead(follows));
    } catch (error) {
      // The lock reports a loss too, but the outcome knows what has become of the result.
      if (!this.#outcome && caller.stored === undefined) throw error;
    } finally {
      this.#group.leave(caller);
    }
    if (!this.#outcome) return this.codec.decode(caller.stored!);
    if ('error' in this.#outcome) throw this.#outcome.error;
    return this.#outcome.result;
  }

  get #done(): boolean {
    return this.#outcome !== undefined || this.#caller.stored !== undefined;
  }

  /** Waits until it has been given a result, or is the first of its group. */
  async #follow(): Promise<void> {
    const [group, caller] = [this.#group, this.#caller];
    const wait = this.locker.admit([this.key], this.#settings);
    try {
      group.follow(caller, wait);
      for (; !this.#done && (wait.over || group.first !== caller); await wait.news()) wait.throwIfOver();
    } finally {
      wait.end();
      caller.wait = undefined;
    }
  }

  async #lead(underWay: boolean): Promise<void> {
    let misses = this.#settings.strategy.definition.offers.includes('shared') ? 0 : MAX_MISSES;
    for (let asks = 1; ; asks++) {
      await this.#askForResultOrLock(underWay || asks > 1);
      if (this.#done) return;
      this.#group.taken();
      if (misses >= MAX_MISSES) return this.#queue();
      // A runner that dies between storing and releasing leaves the key taken, so we also ask again now and then.
      if (await this.#awaitRelease(backOff(asks, 1000, Infinity))) misses++;
    }
  }

  #askForResultOrLock(underWay: boolean): Promise<unknown> {
    const group = this.#group;
    let granted = false;
    const sender: RequestSender = ({ results }, request, observer) => {
      const giveOut = group.asking();
      return results!.request(request, {
        found: (stored) => (giveOut(stored), observer.busy()),
        held: (token, since, ttl) => observer.held(token, since, ttl),
        busy: () => observer.busy(),
        lost: (reason) => observer.lost(reason),
        failed: (error, since) => {
          // A renewal that fails says nothing to those who wait for the handler.
          if (!granted) group.tell((wait) => wait.failed(error, since));
          observer.failed(error, since);
        },
        recovering: (ms) => (group.tell((wait) => wait.recovering(ms)), observer.recovering!(ms)),
        holds: () => observer.holds!(),
        refused: (error) => observer.refused?.(error),
      });
    };
    const settings = { ...this.#settings, sender, underWay, triesOnce: true, skip: true };
    return this.locker.run(this.key, settings, (lock) => ((granted = true), this.#runHandler(lock)));
  }

  /** Resolves to true when the key has come free or the server has failed, and to false after `ms`. */
  async #awaitRelease(ms: number): Promise<boolean> {
    const { key, locker } = this;
    const wait = locker.admit([key], this.#settings);
    const leave = new AbortController();
    let freed: boolean | undefined;
    const wake = (outcome: boolean): void => {
      freed ??= outcome;
      wait.changed();
    };
    const alarm = locker.alarms.after(ms, () => wake(false));
    try {
      wait.asking(key, performance.now());
      wait.busy();
      wait.throwIfOver();
      const settings = { ...this.#settings, ...WATCHING, signal: leave.signal };
      const settled = (): void => wake(true);
      detached(() => locker.run(key, settings, ignore)).then(settled, settled);
      for (; freed === undefined; await wait.news()) wait.throwIfOver();
      return freed;
    } finally {
      wait.end();
      locker.alarms.clear(alarm);
      leave.abort();
    }
  }

  /** Takes the lock as any call does, and then looks whether the holder before it has stored a result. */
  async #queue(): Promise<void> {
    const { key } = this;
    const { strategy } = this.#settings;
    await this.locker
      .run(key, { ...this.#settings, underWay: true }, async (lock) => {
        const { ticket } = lock.keyLockOf(key);
        const giveOut = this.#group.asking();
        const read = ({ results }: Backend) => results!.read(ticket);
        const stored = await strategy.insist('holder', key, read, () => lock.held);
        if (stored !== undefined) return giveOut(stored);
        this.#settings.signal?.throwIfAborted();
        if (lock.held) await this.#runHandler(lock);
      })
      .catch((error: unknown) => {
        if (this.#done || !(error instanceof LockLostError)) throw error;
        // Nothing has run, so this is no loss to report, unless it is a caller's lock that is gone.
        this.locker.current()?.assertHeld();
        if (this.#holdsKey) throw error;
      });
    if (!this.#done) await this.#lead(true);
  }

  /** It returns nothing to the locker, which would keep the lock for a result that is a stream. */
  async #runHandler(lock: CallLock): Promise<void> {
    this.#group.taken();
    const keyLock = lock.keyLockOf(this.key);
    // A handler that hangs after a loss must not keep the others from a key that is free.
    const stepAside = (): void => this.#group.leave(this.#caller);
    (keyLock.watchers ??= new Set()).add(stepAside);
    let result: unknown;
    try {
      result = await this.handler(lock);
    } catch (cause) {
      this.#outcome = { error: lock.loss === undefined ? cause : this.#lost(lock, lock.loss, { cause }) };
      return;
    } finally {
      keyLock.watchers.delete(stepAside);
    }
    this.#outcome = await this.#store(lock, result);
  }

  async #store(lock: CallLock, result: unknown): Promise<Outcome> {
    const { key } = this;
    const { strategy, keep, ttl } = this.#settings;
    const keyLock = lock.keyLockOf(key);
    const { stored, error } = this.codec.encode(result, keyLock.token);
    const lost = (why: string, more?: { cause: unknown }): Outcome => ({
      error: this.#lost(lock, why, { result, ...more }),
    });
    if (!lock.held) return lost(lock.loss ?? `The lock ${quote(key)} was released before its result was stored.`);

    const giveOut = this.#group.asking();
    const release = lock.isSoleHolder(key);
    const send = ({ results }: Backend) => results!.store(keyLock.ticket, stored, keep, release);
    const store = (until: number) => strategy.insist('release', key, send, () => performance.now() < until);
    const storing = release ? keyLock.releaseWith(store) : store(performance.now() + ttl);
    if (release) void lock.release();
    try {
      const answer = await storing;
      if (answer === 'lost')
        return lost(`The lock ${quote(key)} was lost. The server no longer had it when its result was to be stored.`);
      if (answer === 'stored') giveOut(stored);
      return error && answer === 'stored' ? { error } : { result };
    } catch (cause) {
      return lost(`The server did not confirm the result of ${quote(key)}.`, { cause });
    }
  }

  #lost(lock: CallLock, why: string, outcome: { result?: unknown; cause?: unknown }): Error {
    const message = `${why} The work may have happened, and the next call for this key may run it again.`;
    return new LockLostError(message, { ...outcome, ...lock.call });
  }
}
