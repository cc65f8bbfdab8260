import { BackendUnavailableError, ShuttingDownError } from '../errors.js';
import type { Backend } from '../strategies/strategy.js';
import type { Clock } from './clock.js';
import { decode, encode, type SlotRecord } from './slot-record.js';

export type SlotBackend = Pick<Backend, 'updateSlot'>;

/** Gets the record (`undefined` if unreadable) and the server's clock, and says what to store and what to answer. */
export type SlotStep<T> = (record: SlotRecord | undefined, now: number) => { write?: SlotRecord; answer: T };

export interface SlotStoreOptions {
  /** How long one attempt may take, and all the attempts at one step. */
  readonly attemptTimeout: number;
  readonly timeout: number;
  /** Whether waiting keeps the process alive. */
  readonly keepAlive: boolean;
  readonly onFailure?: (error: unknown) => void;
}

const RETRY_DELAY = 200;

/** Runs steps on slot records, with bounded waits. A step that failed may have been applied, so each is repeatable. */
export class SlotStore {
  /** Rejects each wait that is under way. */
  readonly #waits = new Set<(error: Error) => void>();
  #closed: Error | undefined;

  constructor(
    private readonly backend: SlotBackend,
    private readonly clock: Clock,
    private readonly options: SlotStoreOptions,
  ) {}

  /** Repeats a step until the server answers it, or the timeout has passed. */
  async update<T>(slot: number, step: SlotStep<T>): Promise<T> {
    const { attemptTimeout, timeout, onFailure } = this.options;
    const deadline = this.clock.elapsed() + timeout;
    for (;;) {
      try {
        return await this.#attempt(slot, step, Math.min(attemptTimeout, Math.ceil(deadline - this.clock.elapsed())));
      } catch (error) {
        if (this.#closed || deadline - this.clock.elapsed() <= RETRY_DELAY) throw error;
        onFailure?.(error);
      }
      await this.pause(RETRY_DELAY);
    }
  }

  /** Resolves after `ms`, or when `early` does. */
  async pause(ms: number, early = new Promise<void>(() => {})): Promise<void> {
    await this.#within(ms, () => early);
  }

  /** Rejects every wait, now and later, and clears its timer. */
  close(): void {
    this.#closed = new ShuttingDownError('The worker slot is no longer in use.');
    for (const reject of this.#waits) reject(this.#closed);
  }

  async #attempt<T>(slot: number, step: SlotStep<T>, timeout: number): Promise<T> {
    let outcome: ReturnType<SlotStep<T>> | undefined;
    let abandoned = false;
    const change = (stored: string | undefined, now: number): string | undefined => {
      // A request that comes back to life must not undo what was done since, such as handing the slot back.
      if (abandoned || this.#closed) return undefined;
      outcome = step(decode(stored), Math.floor(now));
      return outcome.write && encode(outcome.write);
    };
    try {
      if ((await this.#within(timeout, () => this.backend.updateSlot(slot, change))) && outcome) return outcome.answer;
      throw new BackendUnavailableError('The server did not answer a request for a worker slot in time.');
    } finally {
      abandoned = true;
    }
  }

  /** Resolves to whether the work was done within `ms`. */
  async #within(ms: number, work: () => Promise<void>): Promise<boolean> {
    if (this.#closed) throw this.#closed;
    let cleanUp!: () => void;
    try {
      return await new Promise<boolean>((resolve, reject) => {
        const cancel = this.clock.after(Math.max(ms, 1), () => resolve(false), this.options.keepAlive);
        this.#waits.add(reject);
        cleanUp = () => (cancel(), this.#waits.delete(reject));
        work().then(() => resolve(true), reject);
      });
    } finally {
      cleanUp();
    }
  }
}
