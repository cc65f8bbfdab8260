import { BackendUnavailableError, ShuttingDownError } from '../errors.js';
import { backOff } from '../server/back-off.js';
import type { ConnectedStrategy } from '../server/connected-strategy.js';
import { RecoveringError } from '../server/recovery.js';
import type { RecordChange } from '../strategy.js';
import type { Clock } from './clock.js';
import { decode, encode, type SlotRecord } from './slot-record.js';
import type { SlotPool } from './snowflake.options.js';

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
type Step<Stored, T> = (stored: Stored | undefined, now: number) => { write?: Stored; answer: T };

/** A slot's record, which is missing if it is unreadable, and the server's clock at that moment. */
export interface SlotReading {
  readonly slot: number;
  readonly record: SlotRecord | undefined;
  readonly now: number;
}

/** How often an instance looks at a slot while it waits for the holder to renew it or not. */
export const POLL_INTERVAL = 100;
const READS_AT_ONCE = 64;

/** Runs steps on slot records, with bounded waits. A step that failed may have been applied, so each is repeatable. */
export class SlotStore {
  /** Whether a pause keeps the process alive. */
  keepAlive = true;
  /** Hears of each failed attempt that will be repeated. */
  onFailure: ((error: unknown) => void) | undefined;
  /** Rejects each wait that is under way. */
  readonly #waits = new Set<(error: Error) => void>();
  #closed: Error | undefined;

  /** One attempt at a step may take `attemptTimeout` ms, and all its attempts together `timeout` ms. */
  constructor(
    private readonly server: SlotServer,
    private readonly clock: Clock,
    private readonly attemptTimeout: number,
    private readonly timeout: number,
  ) {}

  get closed(): boolean {
    return this.#closed !== undefined;
  }

  read(slot: number): Promise<SlotReading> {
    return this.update(slot, (record, now) => ({ answer: { slot, record, now } }));
  }

  /** Reads each slot once, in a random order: one alone, as it is usually free, then many at once. */
  async *scan({ first, count }: SlotPool): AsyncIterable<SlotReading> {
    // An odd stride reaches every remainder of a power of two, so the slots need not be listed.
    const stride = Math.floor((Math.random() * Math.min(count, 2 ** 20)) / 2) * 2 + 1;
    let offset = Math.floor(Math.random() * count);
    for (let left = count, size = 1; left > 0; left -= size, size = Math.min(left, READS_AT_ONCE)) {
      const slots = Array.from({ length: size }, () => first + (offset = (offset + stride) % count));
      yield* await Promise.all(slots.map((slot) => this.read(slot)));
    }
  }

  /** The step gets `undefined` for a record that is unreadable. */
  update<T>(slot: number, step: Step<SlotRecord, T>): Promise<T> {
    return this.updateText(slot, (stored, now) => {
      const { write, answer } = step(decode(stored), now);
      return { write: write && encode(write), answer };
    });
  }

  /** Repeats a step until the server answers it, or the timeout has passed. */
  async updateText<T>(slot: number, step: Step<string, T>): Promise<T> {
    let left = this.timeout;
    let earlier: unknown;
    for (let failures = 1; ; failures++) {
      const delay = Math.round(backOff(failures, 100, 400));
      const limit = Math.min(this.attemptTimeout, left);
      const began = this.clock.elapsed();
      try {
        return await this.#attempt(slot, step, limit);
      } catch (error) {
        if (this.#closed) throw error;
        // The server is healthy, and the strategy has already paused.
        if (error instanceof RecoveringError) continue;
        const took = Math.min(this.clock.elapsed() - began, limit);
        left -= took + delay;
        // The last attempt gets only the time that is left. If that ran out, the failure before it says more.
        if (left <= 0) throw took === limit ? (earlier ?? error) : error;
        earlier = error;
        this.onFailure?.(error);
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
          cancel = this.clock.after(ms, resolve, this.keepAlive);
          void early?.then(resolve);
        }),
    ).finally(() => cancel?.());
  }

  /** Rejects every wait, now and later, and clears its timer. */
  close(): void {
    this.#closed = new ShuttingDownError('The worker slot is no longer in use.');
    for (const reject of this.#waits) reject(this.#closed);
  }

  async #attempt<T>(slot: number, step: Step<string, T>, timeout: number): Promise<T> {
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
