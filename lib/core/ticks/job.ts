import { channel } from 'node:diagnostics_channel';
import { inspect } from 'node:util';
import ms from 'ms';
import { ignore, messageOf } from '../caught.js';
import { detached } from '../lock/call-chain.js';
import { quote } from '../lock/keys.js';
import type { CallLock, Lock } from '../lock/lock.js';
import type { LockSettings } from '../lock/lock.options.js';
import type { Locker } from '../lock/locker.js';
import type { DistributedLogger } from '../logger.js';
import { backOff } from '../server/back-off.js';
import type { Priority } from '../server/scheduler.js';
import { ticksBackwards, type Schedule } from './schedule.js';
import {
  awaitsRetry,
  closeTick,
  decodeTickRecord,
  encodeTickRecord,
  isBehind,
  settle,
  type TickRecord,
} from './tick-record.js';

/** One scheduled moment of a job. */
export interface Tick {
  /** When it was due, which is earlier than now for a tick that was missed or is repeated. */
  readonly due: Date;
}

/** Which missed ticks are run: the last of them, each in order, or none. */
export type CatchUp = 'latest' | 'all' | false;

/** What one instance knows of a job. @internal */
export interface JobDefinition {
  readonly key: string;
  readonly settings: LockSettings;
  readonly catchUp: CatchUp;
  /** The job's schedule, or `undefined` while it is stopped. The same object for as long as nothing changes. */
  schedule(): Schedule | undefined;
  run(tick: Tick, lock: Lock): unknown;
}

/** A measure of one job, for telemetry. @internal */
export interface JobDelay {
  readonly name: string;
  readonly strategy: string;
  readonly ms: number;
}

/** Gets a `JobDelay` as each run begins: how long after its tick. @internal */
export const runChannel = channel('nestjs-distributed:internal:job-run');
/** Publish a function here, and each job calls it with a `JobDelay`: for how long a tick has been due and not done. @internal */
export const overdueChannel = channel('nestjs-distributed:internal:job-overdue');

/** How many missed ticks `'all'` makes up for. @internal */
export const MAX_CATCH_UP = 1000;
/** An instance that asks the server this soon after a tick is on time for it. */
const ON_TIME = 5000;
/** A tick that was begun this often gives way to a newer one, except with `'all'`. It may be what kills its runners. */
const MAX_ATTEMPTS = 3;
const FIRST_RETRY = 100;
const LONGEST_RETRY = 1500;
/** After the server has lost a record, the instances that ask at the same tick get this long to put back what they know. */
const RESTORE_TIME = 2000;
/** Beyond the first difference between our clock and the server's we warn, and beyond the second we trust neither. */
const WARNING_SKEW = ms('1 min');
const MAX_SKEW = ms('1 day');
/** Timers fire at once above 2^31 ms. */
const LONGEST_SLEEP = ms('24 days');

/** How a run ended while its lock was still held. */
interface Outcome {
  readonly due: number;
  readonly failed: boolean;
}

/** The record as the server last confirmed it, and the server's clock at that moment. */
interface Reading {
  readonly record: TickRecord;
  readonly now: number;
  /** That moment by `performance.now()`. */
  readonly at: number;
}

type Level = keyof DistributedLogger;
type Log = (level: Level, message: string) => void;
/** It is called again after a conflict on the server, so it logs through `log`, which counts only for the last call. */
type Change<Given, Result> = (record: Given, now: number, log: Log) => Result;

const iso = (moment: number): string => new Date(moment).toISOString();

/**
 * One instance's part in a scheduled job. The server's clock says when a tick is due, so no instance's clock can run a tick early
 * or make others skip one. At each tick every instance reads the job's record and queues for the lock. The first runs the tick,
 * and the others, once they get the lock, find it done, or find it still open and repeat it. Between ticks nothing is sent.
 * @internal
 */
