import { recordMethod } from './decorated-methods.js';
import { keyMaker, type KeyMaker } from './key-template.js';
import type { LockKey } from '../../core/lock/keys.js';
import type { Lock } from '../../core/lock/lock.js';
import { checkLockOptions, type CheckedOptions, type LockOptions } from '../../core/lock/lock.options.js';

/** The options of `@WhileLeader`. The `ttl` is how long a dead leader goes unreplaced. */
export type LeaderOptions = Pick<LockOptions, 'ttl' | 'strategy'>;

/** What `@WhileLeader` knows about a method. @internal */
export interface LeaderMethod {
  readonly key: KeyMaker;
  readonly options: CheckedOptions;
}

const LEADER_METHODS = Symbol('@WhileLeader');

/**
 * Runs the method on one instance at a time, from application start, and passes it the `Lock`. The method must end once
 * `lock.signal` aborts, on a loss or at shutdown. After a loss or an error its instance stands again; by returning it
 * resigns for good.
 */
export function WhileLeader<This>(
  key: NoInfer<LockKey | ((this: This) => LockKey)>,
  options?: LeaderOptions,
): <Method extends (lock: Lock) => PromiseLike<unknown>>(
  target: This,
  name: string | symbol,
  descriptor: TypedPropertyDescriptor<Method>,
) => void;
export function WhileLeader(
  key: unknown,
  options?: unknown,
): (target: object, name: string | symbol, descriptor?: PropertyDescriptor) => void {
  return (target, name, descriptor) => {
    recordMethod({ decorator: '@WhileLeader', template: key, options }, target, name, descriptor);
    const method: LeaderMethod = {
      key: keyMaker(key),
      options: checkLockOptions(`@WhileLeader on ${target.constructor.name}.${String(name)}`, options, [
        'ttl',
        'strategy',
      ]),
    };
    // Kept by name and not on the function, which another decorator may replace.
    Reflect.defineMetadata(LEADER_METHODS, new Map(leaderMethodsOf(target)).set(name, method), target);
  };
}

/** The `@WhileLeader` methods of an object by name, inherited ones included. @internal */
export function leaderMethodsOf(instance: object): ReadonlyMap<string | symbol, LeaderMethod> | undefined {
  return Reflect.getMetadata(LEADER_METHODS, instance);
}
