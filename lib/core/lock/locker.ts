import { LockLostError, ShuttingDownError } from '../errors.js';
import { LinkedQueue } from '../linked-queue.js';
import type { Alarms } from '../server/alarms.js';
import type { ConnectedStrategy } from '../server/connected-strategy.js';
import { Acquisition } from './acquisition.js';
import { currentFrame, nearest, within, type Frame } from './call-chain.js';
import { callChannel, type CallTracer, type TracedCall } from './call-tracing.js';
import type { KeyLock, KeyLockRegistry } from './key-lock.js';
import { checkKeys, quote } from './keys.js';
import { holdWhileConsumed } from './lazy-results/lazy-result.js';
import { entryHeldBy, LockKeeper } from './lock-keeper.js';
import { CallLock } from './lock.js';
import { areSame, lockSettings, type CheckedOptions, type LockSettings, type RequestSender } from './lock.options.js';
import {
  mayBePostponed,
  noteAcquired,
  postponedUntil,
  refuseIfJoined,
  transactionLeft,
  unattended,
} from './nesting.js';
import { RELEASE_TIMEOUT } from './release.js';
import { MAX_WAITERS, tooManyWaiters, Wait } from './wait.js';

type Handler = (lock: CallLock) => unknown;

/** How often a shutdown checks whether the calls that it waits for have ended. */
const SHUTDOWN_POLL = 10;

const shuttingDown = (): Error =>
  new ShuttingDownError('The application is closing and takes no more locks. Try another instance.');

/** A query builder runs only once it is resolved, so that too has to happen within the lock's frame. */
const start = (handler: Handler, lock: CallLock, tracer: CallTracer | undefined): Promise<unknown> =>
  tracer ? tracer.within(() => start(handler, lock, undefined)) : within(lock, () => Promise.resolve(handler(lock)));

/** Runs one application's locked calls, from the queue to the release, and sees them out at shutdown. */
export class Locker {
  state: 'open' | 'draining' | 'closed' = 'open';
  readonly #waits = new LinkedQueue<Wait>();
  readonly #keyLocks = new LinkedQueue<KeyLock>();
  readonly #registry: KeyLockRegistry = {
    join: (keyLock) => this.#keyLocks.join(keyLock),
    leave: (item) => {
      this.#keyLocks.leave(item);
      if (this.#keyLocks.size === 0) this.#wakeShutdown?.();
    },
  };
  #lastSettings: LockSettings | undefined;
  #wakeShutdown: (() => void) | undefined;
  /** When each of the events and calls that nobody awaits began, while it waits or runs. */
  readonly #unattended = new LinkedQueue<number>();
  /** The methods that have been reported for leaving a nested call behind. */
  readonly #reported = new Set<string>();

  constructor(
    readonly strategies: ReadonlyMap<string, ConnectedStrategy>,
    private readonly defaults: CheckedOptions,
    readonly alarms: Alarms,
    /** The layer that serves `callsPerTurn`. */
    private readonly inTurns: (strategy: ConnectedStrategy, size: number) => RequestSender,
    readonly namespace?: string,
  ) {
    alarms.onResume = () => this.#keyLocks.toArray().forEach((keyLock) => keyLock.isHeld(performance.now()));
  }

