import { backOff } from '../server/back-off.js';
import { BackendUnavailableError, ShuttingDownError } from '../errors.js';
import type { ConnectedStrategy } from '../server/connected-strategy.js';
import { RecoveringError } from '../server/recovery.js';
import type { RecordChange } from '../strategy.js';
import type { Clock } from './clock.js';
import { decode, encode, type SlotRecord } from './slot-record.js';

export interface SlotServer {
  /** As `Backend.updateSlot`, but it rejects if no answer has come within `timeout` ms, not counting our own pauses. */
  updateSlot(slot: number, change: RecordChange, timeout: number): Promise<void>;
}

/** A strategy's worker slots. Their requests go ahead of those of calls that are waiting for a lock. */
export function slotsOf(strategy: ConnectedStrategy): SlotServer {
  return {
    updateSlot: (slot, change, timeout) =>
      strategy.ask('holder', `slot ${slot}`, (backend) => backend.updateSlot(slot, change), timeout),
  };
}

/** Gets what is stored and the server's clock, and says what to store and what to answer. */
type Step<Read, Written, T> = (stored: Read | undefined, now: number) => { write?: Written; answer: T };

/** It gets `undefined` for a record that is unreadable. */
type SlotStep<T> = Step<SlotRecord, SlotRecord, T>;

export interface SlotStoreOptions {
  /** How long one attempt may take, and all the attempts at one step. */
  readonly attemptTimeout: number;
  readonly timeout: number;
  /** Whether waiting keeps the process alive. */
  readonly keepAlive: boolean;
  readonly onFailure?: (error: unknown) => void;
}

/** Runs steps on slot records, with bounded waits. A step that failed may have been applied, so each is repeatable. */
export class SlotStore {
  /** Rejects each wait that is under way. */
  readonly #waits = new Set<(error: Error) => void>();
  #closed: Error | undefined;

  constructor(
    private readonly server: SlotServer,
    private readonly clock: Clock,
    private readonly options: SlotStoreOptions,
  ) {}

  get closed(): boolean {
    return this.#closed !== undefined;
  }

  /** Repeats a step until the server answers it, or the timeout has passed. */
  update<T>(slot: number, step: SlotStep<T>): Promise<T> {
    return this.updateText(slot, (stored, now) => {
      const { write, answer } = step(decode(stored), now);
      return { write: write && encode(write), answer };
    });
  }

  /** The same for a record of another form. */
  async updateText<T>(slot: number, step: Step<string, string, T>): Promise<T> {
    let left = this.options.timeout;
    for (let failures = 1; ; failures++) {
      const delay = Math.round(backOff(failures, 100, 400));
      const [limit, began] = [Math.min(this.options.attemptTimeout, left), this.clock.elapsed()];
      try {
        return await this.#attempt(slot, step, limit);
      } catch (error) {
        // The server is healthy, and the strategy has already paused.
        if (error instanceof RecoveringError && !this.#closed) continue;
        left -= Math.min(this.clock.elapsed() - began, limit) + delay;
        if (this.#closed || left <= 0) throw error;
        this.options.onFailure?.(error);
      }
      await this.pause(delay);
    }
  }

  /** Resolves after `ms`, or when `early` does. */
  async pause(ms: number, early?: Promise<void>): Promise<void> {
    let cancel: (() => void) | undefined;
    await this.#unlessClosed(
      () =>
        new Promise((resolve) => {
          cancel = this.clock.after(ms, resolve, this.options.keepAlive);
          void early?.then(resolve);
        }),
    ).finally(() => cancel?.());
  }

  /** Rejects every wait, now and later, and clears its timer. */
  close(): void {
    this.#closed = new ShuttingDownError('The worker slot is no longer in use.');
    for (const reject of this.#waits) reject(this.#closed);
  }

  async #attempt<T>(slot: number, step: Step<string, string, T>, timeout: number): Promise<T> {
    let outcome: ReturnType<typeof step> | undefined;
    let abandoned = false;
    const change: RecordChange = (stored, now) => {
      // A request that comes back to life must not undo what was done since, such as handing the slot back.
      if (abandoned || this.#closed) return undefined;
      outcome = step(stored, Math.floor(now));
      return outcome.write;
    };
    try {
      await this.#unlessClosed(() => this.server.updateSlot(slot, change, timeout));
      if (outcome) return outcome.answer;
      throw new BackendUnavailableError('The strategy did not read the worker slot that it was asked for.');
    } finally {
      abandoned = true;
    }
  }

  #unlessClosed(work: () => Promise<void>): Promise<void> {
    return new Promise((resolve, reject) => {
      if (this.#closed) throw this.#closed;
      const done = work().then(resolve, reject);
      this.#waits.add(reject);
      void done.then(() => this.#waits.delete(reject));
    });
  }
}
