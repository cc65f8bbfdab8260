import { randomUUID } from 'node:crypto';
import { Logger } from '@nestjs/common';
import { InvalidOptionsError } from '../../core/errors.js';
import { quote } from '../../core/lock/keys.js';
import { checkLockOptions } from '../../core/lock/lock.options.js';
import type { Locker } from '../../core/lock/locker.js';
import { safeLogger } from '../../core/logger.js';
import { integer } from '../../core/option-checks.js';
import { Job } from '../../core/ticks/job.js';
import { every, inTimeZone, type Schedule } from '../../core/ticks/schedule.js';
import type { DecoratedMethod } from '../decorators/decorated-methods.js';
import { jobOf } from '../decorators/once-per-tick.decorator.js';
import { hasMethods, wrapInstance, type DecoratedProvider, type Integration, type Method } from './integration.js';

// The metadata of @nestjs/schedule, and the shapes of its registry and of the cron package, from its version 3 on.
const CRON = 'SCHEDULE_CRON_OPTIONS';
const INTERVAL = 'SCHEDULE_INTERVAL_OPTIONS';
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

/** What `@nestjs/schedule` is shown in place of each `@OncePerTick` method, by object and name. */
const standIns = new WeakMap<object, Map<unknown, Method>>();

const logger = safeLogger(new Logger('Distributed'));

/**
 * Runs `@OncePerTick` methods by the jobs of `@nestjs/schedule`, and refuses a scheduled method whose plain lock would run it on
 * every instance. Each job stays in `SchedulerRegistry`, where it can be stopped, started and given another time.
 */
export function scheduledJobs(locker: Locker): Integration {
  const methods = new Map<string, DecoratedMethod & { owner: unknown }>();
  const jobs: ScheduledJob[] = [];
  let registry: Registry | undefined;
  let explored = false;

  function add({ instance, singleton }: DecoratedProvider, method: DecoratedMethod): void {
    const { where, name } = method;
    if (!scheduledBy(instance, name)) {
      // A subclass or a test has replaced the method, and with it the job.
      if (scheduledBy(method.target, name)) return;
      throw new InvalidOptionsError(
        `${where} has no schedule, so it would never run. Add @Cron or @Interval from @nestjs/schedule. If it has one, a ` +
          'decorator above that has replaced the method and dropped its metadata: put @Cron or @Interval at the top.',
      );
    }
    if (!singleton) {
      throw new InvalidOptionsError(
        `${where} would never run, since its class is transient or request-scoped, or injects something that is ` +
          'request-scoped. Move the method to a provider of the default scope.',
      );
    }
    if (registry && !explored)
      throw new InvalidOptionsError(`${where} can't work with this version of @nestjs/schedule. Use one from 3 to 12.`);
    const job = new ScheduledJob(locker, instance, method, () => registry);
    const other = methods.get(job.id);
    if (other && (other.owner !== instance.constructor || other.name !== name)) {
      throw new InvalidOptionsError(
        `${where} has the same key as ${other.where}, so each tick would run only one of them. Give each job a key of its own.`,
      );
    }
    methods.set(job.id, { ...method, owner: instance.constructor });
    standIns.set(instance, (standIns.get(instance) ?? new Map()).set(name, job.standIn));
    jobs.push(job);
  }

  return {
    adopt(instance) {
      if (hasMethods(instance, 'doesExist', 'getCronJob', 'getInterval')) registry ??= instance as Registry;
      if (!hasMethods(instance, 'lookupSchedulers', 'explore')) return;
      explored = true;
      wrapInstance(instance, 'lookupSchedulers', (proceed, [owner, name]) => {
        const standIn = standIns.get(owner as object)?.get(name);
        return proceed(standIn ? { [name as string]: standIn } : owner, name);
      });
    },
    check(providers) {
      for (const provider of providers) {
        for (const method of provider.methods) {
          if (method.decorator === '@OncePerTick') add(provider, method);
          else if (method.decorator === '@WithLock') refusePlainLock(provider, method);
        }
      }
    },
    start: () => jobs.forEach((job) => job.start()),
    stop: () => jobs.forEach((job) => job.stop()),
  };
}

function scheduledBy(instance: object, name: string | symbol): '@Cron' | '@Interval' | undefined {
  const method: unknown = Reflect.get(instance, name);
  if (typeof method !== 'function') return undefined;
  return Reflect.hasMetadata(CRON, method) ? '@Cron' : Reflect.hasMetadata(INTERVAL, method) ? '@Interval' : undefined;
}