  /** The calls of a burst mostly have the same options, and then share one object while they wait. */
  settings(options: CheckedOptions): LockSettings {
    if (this.#lastSettings && areSame(this.#lastSettings.own, options)) return this.#lastSettings;
    const settings = lockSettings(options, this.defaults, this.strategies);
    const { strategy, callsPerTurn } = settings;
    return (this.#lastSettings =
      callsPerTurn > 1 ? { ...settings, sender: this.inTurns(strategy, callsPerTurn) } : settings);
  }

  /** The lock of the innermost handler that is running. */
  current(frame: Frame | undefined = currentFrame()): CallLock | undefined {
    for (; frame; frame = frame.outer) if (frame instanceof CallLock && frame.runsOn(this.strategies)) return frame;
    return undefined;
  }

  /** Whether a call for `key` that is made here would re-enter it. */
  holds(key: string, settings: LockSettings): boolean {
    return entryHeldBy(currentFrame(), settings, key) !== undefined;
  }

  /** Runs `handler` under the lock or, without one, resolves to the lock. A skipped call resolves to `undefined`. */
  run(key: unknown, settings: LockSettings, handler?: Handler): Promise<unknown> {
    try {
      const keys = checkKeys(key);
      if (callChannel.hasSubscribers) return this.#runTraced(keys, settings, handler);
      if (!currentFrame()) return this.#schedule(keys, settings, handler);
      return this.begin(keys, settings, () => this.#schedule(keys, settings, handler));
    } catch (error) {
      return Promise.reject(error);
    }
  }

  /** Begins a `call` for `keys`: at once, unless it would run beside a handler or a transaction that doesn't await it. */
  begin<T>(keys: readonly string[], settings: LockSettings, call: () => Promise<T>): Promise<T> {
    const frame = currentFrame();
    return mayBePostponed(frame) ? this.#postpone(keys, settings, frame, call) : this.#count(frame, call);
  }

  /** Lets a call wait. Until `end()` it counts against the limit on waiters, and a shutdown cancels it. */
  admit(keys: readonly string[], settings: LockSettings): Wait {
    const frame = currentFrame();
    const nested = frame !== undefined && this.current(frame) !== undefined;
    if (!this.#serves(frame)) throw shuttingDown();
    const full = this.#waits.size >= MAX_WAITERS;
    // The waiters may be waiting for a lock that this call's caller holds. So a nested call may still take a free key.
    if (full && !nested && !LockKeeper.of(frame)?.firstGrant.passed) throw tooManyWaiters({ keys, nested });
    return new Wait(keys, nested, settings, frame, full, this.#waits);
  }

  /**
   * Waits up to `timeout` ms for the calls that are under way now, and for events, while it goes on serving new calls. A lock
   * that was acquired before `since` is held for the application's whole life, so it is not waited for.
   */
  async letHoldersFinish(since: number, timeout: number): Promise<void> {
    const deadline = performance.now() + timeout;
    // The second round is for the events that the first one's calls emit. Waiting for all that come would never end.
    for (let round = 0; round < 2; round++) {
      const now = performance.now();
      const isAtWork = ({ askedAt, begun, inHandler }: KeyLock): boolean =>
        begun && askedAt <= now && (inHandler || askedAt >= since);
      await this.#until(
        () => !(this.#unattended.first! <= now) && !this.#keyLocks.toArray().some(isAtWork),
        deadline - now,
      );
    }
  }

  /** Rejects the waiters, and gives the holders and events `timeout` ms to finish. Handlers may still take further locks. */
  async close(timeout: number): Promise<void> {
    this.state = 'draining';
    this.#rejectWaiters();
    await this.#until(() => this.#unattended.size + this.#keyLocks.size === 0, timeout);
    this.state = 'closed';
    this.#rejectWaiters();
    for (const keyLock of this.#keyLocks.toArray()) keyLock.abandon();
    await this.#until(() => this.#keyLocks.size === 0, RELEASE_TIMEOUT);
  }

  async #postpone<T>(
    keys: readonly string[],
    settings: LockSettings,
    frame: Frame | undefined,
    call: () => Promise<T>,
  ) {
    const left = transactionLeft(frame);
    const wait = this.admit(keys, settings);
    const counted = this.#unattended.join(performance.now());
    try {
      // If the caller awaits this call, that shows only a microtask later. We wait for it before we decide.
      await undefined;
      await undefined;
      const wanted = settings.reentrant ? keys : [];
      for (let until; !wait.over && (until = postponedUntil(frame, settings.strategy, wanted));)
        await wait.newsOr(until);
      wait.throwIfOver();
    } finally {
      wait.end();
      this.#unattended.leave(counted);
    }
    const proceed = (): Promise<T> => within(frame, () => this.#count(frame, call));
    const keeper = left((error) => {
      settings.strategy.logger.warn(
        `A call for ${quote(keys[0])} did not run: nothing awaited it, and the transaction that made it was rolled back.`,
      );
      throw error;
    });
    if (!keeper) return proceed();
    refuseIfJoined(frame, keys[0]!);
    return keeper.runOutside(proceed);
  }

  #count<T>(frame: Frame | undefined, call: () => Promise<T>): Promise<T> {
    if (!unattended(frame)) return call();
    const running = call();
    const counted = this.#unattended.join(performance.now());
    return running.finally(() => {
      this.#unattended.leave(counted);
      if (this.#unattended.size === 0) this.#wakeShutdown?.();
    });
  }

  /** While the server has too much to answer, a new call waits in the scheduler, and only its `Wait` takes memory. */
  #schedule(keys: readonly string[], settings: LockSettings, handler?: Handler, tracer?: CallTracer): Promise<unknown> {
    const wait = this.admit(keys, settings);
    const { scheduler } = settings.strategy;
    const isNew = !wait.nested && !settings.underWay && !wait.keeper?.firstGrant.passed;
    if (!isNew || scheduler.room('new') > 0) return this.#run(wait, handler, tracer);
    return wait.holdBack().then(this.#run.bind(this, wait, handler, tracer));
  }

  async #run(wait: Wait, handler: Handler | undefined, tracer: CallTracer | undefined): Promise<unknown> {
    const { settings, frame, keeper } = wait;
    let lock: CallLock | undefined;
    const acquisition = new Acquisition(wait, this.#registry);
    try {
      wait.givePermitBack();
      while (!(lock = acquisition.advance(handler !== undefined, tracer))) await wait.news();
    } catch (error) {
      acquisition.giveUp();
      if (settings.skip && wait.timedOut) return undefined;
      throw error;
    } finally {
      wait.end();
    }
    if (frame) nearest(frame, (each) => each.granted)?.granted!();
    tracer?.granted();
    if (!handler) return (noteAcquired(frame, lock), lock);

    let outcome: { result: unknown } | { cause: unknown };
    try {
      const result = await (keeper?.ending.passed
        ? keeper.runOutside(start.bind(undefined, handler, lock, tracer))
        : start(handler, lock, tracer));
      const lazy = holdWhileConsumed(result, lock, settings, frame);
      if (lazy) return lazy;
      outcome = { result };
    } catch (cause) {
      outcome = { cause };
    }
    if (lock.hasNestedCalls && 'result' in outcome) this.#reportStray(lock, settings, handler);
    await lock.finish();
    if (lock.loss !== undefined) {
      keeper?.noteLoss(lock.loss, lock.keys);
      const message = `${lock.loss} The work may have happened: check before repeating it.`;
      throw new LockLostError(message, { ...outcome, ...lock.call });
    }
    if ('cause' in outcome) throw outcome.cause;
    return outcome.result;
  }

  async #runTraced(keys: readonly string[], settings: LockSettings, handler?: Handler): Promise<unknown> {
    const { label, kind, strategy } = settings;
    const call: TracedCall = { keys, label, kind, strategy: strategy.name, system: strategy.definition.name };
    callChannel.publish(call);
    const { tracer } = call;
    let ran = false;
    const noted: Handler | undefined = handler && ((lock) => ((ran = true), handler(lock)));
    try {
      const result = await this.begin(keys, settings, () => this.#schedule(keys, settings, noted, tracer));
      tracer?.settled(ran || result ? 'ok' : 'skipped');
      return result;
    } catch (error) {
      tracer?.settled({ error });
      throw error;
    }
  }

  /** An async helper awaits its own calls, so they re-enter, even if the handler doesn't await the helper. */
  #reportStray({ keys }: CallLock, { method, label, strategy }: LockSettings, handler: Handler): void {
    const name = method ?? label ?? String(handler);
    if (this.#reported.has(name)) return;
    this.#reported.add(name);
    strategy.logger.warn(
      `${method ?? 'A handler'} has ended while a nested call on its lock ${quote(keys[0])} was still running, so the two ` +
        'ran side by side. Await that work, or start it with locks.detach(() => ...), which makes it queue.',
    );
  }

  #serves(frame: Frame | undefined): boolean {
    if (this.state !== 'draining') return this.state === 'open';
    return (
      frame !== undefined &&
      Boolean(this.current(frame) ?? unattended(frame) ?? LockKeeper.of(frame)?.firstGrant.passed)
    );
  }

  #rejectWaiters(): void {
    for (const wait of this.#waits.toArray()) if (!this.#serves(wait.frame)) wait.cancel(shuttingDown);
  }

  async #until(done: () => boolean, timeout: number): Promise<void> {
    const deadline = performance.now() + timeout;
    for (let left = timeout; !done() && left > 0; left = deadline - performance.now()) {
      await new Promise<void>((resolve) => {
        const alarm = this.alarms.after(Math.min(left, SHUTDOWN_POLL), resolve);
        this.#wakeShutdown = () => resolve(this.alarms.clear(alarm));
      });
    }
  }
}
