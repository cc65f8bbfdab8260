import { LockLostError } from '../../errors.js';
import type { Alarm } from '../../server/alarms.js';
import { within, type Frame } from '../call-chain.js';
import type { CallLock } from '../lock.js';
import type { LockSettings } from '../lock.options.js';

interface Observer {
  next(value: unknown): void;
  error(error: unknown): void;
  complete(): void;
}

interface Subscriber extends Observer {
  readonly closed: boolean;
  add(teardown: unknown): void;
}

/** As much of an RxJS Observable as it takes to make another from it, without importing RxJS. */
export interface Observable {
  subscribe(observer: Observer): unknown;
  lift(operator: (this: Subscriber) => void): Observable;
}

/** The test that RxJS makes itself. */
export function isObservable(value: Partial<Observable>): value is Observable {
  return typeof value.lift === 'function' && typeof value.subscribe === 'function';
}

/** Keeps `lock` until the last subscription to `source` ends, or for one ttl if there is none. A loss fails the stream. */
export function lockedObservable(
  source: Observable,
  lock: CallLock,
  settings: LockSettings,
  caller: Frame | undefined,
): Observable {
  const { strategy, ttl } = settings;
  let subscribers = 0;
  let finished = false;
  const finish = (): void => {
    finished = true;
    void lock.finish();
  };
  // A request may end in answer to this very result, so we ask it a moment later.
  const deadline = performance.now() + ttl;
  const ring = (now: number): void =>
    now >= deadline || caller?.hasLeft?.(settings) ? finish() : strategy.alarms.set(unclaimed, deadline);
  const unclaimed: Alarm = { dueAt: 0, heapIndex: -1, ring };
  strategy.alarms.set(unclaimed, caller?.hasLeft ? performance.now() : deadline);

  const subscribe = (subscriber: Subscriber): void => {
    if (finished) {
      return subscriber.error(
        new LockLostError(
          lock.loss ?? "The stream's lock has been released. Call the method again, and subscribe within one ttl.",
          lock.call,
        ),
      );
    }
    strategy.alarms.clear(unclaimed);
    subscribers++;
    const failIfLost = (outcome?: { cause: unknown }): boolean => {
      if (lock.loss !== undefined) subscriber.error(new LockLostError(lock.loss, { ...outcome, ...lock.call }));
      return subscriber.closed;
    };
    const onAbort = (): void => void failIfLost();
    lock.signal.addEventListener('abort', onAbort);
    if (!failIfLost()) {
      const observer = {
        next: (value: unknown) => failIfLost() || subscriber.next(value),
        error: (cause: unknown) => failIfLost({ cause }) || subscriber.error(cause),
        complete: () => failIfLost() || subscriber.complete(),
      };
      subscriber.add(within(lock, () => source.subscribe(observer)));
    }
    // Added after the source's own teardown, which therefore still runs under the lock.
    subscriber.add(() => {
      lock.signal.removeEventListener('abort', onAbort);
      if (--subscribers === 0) finish();
    });
  };
  return source.lift(function () {
    subscribe(this);
  });
}
