import { types } from 'node:util';
import { InvalidOptionsError } from '../../core/errors.js';
import { checkKey } from '../../core/lock/keys.js';
import type { Lock } from '../../core/lock/lock.js';
import { checkLockOptions, type CheckedOptions, type LockOptions } from '../../core/lock/lock.options.js';
import type { Locker } from '../../core/lock/locker.js';
import { invalid, optionsOf } from '../../core/option-checks.js';
import type { CatchUp, JobDefinition, Tick } from '../../core/ticks/job.js';
import type { DecoratedMethod } from './decorated-methods.js';
import { keyMaker } from './key-template.js';
import { wrapMethod, type WrappingDecorator } from './wrap-method.js';

/** The options of `@OncePerTick`. The `ttl` is how long it takes until a dead runner's tick is repeated. */
export interface OncePerTickOptions extends Pick<LockOptions, 'ttl' | 'strategy'> {
  /**
   * What becomes of ticks that were missed in a deploy, an outage or a long run. `'latest'`, the default, runs the last of
   * them, `'all'` runs each in order, up to 1,000, and `false` runs none.
   */
  catchUp?: CatchUp;
}

/** The ticks that jobs are running, each with the key whose lock its job holds. */
const running = new WeakMap<Tick, string>();

/**
 * Runs each tick of the method's `@Cron` or `@Interval` on one instance, under the key's lock, and passes it the `Tick` and the
 * `Lock`. If the runner dies or loses the lock, another instance repeats the tick. Called by hand, the method runs under the
 * lock, and counts for no tick.
 */
export function OncePerTick<This>(
  key: NoInfer<string | ((this: This) => string)>,
  options?: OncePerTickOptions,
): <Method extends (tick: Tick, lock: Lock) => PromiseLike<unknown>>(
  target: This,
  name: string | symbol,
  descriptor: TypedPropertyDescriptor<Method>,
) => void;
export function OncePerTick(key: unknown, options?: unknown): WrappingDecorator {
  return wrapMethod(
    '@OncePerTick',
    key,
    ({ where, label, title, original, key: keyOf }) => {
      if (typeof key !== 'function' && (typeof key !== 'string' || /\{.*\}/.test(key)))
        throw invalid(`The key of ${where}`, key, "one name with no placeholder, such as 'billing', or a function");
      if (types.isGeneratorFunction(original))
        throw new InvalidOptionsError(`${where} needs an async method: nobody would read a generator.`);
      const { lock: lockOptions } = checkOptions(where, options);
      return (locker) => {
        const settings = { ...locker.settings(lockOptions), maxHold: Infinity, label, method: title };
        return async (instance, [given = { due: new Date() }, ...rest]) => {
          const tick = given as Tick;
          if (!types.isDate(tick?.due) || Number.isNaN(tick.due.getTime()))
            throw invalid(`The argument of ${where}`, tick, 'a tick, such as { due: new Date() }');
          const ownKey = checkKey(keyOf(instance, []));
          if (running.get(tick) === ownKey) return original.call(instance, tick, ...rest);
          return locker.run(ownKey, settings, (lock) => original.call(instance, tick, lock));
        };
      };
    },
    options,
  );
}

/** All that a job needs to know of a decorated method, except its schedule. @internal */
export function jobOf(locker: Locker, instance: object, method: DecoratedMethod): Omit<JobDefinition, 'schedule'> {
  const { where, name, template } = method;
  const { catchUp, lock: lockOptions } = checkOptions(where, method.options);
  const key = checkKey(keyMaker(template)(instance, []));
  const title = `${method.target.constructor.name}.${String(name)}`;
  const label = typeof template === 'function' ? title : key;
  return {
    key,
    catchUp,
    settings: { ...locker.settings(lockOptions), maxHold: Infinity, label, method: title },
    // The call goes through the object, so that decorators above ours, such as a transaction's, run under the lock too.
    async run(tick, lock) {
      running.set(tick, key);
      try {
        return await (instance as Record<string | symbol, JobDefinition['run']>)[name]!(tick, lock);
      } finally {
        running.delete(tick);
      }
    },
  };
}

function checkOptions(where: string, value: unknown = {}): { catchUp: CatchUp; lock: CheckedOptions } {
  const { catchUp = 'latest', ...lock } = optionsOf(where, value, ['catchUp', 'ttl', 'strategy']);
  const word = typeof catchUp === 'string' ? catchUp.trim().toLowerCase() : catchUp;
  if (word !== 'latest' && word !== 'all' && word !== 'false' && word !== false)
    throw invalid(`catchUp in ${where}`, catchUp, "'latest', 'all' or false");
  return { catchUp: word === 'false' ? false : word, lock: checkLockOptions(where, lock) };
}
