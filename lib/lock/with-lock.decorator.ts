import { setImmediate } from 'node:timers/promises';
import { UseInterceptors } from '@nestjs/common';
import { InvalidOptionsError, NotBoundError } from '../errors.js';
import { interceptorOf, requireBinding } from './binding.js';
import { keyMaker } from './key-template.js';
import type { LockKey } from './keys.js';
import type { LockedMethod } from './lock.interceptor.js';
import { checkLockOptions, type LockOptions } from './lock.options.js';
import { requestPipeline } from './request-pipeline.js';

type AsyncMethod = (...args: never[]) => PromiseLike<unknown>;

/** A key in which `{0}` or `{1.user.id}` stand for arguments, several of them, or a function of the arguments. */
type MethodKey<This, Method> =
  LockKey | ((this: This, ...args: Method extends (...args: infer A) => unknown ? A : never) => LockKey);

/** Nothing more if the method fits; otherwise a property that no descriptor has, whose name is the compiler's message. */
type Fit<Method, Busy> = Method extends AsyncMethod
  ? 'skip' extends Busy
    ? undefined extends Awaited<ReturnType<Method>>
      ? unknown
      : { "With onBusy: 'skip' the method's result must allow undefined": never }
    : unknown
  : { '@WithLock needs a method that returns a promise': never };

/**
 * Runs each call of the method under a lock: `@WithLock('stock:{0.sku}')`. A key names the same lock in every class and
 * process. Put it above a transaction decorator, so that the commit happens under the lock.
 */
export function WithLock<This, Method, Busy extends 'throw' | 'skip' = 'throw'>(
  key: NoInfer<MethodKey<This, Method>>,
  options?: LockOptions<Busy>,
): (
  target: This,
  name: string | symbol,
  descriptor: TypedPropertyDescriptor<Method> & NoInfer<Fit<Method, Busy>>,
) => void;
export function WithLock(
  key: unknown,
  options?: unknown,
): (target: object, name: string | symbol, descriptor?: PropertyDescriptor) => void {
  return (target, name, descriptor) => {
    if (typeof target === 'function' || typeof descriptor?.value !== 'function') {
      throw new InvalidOptionsError(`@WithLock goes on instance methods, and ${String(name)} is not one.`);
    }
    const title = `${target.constructor.name}.${String(name)}`;
    const method: LockedMethod = {
      key: keyMaker(key),
      options: checkLockOptions(`@WithLock on ${title}`, options),
      original: descriptor.value,
    };
    descriptor.value = disguise(function (this: unknown, ...args: unknown[]): Promise<unknown> {
      return interceptorOf(this)?.call(method, this, args) ?? callOnceBound(method, this, args, title);
    }, method.original);
    requireBinding(target);
    // The microservices of a hybrid application get no global interceptors.
    UseInterceptors(requestPipeline)(target, name, descriptor);
  };
}

/** Nest injects properties just after the constructor, so a call made from the constructor waits for that. */
async function callOnceBound(
  method: LockedMethod,
  instance: unknown,
  args: unknown[],
  title: string,
): Promise<unknown> {
  await setImmediate();
  const interceptor = interceptorOf(instance);
  if (interceptor) return interceptor.call(method, instance, args);
  throw new NotBoundError(
    `${title} did not run: it needs a lock, and no DistributedModule manages its object. Have Nest inject the object ` +
      "instead of making it with new. In a test, import DistributedTestingModule or call bindLocks(instance), from 'nestjs-distributed/testing'.",
  );
}

/** Gives `wrapper` the name, length and metadata of `original`, so that the order of decorators doesn't matter. */
function disguise<T extends object>(wrapper: T, original: object): T {
  const { prototype: _, ...properties } = Object.getOwnPropertyDescriptors(original);
  Object.defineProperties(wrapper, properties);
  for (const key of Reflect.getOwnMetadataKeys(original))
    Reflect.defineMetadata(key, Reflect.getOwnMetadata(key, original), wrapper);
  return wrapper;
}
