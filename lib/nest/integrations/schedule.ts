import { randomUUID } from 'node:crypto';
import { Logger } from '@nestjs/common';
import { InvalidOptionsError } from '../../core/errors.js';
import { quote } from '../../core/lock/keys.js';
import { checkLockOptions } from '../../core/lock/lock.options.js';
import type { Locker } from '../../core/lock/locker.js';
import { safeLogger } from '../../core/logger.js';
import { integer } from '../../core/option-checks.js';
import { Job, type JobDefinition } from '../../core/ticks/job.js';
import { every, inTimeZone, type Schedule } from '../../core/ticks/schedule.js';
import {
  decoratedMethodsOf,
  requireSingleton,
  type ClaimedKeys,
  type DecoratedMethod,
  type ProvidedMethod,
} from '../decorators/decorated-methods.js';
import { jobOf } from '../decorators/once-per-tick.decorator.js';
import { copyMetadata, hasMethods, wrapInstance, type Method } from '../instances.js';

// The metadata of @nestjs/schedule, and the shapes of its registry and of the cron package, from its version 3 on.
const CRON = 'SCHEDULE_CRON_OPTIONS';
const INTERVAL = 'SCHEDULE_INTERVAL_OPTIONS';
const TIMEOUT = 'SCHEDULE_TIMEOUT_OPTIONS';
const NAME = 'SCHEDULER_NAME';

interface Registry {
  doesExist(type: 'cron' | 'interval', name: string): boolean;
  getCronJob(name: string): CronJob;
  getInterval(name: string): object;
}

interface CronJob {
  readonly cronTime: CronTime;
  /** The name changed in version 4 of cron. */
  readonly isActive?: boolean;
  readonly running?: boolean;
  start: Method;
  lastDate(): Date | null | undefined;
}

/** @internal */
export interface CronTime {
  readonly source: unknown;
  readonly realDate?: boolean;
  sendAt(): { zone: { offset(moment: number): number } };
  getNextDateFrom(start: Date, zone: string): { toMillis(): number };
  toJSON(): string[];
}

const logger = safeLogger(new Logger('Distributed'));

/**
 * Runs `@OncePerTick` methods by the jobs of `@nestjs/schedule`. Each job stays in `SchedulerRegistry`, where it can be stopped,
 * started and given another time.
 */
export class ScheduledJobs {
  readonly #jobs: ScheduledJob[] = [];
  #registry: Registry | undefined;
  #hasExplorer = false;

  constructor(
    private readonly locker: Locker,
    private readonly keys: ClaimedKeys,
  ) {}

  adopt(instance: object): void {
    if (hasMethods(instance, 'doesExist', 'getCronJob', 'getInterval')) this.#registry ??= instance as Registry;
    if (!hasMethods(instance, 'lookupSchedulers', 'explore')) return;
    this.#hasExplorer = true;
    const found = new Set<ScheduledJob>();
    wrapInstance(instance, 'lookupSchedulers', (proceed, [owner, name]) => {
      const job = this.#jobs.findLast((each) => each.instance === owner && each.method.name === name);
      if (!job) return proceed(owner, name);
      // The explorer comes again for each alias of a provider, and the scheduler refuses a name that it has.
      if (found.has(job)) return undefined;
      found.add(job);
      return proceed({ [job.method.name]: job.standIn }, name);
    });
  }

