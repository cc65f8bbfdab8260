import { fence, type FenceOptions } from './fence/fence.js';
import { endLease, extendLease, takeLease, type Lease, type LeaseOptions } from './lease.js';
import { IMPORT_THE_MODULE, madeByHand } from './missing-module.js';
import { callForget, callOnce, type OnceResult } from './once/once-plan.js';
import type { OnceOptions } from './once/once.options.js';
import { inspectLock, listLocks, revokeLock, type ListOptions, type RevokeOptions } from './operating.js';
import { invalid, type Duration } from './option-checks.js';
import type { ListedLock, LockState } from './strategy.js';
import type { OnceTransactionOptions } from './transaction/exactly-once.js';
import { runUsersTransaction, type TransactionOptions } from './transaction/transaction.js';
import { detached } from './lock/call-chain.js';
import type { LockKey } from './lock/keys.js';
import type { Lock } from './lock/lock.js';
import { ALL_OPTIONS, checkLockOptions, type LockOptions } from './lock/lock.options.js';
import type { Locker } from './lock/locker.js';
import { whenAwaited } from './lock/nesting.js';

const ACQUIRE_OPTIONS = ALL_OPTIONS.filter((name) => name !== 'onBusy');

/** Makes a call that needs to know if it is awaited. It is not async, since a suspended function would add a quarter to a held lock's memory. */
function call<T>(work: () => Promise<T>): Promise<T> {
  try {
    return whenAwaited(work);
  } catch (error) {
    return Promise.reject(error);
  }
}

/** Takes locks without a decorator, and tells a handler about the lock that it runs under. */
export class LockService {
  /** Nest logs this with the class when it can't inject it. @internal */
  static readonly fix = IMPORT_THE_MODULE;

  private readonly locker!: Locker;

  /** @internal */
  constructor(locker: Locker) {
    if (!locker) throw madeByHand('LockService');
    // Not a #field, which would break behind a Proxy; not enumerable, so that logging a service doesn't print its insides.
    Object.defineProperty(this, 'locker', { value: locker, enumerable: false });
  }

  /** Runs `handler` under the lock. If the lock was lost meanwhile, it rejects with `LockLostError`. */
  withLock<T>(key: LockKey, handler: (lock: Lock) => T, options?: LockOptions): Promise<Awaited<T>>;
  withLock<T>(
    key: LockKey,
    handler: (lock: Lock) => T,
    options: LockOptions<'throw' | 'skip'>,
  ): Promise<Awaited<T> | undefined>;
  withLock(key: LockKey, handler: (lock: Lock) => unknown, options?: unknown): Promise<unknown> {
    return call(() => {
      if (typeof handler !== 'function') throw invalid("withLock's second argument", handler, 'the function to run');
      return this.locker.run(key, this.locker.settings(checkLockOptions("withLock's options", options)), handler);
    });
  }

  /** Takes a lock that is renewed until you release it. Nothing re-enters it, and `current()` doesn't see it. */
  acquire(key: LockKey, options?: Omit<LockOptions, 'onBusy'>): Promise<Lock> {
    return call(() => {
      const settings = this.locker.settings(checkLockOptions("acquire's options", options, ACQUIRE_OPTIONS));
      return this.locker.run(key, settings) as Promise<Lock>;
    });
  }

  /** Like `acquire`, but `null` when the lock is taken. It tries once, unless given a `wait`. An outage is still an error. */
  tryAcquire(key: LockKey, options?: Omit<LockOptions, 'onBusy'>): Promise<Lock | null> {
    return call(async () => {
      const settings = this.locker.settings({
        wait: 0,
        ...checkLockOptions("tryAcquire's options", options, ACQUIRE_OPTIONS),
      });
      return ((await this.locker.run(key, { ...settings, skip: true })) as Lock | undefined) ?? null;
    });
  }

  /**
   * Runs `handler` under the key's lock, and stores its result for `keep`. Every other call until then, in any process, gets
   * that result without running. An error is not stored, so the next caller runs.
   */
  once<T>(key: string, handler: (lock: Lock) => T, options: OnceOptions): Promise<OnceResult<T>> {
    return call(() => callOnce(this.locker, key, handler, options) as Promise<OnceResult<T>>);
  }

  /** Removes the result that `once` stored, and tells whether there was one. A handler that is running stores none. */
  forget(key: string, options: Pick<LockOptions, 'strategy'> & OnceTransactionOptions = {}): Promise<boolean> {
    return call(() => callForget(this.locker, key, options));
  }

  /** Takes an exclusive lock that outlasts this process, until its `ttl` is over or any process ends it. */
  lease(key: string, options: LeaseOptions): Promise<Lease> {
    return takeLease(this.locker, key, options);
  }

  /** Has a lease end `ttl` from now, which may be sooner than before. If it has ended, this rejects with `LockLostError`. */
  extendLease(lease: Lease, ttl: Duration): Promise<Lease> {
    return extendLease(this.locker, lease, ttl);
  }

  /** Frees a lease's key. It resolves to false if the lease had ended already. */
  endLease(lease: Lease): Promise<boolean> {
    return endLease(this.locker, lease);
  }

  /**
   * Has the database refuse the current transaction if a later holder of the current lock has been there. Call it first in the
   * transaction. If it rejects, roll back.
   */
  fence(options?: FenceOptions): Promise<void>;
  /** For a transaction that the module doesn't see: `run` runs one SQL statement in it. */
  fence(run: (sql: string) => PromiseLike<unknown>, options?: FenceOptions): Promise<void>;
  fence(run?: unknown, options?: unknown): Promise<void> {
    return fence(this.locker, run, options);
  }

  /** Runs a transaction of a client that the module doesn't find by itself, so that locks and fences know of it. */
  transaction<Tx, T>(
    begin: (run: (tx: Tx) => Promise<T>) => PromiseLike<unknown>,
    work: (tx: Tx) => T | PromiseLike<T>,
    options?: TransactionOptions<Tx>,
  ): Promise<T> {
    return runUsersTransaction(begin, work, options) as Promise<T>;
  }

  /** The lock of the innermost handler that this code runs in. */
  current(): Lock | undefined {
    return this.locker.current();
  }

  /** Runs `work` outside the caller's locks, so that it queues like a stranger. For work that a handler doesn't await. */
  detach<T>(work: () => T): T {
    return detached(work);
  }

  /** The keys that are held or waited for, the most contended first. A snapshot for people to look at. */
  list(options?: ListOptions): Promise<ListedLock[]> {
    return listLocks(this.locker, options);
  }

  /** Takes a key from its holders, who are told first. It resolves to their number once they no longer hold. */
  revoke(key: string, options?: RevokeOptions): Promise<number> {
    return revokeLock(this.locker, key, options);
  }

  /** Who holds a key, and how many wait for it. A snapshot for people to look at, not a way to coordinate. */
  inspect(key: string, options?: Pick<LockOptions, 'strategy'>): Promise<LockState> {
    return inspectLock(this.locker, key, options);
  }
}
