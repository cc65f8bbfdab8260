import { backOff } from './server/back-off.js';
import { LockLostError } from './errors.js';
import { detached } from './lock/call-chain.js';
import type { CallLock, Lock } from './lock/lock.js';
import type { LockSettings } from './lock/lock.options.js';
import type { Locker } from './lock/locker.js';

const FIRST_PAUSE = 250;
const LONGEST_PAUSE = 30_000;

/**
 * One instance's `@WhileLeader` method. It queues for the lock and calls the method. Its term lasts until the lock is
 * lost or released, the method throws, or the candidate withdraws. After a loss or an error it queues again.
 */
export class Candidate {
  readonly #withdrawal = new AbortController();
  #term: CallLock | undefined;
  /** The terms in a row that have ended early. */
  #failures = 0;
  #timer: NodeJS.Timeout | undefined;

  constructor(
    private readonly locker: Locker,
    private readonly keys: readonly string[],
    private readonly settings: LockSettings,
    private readonly lead: (lock: Lock) => unknown,
    private readonly onError: (error: unknown) => void,
  ) {}

  stand(): void {
    const { signal } = this.#withdrawal;
    if (signal.aborted || this.locker.state !== 'open') return;
    // The module's defaults for wait, maxHold and onOutage are meant for calls that end.
    const settings = { ...this.settings, wait: Infinity, maxHold: Infinity, onOutage: 'wait' as const, signal };
    detached(() => this.locker.run(this.keys, { ...settings, label: 'leader' }, (lock) => this.#serve(lock))).catch(
      (error: unknown) => this.#standAgain(error),
    );
  }

  /** Leaves the queue, or ends the term. The lock stays held until the method has settled, so that two never lead at once. */
  withdraw(reason: Error): void {
    clearTimeout(this.#timer);
    this.#withdrawal.abort(reason);
    detached(() => this.#term?.interrupt(reason));
  }

  async #serve(lock: CallLock): Promise<void> {
    const begunAt = performance.now();
    this.#term = lock;
    const { signal } = lock;
    const aborted = new Promise((resolve) => signal.addEventListener('abort', resolve, { once: true }));
    const release = lock.release.bind(lock);
    // The signal aborts first, so that what the method started has been told to stop before another instance can lead.
    lock.release = () => {
      if (!signal.aborted) this.withdraw(new LockLostError('This instance has resigned as the leader.', lock.call));
      return release();
    };
    try {
      if (this.#withdrawal.signal.aborted) return; // It withdrew while the grant was on its way.
      await this.lead(lock);
      if (!signal.aborted) await aborted;
    } catch (cause) {
      detached(() => lock.interrupt(new LockLostError("The leader's method failed.", { cause, ...lock.call })));
      throw cause;
    } finally {
      this.#term = undefined;
      if (performance.now() - begunAt >= LONGEST_PAUSE) this.#failures = 0;
    }
  }

  #standAgain(error: unknown): void {
    if (!this.#withdrawal.signal.aborted)
      this.#timer = setTimeout(() => this.stand(), backOff(++this.#failures, FIRST_PAUSE, LONGEST_PAUSE));
    try {
      if (!this.#isExpected(error)) this.onError(error instanceof LockLostError ? error.cause : error);
    } catch {
      // A logger that throws has nowhere to report it, and must not end the process.
    }
  }

  /** A loss has been logged already, and it is no fault to end with the signal's reason, or with Node's wrapper of it. */
  #isExpected(error: unknown): boolean {
    if (error instanceof LockLostError) return !('cause' in error) || this.#isExpected(error.cause);
    const { aborted, reason } = this.#withdrawal.signal;
    const { name, cause } = (error ?? {}) as Partial<Error>;
    return (
      (aborted && (error === reason || name === 'AbortError')) ||
      (name === 'AbortError' && cause instanceof LockLostError)
    );
  }
}
