import { LockLostError, ShuttingDownError } from '../errors.js';
import { LinkedQueue } from '../linked-queue.js';
import { Acquisition } from './acquisition.js';
import type { Alarms } from '../server/alarms.js';
import { currentFrame, within, type Frame } from './call-chain.js';
import { callChannel, type CallTracer, type TracedCall } from './call-tracing.js';
import type { ConnectedStrategy } from '../server/connected-strategy.js';
import type { KeyLock, KeyLockRegistry } from './key-lock.js';
import { checkKeys } from './keys.js';
import { holdWhileConsumed } from './lazy-results/lazy-result.js';
import { CallLock, entryHeldBy } from './lock.js';
import { lockSettings, type CheckedOptions, type LockSettings } from './lock.options.js';
import { MAX_WAITERS, tooManyWaiters } from './overload.js';
import { Wait } from './wait.js';

type Handler = (lock: CallLock) => unknown;

const shuttingDown = (): Error =>
  new ShuttingDownError('The application is closing and takes no more locks. Try another instance.');

/** A query builder runs only once it is resolved, so that too has to happen within the lock's frame. */
const start = (handler: Handler, lock: CallLock): Promise<unknown> =>
  within(lock, () => Promise.resolve(handler(lock)));

/** Runs one application's locked calls, from the queue to the release, and sees them out at shutdown. */
export class Locker {
  state: 'open' | 'draining' | 'closed' = 'open';
  readonly #waits = new LinkedQueue<Wait>();
  readonly #keyLocks = new LinkedQueue<KeyLock>();
  #onIdle: (() => void) | undefined;
  readonly #registry: KeyLockRegistry = {
    join: (keyLock) => this.#keyLocks.join(keyLock),
    leave: (item) => {
      this.#keyLocks.leave(item);
      if (this.#keyLocks.size === 0) this.#onIdle?.();
    },
  };

  constructor(
    readonly strategies: ReadonlyMap<string, ConnectedStrategy>,
    private readonly defaults: CheckedOptions,
    private readonly alarms: Alarms,
  ) {
    alarms.onResume = () => this.#keyLocks.toArray().forEach((keyLock) => keyLock.isHeld(performance.now()));
  }

  settings(options: CheckedOptions): LockSettings {
    return lockSettings(options, this.defaults, this.strategies);
  }

  /** The lock of the innermost handler that is running. */
  current(frame: Frame | undefined = currentFrame()): CallLock | undefined {
    for (; frame; frame = frame.outer) if (frame instanceof CallLock && frame.runsOn(this.strategies)) return frame;
    return undefined;
  }

  /** Whether a call for `key` that is made here would re-enter it. */
  holds(key: string, { strategy }: LockSettings): boolean {
    return entryHeldBy(currentFrame(), strategy, key) !== undefined;
  }

  /** Runs `handler` under the lock or, without one, resolves to the lock. A skipped call resolves to `undefined`. */
  run(key: unknown, settings: LockSettings, handler?: Handler): Promise<unknown> {
    return callChannel.hasSubscribers ? this.#runTraced(key, settings, handler) : this.#run(key, settings, handler);
  }

  /** Rejects the waiters, and gives the holders `timeout` ms to finish. Their handlers may still take further locks. */
  async close(timeout: number): Promise<void> {
    this.state = 'draining';
    this.#rejectWaiters();
    await this.#idle(timeout);
    this.state = 'closed';
    this.#rejectWaiters();
    for (const keyLock of this.#keyLocks.toArray()) keyLock.abandon();
    await this.#idle(Infinity); // Only releases are left, and each has its own time limit.
    this.alarms.stop();
  }

  async #run(key: unknown, settings: LockSettings, handler?: Handler, tracer?: CallTracer): Promise<unknown> {
    const wait = this.admit(checkKeys(key), settings);
    let lock: CallLock | undefined;
    const acquisition = new Acquisition(settings, wait, this.#registry);
    try {
      while (!(lock = acquisition.advance(handler !== undefined, tracer))) await wait.news();
    } catch (error) {
      acquisition.giveUp();
      if (settings.skip && wait.timedOut) return undefined;
      throw error;
    } finally {
      wait.end();
    }
    wait.frame?.granted?.();
    tracer?.granted();
    if (!handler) return lock;

    let outcome: { result: unknown } | { cause: unknown };
    try {
      const result = await (tracer ? tracer.within(start.bind(undefined, handler, lock)) : start(handler, lock));
      const lazy = holdWhileConsumed(result, lock, settings);
      if (lazy) return lazy;
      outcome = { result };
    } catch (cause) {
      outcome = { cause };
    }
    await lock.finish();
    if (lock.loss !== undefined) {
      const message = `${lock.loss} The work may have happened: check before repeating it.`;
      throw new LockLostError(message, { ...outcome, ...lock.call });
    }
    if ('cause' in outcome) throw outcome.cause;
    return outcome.result;
  }

  async #runTraced(key: unknown, settings: LockSettings, handler?: Handler): Promise<unknown> {
    const { label, kind, strategy } = settings;
    const keys = checkKeys(key);
    const call: TracedCall = { keys, label, kind, strategy: strategy.name, system: strategy.definition.name };
    callChannel.publish(call);
    const { tracer } = call;
    let ran = false;
    try {
      const result = await this.#run(keys, settings, handler && ((lock) => ((ran = true), handler(lock))), tracer);
      tracer?.settled(ran || result ? 'ok' : 'skipped');
      return result;
    } catch (error) {
      tracer?.settled({ error });
      throw error;
    }
  }

  /** Lets a call wait. Until `end()` it counts against the limit on waiters, and a shutdown cancels it. */
  admit(keys: readonly string[], settings: LockSettings): Wait {
    const frame = currentFrame();
    const nested = frame !== undefined && this.current(frame) !== undefined;
    if (!this.#serves(frame)) throw shuttingDown();
    const full = this.#waits.size >= MAX_WAITERS;
    // The waiters may well be waiting for this call's caller, so it still gets whatever it needn't wait for.
    if (full && !nested) throw tooManyWaiters({ keys, nested });
    return new Wait(keys, nested, settings, frame, full, this.#waits);
  }

  #serves(frame: Frame | undefined): boolean {
    return (
      this.state === 'open' || (this.state === 'draining' && frame !== undefined && this.current(frame) !== undefined)
    );
  }

  #rejectWaiters(): void {
    for (const wait of this.#waits.toArray()) if (!this.#serves(wait.frame)) wait.cancel(shuttingDown);
  }

  async #idle(timeout: number): Promise<void> {
    if (this.#keyLocks.size === 0) return;
    await new Promise<void>((resolve) => {
      this.#onIdle = resolve;
      this.alarms.after(timeout, resolve);
    });
  }
}
