import { Socket } from 'node:net';
import { InvalidOptionsError } from '../../errors.js';
import type { Frame } from '../call-chain.js';
import { quote } from '../keys.js';
import type { CallLock } from '../lock.js';
import type { LockSettings } from '../lock.options.js';
import { Consumption } from './consumption.js';
import { isAsyncIterator, isGenerator, lockAsyncIterator, lockGenerator } from './iterators.js';
import { isObservable, lockedObservable } from './observable.js';
import { isReadable, lockedWebStream, lockReadable, streamOfFile } from './streams.js';

/**
 * For a result that does its work later: what the caller gets in its place, which calls `lock.finish()` once it has been
 * consumed. `undefined` for any other result, whose lock is released at once. It throws for one that it can't follow.
 */
export function holdWhileConsumed(
  result: unknown,
  lock: CallLock,
  settings: LockSettings,
  caller: Frame | undefined,
): object | undefined {
  if (typeof result !== 'object' || result === null) return undefined;
  const hold = holderOf(result, caller);
  return hold && lock.held ? hold(lock, settings) : undefined;
}

function holderOf(
  result: object,
  caller: Frame | undefined,
): ((lock: CallLock, settings: LockSettings) => object) | undefined {
  if (isObservable(result)) return (lock, settings) => lockedObservable(result, lock, settings, caller);
  if (isGenerator(result)) return (...call) => lockGenerator(result, new Consumption(...call));
  const file = streamOfFile(result);
  if (file) return (...call) => (lockReadable(file, new Consumption(...call)), result);
  // A connection has no end to wait for, and does no work of the handler's.
  if (!(Symbol.asyncIterator in result) || result instanceof Socket) return undefined;
  if (isReadable(result)) return (...call) => lockReadable(result, new Consumption(...call));
  if (result instanceof ReadableStream) return (...call) => lockedWebStream(result, new Consumption(...call));
  if (isAsyncIterator(result)) return (...call) => lockAsyncIterator(result, new Consumption(...call));
  return refuse;
}

/** A cursor can be read through methods of its own, so nothing would tell when it has been. */
function refuse({ keys }: CallLock): never {
  throw new InvalidOptionsError(
    `The handler of the lock ${quote(keys[0])} has run, but returned an async iterable, such as a database cursor, whose ` +
      'work would happen after the release. Read it inside the handler, or yield* it from an async generator, which keeps ' +
      'the lock. If it needs no lock, return it inside an object: { cursor }.',
  );
}
