import type { LockKey } from '../../core/lock/keys.js';
import type { Lock } from '../../core/lock/lock.js';
import { checkLockOptions, type LockOptions } from '../../core/lock/lock.options.js';
import { methodDecorator, type Decorator } from './decorated-methods.js';
import { keyMaker } from './key-template.js';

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
export function WhileLeader(key: unknown, options?: unknown): Decorator {
  // The method stays as it is, and `Leaders` calls it. This only throws for a bad template or option.
  return methodDecorator({ decorator: '@WhileLeader', key, options }, ({ where }) => {
    keyMaker(key);
    checkLockOptions(where, options, ['ttl', 'strategy']);
  });
}
