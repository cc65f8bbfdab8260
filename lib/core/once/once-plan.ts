import { types } from 'node:util';
import { InvalidOptionsError } from '../errors.js';
import { checkKey, quote } from '../lock/keys.js';
import { isObservable } from '../lock/lazy-results/observable.js';
import type { Lock } from '../lock/lock.js';
import type { LockSettings } from '../lock/lock.options.js';
import type { Locker } from '../lock/locker.js';
import { invalid } from '../option-checks.js';
import { bindOnceTransaction, refuseInsideTransaction, runExactlyOnce } from '../transaction/exactly-once.js';
import { runOnce, traceOnce } from './once.js';
import { checkOnceOptions, hashFingerprint, type CheckedOnceOptions } from './once.options.js';
import type { ResultClasses } from './result-classes.js';
import { Emitted } from './result-items.js';
import { ResultCodec, type KeyParts } from './stored-result.js';

/** What `locks.once` resolves to: the handler's result or, if that is an Observable, its last value. */
export type OnceResult<T> = LastValue<Awaited<T>>;
type LastValue<T> = T extends { lift: unknown; forEach(next: (value: infer V) => void, ...rest: never[]): unknown }
  ? V
  : T;

/** What differs between two calls with the same options. @internal */
export interface OnceRequest {
  readonly key: unknown;
  readonly parts?: KeyParts;
  /** Hashed. */
  readonly fingerprint: string | undefined;
  /** A decorated method's object, which a `transaction` function gets as `this`. */
  readonly instance?: unknown;
  readonly handler: (lock: Lock) => unknown;
}

/** The way into `once` for `locks.once`, `@Once` and `@Idempotent`. An Observable's result is an `Emitted`. @internal */
export function planOnce(
  locker: Locker,
  options: CheckedOnceOptions,
  names?: Pick<LockSettings, 'label' | 'method'>,
): (request: OnceRequest) => Promise<unknown> {
  const settings = { ...locker.settings(options.lock), ...names, keep: options.keep };
  if (!options.inTransaction) settings.strategy.require('once');
  return ({ key: given, parts, fingerprint, instance, handler }) => {
    const key = checkKey(given);
    const codec = new ResultCodec(key, fingerprint, options.classes, parts);
    const work = async (lock: Lock): Promise<unknown> => finishWork(key, await handler(lock), options.classes);
    const { inTransaction } = bindOnceTransaction(options, instance);
    if (inTransaction)
      return traceOnce(key, settings, work, (noted) =>
        runExactlyOnce(locker, key, settings, inTransaction, codec, noted),
      );
    if (inTransaction === undefined) refuseInsideTransaction(key);
    return runOnce(locker, key, settings, codec, work);
  };
}

/** `locks.once`. @internal */
export async function callOnce(
  locker: Locker,
  key: unknown,
  handler: (lock: Lock) => unknown,
  given: unknown,
): Promise<unknown> {
  if (typeof handler !== 'function') throw invalid("once's second argument", handler, 'the function to run');
  const options = checkOnceOptions("once's options", given);
  const fingerprint =
    options.fingerprint === undefined
      ? undefined
      : hashFingerprint("fingerprint in once's options", options.fingerprint);
  const result = await planOnce(locker, options)({ key, fingerprint, handler });
  return result instanceof Emitted ? result.values.at(-1) : result;
}

/** An Observable or a generator has yet to do its work, which must not count as done before then. */
function finishWork(key: string, result: unknown, classes: ResultClasses): unknown {
  if (types.isGeneratorObject(result)) {
    throw new InvalidOptionsError(
      `The handler of ${quote(key)} returned a generator, which once does not run. Nothing was stored. Read the ` +
        'generator inside the handler, and return its values as an array.',
    );
  }
  if (typeof result !== 'object' || result === null || !isObservable(result)) return result;
  return new Promise<Emitted>((resolve, error) => {
    const emitted = new Emitted();
    result.subscribe({ next: (value) => emitted.add(value, classes), error, complete: () => resolve(emitted) });
  });
}
