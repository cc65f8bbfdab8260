import { BackendUnavailableError, LockTimeoutError } from '../errors.js';
import type { LinkedQueue, QueueItem } from '../linked-queue.js';
import type { Alarm } from '../server/alarms.js';
import { detached, type Frame } from './call-chain.js';
import type { KeyLockListener } from './key-lock.js';
import { quote } from './keys.js';
import { channels, type LockEvent } from './lock.events.js';
import type { Call } from './lock.js';
import type { LockSettings } from './lock.options.js';
import { overloaded, tooManyWaiters } from './overload.js';
import { paced } from './pacing.js';
import { listenTo, stopListeningTo, type Abortable } from './shared-signals.js';

/** How long the server gets for an answer before it counts as silent. Time in which this process paused doesn't count. */
const ANSWER_TIME = 1000;
/** After a pause, a grant may be lying unread. The verdict waits for as long as the pause was, within these bounds. */
const MIN_READING_TIME = 5;
const MAX_READING_TIME = 250;
/** How often a grant that has lapsed is asked for again though the deadline has passed. */
const LATE_RETRIES = 2;

/** One call's time in the queue: its deadline, its cancelling, and whether contention or an outage is to blame. */
export class Wait implements Call, KeyLockListener, Alarm, Abortable {
  dueAt = 0;
  heapIndex = -1;
  readonly startedAt: number;
  /** The key that it is waiting for. */
  key = '';
  /** Whether it ended because others held that key. */
  timedOut = false;

  #registration: QueueItem<Wait> | undefined;
  #deadline: number;
  #contended = false;
  #heldBack = false;
  #outage: BackendUnavailableError | undefined;
  #outageSince = Infinity;
  /** When the question that is still unanswered was put, and what `alarms.paused` was then. */
  #askedAt = Infinity;
  #pausedBefore = 0;
  #probed = false;
  #hadReadingTime = false;
  #lateRetries = 0;
  #hangUp: AbortSignal | undefined;
  #verdict: (() => unknown) | undefined;
  #wake: (() => void) | undefined;

  constructor(
    readonly keys: readonly string[],
    readonly nested: boolean,
    private readonly settings: LockSettings,
    /** The frame that the call was made in. */
    readonly frame: Frame | undefined,
    /** Whether the process has all the waiters that it allows, so that this call gets only what is free. */
    private readonly full: boolean,
    private readonly waits: LinkedQueue<Wait>,
  ) {
    this.startedAt = settings.askedAt ?? performance.now();
    this.#registration = waits.join(this);
    this.#deadline = this.startedAt + (full ? 0 : settings.wait);
    if (settings.signal) listenTo(settings.signal, this);
  }

  get over(): boolean {
    return this.#verdict !== undefined;
  }

  /** Whether it takes a place in a key's queue, rather than trying once. */
  get queues(): boolean {
    return this.#deadline > this.startedAt;
  }

  /** Resolves at the next news, good or bad. */
  news(): Promise<void> | undefined {
    return this.#verdict ? undefined : new Promise((resolve) => (this.#wake = resolve));
  }

