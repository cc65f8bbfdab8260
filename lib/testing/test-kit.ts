import { types } from 'node:util';
import type { DistributedOptions } from '../core/distributed.options.js';
import { InvalidLockKeyError } from '../core/errors.js';
import { bind } from '../nest/binding/binding.js';
import { checkKey, quote } from '../core/lock/keys.js';
import { LockInterceptor } from '../nest/binding/lock.interceptor.js';
import { checkLockOptions, DEFAULT_OPTIONS } from '../core/lock/lock.options.js';
import { LockService } from '../core/lock.service.js';
import { duration, flag, invalid, optionsOf } from '../core/option-checks.js';
import { Runtime } from '../core/runtime.js';
import { snowflakeSettings } from '../core/snowflake/snowflake.options.js';
import type { SnowflakeService } from '../core/snowflake/snowflake.service.js';
import type { Tick } from '../core/ticks/job.js';
import { decoratedMethodsOf } from '../nest/decorators/decorated-methods.js';
import { jobOf } from '../nest/decorators/once-per-tick.decorator.js';
import { idsFromClock, predictableIds } from './test-ids.js';
import { TestLocker } from './test-locker.js';

/** As in `DistributedModule.forRoot`, except that `shutdownTimeout` is 0 by default. */
export interface DistributedTestOptions extends Pick<DistributedOptions, 'lock' | 'snowflake' | 'shutdownTimeout'> {
  /** Issues ids from the clock, and not the same ones on every run. For tests whose database outlives them. */
  realIds?: boolean;
}

/**
 * Real locks and ids with no server, and faults on demand. Get it from a module that imports
 * `DistributedTestingModule`, or make one for `bindLocks`. Its controls apply to every strategy, whatever its name.
 */
export class DistributedTestKit {
  /** Real locks, which this kit's controls apply to. */
  readonly locks: LockService;
  /** Issues the same ids on every run, unless `realIds` is set. */
  readonly ids: SnowflakeService;
  /** @internal */
  readonly runtime: Runtime;
  readonly #locker: TestLocker;

  constructor(options: DistributedTestOptions = {}) {
    const known = ['lock', 'snowflake', 'shutdownTimeout', 'realIds'] as const;
    const {
      lock,
      snowflake,
      shutdownTimeout = 0,
      realIds = false,
    } = optionsOf("the testing kit's options", options, known);
    const ids = (flag('realIds', realIds) ? idsFromClock : predictableIds)(snowflakeSettings(snowflake));
    this.#locker = new TestLocker(checkLockOptions("the testing kit's lock options", lock, DEFAULT_OPTIONS));
    this.runtime = new Runtime(this.#locker, ids, duration('shutdownTimeout', shutdownTimeout, 0));
    this.runtime.connect = async () => {
      for (const strategy of this.#locker.strategies.values()) strategy.connected(strategy.backend);
      ids.resume();
    };
    this.locks = new LockService(this.#locker);
    this.ids = ids.service;
  }

  /**
   * Has another instance hold `key` until the returned function is called. Calls for it fail at once, as if their `wait`
   * had run out; only one that waits for ever, such as a leader's, queues.
   */
  makeBusy(key: string): () => void {
    this.#locker.setBusy(checkKey(key), true);
    return () => this.#locker.setBusy(key, false);
  }

  /** Takes `key` from all who hold it: their signals abort, and their calls reject with `LockLostError`. */
  loseLock(key: string): void {
    if (this.#locker.revoke(checkKey(key)) > 0) return;
    throw new InvalidLockKeyError(
      `Nobody holds ${quote(key)}, so it can't be lost. Call loseLock while the method runs, such as from a mock that it calls.`,
    );
  }

  /**
   * Cuts the server off until the returned function is called. Calls fail at once with `BackendUnavailableError`, and
   * holders lose their locks when their `ttl` runs out. Ids go on, as they do in a real outage.
   */
  makeUnavailable(): () => void {
    this.#locker.setAvailable(false);
    return () => this.#locker.setAvailable(true);
  }

  /**
   * Runs a `@OncePerTick` method for the tick that is `due`, under its lock, and settles as the method does. The job's record is
   * left alone, so the same tick can be run again.
   */
  async runTick<Name extends string, Result>(
    instance: Record<NoInfer<Name>, (tick: Tick, lock: never) => PromiseLike<Result>>,
    name: Name,
    due: Date = new Date(),
  ): Promise<Result> {
    if (typeof instance !== 'object' || instance === null)
      throw invalid("runTick's first argument", instance, 'an object, such as module.get(Billing)');
    const method = decoratedMethodsOf(instance).find((each) => each.name === name && each.decorator === '@OncePerTick');
    if (!method) throw invalid("runTick's second argument", name, 'the name of a method that has @OncePerTick');
    if (!types.isDate(due)) throw invalid("runTick's third argument", due, 'a Date');
    const { key, settings, run } = jobOf(this.#locker, instance, method);
    return (await this.#locker.run(key, settings, (lock) => run({ due }, lock))) as Result;
  }

  /** Ends the locks that are still held, and their timers. Closing a testing module does this for its kit. */
  close(): Promise<void> {
    return this.runtime.close();
  }
}

/** Makes the decorated methods of an object made with `new` work, on `kit` or on a kit of its own. Returns the object. */
export function bindLocks<T extends object>(instance: T, kit: DistributedTestKit = new DistributedTestKit()): T {
  if (typeof instance !== 'object' || instance === null)
    throw invalid("bindLocks's first argument", instance, 'an object, such as new OrdersService()');
  if (!(kit instanceof DistributedTestKit)) throw invalid("bindLocks's second argument", kit, 'a DistributedTestKit');
  bind(instance, new LockInterceptor(kit.runtime.locker));
  return instance;
}
