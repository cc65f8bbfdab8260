import { Observable } from 'rxjs';
import { LockLostError } from '../errors.js';
import type { Alarm } from './alarms.js';
import { within } from './call-chain.js';
import type { CallLock } from './lock.js';
import type { LockSettings } from './lock.options.js';

/** Keeps `lock` until the last subscription to `source` ends, or for one ttl if there is none. A loss fails the stream. */
export function lockedStream<T>(source: Observable<T>, lock: CallLock, { server, ttl }: LockSettings): Observable<T> {
  let subscribers = 0;
  let finished = false;
  const finish = (): void => {
    finished = true;
    void lock.finish();
  };
  const unclaimed: Alarm = { dueAt: 0, slot: -1, ring: finish };
  server.alarms.set(unclaimed, performance.now() + ttl);

  return new Observable<T>((subscriber) => {
    if (finished) {
      throw new LockLostError(
        lock.loss ?? "The stream's lock has been released. Call the method again, and subscribe within one ttl.",
      );
    }
    server.alarms.clear(unclaimed);
    subscribers++;
    const failIfLost = (outcome?: { cause: unknown }): boolean => {
      if (lock.loss !== undefined) subscriber.error(new LockLostError(lock.loss, outcome));
      return subscriber.closed;
    };
    const onAbort = (): void => void failIfLost();
    lock.signal.addEventListener('abort', onAbort);
    if (!failIfLost()) {
      const observer = {
        next: (value: T) => failIfLost() || subscriber.next(value),
        error: (cause: unknown) => failIfLost({ cause }) || subscriber.error(cause),
        complete: () => failIfLost() || subscriber.complete(),
      };
      subscriber.add(within(lock, () => source.subscribe(observer)));
    }
    // Added after the source's own teardown, which therefore still runs under the lock.
    return () => {
      lock.signal.removeEventListener('abort', onAbort);
      if (--subscribers === 0) finish();
    };
  });
}
