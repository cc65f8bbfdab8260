import type { LockKey } from '../../core/lock/keys.js';
import { checkLockOptions, type LockOptions } from '../../core/lock/lock.options.js';
import { methodDecorator, type Decorator } from './decorated-methods.js';
import { keyMaker } from './key-template.js';
import { wrapMethod } from './wrap-method.js';

export type AsyncMethod = (...args: never[]) => PromiseLike<unknown>;

/** A key in which `{0}` or `{1.user.id}` stand for arguments, several of them, or a function of the arguments. */
export type MethodKey<This, Method> =
  LockKey | ((this: This, ...args: Method extends (...args: infer A) => unknown ? A : never) => LockKey);

/** Nothing more if the method fits; otherwise a property that no descriptor has, whose name is the compiler's message. */
type Fit<Method, Busy> = Method extends AsyncMethod
  ? 'skip' extends Busy
    ? undefined extends Awaited<ReturnType<Method>>
      ? unknown
      : { "With onBusy: 'skip' the method's result must allow undefined": never }
    : unknown
  : Method extends (...args: never[]) => AsyncGenerator<unknown, unknown, never>
    ? unknown
    : { '@WithLock needs a method that returns a promise': never };

/**
 * Runs each call of the method under a lock: `@WithLock('stock:{0.sku}')`. A key names the same lock in every class and
 * process. Inside a transaction, the lock is held until that has ended.
 */
export function WithLock<This, Method, Busy extends 'throw' | 'skip' = 'throw'>(
  key: NoInfer<MethodKey<This, Method>>,
  options?: LockOptions<Busy>,
): (
  target: This,
  name: string | symbol,
  descriptor: TypedPropertyDescriptor<Method> & NoInfer<Fit<Method, Busy>>,
) => void;
export function WithLock(key: unknown, options?: unknown): Decorator {
  return methodDecorator({ decorator: '@WithLock', key, options }, (method, descriptor) => {
    const { where, label, title, original } = method;
    const keyOf = keyMaker(key);
    const checked = checkLockOptions(where, options);
    wrapMethod(method, descriptor, (locker) => {
      const settings = { ...locker.settings(checked), label, method: title };
      return (instance, args) => locker.run(keyOf(instance, args), settings, () => original.apply(instance, args));
    });
  });
}
