import { backOff } from '../server/back-off.js';
import { BackendUnavailableError } from '../errors.js';
import { detached } from '../lock/call-chain.js';
import type { ConnectedStrategy } from '../server/connected-strategy.js';
import type { LockSettings } from '../lock/lock.options.js';
import type { Locker } from '../lock/locker.js';
import type { Wait } from '../lock/wait.js';

/** Why a turn came to nothing: the key was taken, its grant was lost before the handler began, or the server failed. */
export type Setback = 'busy' | 'lapsed' | BackendUnavailableError;

/** A caller's turn to take the key's lock and, if there is still no result, to run its handler. */
export interface Turn {
  /** Whether to wait in the key's queue, rather than try once. */
  readonly queue: boolean;
  end(outcome?: Setback): void;
}

/** One call of `once`. Its `wait` wakes it when it gets a result or a turn, and ends it when its time is up. */
export interface Caller {
  wait: Wait;
  stored?: string;
  turn?: Turn;
}

/** After the key has so often come free with no result, a caller queues for it, so that others can't keep taking it first. */
const MAX_MISSES = 3;

const groups = new WeakMap<ConnectedStrategy, Map<string, CallerGroup>>();

/**
 * The callers of one key in this process, who share their requests. The group reads the result, and if there is none, it gives
 * the first caller a turn. If the key is taken, it waits for a shared lock, which all processes get at the same moment.
 *
 * A caller only gets the answer to a request that was sent after it came. An earlier answer may be out of date.
 */
export class CallerGroup {
  /** Each with its number, in the order that they came. */
  readonly #callers = new Map<Caller, number>();
  #lastNumber = 0;
  /** Those who don't know yet whether the key is taken. */
  readonly #asking = new Set<Caller>();
  /** Set while the key is known to be taken. A caller that won't wait relies on that only if it is `'certain'`. */
  #taken: 'certain' | 'when last asked' | undefined;
  #sharedLock: AbortController | undefined;
  #sharedLockFailure: BackendUnavailableError | undefined;
  #misses: number;
  #rechecks = 0;
  #failures = 0;
  #wake: (() => void) | undefined;