export class Job {
  readonly #settings: LockSettings;
  readonly #stopping = new AbortController();
  #started = false;
  #schedule: Schedule | undefined;
  /** When this instance began to follow that schedule: by `performance.now()`, and by the server's clock once we know it. */
  #followedAt = 0;
  #since: number | undefined;
  #reading: Reading | undefined;
  /** How far the server's clock is ahead of ours. */
  #skew = 0;
  #warnedOfSkew = false;
  /** The end of our last run, until the server has confirmed it. */
  #outcome: Outcome | undefined;
  /** For `'all'`: the latest ticks that are due, in order. They are kept so that each is counted only once. */
  #backlog: number[] = [];
  /** Whether we woke on time for a tick, as the other instances did, and have had no answer since. */
  #punctual = false;
  /** Our latest sleep. `wake` ends it if the server's clock has passed `wakeAt`, as after a suspend of this machine. */
  #sleeper = { wakeAt: Infinity, end: ignore };

  constructor(
    private readonly locker: Locker,
    private readonly job: JobDefinition,
    private readonly logger: Required<DistributedLogger>,
  ) {
    // The module's defaults for wait, maxHold and onOutage are meant for requests.
    const { signal } = this.#stopping;
    this.#settings = { ...job.settings, wait: Infinity, maxHold: Infinity, onOutage: 'wait', signal };
  }

  /** Begins to follow the schedule. Call it again when that may have changed: it costs nothing if no tick is due. */
  wake(): void {
    if (this.#follow() || this.#serverTime() >= this.#sleeper.wakeAt) this.#sleeper.end();
    if (this.#started) return;
    this.#started = true;
    // This one loop makes all runs, so none has the async context of a request which wakes the job later.
    void detached(() => this.#work());
  }

  /** Leaves the queue and begins no more runs. One that is under way goes on, and is recorded. */
  stop(): void {
    this.#stopping.abort();
    this.#settings.strategy.onDataLoss.delete(this.#putBack);
    this.#sleeper.end();
    overdueChannel.unsubscribe(this.#reportOverdue);
  }

  get #stopped(): boolean {
    return this.#stopping.signal.aborted || this.locker.state !== 'open';
  }

  /** Takes up the job's present schedule, and tells whether that is a change. */
  #follow(): boolean {
    const schedule = this.job.schedule();
    if (schedule === this.#schedule) return false;
    this.#schedule = schedule;
    this.#followedAt = performance.now();
    this.#since = undefined;
    this.#backlog = [];
    return true;
  }

  get #active(): boolean {
    this.#follow();
    return this.#schedule !== undefined && !this.#stopped;
  }

  async #work(): Promise<void> {
    this.#settings.strategy.onDataLoss.add(this.#putBack);
    overdueChannel.subscribe(this.#reportOverdue);
    let failures = 0;
    while (!this.#stopped) {
      try {
        if (this.#active || this.#outcome) await this.#update();
        else await this.#sleep(LONGEST_SLEEP, -Infinity); // It has no schedule, so each `wake` has it look again.
        while (this.#informed && this.#dueAt <= this.#reading!.now) await this.#queueAndRun();
        failures = 0;
        if (this.#informed) await this.#sleepUntilDue();
      } catch (error) {
        if (this.#stopped) break;
        if (failures++ === 0) this.#log('error', `can't run for now, and keeps trying. ${messageOf(error)}`);
        await this.#sleep(backOff(failures, FIRST_RETRY, LONGEST_RETRY));
      }
    }
    this.stop();
  }

  /** Whether it is active, and has read the record since its schedule changed. */
  get #informed(): boolean {
    return this.#active && this.#since !== undefined;
  }

  /** The moment from which a run may begin, as far as we know. */
  get #dueAt(): number {
    const { open, next = Infinity, notBefore = -Infinity } = this.#reading!.record;
    return Math.max(open ?? next, notBefore);
  }

  async #sleepUntilDue(): Promise<void> {
    const { record, now, at } = this.#reading!;
    // With `false` a tick has to be opened on time, even if its run must wait.
    const opensAt = this.job.catchUp === false && record.open === undefined ? record.next : undefined;
    const wakeAt = opensAt ?? this.#dueAt;
    // A timer can fire a millisecond early, which would cost a second request.
    await this.#sleep(Math.min(wakeAt - now - (performance.now() - at) + 1, LONGEST_SLEEP), wakeAt);
    this.#punctual = this.#serverTime() - wakeAt < ON_TIME;
  }

  /** Waits for the lock, and runs the tick that is due by then, if any. */
  async #queueAndRun(): Promise<void> {
    if (this.job.catchUp === 'all') await this.#limitBacklog();
    let beginning: Promise<number | undefined> | undefined;
    const handler = async (lock: CallLock): Promise<void> => {
      beginning = this.#begin(lock);
      const due = await beginning.catch(ignore);
      if (due !== undefined) await this.#run(due, lock);
    };
    // A run's error and a lost lock have been logged by now. They pass through the locker only for telemetry.
    await this.locker.run(this.job.key, this.#settings, handler).catch((error: unknown) => {
      if (!beginning) throw error;
    });
    await beginning;
  }

  /** Writes down that this holder begins a tick, and returns that tick. */
  async #begin(lock: CallLock): Promise<number | undefined> {
    const token = lock.fencingToken;
    const { record, now } = await this.#update(lock, (stored, time, log) => {
      if (!lock.held || !this.#active || time < (stored.notBefore ?? time) || stored.token === token) return;
      this.#choose(stored, time, log);
      if (stored.open !== undefined) Object.assign(stored, { token, attempts: (stored.attempts ?? 0) + 1 });
    });
    if (record.token !== token || !lock.held) return undefined;
    const due = record.open!;
    if (record.attempts! > 1) this.#log('warn', `repeats the tick of ${iso(due)}, whose last run did not end.`);
    if (runChannel.hasSubscribers) runChannel.publish(this.#delay(now - due));
    return due;
  }

