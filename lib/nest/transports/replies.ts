import { isObservable, Observable } from 'rxjs';
import { currentFrame, within } from '../../core/lock/call-chain.js';
import { hasMethods, probe, wrapInstance } from '../instances.js';

/**
 * A `ClientProxy` delivers every reply in the async context of the call that opened its connection. An operator such as
 * `mergeMap` would then re-enter that call's locks, and wait for those of its own. So each reply gets its subscriber's frame.
 */
export function coverReplies(instance: object): void {
  // The methods must come from the class, since a test's automatic mock has every method that it is asked for.
  const prototype = probe(() => Object.getPrototypeOf(instance));
  if (!hasMethods(prototype, 'send', 'emit', 'connect', 'createObserver') || !hasMethods(instance, 'send')) return;
  wrapInstance(instance, 'send', (proceed, args) => {
    const replies = proceed(...args);
    if (!isObservable(replies)) return replies;
    return new Observable((subscriber) => {
      const frame = currentFrame();
      return replies.subscribe({
        next: (reply) => within(frame, () => subscriber.next(reply)),
        error: (error) => within(frame, () => subscriber.error(error)),
        complete: () => within(frame, () => subscriber.complete()),
      });
    });
  });
}
