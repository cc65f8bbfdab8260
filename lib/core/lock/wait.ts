import { ignore } from '../caught.js';
import { BackendUnavailableError, LockTimeoutError } from '../errors.js';
import type { LinkedQueue, QueueItem } from '../linked-queue.js';
import type { Alarm } from '../server/alarms.js';
import type { Job } from '../server/scheduler.js';
import { Branch, detached, nearest, type Frame, type Milestone } from './call-chain.js';
import type { KeyLockListener } from './key-lock.js';
import { quote } from './keys.js';
import { channels, type LockEvent } from './lock.events.js';
import { LockKeeper } from './lock-keeper.js';
import type { Call } from './lock.js';
import { DEFAULT_WAIT, type LockSettings } from './lock.options.js';
import { unattended } from './nesting.js';
import { paced } from './pacing.js';
import { listenTo, stopListeningTo, type Abortable } from './shared-signals.js';

export const MAX_WAITERS = 100_000;

/** How long the server gets for an answer before it counts as silent. Time in which this process paused doesn't count. */
const ANSWER_TIME = 1000;
/** After a pause, a grant may be lying unread. The verdict waits for as long as the pause was, within these bounds. */
const MIN_READING_TIME = 5;
const MAX_READING_TIME = 250;
/** How often a grant that has lapsed is asked for again though the deadline has passed. */
const LATE_RETRIES = 2;

/** The strategies that have logged an event's long wait in a transaction. */
const warned = new WeakSet<object>();

/** One call's time in the queue: its deadline, its cancelling, and whether contention or an outage is to blame. */
export class Wait implements Call, KeyLockListener, Alarm, Abortable, Job {
  dueAt = 0;
  heapIndex = -1;
  readonly startedAt: number;
  /** The key that it is waiting for. */
  key = '';
  /** Whether it ended because others held that key. */
  timedOut = false;
  /** The transaction that the call was made in. */
  readonly keeper: LockKeeper | undefined;

  #registration: QueueItem<Wait> | undefined;
  #deadline: number;
  /** Whether it waits for as long as it takes, since nobody would hear that it gave up. */
  #patient = false;
  #unlisten: (() => void)[] | undefined;
  /** Its permit from the scheduler, between its turn and its first request. */
  #permit = -1;
  #contended = false;
  #heldBack = false;
  #outage: BackendUnavailableError | undefined;
  #outageSince = Infinity;
  /** When the unanswered request was sent, and what `alarms.paused` was then. */
  #askedAt = Infinity;
  #pausedBefore = 0;
  /** While the server recovers from a loss of data: since when, and until when at most. That time is not part of the wait. */
  #grace: [since: number, until: number] | undefined;
  #probed = false;
  #hadReadingTime = false;
  #lateRetries = 0;
  #hangUp: AbortSignal | undefined;
  #verdict: (() => unknown) | undefined;
  #wake: (() => void) | undefined;

  constructor(
    readonly keys: readonly string[],
    readonly nested: boolean,
    readonly settings: LockSettings,
    /** The frame that the call was made in. */
    readonly frame: Frame | undefined,
    /** Whether the process has all the waiters that it allows, so that this call gets only what is free. */
    private readonly full: boolean,
    private readonly waits: LinkedQueue<Wait>,
  ) {
    this.startedAt = settings.askedAt ?? performance.now();
    this.#registration = waits.join(this);
    this.#deadline = this.startedAt + (full ? 0 : settings.wait);
    const keeper = (this.keeper = frame && LockKeeper.of(frame));
    if (keeper) this.#on(keeper.ending, () => keeper.failure && this.cancel(() => keeper.failure!.error));
    if (frame && !full && settings.own.wait === undefined && settings.own.onBusy !== 'skip') this.#bePatient();
    if (settings.signal) listenTo(settings.signal, this);
  }

  get over(): boolean {
    return this.#verdict !== undefined;
  }

  /** Whether it takes a place in a key's queue, rather than trying once. */
  get queues(): boolean {
    return this.#deadline > this.startedAt && !this.settings.triesOnce;
  }

  /** Resolves at the next news, good or bad. */
  news(): Promise<void> | undefined {
    return this.#verdict ? undefined : new Promise((resolve) => (this.#wake = resolve));
  }

  /** Resolves at the next news, or when one of `milestones` is passed. */
  async newsOr(milestones: readonly Milestone[]): Promise<void> {
    const stops = milestones.map((milestone) => milestone.listen(() => this.changed()));
    await this.news();
    for (const stop of stops) stop();
  }

  /** Has a new call wait in the scheduler. It resolves when its turn has come, or when it has given up. */
  holdBack(): Promise<void> {
    this.key = this.keys[0]!;
    this.#expectAnswer(performance.now());
    this.heldBack();
    this.settings.strategy.scheduler.submit('new', this.key, this);
    return this.news() ?? Promise.resolve();
  }

