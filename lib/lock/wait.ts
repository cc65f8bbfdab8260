import { BackendUnavailableError, LockTimeoutError } from '../errors.js';
import type { Alarm } from './alarms.js';
import { detached, type Frame } from './call-chain.js';
import type { ClaimListener } from './claim.js';
import { quote } from './keys.js';
import { channels, type LockEvent } from './lock.events.js';
import type { LockSettings } from './lock.options.js';

/** How long the server gets for an answer before it counts as silent. */
const ANSWER_TIME = 1000;
/** An alarm this late means that the process was paused, so an answer may be lying unread. */
const PAUSE = 250;

// One listener for each signal, however many calls share it: Node warns past ten, and adds each in linear time.
const waitsBySignal = new WeakMap<AbortSignal, Set<Wait>>();

/** One call's time in the queue: its deadline, its cancelling, and whether contention or an outage is to blame. */
export class Wait implements ClaimListener, Alarm {
  dueAt = 0;
  slot = -1;
  readonly startedAt = performance.now();
  /** Whether it ended because others held the key. */
  timedOut = false;

  readonly #deadline: number;
  #key = '';
  #contended = false;
  #outage: BackendUnavailableError | undefined;
  /** When the question that is still unanswered was put. */
  #askedAt = Infinity;
  #extended = false;
  #hangUp: AbortSignal | undefined;
  #verdict: (() => unknown) | undefined;
  #wake: (() => void) | undefined;

  constructor(
    private readonly settings: LockSettings,
    /** The frame that the call was made in. */
    readonly frame: Frame | undefined,
  ) {
    this.#deadline = this.startedAt + settings.wait;
    if (settings.signal) this.#listenTo(settings.signal);
  }

  /** Resolves at the next news, good or bad. */
  news(): Promise<void> | undefined {
    return this.#verdict ? undefined : new Promise((resolve) => (this.#wake = resolve));
  }

  /** Errors are made here, in the caller's async stack, and not in the timer that decided on them. */
  throwIfOver(): void {
    if (this.#verdict) throw this.#verdict();
  }

  cancel(verdict: () => unknown): void {
    this.#verdict ??= verdict;
    this.changed();
  }

  /** A question about `key` goes to the server. */
  asking(key: string, now: number): void {
    this.#key = key;
    this.#askedAt = now;
    this.#outage = undefined;
    this.#setAlarm(this.#contended ? this.#deadline : Math.max(this.#deadline, now + ANSWER_TIME));
  }

  /** A grant or a place has lapsed. There is another try only within the deadline. */
  retrying(now: number): void {
    if (now >= this.#deadline) this.#expire(false);
    this.throwIfOver();
  }

  end(): void {
    this.settings.server.alarms.clear(this);
    if (this.settings.signal) this.#stopListeningTo(this.settings.signal);
    if (this.#hangUp) this.#stopListeningTo(this.#hangUp);
  }

  changed(): void {
    this.#wake?.();
  }

  busy(): void {
    this.#contended = true;
    this.#heard(undefined);
  }

  failed(error: BackendUnavailableError): void {
    this.#heard(error);
  }

  ring(now: number): void {
    if (now < this.#deadline) return this.#probe(now);
    const paused = now - this.dueAt > PAUSE;
    if (paused && !this.#contended && !this.#outage && !this.#extended) {
      this.#extended = true;
      return this.#setAlarm(now + ANSWER_TIME);
    }
    this.#expire(!paused && now - this.#askedAt > ANSWER_TIME - PAUSE);
  }

  #heard(outage: BackendUnavailableError | undefined): void {
    this.#outage = outage;
    this.#askedAt = Infinity;
    const left = this.#deadline - performance.now();
    if (left <= 0) return this.#expire(false);
    this.#setAlarm(this.#contended && left > ANSWER_TIME ? this.#deadline - ANSWER_TIME : this.#deadline);
    if (!this.#hangUp && this.frame?.hangUp && !this.frame.over) this.#listenTo((this.#hangUp = this.frame.hangUp()));
  }

  /** A waiter hears nothing while it waits, so shortly before its deadline it asks whether the server is still there. */
  #probe(now: number): void {
    this.#askedAt = now;
    this.#setAlarm(this.#deadline);
    const heard = (outage: BackendUnavailableError | void): void => {
      this.#askedAt = Infinity;
      this.#outage = outage ?? undefined;
    };
    this.settings.server.ping(this.#key, now).then(heard, heard);
  }

  #expire(silent: boolean): void {
    if (this.#verdict) return;
    const { server, wait } = this.settings;
    const key = quote(this.#key);
    if (this.#outage || silent || !this.#contended) {
      const why = this.#outage?.message ?? `The ${server.strategy.name} server gave no usable answer in time.`;
      return this.cancel(() => new BackendUnavailableError(`Could not take the lock ${key}. ${why}`));
    }
    this.timedOut = true;
    this.cancel(
      () => new LockTimeoutError(`The lock ${key} was still taken after ${wait} ms. Try again later, or raise wait.`),
    );
    if (channels.timedOut.hasSubscribers) {
      const event: LockEvent = { key: this.#key, strategy: server.name, waitMs: performance.now() - this.startedAt };
      detached(() => channels.timedOut.publish(event));
    }
  }

  #setAlarm(at: number): void {
    this.settings.server.alarms.set(this, at);
  }

  #listenTo(signal: AbortSignal): void {
    if (signal.aborted) return this.#aborted(signal);
    if (!waitsBySignal.has(signal)) {
      waitsBySignal.set(signal, new Set());
      signal.addEventListener('abort', Wait.#onAbort, { once: true });
    }
    waitsBySignal.get(signal)!.add(this);
  }

  /** The listener goes with the last call: Node never collects a signal from `AbortSignal.any()` that has one. */
  #stopListeningTo(signal: AbortSignal): void {
    const waits = waitsBySignal.get(signal);
    if (!waits?.delete(this) || waits.size > 0) return;
    waitsBySignal.delete(signal);
    signal.removeEventListener('abort', Wait.#onAbort);
  }

  #aborted(signal: AbortSignal): void {
    if (signal === this.settings.signal) this.cancel(() => signal.reason);
    else this.cancel(() => new LockTimeoutError(`The caller hung up while waiting for the lock ${quote(this.#key)}.`));
  }

  static #onAbort(this: AbortSignal): void {
    for (const wait of waitsBySignal.get(this)!) wait.#aborted(this);
  }
}