function refusePlainLock({ instance, methods }: DecoratedProvider, { name, where }: DecoratedMethod): void {
  const scheduler = scheduledBy(instance, name);
  const deliberate = (method: DecoratedMethod): boolean => {
    if (method.decorator !== '@WithLock') return method.decorator === '@OncePerTick';
    const { holdAtLeast, wait } = checkLockOptions(method.where, method.options);
    return Boolean(holdAtLeast) || wait !== undefined;
  };
  if (!scheduler || methods.some((method) => method.name === name && deliberate(method))) return;
  throw new InvalidOptionsError(
    `${where} doesn't make its ${scheduler} job run once: each instance can take the lock in turn, and run the same tick. ` +
      'Use @OncePerTick in place of @WithLock. If every instance should run it, one at a time, give the lock a wait of its own.',
  );
}

/** One `@OncePerTick` method, with its job in `SchedulerRegistry`. */
class ScheduledJob {
  /** Its strategy and its key. */
  readonly id: string;
  /** The scheduler calls this, which only wakes the job: the server's clock and the record say whether a tick is due. */
  readonly standIn: Method = () => this.#fired();
  readonly #newJob: () => Job;
  readonly #key: string;
  readonly #name: string;
  readonly #interval: Schedule | undefined;
  #schedule: () => Schedule | undefined = () => undefined;
  #job: Job | undefined;
  #cronJob: CronJob | undefined;
  #firedAt: unknown;

  constructor(
    locker: Locker,
    instance: object,
    method: DecoratedMethod,
    private readonly registry: () => Registry | undefined,
  ) {
    const definition = jobOf(locker, instance, method);
    definition.settings.strategy.require('ticks');
    this.#key = definition.key;
    this.id = JSON.stringify([definition.settings.strategy.name, definition.key]);
    this.#newJob = () => new Job(locker, { ...definition, schedule: () => this.#schedule() }, logger);

    const scheduled: object = Reflect.get(instance, method.name);
    const metadata = new Map(
      Reflect.getMetadataKeys(scheduled).map((key) => [key, Reflect.getMetadata(key, scheduled)]),
    );
    if (metadata.has(CRON) && metadata.has(INTERVAL))
      throw new InvalidOptionsError(
        `${method.where} has both @Cron and @Interval, of which only one would count. Drop one.`,
      );
    // The scheduler would make up a name too, but we need it to find the job.
    this.#name = metadata.get(NAME) || randomUUID();
    metadata.set(NAME, this.#name);
    if (metadata.has(CRON)) metadata.set(CRON, { ...metadata.get(CRON), name: this.#name });
    else
      this.#interval = every(
        integer(`The interval of ${method.where}`, metadata.get(INTERVAL).timeout, 1, 2 ** 31 - 1),
      );
    for (const [key, value] of metadata) Reflect.defineMetadata(key, value, this.standIn);
  }

  /** Without `ScheduleModule`, or if it is told to leave such jobs out, there is no job to follow. */
  start(): void {
    const [registry, name, interval] = [this.registry(), this.#name, this.#interval];
    if (!registry?.doesExist(interval ? 'interval' : 'cron', name)) return;
    if (interval) {
      const timer = registry.getInterval(name);
      // Nest's manual stops an interval with `clearInterval`, of which this field is the only sign.
      const cleared = (): boolean => !registry.doesExist('interval', name) || Reflect.get(timer, '_destroyed') === true;
      this.#schedule = () => (cleared() ? undefined : interval);
    } else this.#followCron(registry.getCronJob(name));
    // After a boot that failed, the application may be started again.
    this.#job = this.#newJob();
    this.#job.wake();
  }

  stop(): void {
    this.#job?.stop();
  }

  #followCron(cronJob: CronJob): void {
    const schedules = new WeakMap<CronTime, Schedule>();
    this.#cronJob = cronJob;
    this.#firedAt = cronJob.lastDate();
    this.#schedule = () => {
      const { cronTime, isActive = cronJob.running } = cronJob;
      // A job for one date stops itself as it fires.
      if (!isActive && !(cronTime.realDate && cronJob.lastDate())) return undefined;
      if (!schedules.has(cronTime)) schedules.set(cronTime, cronSchedule(cronTime));
      return schedules.get(cronTime);
    };
    // `setTime` and `initialDelay` call it too.
    wrapInstance(cronJob, 'start', (proceed) => {
      proceed();
      this.#job?.wake();
    });
  }

  #fired(): void {
    // The job's timer sets that date, and `fireOnTick()` doesn't.
    if (this.#cronJob && this.#firedAt === (this.#firedAt = this.#cronJob.lastDate()))
      logger.warn(
        `The job ${quote(this.#key)} was fired by hand, which makes no tick due. To run it now, call its method.`,
      );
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
