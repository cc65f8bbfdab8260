import { ShuttingDownError } from '../errors.js';
import { IMPORT_THE_MODULE, madeByHand } from '../missing-module.js';
import { invalid } from '../option-checks.js';
import type { LockState } from '../strategies/strategy.js';
import { detached } from './call-chain.js';
import { checkKey, type LockKey } from './keys.js';
import type { Lock } from './lock.js';
import { ALL_OPTIONS, checkLockOptions, type LockOptions } from './lock.options.js';
import type { Locker } from './locker.js';

const ACQUIRE_OPTIONS = ALL_OPTIONS.filter((name) => name !== 'onBusy');

/** Takes locks without a decorator, and tells a handler about the lock that it runs under. */
export class LockService {
  /** Nest logs this with the class when it can't inject it. @internal */
  static readonly fix = IMPORT_THE_MODULE;

  private readonly locker!: Locker;

  /** @internal */
  constructor(locker: Locker) {
    if (!locker) throw madeByHand('LockService');
    // Not a #field, which would break behind a Proxy; not enumerable, so that logging a service doesn't print its insides.
    Object.defineProperty(this, 'locker', { value: locker });
  }

  /** Runs `handler` under the lock. If the lock was lost meanwhile, it rejects with `LockLostError`. */
  withLock<T>(key: LockKey, handler: (lock: Lock) => T, options?: LockOptions): Promise<Awaited<T>>;
  withLock<T>(
    key: LockKey,
    handler: (lock: Lock) => T,
    options: LockOptions<'throw' | 'skip'>,
  ): Promise<Awaited<T> | undefined>;
  withLock(key: LockKey, handler: (lock: Lock) => unknown, options?: unknown): Promise<unknown> {
    // Not async: a suspended function would add a quarter to the memory of each held lock.
    try {
      if (typeof handler !== 'function') throw invalid("withLock's second argument", handler, 'the function to run');
      return this.locker.run(key, this.locker.settings(checkLockOptions("withLock's options", options)), handler);
    } catch (error) {
      return Promise.reject(error);
    }
  }

  /** Takes a lock that is renewed until you release it. Nothing re-enters it, and `current()` doesn't see it. */
  async acquire(key: LockKey, options?: Omit<LockOptions, 'onBusy'>): Promise<Lock> {
    const settings = this.locker.settings(checkLockOptions("acquire's options", options, ACQUIRE_OPTIONS));
    return (await this.locker.run(key, settings)) as Lock;
  }

  /** Like `acquire`, but `null` when the lock is taken. It tries once, unless given a `wait`. An outage is still an error. */
  async tryAcquire(key: LockKey, options?: Omit<LockOptions, 'onBusy'>): Promise<Lock | null> {
    const settings = this.locker.settings({
      wait: 0,
      ...checkLockOptions("tryAcquire's options", options, ACQUIRE_OPTIONS),
    });
    return ((await this.locker.run(key, { ...settings, skip: true })) as Lock | undefined) ?? null;
  }

  /** The lock of the innermost handler that this code runs in. */
  current(): Lock | undefined {
    return this.locker.current();
  }

  /** Runs `work` outside the caller's locks, so that it queues like a stranger. For work that a handler doesn't await. */
  detach<T>(work: () => T): T {
    return detached(work);
  }

  /** Who holds a key, and how many wait for it. A snapshot for people to look at, not a way to coordinate. */
  async inspect(key: string, options?: Pick<LockOptions, 'strategy'>): Promise<LockState> {
    const { server } = this.locker.settings(checkLockOptions("inspect's options", options, ['strategy']));
    if (this.locker.state === 'closed') throw new ShuttingDownError('The application has closed.');
    return await server.backend.inspect(checkKey(key));
  }
}
