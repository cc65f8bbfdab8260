import { types } from 'node:util';
import { InvalidOptionsError } from '../errors.js';
import { awaiting, currentFrame, type Frame } from '../lock/call-chain.js';
import { onceChannel, type TracedOnce } from '../lock/call-tracing.js';
import { checkKey, quote } from '../lock/keys.js';
import { isObservable } from '../lock/lazy-results/observable.js';
import type { CallLock, Lock } from '../lock/lock.js';
import { checkLockOptions, type LockSettings } from '../lock/lock.options.js';
import type { Locker } from '../lock/locker.js';
import { invalid, optionsOf } from '../option-checks.js';
import type { ConnectedStrategy } from '../server/connected-strategy.js';
import { checkOnceTransaction, forgetRow, runExactlyOnce } from '../transaction/exactly-once.js';
import { currentTransaction } from '../transaction/transaction.js';
import { OnceCall } from './once.js';
import { checkOnceOptions, hashFingerprint, type CheckedOnceOptions } from './once.options.js';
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

/** Where a result is stored: on a lock server, or in the user's database. */
type Store = ConnectedStrategy | 'database';

/** The frames of the handlers that are running. */
const running = new WeakMap<Frame, { key: string; store: Store }>();

/** The way into `once` for `locks.once`, `@Once` and `@Idempotent`. An Observable's result is an `Emitted`. @internal */
export function planOnce(
  locker: Locker,
  { lock: lockOptions, keep, classes, inTransaction }: CheckedOnceOptions,
  names?: Pick<LockSettings, 'label' | 'method'>,
): (request: OnceRequest) => Promise<unknown> {
  const settings = { ...locker.settings(lockOptions), ...names, keep };
  const { label, strategy } = settings;
  const store = inTransaction ? 'database' : strategy;
  if (!inTransaction) strategy.require('once');
  return ({ key: given, parts, fingerprint, instance, handler }) => {
    const key = checkKey(given);
    if (inTransaction === undefined) refuseInsideTransaction(key);
    const codec = new ResultCodec(key, fingerprint, classes, parts);
    let ran = false;
    const work = async (lock: CallLock): Promise<unknown> => {
      ran = true;
      running.set(lock, { key, store });
      try {
        const result = await handler(lock);
        // A generator or an Observable has yet to do its work, which must not count as done before then.
        if (types.isGeneratorObject(result)) throw generatorRefusal(key);
        if (typeof result !== 'object' || result === null || !isObservable(result)) return result;
        return await Emitted.from(result, classes);
      } finally {
        running.delete(lock);
      }
    };
    const start = (): Promise<unknown> => {
      refuseInsideItself(key, store);
      if (!inTransaction) return new OnceCall(locker, key, settings, codec, work).run();
      const row = { ...inTransaction, query: inTransaction.query?.bind(instance) };
      return runExactlyOnce(locker, key, settings, row, codec, work);
    };
    if (!onceChannel.hasSubscribers) return locker.begin([key], settings, start);
    const traced: TracedOnce = {
      keys: [key],
      label,
      strategy: strategy.name,
      system: strategy.definition.name,
      run: () => locker.begin([key], settings, start),
      ran: () => ran,
    };
    onceChannel.publish(traced);
    return traced.run();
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

/** `locks.forget`. @internal */
export async function callForget(locker: Locker, name: unknown, options: unknown): Promise<boolean> {
  const where = "forget's options";
  const given = optionsOf(where, options, ['strategy', 'transaction', 'dialect', 'table']);
  const row = checkOnceTransaction(where, given);
  const key = checkKey(name);
  if (row) return await forgetRow(locker, key, row);
  const { strategy } = locker.settings(checkLockOptions(where, { strategy: given.strategy }));
  strategy.require('once');
  const call = { keys: [key], nested: locker.current() !== undefined };
  return await strategy.change('under way', call, `forget ${quote(key)}`, ({ results }) => results!.forget(key));
}

function refuseInsideTransaction(key: string): void {
  if (!currentTransaction()) return;
  throw new InvalidOptionsError(
    `once for ${quote(key)} did not run: it is inside a transaction, whose rollback would leave the work marked as done. ` +
      'If the work writes to that database, set transaction: true. If its effect is elsewhere, set transaction: false.',
  );
}

function refuseInsideItself(key: string, store: Store): void {
  for (let frame = awaiting(currentFrame()); frame; frame = awaiting(frame.outer)) {
    const run = running.get(frame);
    if (run?.key !== key || run.store !== store) continue;
    throw new InvalidOptionsError(
      `once was called for ${quote(key)} inside the handler of that same key, so it would wait for its own result. ` +
        'Give the inner call a key of its own.',
    );
  }
}

function generatorRefusal(key: string): Error {
  return new InvalidOptionsError(
    `The handler of ${quote(key)} returned a generator, which once does not run. Nothing was stored. Read the ` +
      'generator inside the handler, and return its values as an array.',
  );
}