  /** Errors and events are made here, in the caller's async stack and context, and not in the timer that decided on them. */
  throwIfOver(): void {
    if (this.#verdict) throw this.#verdict();
  }

  cancel(verdict: () => unknown): void {
    if (this.#verdict) return;
    this.#verdict = verdict;
    this.settings.strategy.alarms.clear(this);
    if (this.#wake) paced(this.#wake);
  }

  refused(error: BackendUnavailableError): void {
    this.cancel(() => this.#unavailable(error.message));
  }

  /** A question about `key` goes to the server. Whatever was true of the last one says nothing about it. */
  asking(key: string, now: number): void {
    this.key = key;
    this.#contended = this.#heldBack = false;
    this.#outage = undefined;
    this.#outageSince = Infinity;
    this.#expectAnswer(now);
  }

  /** A grant or a place has lapsed, perhaps through a pause of this process. */
  retrying(now: number): void {
    if (now >= this.#deadline && ++this.#lateRetries > LATE_RETRIES) this.#expire();
    this.throwIfOver();
  }

  /** Moves the deadline to `moment`, unless it is later already. */
  allowUntil(moment: number): void {
    this.#deadline = Math.max(this.#deadline, moment);
  }

  end(): void {
    if (this.#registration) this.waits.leave(this.#registration);
    this.#registration = undefined;
    this.settings.strategy.alarms.clear(this);
    if (this.settings.signal) stopListeningTo(this.settings.signal, this);
    if (this.#hangUp) stopListeningTo(this.#hangUp, this);
    this.#verdict ??= ignore;
  }

  changed(): void {
    this.#wake?.();
  }

  heldBack(): void {
    this.#heldBack = true;
    this.#setAlarm(performance.now());
    this.#watchCaller();
  }

  busy(): void {
    this.#contended = true;
    this.#heard(undefined);
  }

  failed(error: BackendUnavailableError, since = performance.now()): void {
    this.#outageSince = Math.min(this.#outageSince, since);
    this.#heard(error);
  }

  aborted(signal: AbortSignal): void {
    if (signal === this.settings.signal) return this.cancel(() => signal.reason);
    if (this.frame?.mayCancel?.(this.settings) === false) return;
    this.cancel(() => new LockTimeoutError(`The caller hung up while waiting for the lock ${quote(this.key)}.`, this));
  }

  ring(now: number): void {
    if (this.#probeIsDue && this.#askedAt === Infinity && now < this.#endsAt) return this.#probe(now);
    if (now < this.#endsAt) return this.#setAlarm(now);
    const late = now - this.dueAt;
    if (late < MIN_READING_TIME || this.#hadReadingTime) return this.#expire();
    this.#hadReadingTime = true;
    this.settings.strategy.alarms.set(this, now + Math.min(late, MAX_READING_TIME));
  }

  /** When it gives up, unless there is news before then. */
  get #endsAt(): number {
    const { onOutage, strategy } = this.settings;
    const hasty = onOutage === 'throw' && !this.#heldBack;
    if (this.#askedAt === Infinity) return Math.min(this.#deadline, hasty ? this.#outageSince + ANSWER_TIME : Infinity);
    const silentAt = this.#askedAt + ANSWER_TIME + strategy.alarms.paused - this.#pausedBefore;
    return hasty ? silentAt : Math.max(this.#deadline, silentAt);
  }

  get #probeIsDue(): boolean {
    return this.#contended && !this.#probed;
  }

  #expectAnswer(now: number): void {
    this.#askedAt = now;
    this.#pausedBefore = this.settings.strategy.alarms.paused;
    this.#setAlarm(now);
  }

  #heard(outage: BackendUnavailableError | undefined): void {
    const now = performance.now();
    this.#outage = outage;
    if (!outage) this.#outageSince = Infinity;
    this.#askedAt = Infinity;
    if (now >= this.#endsAt) return this.#expire();
    this.#setAlarm(now);
    this.#watchCaller();
  }

  /** A waiter hears nothing while it waits, so shortly before its deadline it asks whether the server is still there. */
  #probe(now: number): void {
    this.#probed = true;
    this.#expectAnswer(now);
    const heard = (outage: BackendUnavailableError | void): void => {
      if (this.#askedAt !== now || !this.#contended) return;
      this.#askedAt = Infinity;
      this.#outage = outage ?? undefined;
      if (!outage) this.#outageSince = Infinity;
      this.#setAlarm(performance.now());
    };
    this.settings.strategy.ping(this.key, now).then(heard, heard);
  }

  #setAlarm(now: number): void {
    if (this.#verdict) return;
    const probeAt = this.#deadline - ANSWER_TIME;
    if (probeAt <= now && this.#contended) this.#probed = true;
    this.settings.strategy.alarms.set(this, this.#probeIsDue ? Math.min(probeAt, this.#endsAt) : this.#endsAt);
  }

  #watchCaller(): void {
    const { frame } = this;
    if (!this.#hangUp && !this.#verdict && this.settings.cancelOnHangUp && frame?.hangUp && !frame.over)
      listenTo((this.#hangUp = frame.hangUp()), this);
  }

  #expire(): void {
    if (this.#verdict) return;
    const { strategy } = this.settings;
    if (this.#heldBack) return this.cancel(() => overloaded(this, strategy));
    if (this.#outage) return this.refused(this.#outage);
    if (this.#askedAt < Infinity || !this.#contended)
      return this.cancel(() =>
        this.#unavailable(`The ${strategy.definition.name} server gave no usable answer in time.`),
      );
    if (this.full && this.settings.wait > 0) return this.cancel(() => tooManyWaiters(this));
    this.timedOut = true;
    this.cancel(() => this.#timeOut());
  }

  #unavailable(why: string): Error {
    return new BackendUnavailableError(`Could not take the lock ${quote(this.key)}. ${why}`, this);
  }

  #timeOut(): Error {
    const { key, settings } = this;
    if (channels.timedOut.hasSubscribers) {
      const event: LockEvent = { key, strategy: settings.strategy.name, waitMs: performance.now() - this.startedAt };
      detached(() => channels.timedOut.publish(event));
    }
    const remedy = this.nested
      ? 'It was asked for inside a locked handler, whose work has begun: check that before trying again, or raise wait.'
      : 'Try again later, or raise wait.';
    return new LockTimeoutError(`The lock ${quote(key)} was still taken after ${settings.wait} ms. ${remedy}`, this);
  }
}

function ignore(): void {}
