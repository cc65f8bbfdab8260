import { setImmediate } from 'node:timers/promises';
import { types } from 'node:util';
import { UseInterceptors } from '@nestjs/common';
import { InvalidOptionsError, NotBoundError } from '../../core/errors.js';
import { whenAwaited } from '../../core/lock/nesting.js';
import { interceptorOf } from '../binding/binding.js';
import type { CallPlan } from '../binding/lock.interceptor.js';
import { copyMetadata } from '../integrations/integration.js';
import { requestPipeline } from '../transports/request-pipeline.js';
import { recordMethod, type DecoratedMethod } from './decorated-methods.js';
import { keyMaker, type KeyMaker } from './key-template.js';

/** What a decorator knows about its method when the class loads. */
export interface WrappedMethod extends DecoratedMethod {
  /** A name for telemetry, with no argument in it: the key's templates, or `Orders.place` if the key is a function. */
  readonly label: string;
  /** `Orders.place`. */
  readonly title: string;
  readonly key: KeyMaker;
  readonly original: (...args: unknown[]) => unknown;
}

export type WrappingDecorator = (target: object, name: string | symbol, descriptor?: PropertyDescriptor) => void;

/**
 * A decorator that hands each call of a method to the application that its object belongs to. `plan` runs when the
 * class loads, so that bad options throw early.
 */
export function wrapMethod(
  decorator: string,
  key: unknown,
  plan: (method: WrappedMethod) => CallPlan,
  options?: unknown,
): WrappingDecorator {
  return (target, name, descriptor) => {
    const method = recordMethod({ decorator, template: key, options }, target, name, descriptor);
    const title = `${target.constructor.name}.${String(name)}`;
    const original: WrappedMethod['original'] = descriptor!.value;
    const makeKey = keyMaker(key);
    const label = typeof key === 'function' ? title : [key].flat().join(', ');
    const callPlan = plan({ ...method, key: makeKey, label, title, original });
    const call = function (this: unknown, ...args: unknown[]): Promise<unknown> {
      return whenAwaited(
        () => interceptorOf(this)?.call(callPlan, this, args) ?? callOnceBound(callPlan, this, args, title),
      );
    };
    if (types.isGeneratorFunction(original) && !types.isAsyncFunction(original)) {
      throw new InvalidOptionsError(
        `${decorator} can't go on the generator ${title}, which has no way to wait for a lock. Make it an async generator.`,
      );
    }
    descriptor!.value = disguise(types.isGeneratorFunction(original) ? asGenerator(call) : call, original);
    // The microservices of a hybrid application get no global interceptors.
    UseInterceptors(requestPipeline(label))(target, name, descriptor!);
  };
}

/** Like any generator it begins at the first read, so that is when it asks for its lock. A skipped call yields nothing. */
function asGenerator(call: (...args: unknown[]) => Promise<unknown>) {
  return async function* (this: unknown, ...args: unknown[]): AsyncGenerator<unknown, unknown> {
    const generator = (await call.apply(this, args)) as AsyncGenerator | undefined;
    return generator && (yield* generator);
  };
}

/** Nest injects properties just after the constructor, so a call made from the constructor waits for that. */
async function callOnceBound(plan: CallPlan, instance: unknown, args: unknown[], title: string): Promise<unknown> {
  await setImmediate();
  const interceptor = interceptorOf(instance);
  if (interceptor) return interceptor.call(plan, instance, args);
  throw new NotBoundError(
    `${title} did not run: it needs a lock, and no DistributedModule manages its object. Have Nest inject the object ` +
      "instead of making it with new. In a test, import DistributedTestingModule or call bindLocks(instance), from 'nestjs-distributed/testing'.",
  );
}

/** Gives `wrapper` the name, length and metadata of `original`, so that the order of decorators doesn't matter. @internal */
export function disguise<T extends object>(wrapper: T, original: object): T {
  const { prototype: _, ...properties } = Object.getOwnPropertyDescriptors(original);
  Object.defineProperties(wrapper, properties);
  // MikroORM's @Transactional accepts only an async function.
  if (types.isAsyncFunction(original) && !types.isGeneratorFunction(original))
    Object.setPrototypeOf(wrapper, Object.getPrototypeOf(original));
  copyMetadata(original, wrapper);
  return wrapper;
}