  add(provided: ProvidedMethod): void {
    const { instance, method } = provided;
    const { where, name } = method;
    if (!scheduledBy(instance, name)) {
      // A subclass or a test has replaced the method, and with it the job.
      if (scheduledBy(method.target, name)) return;
      throw new InvalidOptionsError(
        `${where} has no schedule, so it would never run. Add @Cron or @Interval from @nestjs/schedule. If it has one, a ` +
          'decorator above that has replaced the method and dropped its metadata: put @Cron or @Interval at the top.',
      );
    }
    requireSingleton(provided);
    if (this.#registry && !this.#hasExplorer)
      throw new InvalidOptionsError(`${where} can't work with this version of @nestjs/schedule. Use one from 3 to 12.`);
    const job = new ScheduledJob(this.locker, instance, method);
    if (typeof method.key === 'string') this.#define(job);
    this.#jobs.push(job);
  }

  /** A key function may read what a start-up hook sets, so it is called only after those. */
  prepare(): void {
    for (const job of this.#jobs) this.#define(job);
  }

  #define(job: ScheduledJob): void {
    const { key, settings } = job.define();
    this.keys.claim(job, settings, [key]);
  }

  /** Without `ScheduleModule` there is no registry, and no job runs. */
  start(): void {
    if (this.#registry) for (const job of this.#jobs) job.start(this.#registry);
  }

  stop(): void {
    for (const job of this.#jobs) job.stop();
  }
}

function scheduledBy(instance: object, name: string | symbol): '@Cron' | '@Interval' | undefined {
  const method: unknown = Reflect.get(instance, name);
  if (typeof method !== 'function') return undefined;
  if (Reflect.hasMetadata(CRON, method)) return '@Cron';
  return Reflect.hasMetadata(INTERVAL, method) ? '@Interval' : undefined;
}

/** Refuses a scheduled method whose `@WithLock` would let it run on every instance. */
export function refusePlainLock({ instance, method: { name, where } }: ProvidedMethod): void {
  const scheduler = scheduledBy(instance, name);
  const deliberate = (method: DecoratedMethod): boolean => {
    if (method.decorator !== '@WithLock') return method.decorator === '@OncePerTick';
    const { holdAtLeast, wait } = checkLockOptions(method.where, method.options);
    return Boolean(holdAtLeast) || wait !== undefined;
  };
  if (!scheduler || decoratedMethodsOf(instance).some((method) => method.name === name && deliberate(method))) return;
  throw new InvalidOptionsError(
    `${where} doesn't make its ${scheduler} job run once: each instance can take the lock in turn, and run the same tick. ` +
      'Use @OncePerTick in place of @WithLock. If every instance should run it, one at a time, give the lock a wait of its own.',
  );
}

/** One `@OncePerTick` method, with its job in `SchedulerRegistry`. */
class ScheduledJob {
  /** The scheduler gets this in place of the method. It only wakes the job: the server says whether a tick is due. */
  readonly standIn: Method = () => this.#fired();
  #definition!: Omit<JobDefinition, 'schedule'>;
  readonly #name: string;
  readonly #interval: Schedule | undefined;
  #job: Job | undefined;
  #cronJob: CronJob | undefined;
  #firedAt: unknown;

  constructor(
    private readonly locker: Locker,
    readonly instance: object,
    readonly method: DecoratedMethod,
  ) {
    const { standIn } = this;
    copyMetadata(Reflect.get(instance, method.name), standIn);
    const [cron, interval, timeout, name] = [CRON, INTERVAL, TIMEOUT, NAME].map((each) =>
      Reflect.getMetadata(each, standIn),
    );
    const [first, second] = [cron && '@Cron', interval && '@Interval', timeout && '@Timeout'].filter(Boolean);
    if (second)
      throw new InvalidOptionsError(
        `${method.where} has both ${first} and ${second}, of which only one would count. Drop one.`,
      );
    // The scheduler would make up a name too, but we need it to find the job.
    this.#name = name || randomUUID();
    Reflect.defineMetadata(NAME, this.#name, standIn);
    if (cron) Reflect.defineMetadata(CRON, { ...cron, name: this.#name }, standIn);
    else this.#interval = every(integer(`The interval of ${method.where}`, interval.timeout, 1, 2 ** 31 - 1));
  }

  /** Makes the job's key and settings. It comes before `start`. */
  define(): Omit<JobDefinition, 'schedule'> {
    this.#definition = jobOf(this.locker, this.instance, this.method);
    this.#definition.settings.strategy.require('ticks');
    return this.#definition;
  }

  /** If `ScheduleModule` is told to leave such jobs out, there is no job to follow. */
  start(registry: Registry): void {
    if (!registry.doesExist(this.#interval ? 'interval' : 'cron', this.#name)) return;
    const schedule = this.#interval ? this.#followInterval(registry) : this.#followCron(registry);
    // A stopped `Job` stays stopped, and the application may be started again after a boot that failed.
    this.#job = new Job(this.locker, { ...this.#definition, schedule }, logger);
    this.#job.wake();
  }

  stop(): void {
    this.#job?.stop();
  }

  #followInterval(registry: Registry): JobDefinition['schedule'] {
    const timer = registry.getInterval(this.#name);
    // Nest's manual stops an interval with `clearInterval`, of which this field is the only sign.
    return () =>
      registry.doesExist('interval', this.#name) && !Reflect.get(timer, '_destroyed') ? this.#interval : undefined;
  }

  #followCron(registry: Registry): JobDefinition['schedule'] {
    const cronJob = (this.#cronJob = registry.getCronJob(this.#name));
    this.#firedAt = cronJob.lastDate();
    // `setTime` and `initialDelay` call it too.
    wrapInstance(cronJob, 'start', (proceed) => {
      proceed();
      this.#job?.wake();
    });
    const schedules = new WeakMap<CronTime, Schedule>();
    return () => {
      const { cronTime, isActive = cronJob.running } = cronJob;
      // A job for one date stops itself as it fires.
      const fired = cronTime.realDate && Number(cronJob.lastDate()) >= Number(cronTime.source);
      if (!isActive && !fired) return undefined;
      if (!schedules.has(cronTime)) schedules.set(cronTime, cronSchedule(cronTime));
      return schedules.get(cronTime);
    };
  }

  #fired(): void {
    // The job's timer sets that date, and `fireOnTick()` doesn't.
    const firedAt = this.#cronJob?.lastDate();
    if (this.#cronJob && firedAt === this.#firedAt)
      logger.warn(
        `The job ${quote(this.#definition.key)} was fired by hand, which makes no tick due. To run it now, call its method.`,
      );
    this.#firedAt = firedAt;
    this.#job?.wake();
  }
}

/**
 * The cron package matches the expression against wall times. We put those on the time line ourselves, since its own answers
 * around a change of the clocks depend on its version and on the day of asking, and can run a daily job twice. @internal
 */
export function cronSchedule(cronTime: CronTime): Schedule {
  if (cronTime.realDate) {
    const date = Number(cronTime.source);
    return { after: (moment) => (moment < date ? date : Infinity) };
  }
  const { zone } = cronTime.sendAt();
  return inTimeZone({
    after: (wall) => cronTime.getNextDateFrom(new Date(Math.floor(wall / 1000) * 1000), 'UTC').toMillis(),
    offsetAt: (moment) => zone.offset(moment),
    everyHour: cronTime.toJSON()[2] === '*',
  });
}
