import { from } from 'rxjs';
import { InvalidOptionsError } from '../../core/errors.js';
import { quote } from '../../core/lock/keys.js';
import { planOnce } from '../../core/once/once-plan.js';
import { checkOnceOptions, hashFingerprint, type OnceOptions } from '../../core/once/once.options.js';
import { Emitted } from '../../core/once/result-items.js';
import { invalid } from '../../core/option-checks.js';
import { isRoute, takesResponse } from '../replays/route-metadata.js';
import { methodDecorator, type DecoratedMethod, type Decorator, type ProvidedMethod } from './decorated-methods.js';
import { keyAndPartsMaker, keyMaker, shapeOf } from './key-template.js';
import type { AsyncMethod } from './with-lock.decorator.js';
import { wrapMethod } from './wrap-method.js';

type FromArguments<This, Method> = (
  this: This,
  ...args: Method extends (...args: infer A) => unknown ? A : never
) => string;

/** Nothing more if the method fits; otherwise a property that no descriptor has, whose name is the compiler's message. */
type Fit<Method> = Method extends AsyncMethod ? unknown : { '@Once needs a method that returns a promise': never };

/**
 * Runs the method once for each key, and gives its result to every other call within `keep`, in any process:
 * `@Once('payment:{0.id}', { keep: '24h' })`. With `transaction: true`, put it below the transaction decorator.
 */
export function Once<This, Method>(
  key: NoInfer<string | FromArguments<This, Method>>,
  options: NoInfer<OnceOptions<FromArguments<This, Method>>>,
): (target: This, name: string | symbol, descriptor: TypedPropertyDescriptor<Method> & NoInfer<Fit<Method>>) => void;
export function Once(key: unknown, options: unknown): Decorator {
  return methodDecorator({ decorator: '@Once', key, options }, wrapInOnce);
}

function wrapInOnce(method: DecoratedMethod, descriptor: PropertyDescriptor): void {
  const { key, options, where, label, title, original } = method;
  const keyOf = keyMaker(key);
  if (Array.isArray(key)) throw invalid(`The key in ${where}`, key, 'one string, or a function');
  const checked = checkOnceOptions(where, options);
  const { fingerprint } = checked;
  if (fingerprint !== undefined && typeof fingerprint !== 'function')
    throw invalid(`fingerprint in ${where}`, fingerprint, "a function of the method's arguments");
  const fill = typeof key === 'string' ? keyAndPartsMaker(key) : undefined;
  wrapMethod(method, descriptor, (locker) => {
    const once = planOnce(locker, checked, { label, method: title });
    return async (instance, args) => {
      const result = await once({
        ...(fill?.(args) ?? { key: keyOf(instance, args) }),
        fingerprint: fingerprint && hashFingerprint(`The fingerprint in ${where}`, fingerprint.apply(instance, args)),
        instance,
        handler: () => original.apply(instance, args),
      });
      return result instanceof Emitted ? from(result.values) : result;
    };
  });
}

/** Refuses a use that would give a caller the wrong answer. `byShape` has the application's uses so far. @internal */
export function checkOnce(provided: ProvidedMethod, byShape: Map<string, ProvidedMethod>): void {
  const { method, instance } = provided;
  const { where, key, options } = method;
  if (isRoute(method) && takesResponse(method)) {
    throw new InvalidOptionsError(
      `${where} stands beside @Res() or @Next(), but stores only what the method returns. A retry would get another ` +
        'answer, or none. Use @Idempotent, which stores the whole answer, or move @Once to a service.',
    );
  }
  if (typeof key !== 'string') return;
  const { strategy = 'default' } = options as { strategy?: string };
  const shape = JSON.stringify([strategy.trim(), shapeOf(key)]);
  const first = byShape.get(shape) ?? provided;
  byShape.set(shape, first);
  if (first.method !== method) {
    throw new InvalidOptionsError(
      `${first.method.where} and ${where} make the same keys, from ${quote(key)}. One would return the other's result ` +
        'and never run. Begin each template with a word of its own or, if they do the same work, have both call one method.',
    );
  }
  if (first.instance.constructor !== instance.constructor) {
    throw new InvalidOptionsError(
      `${first.instance.constructor.name} and ${instance.constructor.name} both have ${where}, so one would return the ` +
        "other's result and never run. Give it a key function that adds a word of each class, such as " +
        'function (id) { return `${this.kind}:${id}`; }.',
    );
  }
}
