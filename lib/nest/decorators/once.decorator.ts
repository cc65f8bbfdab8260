import { checkKey } from '../../core/lock/keys.js';
import { runOnce } from '../../core/once/once.js';
import { ResultCodec } from '../../core/once/stored-result.js';
import { checkOnceOptions, hashFingerprint, onceSettings, type OnceOptions } from '../../core/once/once.options.js';
import { invalid } from '../../core/option-checks.js';
import type { AsyncMethod } from './with-lock.decorator.js';
import { wrapMethod, type WrappingDecorator } from './wrap-method.js';

type FromArguments<This, Method> = (
  this: This,
  ...args: Method extends (...args: infer A) => unknown ? A : never
) => string;

/** Nothing more if the method fits; otherwise a property that no descriptor has, whose name is the compiler's message. */
type Fit<Method> = Method extends AsyncMethod ? unknown : { '@Once needs a method that returns a promise': never };

/**
 * Runs the method once for each key, and gives its result to every other call within `keep`, in any process:
 * `@Once('payment:{0.id}', { keep: '24h' })`. Put it above a transaction decorator, so that the commit comes before the result.
 */
export function Once<This, Method>(
  key: NoInfer<string | FromArguments<This, Method>>,
  options: NoInfer<OnceOptions<FromArguments<This, Method>>>,
): (target: This, name: string | symbol, descriptor: TypedPropertyDescriptor<Method> & NoInfer<Fit<Method>>) => void;
export function Once(key: unknown, options: unknown): WrappingDecorator {
  return wrapMethod('@Once', key, (method) => {
    if (Array.isArray(key)) throw invalid(`The key in ${method.where}`, key, 'one string, or a function');
    const checked = checkOnceOptions(method.where, options);
    const { fingerprint } = checked;
    if (fingerprint !== undefined && typeof fingerprint !== 'function')
      throw invalid(`fingerprint in ${method.where}`, fingerprint, "a function of the method's arguments");
    return (locker) => {
      const settings = onceSettings(locker, checked, method.label);
      return (instance, args) => {
        const hash =
          fingerprint && hashFingerprint(`The fingerprint in ${method.where}`, fingerprint.apply(instance, args));
        const handler = (): unknown => method.original.apply(instance, args);
        const key = checkKey(method.key(instance, args));
        return runOnce(locker, key, settings, new ResultCodec(key, hash), handler);
      };
    };
  });
}
