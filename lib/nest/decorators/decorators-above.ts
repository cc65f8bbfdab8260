import { types } from 'node:util';
import { currentFrame, within } from '../../core/lock/call-chain.js';
import type { Locker } from '../../core/lock/locker.js';
import { hasLeftTransaction, unattended } from '../../core/lock/nesting.js';
import { lockerOf } from '../binding/binding.js';
import { copyMetadata } from '../instances.js';
import type { DecoratedMethod } from './decorated-methods.js';
import { wrappers } from './wrap-method.js';

/**
 * A listener's locked call waits for the emitter's transaction to end, and runs outside it. The decorators above ours must do
 * the same. Otherwise a `@Transactional` among them would join that transaction, and the method would then run in none.
 * The wrapper goes on the user's class and stays there. It knows no application, so one serves them all.
 */
export function coverDecoratorsAbove({ target, name, label, original }: DecoratedMethod): void {
  // A decorator that binds the method leaves a getter, which has to stay one. A generator's caller expects no promise.
  const { value, configurable } = Object.getOwnPropertyDescriptor(target, name) ?? {};
  if (typeof value !== 'function' || !configurable || wrappers.has(value) || types.isGeneratorFunction(original))
    return;
  // A Proxy, so that a test's spy is still one.
  const cover = new Proxy(value, {
    apply(method, self: unknown, args: unknown[]): unknown {
      const locker = hasLeftTransaction() ? lockerOf(self) : undefined;
      if (!locker) return Reflect.apply(method, self, args);
      return outsideTransaction(locker, label, () => Reflect.apply(method, self, args));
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
