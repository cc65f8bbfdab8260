import { from } from 'rxjs';
import { planOnce } from '../../core/once/once-plan.js';
import { checkOnceOptions, hashFingerprint, type OnceOptions } from '../../core/once/once.options.js';
import { Emitted } from '../../core/once/result-items.js';
import { invalid } from '../../core/option-checks.js';
import type { CallPlan } from '../binding/lock.interceptor.js';
import { keyAndPartsMaker } from './key-template.js';
import type { AsyncMethod } from './with-lock.decorator.js';
import { wrapMethod, type WrappedMethod, type WrappingDecorator } from './wrap-method.js';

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
export function Once(key: unknown, options: unknown): WrappingDecorator {
  return wrapMethod('@Once', key, plan, options);
}

function plan({ where, target, name, template, options, label, original, key: makeKey }: WrappedMethod): CallPlan {
  if (Array.isArray(template)) throw invalid(`The key in ${where}`, template, 'one string, or a function');
  const checked = checkOnceOptions(where, options);
  const { fingerprint } = checked;
  if (fingerprint !== undefined && typeof fingerprint !== 'function')
    throw invalid(`fingerprint in ${where}`, fingerprint, "a function of the method's arguments");
  const fill = typeof template === 'string' ? keyAndPartsMaker(template) : undefined;
  return (locker) => {
    const once = planOnce(locker, checked, { label, method: `${target.constructor.name}.${String(name)}` });
    return async (instance, args) => {
      const result = await once({
        ...(fill?.(args) ?? { key: makeKey(instance, args) }),
        fingerprint: fingerprint && hashFingerprint(`The fingerprint in ${where}`, fingerprint.apply(instance, args)),
        instance,
        handler: () => original.apply(instance, args),
      });
      return result instanceof Emitted ? from(result.values) : result;
    };
  };
}