  /** Its turn has come. The call goes on in its own async context, a microtask later, and the permit keeps its room. */
  send(): void {
    if (this.#verdict) return;
    this.#permit = this.settings.strategy.scheduler.take('new');
    this.changed();
  }

  givePermitBack(): void {
    if (this.#permit >= 0) this.settings.strategy.scheduler.giveBack('new', this.#permit);
    this.#permit = -1;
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

  /** A request for `key` goes to the server. We forget what became of the last request, since this one may fare differently. */
  asking(key: string, now: number): void {
    this.key = key;
    this.#endGrace(now);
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
    this.#unlisten?.forEach((unlisten) => unlisten());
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
    if (!this.settings.triesOnce) return this.#heard(undefined);
    this.timedOut ||= !this.#verdict;
    this.cancel(ignore);
  }

  failed(error: BackendUnavailableError, since = performance.now()): void {
    this.#outageSince = Math.min(this.#outageSince, since);
    this.#heard(error);
  }

  recovering(ms: number): void {
    const now = performance.now();
    const { name } = this.settings.strategy.definition;
    this.#outage = new BackendUnavailableError(
      `The ${name} server has lost its data, and grants nothing until holders have had their grace. Try again in a few seconds.`,
    );
    this.#contended = this.#heldBack = this.#probed = false;
    this.#askedAt = Infinity;
    if (this.#isHasty) return this.#expire();
    this.#grace = [this.#grace?.[0] ?? now, now + ms];
    this.#setAlarm(now);
    this.#watchCaller();
  }

  aborted(signal: AbortSignal): void {
    if (signal === this.settings.signal) return this.cancel(() => signal.reason);
    if (!this.#request?.mayCancel?.(this.settings)) return;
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
    const { strategy } = this.settings;
    if (this.#grace) return Math.max(this.#deadline, this.#grace[1] + ANSWER_TIME);
    const hasty = this.#isHasty && !this.#heldBack;
    if (this.#askedAt === Infinity) return Math.min(this.#deadline, hasty ? this.#outageSince + ANSWER_TIME : Infinity);
    const silentAt = this.#askedAt + ANSWER_TIME + strategy.alarms.paused - this.#pausedBefore;
    return hasty ? silentAt : Math.max(this.#deadline, silentAt);
  }

  get #isHasty(): boolean {
    return (this.#patient ? this.settings.own : this.settings).onOutage === 'throw';
  }

  get #probeIsDue(): boolean {
    return this.#contended && !this.#probed;
  }

  get #request(): Frame | undefined {
    return nearest(this.frame, (frame) => frame.hangUp);
  }

  /** An event, or a call that nobody awaits, has no deadline. Its usual wait begins once it is awaited, or its transaction holds a key. */
  #bePatient(): void {
    const cause = unattended(this.frame);
    if (!cause && !this.#patient) return;
    if (!this.#patient && this.keeper) {
      this.#on(this.keeper.firstGrant, () => this.#bePatient());
      this.#warnIfLong();
    }
    this.#patient = cause !== undefined;
    this.#deadline = cause ? Infinity : performance.now() + this.settings.wait;
    if (cause instanceof Branch) this.#on(cause.awaited, () => this.#bePatient());
    if (!cause && this.key !== '') this.#setAlarm(performance.now());
  }

  /** An event that waits in a transaction occupies a connection. We can't tell when the pool is full, so we say it once. */
  #warnIfLong(): void {
    const { strategy } = this.settings;
    const alarm = strategy.alarms.after(DEFAULT_WAIT, () => {
      if (!this.#patient || warned.has(strategy)) return;
      warned.add(strategy);
      strategy.logger.warn(
        `An event has waited for ${quote(this.key)} for ${DEFAULT_WAIT} ms inside a transaction, and waits on. Enough of them ` +
          'leave no connection for the holder. Take that lock around the transaction, as with @WithLock above @Transactional.',
      );
    });
    this.#unlisten!.push(() => strategy.alarms.clear(alarm));
  }

  #on(milestone: Milestone, listener: () => void): void {
    (this.#unlisten ??= []).push(milestone.listen(listener));
  }

  #endGrace(now: number): void {
    if (this.#grace && this.#deadline > this.startedAt) this.#deadline += now - this.#grace[0];
    this.#grace = undefined;
  }

  #expectAnswer(now: number): void {
    this.#askedAt = now;
    this.#pausedBefore = this.settings.strategy.alarms.paused;
    this.#setAlarm(now);
  }

  #heard(outage: BackendUnavailableError | undefined): void {
    const now = performance.now();
    this.#endGrace(now);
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
    if (this.#hangUp || this.#verdict || this.settings.cancelOnHangUp === false || !this.frame) return;
    this.#hangUp = this.#request?.hangUp!();
    if (this.#hangUp) listenTo(this.#hangUp, this);
  }

  #expire(): void {
    if (this.#verdict) return;
    const { strategy } = this.settings;
    if (this.#heldBack) return this.cancel(() => refusal(this, `${strategy.overload} Shed load, or raise wait.`));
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
    if (!settings.skip) settings.strategy.timeouts.report(key);
    const held = this.keeper?.keys.filter((each) => each !== key) ?? [];
    const remedy =
      held.length > 0
        ? `This transaction already holds ${held.slice(0, 5).map(quote).join(', ')}, which the holder may be waiting for. ` +
          'Take the keys together, as an array, before the transaction begins.'
        : this.nested
          ? 'It was asked for inside a locked handler, whose work has begun: check that before trying again, or raise wait.'
          : 'Try again later, or raise wait.';
    return new LockTimeoutError(`The lock ${quote(key)} was still taken after ${settings.wait} ms. ${remedy}`, this);
  }
}

export function tooManyWaiters(call: Call): Error {
  return refusal(call, `${MAX_WAITERS} calls already wait for locks in this process. Shed load, or lower wait.`);
}

/** The error has no stack trace. Under overload, making those would take most of the time that the served calls need. */
function refusal(call: Call, why: string): Error {
  const { stackTraceLimit } = Error;
  Reflect.set(Error, 'stackTraceLimit', 0);
  const error = new BackendUnavailableError(`Could not take the lock ${quote(call.keys[0])}. ${why}`, call);
  Reflect.set(Error, 'stackTraceLimit', stackTraceLimit);
  return error;
}
