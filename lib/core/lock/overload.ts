import { BackendUnavailableError } from '../errors.js';
import type { ConnectedStrategy } from '../server/connected-strategy.js';
import { quote } from './keys.js';
import type { Call } from './lock.js';

export const MAX_WAITERS = 100_000;

export function tooManyWaiters(call: Call): Error {
  return refusal(call, `${MAX_WAITERS} calls already wait for locks in this process. Shed load, or lower wait.`);
}

export function overloaded(call: Call, { definition, requests }: ConnectedStrategy): Error {
  return refusal(
    call,
    `The ${definition.name} server is not keeping up: this process has ${requests.limit} requests that it has yet to ` +
      "answer, which is the limit, and this one's turn did not come in time. Shed load, or raise wait.",
  );
}

/** It has no stack trace, which would take most of the time that is left for the calls that can be served. */
function refusal(call: Call, why: string): Error {
  const { stackTraceLimit } = Error;
  Reflect.set(Error, 'stackTraceLimit', 0);
  const error = new BackendUnavailableError(`Could not take the lock ${quote(call.keys[0])}. ${why}`, call);
  Reflect.set(Error, 'stackTraceLimit', stackTraceLimit);
  return error;
}
