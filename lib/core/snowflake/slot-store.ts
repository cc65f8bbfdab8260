import { backOff } from '../server/back-off.js';
import { BackendUnavailableError, ShuttingDownError } from '../errors.js';
import type { Backend } from '../strategy.js';
import type { Clock } from './clock.js';
import { decode, encode, type SlotRecord } from './slot-record.js';

export type SlotBackend = Pick<Backend, 'updateSlot'>;

/** Gets what is stored and the server's clock, and says what to store and what to answer. */
type Step<Read, Written, T> = (stored: Read | undefined, now: number) => { write?: Written; answer: T };

/** Its record is `undefined` if it is unreadable. */
export type SlotStep<T> = Step<SlotRecord, SlotRecord, T>;

export interface SlotStoreOptions {
  /** How long one attempt may take, and all the attempts at one step. Pauses of this process don't count. */
  readonly attemptTimeout: number;
  readonly timeout: number;
  /** Whether waiting keeps the process alive. */
  readonly keepAlive: boolean;
  readonly onFailure?: (error: unknown) => void;
}

/** The milliseconds that the server has left to answer a step. */
interface Allowance {
  left: number;
}

/** A wait for the server is counted in slices, so that a pause of this process uses up one at most. */
const SLICE = 100;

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
  update<T>(slot: number, step: SlotStep<T>): Promise<T> {
    return this.updateText(slot, (stored, now) => {
      const { write, answer } = step(decode(stored), now);
      return { write: write && encode(write), answer };
    });
  }

  /** The same for a record of another form. */
  async updateText<T>(slot: number, step: Step<string, string, T>): Promise<T> {
    const allowance = { left: this.options.timeout };
    for (let failures = 1; ; failures++) {
      const delay = Math.round(backOff(failures, 100, 400));
      try {
        return await this.#attempt(slot, step, allowance);
      } catch (error) {
        if (this.#closed || allowance.left <= delay) throw error;
        this.options.onFailure?.(error);
      }
      await this.pause(delay);
      allowance.left -= delay;
    }
  }

  /** Resolves after `ms`, or when `early` does. */
  async pause(ms: number, early = new Promise<void>(() => {})): Promise<void> {
    await this.#within(ms, early);
  }

  /** Rejects every wait, now and later, and clears its timer. */
  close(): void {
    this.#closed = new ShuttingDownError('The worker slot is no longer in use.');
    for (const reject of this.#waits) reject(this.#closed);
  }

  async #attempt<T>(slot: number, step: Step<string, string, T>, allowance: Allowance): Promise<T> {
    if (this.#closed) throw this.#closed;
    let outcome: ReturnType<typeof step> | undefined;
    let abandoned = false;
    const change = (stored: string | undefined, now: number): string | undefined => {
      // A request that comes back to life must not undo what was done since, such as handing the slot back.
      if (abandoned || this.#closed) return undefined;
      outcome = step(stored, Math.floor(now));
      return outcome.write;
    };
    try {
      if ((await this.#answered(this.backend.updateSlot(slot, change), allowance)) && outcome) return outcome.answer;
      throw new BackendUnavailableError('The server did not answer a request for a worker slot in time.');
    } finally {
      abandoned = true;
    }
  }

  /** Resolves to whether the server answered in time. */
  async #answered(request: Promise<void>, allowance: Allowance): Promise<boolean> {
    let late = false;
    for (let left = Math.min(this.options.attemptTimeout, allowance.left); left > 0;) {
      const [slice, began] = [Math.min(left, SLICE), this.clock.elapsed()];
      try {
        if (await this.#within(slice, request)) return true;
      } finally {
        const took = this.clock.elapsed() - began;
        late = took > slice + SLICE / 2;
        left -= slice;
        allowance.left -= late ? slice : took;
      }
    }
    // After a pause Node runs timers before it reads sockets, so the answer may be lying there.
    return late && this.#within(SLICE, request);
  }

  /** Resolves to whether the work was done within `ms`. */
  async #within(ms: number, work: Promise<void>): Promise<boolean> {
    if (this.#closed) throw this.#closed;
    let cleanUp!: () => void;
    try {
      return await new Promise<boolean>((resolve, reject) => {
        const cancel = this.clock.after(Math.max(ms, 1), () => resolve(false), this.options.keepAlive);
        this.#waits.add(reject);
        cleanUp = () => (cancel(), this.#waits.delete(reject));
        work.then(() => resolve(true), reject);
      });
    } finally {
      cleanUp();
    }
  }
}
