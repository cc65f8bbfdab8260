import { types } from 'node:util';
import { currentFrame, within, type Frame } from '../../core/lock/call-chain.js';
import { checkKeys } from '../../core/lock/keys.js';
import { checkLockOptions } from '../../core/lock/lock.options.js';
import type { Locker } from '../../core/lock/locker.js';
import { hasLeftTransaction, unattended } from '../../core/lock/nesting.js';
import { checkOnceOptions } from '../../core/once/once.options.js';
import { lockerOf } from '../binding/binding.js';
import { copyMetadata, probe } from '../instances.js';
import type { DecoratedMethod } from './decorated-methods.js';
import { keyMaker } from './key-template.js';
import { wrappers } from './wrap-method.js';

/**
 * Wraps the decorators above a method's outermost `@WithLock` or `@Once`, for the calls that an event makes. A `@Transactional`
 * among them must neither join the emitter's transaction nor take a connection before the lock has been granted.
 * The wrapper goes on the user's class and stays there. It knows no application, so one serves them all.
 */
export function coverDecoratorsAbove(method: DecoratedMethod): void {
  const { decorator, target, name, title, label, where, options, original } = method;
  // A decorator that binds the method leaves a getter, which has to stay one. A generator's caller expects no promise.
  const { value, configurable } = Object.getOwnPropertyDescriptor(target, name) ?? {};
  if (typeof value !== 'function' || !configurable || wrappers.has(value) || types.isGeneratorFunction(original))
    return;
  const keyOf = keyMaker(method.key);
  const checked = decorator === '@Once' ? checkOnceOptions(where, options).lock : checkLockOptions(where, options);
  // A Proxy, so that a test's spy is still one.
  const cover = new Proxy(value, {
    apply(decorated, self: unknown, args: unknown[]): unknown {
      const call = (): unknown => Reflect.apply(decorated, self, args);
      const left = hasLeftTransaction();
      const locker = left || unattended(currentFrame()) ? lockerOf(self) : undefined;
      if (!locker) return call();
      const lockFirst = (transaction: () => Promise<unknown>): Promise<unknown> | undefined => {
        // If there is no key, the method's own call says why.
        const keys = probe(() => checkKeys(keyOf(self, args)));
        const settings = { ...locker.settings(checked), label, method: title };
        return keys && settings.reentrant && !settings.skip ? locker.run(keys, settings, transaction) : undefined;
      };
      const work = (): unknown => lockingFirst(lockFirst, call);
      return left ? outsideTransaction(locker, label, work) : work();
    },
  });
  copyMetadata(value, cover);
  wrappers.add(cover);
  Object.defineProperty(target, name, { value: cover });
}

/** Waits and steps out of the transaction as a locked call does, and then runs `work`. */
function outsideTransaction(locker: Locker, label: string, work: () => unknown): Promise<unknown> {
  return locker.begin([label], locker.settings({}), async () => {
    // This frame has left no transaction. Otherwise the locked call in `work` would step out again, and so lose the
    // async context that a decorator has set by then, such as MikroORM's request context.
    const frame = { outer: undefined, over: false, patient: unattended(currentFrame()) !== undefined };
    return within(frame, work);
  });
}

/** Has a transaction that `call` begins go through `lockFirst`. A burst of events would otherwise fill the pool, and wait for ever. */
function lockingFirst(lockFirst: Frame['lockFirst'], call: () => unknown): unknown {
  const frame = { outer: currentFrame(), over: false, lockFirst };
  let result: unknown;
  try {
    result = within(frame, call);
    return types.isPromise(result) ? result.finally(() => (frame.over = true)) : result;
  } finally {
    if (!types.isPromise(result)) frame.over = true;
  }
}
