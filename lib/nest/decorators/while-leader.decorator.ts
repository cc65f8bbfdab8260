import { recordMethod, type DecoratedMethod } from './decorated-methods.js';
import { keyMaker } from './key-template.js';
import type { LockKey } from '../../core/lock/keys.js';
import type { Lock } from '../../core/lock/lock.js';
import { checkLockOptions, type CheckedOptions, type LockOptions } from '../../core/lock/lock.options.js';

/** The options of `@WhileLeader`. The `ttl` is how long a dead leader goes unreplaced. */
export type LeaderOptions = Pick<LockOptions, 'ttl' | 'strategy'>;

/**
 * Runs the method on one instance at a time, from application start, and passes it the `Lock`. The instance leads, also
 * after the method has returned, until `lock.signal` aborts: stop all that the method started then. After a loss or an
 * error the instance queues to lead again. `lock.release()` resigns for good.
 */
export function WhileLeader<This>(
  key: NoInfer<LockKey | ((this: This) => LockKey)>,
  options?: LeaderOptions,
): <Method extends (lock: Lock) => unknown>(
  target: This,
  name: string | symbol,
  descriptor: TypedPropertyDescriptor<Method>,
) => void;
export function WhileLeader(
  key: unknown,
  options?: unknown,
): (target: object, name: string | symbol, descriptor?: PropertyDescriptor) => void {
  return (target, name, descriptor) => {
    const method = recordMethod({ decorator: '@WhileLeader', template: key, options }, target, name, descriptor);
    // A bad template or option throws now, when the class loads.
    keyMaker(key);
    leaderOptions(method);
  };
}

/** @internal */
export function leaderOptions({ where, options }: DecoratedMethod): CheckedOptions {
  return checkLockOptions(where, options, ['ttl', 'strategy']);
}
