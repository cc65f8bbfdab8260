import { setImmediate } from 'node:timers/promises';
import { types } from 'node:util';
import { UseInterceptors } from '@nestjs/common';
import { InvalidOptionsError, NotBoundError } from '../../core/errors.js';
import type { Locker } from '../../core/lock/locker.js';
import { whenAwaited } from '../../core/lock/nesting.js';
import { lockerOf } from '../binding/binding.js';
import { copyMetadata } from '../instances.js';
import { requestPipeline } from '../transports/request-pipeline.js';
import type { DecoratedMethod } from './decorated-methods.js';

/** Makes one call of a decorated method. It may throw instead of rejecting. */
type Caller = (instance: unknown, args: unknown[]) => Promise<unknown>;

/** The functions that we have put in place of methods. */
export const wrappers = new WeakSet<object>();

/** Hands each call of a method to the application that its object belongs to. `plan` runs once for each, at the first call. */
export function wrapMethod(
  { decorator, target, name, title, label, original }: DecoratedMethod,
  descriptor: PropertyDescriptor,
  plan: (locker: Locker) => Caller,
): void {
  if (types.isGeneratorFunction(original) && !types.isAsyncFunction(original)) {
    throw new InvalidOptionsError(
      `${decorator} can't go on the generator ${title}, which has no way to wait for a lock. Make it an async generator.`,
    );
  }
  const callers = new WeakMap<Locker, Caller>();
  const callWith = (locker: Locker, instance: unknown, args: unknown[]): Promise<unknown> => {
    try {
      let caller = callers.get(locker);
      if (!caller) callers.set(locker, (caller = plan(locker)));
      return caller(instance, args);
    } catch (error) {
      return Promise.reject(error);
    }
  };
  const call = function (this: unknown, ...args: unknown[]): Promise<unknown> {
    return whenAwaited(() => {
      const locker = lockerOf(this);
      return locker ? callWith(locker, this, args) : untilBound(this, title).then((late) => callWith(late, this, args));
    });
  };
  descriptor.value = disguise(types.isGeneratorFunction(original) ? asGenerator(call) : call, original);
  wrappers.add(descriptor.value);
  // The microservices of a hybrid application get no global interceptors.
  UseInterceptors(requestPipeline(label))(target, name, descriptor);
}

/** Like any generator it begins at the first read, so that is when it asks for its lock. A skipped call yields nothing. */
function asGenerator(call: (...args: unknown[]) => Promise<unknown>) {
  return async function* (this: unknown, ...args: unknown[]): AsyncGenerator<unknown, unknown> {
    const generator = (await call.apply(this, args)) as AsyncGenerator | undefined;
    return generator && (yield* generator);
  };
}

/** Nest injects properties just after the constructor, so a call made from the constructor waits for that. */
async function untilBound(instance: unknown, title: string): Promise<Locker> {
  await setImmediate();
  const locker = lockerOf(instance);
  if (locker) return locker;
  throw new NotBoundError(
    `${title} did not run: it needs a lock, and no DistributedModule manages its object. Have Nest inject the object ` +
      'instead of making it with new. If a factory makes this call, add LockService to its inject. ' +
      "In a test, import DistributedTestingModule or call bindLocks(instance), from 'nestjs-distributed/testing'.",
  );
}

/** Gives `wrapper` the name, length and metadata of `original`, so that the order of decorators doesn't matter. */
export function disguise<T extends object>(wrapper: T, original: object): T {
  const { prototype: _, ...properties } = Object.getOwnPropertyDescriptors(original);
  Object.defineProperties(wrapper, properties);
  // MikroORM's @Transactional accepts only an async function.
  if (types.isAsyncFunction(original) && !types.isGeneratorFunction(original))
    Object.setPrototypeOf(wrapper, Object.getPrototypeOf(original));
  copyMetadata(original, wrapper);
  return wrapper;
}