  /** Opens the tick that is to run now, unless one is open. */
  #choose(record: TickRecord, now: number, log: Log): void {
    const { catchUp } = this.job;
    const schedule = this.#schedule!;
    if (catchUp !== 'all' && record.attempts! >= MAX_ATTEMPTS && schedule.after(record.open!) <= now) {
      log(
        'error',
        `gives up the tick of ${iso(record.open!)} for a newer one: it was begun ${record.attempts} times, and each runner ` +
          'died or lost its lock. If the method blocks the event loop, raise its ttl.',
      );
      record.failed = record.open;
      settle(record, record.open!);
    }
    if (record.open !== undefined) return;
    const from = this.#owedAfter(record, now);
    const first = this.#firstOwed(record, now);
    if (first > now) return;
    record.open = catchUp === 'all' ? first : ticksBackwards(schedule, from, now).next().value!;
    if (record.open === first) return;
    log('log', `missed the ticks from ${iso(first)} on, and runs only the latest, that of ${iso(record.open)}.`);
    settle(record, record.open - 1);
  }

  /** The first tick that is still to run. One that is to be tried again may be that of an earlier schedule. */
  #firstOwed(record: TickRecord, now: number): number {
    if (this.job.catchUp === 'all' && awaitsRetry(record)) return record.failed!;
    return this.#schedule!.after(this.#owedAfter(record, now));
  }

  /** Our schedule's ticks after this moment are still to run. */
  #owedAfter({ settled, next = Infinity }: TickRecord, now: number): number {
    const since = this.#since!;
    if (this.job.catchUp === false) {
      // Our timer and the server's clock may have drifted apart while we slept.
      const drift = Math.ceil(Math.max(0, now - (this.#reading?.now ?? now)) / 1000);
      return Math.max(settled, since, now - ON_TIME - drift);
    }
    // If the schedule has changed, it has ticks in the past that nobody missed: those before the old schedule's next one.
    return Math.max(settled, Math.min(next - 1, since));
  }

  async #run(due: number, lock: CallLock): Promise<void> {
    // If the method released its lock, the next in the queue would find the tick open and run it too.
    lock.release = async () => {};
    let failure: { error: unknown } | undefined;
    try {
      await this.job.run({ due: new Date(due) }, lock);
    } catch (error) {
      failure = { error };
    }
    // A run that throws during a shutdown may only have lost its database, so another instance gets to repeat it.
    const ended = lock.held && !(failure && this.#stopped);
    if (failure) {
      const afterEnd = this.#retries(this.#serverTime()) ? ' It is tried again at the next tick.' : '';
      const sequel = ended ? afterEnd : ' It will be repeated.';
      this.#log('error', `failed for the tick of ${iso(due)}.${sequel} ${inspect(failure.error)}`);
    }
    if (ended) this.#outcome = { due, failed: failure !== undefined };
    // The lock keeps the others from repeating the tick until the server knows that it has ended.
    for (let failures = 1; this.#outcome && lock.held; failures++)
      await this.#update(lock).catch(() => this.#sleep(backOff(failures, FIRST_RETRY, LONGEST_RETRY)));
    if (failure) throw failure.error;
  }

  #end(record: TickRecord, { due, failed }: Outcome, now: number): void {
    if (due <= record.settled && due !== record.open) return;
    const { catchUp } = this.job;
    record.failed = failed ? due : undefined;
    if (!failed) record.done = due;
    if (failed && this.#retries(now)) {
      if (this.#schedule) record.notBefore = this.#schedule.after(now);
      closeTick(record);
    } else settle(record, catchUp === false ? Math.max(due, now) : due);
  }

  /** Whether a run that has thrown is tried again. A job for one date has no next tick to do that at. */
  #retries(now: number): boolean {
    return this.job.catchUp === 'all' && this.#schedule?.after(now) !== Infinity;
  }

  /** Skips the oldest ticks if more are due than `'all'` makes up for. */
  async #limitBacklog(): Promise<void> {
    const { record, now } = this.#reading!;
    const schedule = this.#schedule!;
    const from = this.#owedAfter(record, now);
    const counted = this.#backlog.filter((tick) => tick > from);
    const fresh: number[] = [];
    let yieldedAt = performance.now();
    for (const tick of ticksBackwards(schedule, counted.at(-1) ?? from, now)) {
      if (fresh.push(tick) > MAX_CATCH_UP) break;
      if (performance.now() - yieldedAt < 10) continue;
      // A cron expression can take a millisecond for each tick, and requests must not wait for a thousand.
      await this.#sleep(0);
      yieldedAt = performance.now();
    }
    if (schedule !== this.#schedule) return;
    this.#backlog = [...counted, ...fresh.reverse()].slice(-MAX_CATCH_UP - 1);
    if (this.#backlog.length <= MAX_CATCH_UP) return;
    const last = this.#backlog[0]!;
    await this.#update(undefined, (stored, time, log) => {
      const first = schedule.after(Math.max(from, stored.settled, stored.open ?? from));
      if (first > last || time < last) return;
      log(
        'error',
        `has missed more than ${MAX_CATCH_UP} ticks, which is as many as catchUp: 'all' makes up for. The ticks from ` +
          `${iso(first)} to ${iso(last)} will not run. To make up for one, call the method with { due }.`,
      );
      // A tick that is open stays open, since it may be running.
      stored.settled = last;
    });
  }

  /** Brings the server's record and ours up to date with each other, and applies `change`. */
  async #update(lock?: CallLock, change?: Change<TickRecord, void>): Promise<Reading> {
    const outcome = this.#outcome;
    const [askedAt, sentAt] = [Date.now(), performance.now()];
    let reading!: Reading;
    let skew = 0;
    await this.#rewrite(lock ? 'holder' : 'new', (stored, now, log) => {
      // The server read its clock between our question and this call, so only what lies beyond those is a difference.
      skew = now - Math.min(Math.max(now, askedAt), Date.now());
      if (Math.abs(skew) > MAX_SKEW) return undefined;
      const active = this.#active;
      this.#since ??= this.#followedSince(now);
      const othersAsk = this.#punctual ? 'now' : 'later';
      // Nobody can know more than a runner that still holds the lock.
      const record = this.#restore(stored, now, outcome && lock?.held ? undefined : othersAsk, log);
      if (outcome) this.#end(record, outcome, now);
      // With `false` only an open tick is ever run, so it is opened before the wait for the lock makes us late.
      if (active && this.job.catchUp === false && record.open === undefined) this.#choose(record, now, log);
      change?.(record, now, log);
      if (this.#schedule) {
        const next = this.#firstOwed(record, now);
        record.next = next < Infinity ? next : undefined;
        // A retry waits for the next tick, which an earlier schedule may have had much later.
        const retryAt = awaitsRetry(record) ? this.#schedule.after(now) : Infinity;
        if (record.notBefore! > retryAt + RESTORE_TIME) record.notBefore = retryAt;
      }
      if (record.notBefore! <= now) record.notBefore = undefined;
      // An answer that took long may be old, and it is better to wake early than late.
      reading = { record, now, at: Math.min(performance.now(), sentAt + 1000) };
      return record;
    });
    this.#checkClock(skew);
    this.#outcome = undefined;
    this.#punctual = false;
    return (this.#reading = reading);
  }

  /** Stores the record that `change` returns, in one atomic step with reading the one that it gets. */
  async #rewrite(priority: Priority, change: Change<TickRecord | undefined, TickRecord | undefined>): Promise<void> {
    const { key } = this.job;
    let messages: Parameters<Log>[] = [];
    const replace = (text: string | undefined, now: number): string | undefined => {
      messages = [];
      const stored = decodeTickRecord(text);
      const record = change(stored, Math.floor(now), (...message) => messages.push(message));
      if (!record) return undefined;
      if (text !== undefined && !stored)
        messages.unshift(['warn', "has a record on the server that can't be read, and replaces it."]);
      const written = encodeTickRecord(record);
      return written === text ? undefined : written;
    };
    await this.#settings.strategy.ask(priority, key, ({ ticks }) => ticks!.update(key, replace));
    for (const message of messages) this.#log(...message);
  }

  /**
   * The stored record, or the one that we know if the server has lost it. Another instance may have run a tick that we believe
   * to be due, so runs then wait until the others have asked the server too: they `ask` now, or at the next tick.
   */
  #restore(stored: TickRecord | undefined, now: number, ask: 'now' | 'later' | undefined, log: Log): TickRecord {
    const known = this.#reading?.record;
    if (!known) return stored ?? { settled: this.#since! };
    if (!isBehind(stored, known)) return stored!;
    const record = { ...known };
    let sequel = '';
    if (ask && (known.open ?? known.next ?? Infinity) <= now) {
      const next = this.#schedule?.after(now) ?? Infinity;
      const askedBy = (ask === 'now' || next === Infinity ? now : next) + RESTORE_TIME;
      record.notBefore = Math.max(askedBy, known.notBefore ?? 0, stored?.notBefore ?? 0);
      sequel = ` It waits until ${iso(record.notBefore)}, in case another instance knows of a later tick.`;
    }
    log('warn', `has put back its record, which the server had lost.${sequel}`);
    return record;
  }

  /** A strategy that notices a loss of data calls this in every instance, so a newcomer finds the record as it was. */
  readonly #putBack = async (): Promise<void> => {
    if (!this.#reading) return;
    // If this fails, the next tick puts the record back.
    await this.#rewrite('holder', (stored, now, log) => this.#restore(stored, now, 'now', log)).catch(ignore);
  };

  #checkClock(skew: number): void {
    this.#skew = skew;
    if (Math.abs(skew) <= WARNING_SKEW) return;
    const difference = `The server's clock is ${ms(Math.abs(skew), { long: true })} ${skew > 0 ? 'ahead of' : 'behind'} this machine's`;
    if (Math.abs(skew) > MAX_SKEW) throw new Error(`${difference}. Set the one that is wrong.`);
    if (!this.#warnedOfSkew) this.#log('warn', `goes by the server's clock. ${difference}.`);
    this.#warnedOfSkew = true;
  }

  #serverTime(): number {
    return Date.now() + this.#skew;
  }

  /** When this instance began to follow its schedule, on a clock that shows `now`. */
  #followedSince(now: number): number {
    return Math.floor(now - (performance.now() - this.#followedAt));
  }

  readonly #reportOverdue = (report: unknown): void => {
    if (!this.#active) return;
    const now = this.#serverTime();
    const record = this.#reading?.record;
    const due = record ? (record.open ?? record.next ?? Infinity) : this.#schedule!.after(this.#followedSince(now));
    (report as (delay: JobDelay) => void)(this.#delay(now - due));
  };

  #delay(delay: number): JobDelay {
    const { label = this.job.key, strategy } = this.#settings;
    return { name: label, strategy: strategy.name, ms: Math.max(0, delay) };
  }

  /** The timer keeps no process alive: whether a job does is up to whoever scheduled it. */
  #sleep(time: number, wakeAt = Infinity): Promise<void> {
    return new Promise((resolve) => {
      const timer = setTimeout(resolve, Math.max(0, Math.ceil(time))).unref();
      this.#sleeper = { wakeAt, end: () => resolve(clearTimeout(timer)) };
    });
  }

  #log(level: Level, message: string): void {
    this.logger[level](`The job ${quote(this.job.key)} ${message}`);
  }
}
