import { types } from 'node:util';
import { InvalidOptionsError } from '../../core/errors.js';
import { checkKey } from '../../core/lock/keys.js';
import type { Lock } from '../../core/lock/lock.js';
import {
  checkLockOptions,
  type CheckedOptions,
  type LockOptions,
  type LockSettings,
} from '../../core/lock/lock.options.js';
import type { Locker } from '../../core/lock/locker.js';
import { invalid, optionsOf } from '../../core/option-checks.js';
import type { CatchUp, JobDefinition, Tick } from '../../core/ticks/job.js';
import { methodDecorator, type DecoratedMethod, type Decorator } from './decorated-methods.js';
import { keyMaker } from './key-template.js';
import { wrapMethod } from './wrap-method.js';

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
export function OncePerTick(key: unknown, options?: unknown): Decorator {
  return methodDecorator({ decorator: '@OncePerTick', key, options }, wrapInTick);
}

function wrapInTick(method: DecoratedMethod, descriptor: PropertyDescriptor): void {
  const { key, where, original } = method;
  const keyOf = keyMaker(key);
  if (typeof key !== 'function' && (typeof key !== 'string' || /\{.*\}/.test(key)))
    throw invalid(`The key of ${where}`, key, "one name with no placeholder, such as 'billing', or a function");
  if (types.isGeneratorFunction(original))
    throw new InvalidOptionsError(`${where} needs an async method: nobody would read a generator.`);
  checkOptions(method);
  wrapMethod(method, descriptor, (locker) => {
    const settings = settingsOf(locker, method);
    return async (instance, [given = { due: new Date() }, ...rest]) => {
      const tick = given as Tick;
      if (!types.isDate(tick?.due) || Number.isNaN(tick.due.getTime()))
        throw invalid(`The argument of ${where}`, tick, 'a tick, such as { due: new Date() }');
      const ownKey = checkKey(keyOf(instance, []));
      if (running.get(tick) === ownKey) return original.call(instance, tick, ...rest);
      return locker.run(ownKey, settings, (lock) => original.call(instance, tick, lock));
    };
  });
}

/** All that a job needs to know of a decorated method, except its schedule. @internal */
export function jobOf(locker: Locker, instance: object, method: DecoratedMethod): Omit<JobDefinition, 'schedule'> {
  const key = checkKey(keyMaker(method.key)(instance, []));
  return {
    key,
    catchUp: checkOptions(method).catchUp,
    settings: settingsOf(locker, method),
    // The call goes through the object, so that decorators above ours, such as a transaction's, run under the lock too.
    async run(tick, lock) {
      running.set(tick, key);
      try {
        return await Reflect.get(instance, method.name).call(instance, tick, lock);
      } finally {
        running.delete(tick);
      }
    },
  };
}

function settingsOf(locker: Locker, method: DecoratedMethod): LockSettings {
  return {
    ...locker.settings(checkOptions(method).lock),
    maxHold: Infinity,
    label: method.label,
    method: method.title,
  };
}

function checkOptions({ where, options = {} }: DecoratedMethod): { catchUp: CatchUp; lock: CheckedOptions } {
  const { catchUp = 'latest', ...lock } = optionsOf(where, options, ['catchUp', 'ttl', 'strategy']);
  const word = typeof catchUp === 'string' ? catchUp.trim().toLowerCase() : catchUp;
  if (word !== 'latest' && word !== 'all' && word !== 'false' && word !== false)
    throw invalid(`catchUp in ${where}`, catchUp, "'latest', 'all' or false");
  return { catchUp: word === 'false' ? false : word, lock: checkLockOptions(where, lock) };
}