  private constructor(
    private readonly locker: Locker,
    private readonly key: string,
    private readonly settings: LockSettings,
    /** Where other callers find it. A caller that already holds the key has a group of its own. */
    private readonly home?: Map<string, CallerGroup>,
  ) {
    this.#misses = home && settings.strategy.definition.offers.includes('shared') ? 0 : MAX_MISSES;
    home?.set(key, this);
    detached(() => queueMicrotask(() => void this.#serve()));
  }

  static join(caller: Caller, locker: Locker, key: string, settings: LockSettings): CallerGroup {
    const { strategy } = settings;
    if (!groups.has(strategy)) groups.set(strategy, new Map());
    const home = locker.holds(key, settings) ? undefined : groups.get(strategy)!;
    const group = home?.get(key) ?? new CallerGroup(locker, key, settings, home);
    group.#callers.set(caller, ++group.#lastNumber);
    group.watch(caller);
    return group;
  }

  /** Starts a caller's wait, also after a turn that came to nothing. */
  watch(caller: Caller): void {
    caller.wait.asking(this.key, performance.now());
    if (this.#taken === 'certain' || (this.#taken && caller.wait.queues)) return caller.wait.busy();
    this.#asking.add(caller);
    this.#wake?.();
  }

  leave(caller: Caller): void {
    this.#asking.delete(caller);
    if (!this.#callers.delete(caller) || this.#callers.size > 0) return;
    this.home?.delete(this.key);
    this.#sharedLock?.abort();
    this.#wake?.();
  }

  /** Asks the server for the result, and gives it out. False if there is none. */
  async read(): Promise<boolean> {
    const { key } = this;
    const upTo = this.#lastNumber;
    const stored = await this.settings.strategy.ask('new', key, (backend) => backend.readResult!(key));
    if (stored !== undefined) this.#giveOut(stored, upTo);
    // The server has answered, so it gets its full time for the next step.
    else if (this.#failures === 0) for (const { wait } of this.#asking) wait.asking(key, performance.now());
    return stored !== undefined;
  }

  /** The caller whose turn it is begins its handler. */
  running(): void {
    this.#tellTaken('certain');
  }

  /** Gives out the result of that handler, once `store` has resolved to true. */
  async publish(stored: string, store: () => Promise<boolean>): Promise<boolean> {
    const upTo = this.#lastNumber;
    this.#taken = undefined;
    if (!(await store())) return false;
    this.#giveOut(stored, upTo);
    return true;
  }

  async #serve(): Promise<void> {
    while (this.#callers.size > 0) {
      try {
        await this.#advance();
        this.#failures = 0;
      } catch (error) {
        this.#tellFailure(error);
        await this.#pause(backOff(++this.#failures, 20, 500));
      }
    }
  }

  async #advance(): Promise<void> {
    const failure = this.#sharedLockFailure;
    this.#sharedLockFailure = undefined;
    if (failure) throw failure;
    const upTo = this.#lastNumber;
    if (await this.read()) return;
    if (!this.#sharedLock) {
      if (!(await this.#giveTurn(false)) || this.#callers.size === 0) return;
      if (this.#misses >= MAX_MISSES) {
        this.#tellTaken('certain');
        return void (await this.#giveTurn(true));
      }
      this.#awaitRelease();
    }
    this.#tellTaken('when last asked', upTo);
    // A runner may die after it has stored its result, and then the key stays taken for its ttl.
    if (this.#asking.size === 0) await this.#pause(backOff(++this.#rechecks, 1000, 4000));
  }

  /** Resolves, when the turn is over, to whether the key was taken. */
  async #giveTurn(queue: boolean): Promise<boolean> {
    const [caller] = this.#callers.keys();
    if (!caller) return false;
    const outcome = await new Promise((end: Turn['end']) => {
      caller.turn = { queue, end };
      caller.wait.changed();
    });
    this.#taken = undefined;
    if (outcome instanceof BackendUnavailableError) throw outcome;
    return outcome === 'busy';
  }

  #awaitRelease(): void {
    const { signal } = (this.#sharedLock = new AbortController());
    const shared = { kind: 'shared', wait: Infinity, onOutage: 'throw', awaitRelease: false, signal } as const;
    const settled = (error?: unknown): void => {
      if (error instanceof BackendUnavailableError) this.#sharedLockFailure = error;
      else this.#misses++;
      this.#sharedLock = this.#taken = undefined;
      this.#wake?.();
    };
    this.locker.run(this.key, { ...this.settings, ...shared, askedAt: undefined }, () => {}).then(settled, settled);
  }

  #giveOut(stored: string, upTo: number): void {
    this.#taken = undefined;
    for (const [caller, number] of this.#callers) {
      if (number > upTo) break;
      caller.stored = stored;
      caller.wait.changed();
      this.leave(caller);
    }
  }

  #tellTaken(how: 'certain' | 'when last asked', upTo = Infinity): void {
    this.#taken = how;
    for (const caller of this.#asking) {
      if (this.#callers.get(caller)! > upTo && !caller.wait.queues) continue;
      this.#asking.delete(caller);
      caller.wait.busy();
    }
  }

  #tellFailure(error: unknown): void {
    this.#taken = undefined;
    for (const caller of this.#callers.keys()) {
      this.#asking.add(caller);
      if (error instanceof BackendUnavailableError) caller.wait.failed(error, this.settings.strategy.outageSince);
      else caller.wait.cancel(() => error);
    }
  }

  /** Ends early at any news: a release, a caller that needs an answer, or the last one's leaving. */
  async #pause(ms: number): Promise<void> {
    if (this.#callers.size === 0) return;
    const { alarms } = this.settings.strategy;
    await new Promise<void>((resolve) => {
      const alarm = alarms.after(ms, resolve);
      this.#wake = () => resolve(alarms.clear(alarm));
    });
    this.#wake = undefined;
  }
}
