import { isObservable } from 'rxjs';
import { BackendUnavailableError, LockLostError, ShuttingDownError } from '../errors.js';
import { Line } from '../line.js';
import { Acquisition } from './acquisition.js';
import type { Alarms } from './alarms.js';
import { currentFrame, within, type Frame } from './call-chain.js';
import type { Claim, ClaimRegistry } from './claim.js';
import { checkKeys } from './keys.js';
import { CallLock } from './lock.js';
import { lockSettings, type CheckedOptions, type LockSettings } from './lock.options.js';
import { lockedStream } from './locked-stream.js';
import type { Server } from './server.js';
import { Wait } from './wait.js';

const MAX_WAITERS = 100_000;

const shuttingDown = (): Error =>
  new ShuttingDownError('The application is closing and takes no more locks. Try another instance.');

/** A query builder runs only once it is resolved, so that too has to happen within the lock's frame. */
const start = (handler: (lock: CallLock) => unknown, lock: CallLock): Promise<unknown> =>
  within(lock, () => Promise.resolve(handler(lock)));

/** Runs one application's locked calls, from the queue to the release, and sees them out at shutdown. */
export class Locker {
  state: 'open' | 'draining' | 'closed' = 'open';
  readonly #waits = new Line<Wait>();
  readonly #claims = new Line<Claim>();
  #onIdle: (() => void) | undefined;
  readonly #registry: ClaimRegistry = {
    join: (claim) => this.#claims.join(claim),
    leave: (place) => {
      this.#claims.leave(place);
      if (this.#claims.size === 0) this.#onIdle?.();
    },
  };

  constructor(
    readonly servers: ReadonlyMap<string, Server>,
    private readonly defaults: CheckedOptions,
    private readonly alarms: Alarms,
  ) {}

  settings(options: CheckedOptions): LockSettings {
    return lockSettings(options, this.defaults, this.servers);
  }

  /** The lock of the innermost handler that is running. */
  current(frame: Frame | undefined = currentFrame()): CallLock | undefined {
    for (; frame; frame = frame.outer) if (frame instanceof CallLock && frame.runsOn(this.servers)) return frame;
    return undefined;
  }

  /** Runs `handler` under the lock or, without one, resolves to the lock. A skipped call resolves to `undefined`. */
  async run(key: unknown, settings: LockSettings, handler?: (lock: CallLock) => unknown): Promise<unknown> {
    const keys = checkKeys(key);
    const wait = this.#admit(settings);
    const place = this.#waits.join(wait);
    const acquisition = new Acquisition(keys, settings, wait, this.#registry);
    let lock: CallLock | undefined;
    try {
      while (!(lock = acquisition.advance(handler !== undefined))) await wait.news();
    } catch (error) {
      acquisition.giveUp();
      if (settings.skip && wait.timedOut) return undefined;
      throw error;
    } finally {
      wait.end();
      this.#waits.leave(place);
    }
    if (!handler) return lock;

    let outcome: { result: unknown } | { cause: unknown };
    try {
      const result = await start(handler, lock);
      if (isObservable(result) && lock.held) return lockedStream(result, lock, settings);
      outcome = { result };
    } catch (cause) {
      outcome = { cause };
    }
    await lock.finish();
    if (lock.loss !== undefined)
      throw new LockLostError(`${lock.loss} The work may have happened: check before repeating it.`, outcome);
    if ('cause' in outcome) throw outcome.cause;
    return outcome.result;
  }

  /** Rejects the waiters, and gives the holders `timeout` ms to finish. Their handlers may still take further locks. */
  async close(timeout: number): Promise<void> {
    this.state = 'draining';
    this.#rejectWaiters();
    await this.#idle(timeout);
    this.state = 'closed';
    this.#rejectWaiters();
    for (const claim of this.#claims.toArray()) claim.abandon();
    await this.#idle(Infinity); // Only releases are left, and each has its own time limit.
    this.alarms.stop();
  }

  #admit(settings: LockSettings): Wait {
    const frame = currentFrame();
    if (!this.#serves(frame)) throw shuttingDown();
    if (this.#waits.size >= MAX_WAITERS) {
      throw new BackendUnavailableError(
        `${MAX_WAITERS} calls already wait for locks in this process. Shed load, or lower wait.`,
      );
    }
    return new Wait(settings, frame);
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
    if (this.#claims.size === 0) return;
    await new Promise<void>((resolve) => {
      this.#onIdle = resolve;
      this.alarms.set({ dueAt: 0, slot: -1, ring: () => resolve() }, performance.now() + timeout);
    });
  }
}
