import { BackendUnavailableError, ShuttingDownError } from './errors.js';
import type { ConnectedStrategy } from './server/connected-strategy.js';
import type { KeyLock } from './lock/key-lock.js';
import { quote } from './lock/keys.js';
import type { Locker } from './lock/locker.js';
import type { Backend, Ticket } from './strategy.js';
import { backOff } from './server/back-off.js';

/** Has the server change something about `key` with no lock. `what` is the change as a verb, for the message of a failure. */
export async function changeKey<T>(
  locker: Locker,
  strategy: ConnectedStrategy,
  key: string,
  what: string,
  send: (backend: Backend) => Promise<T>,
): Promise<T> {
  if (locker.state === 'closed') throw new ShuttingDownError('The application has closed.');
  const nested = locker.current() !== undefined;
  try {
    return await strategy.ask('holder', key, send);
  } catch (cause) {
    if (!(cause instanceof BackendUnavailableError)) throw cause;
    throw new BackendUnavailableError(
      `The request to ${what} ${quote(key)} may or may not have taken effect, and is safe to repeat. ${cause.message}`,
      { cause, keys: [key], nested },
    );
  }
}

/**
 * Makes a request that only a holder may make, and repeats it through an outage for up to `patience` ms. It resolves to false
 * if the lock was gone before the request could take effect, and rejects if that is unknown.
 */
export async function askAsHolder(
  keyLock: KeyLock,
  patience: number,
  send: (ticket: Ticket) => Promise<boolean>,
): Promise<boolean> {
  const { strategy, request, ticket } = keyLock;
  const deadline = performance.now() + patience;
  let failure: BackendUnavailableError | undefined;
  for (let failures = 1; keyLock.isHeld(performance.now()); failures++) {
    try {
      if (await strategy.ask('holder', request.key, () => send(ticket))) return true;
      keyLock.lost();
    } catch (error) {
      if (!(error instanceof BackendUnavailableError) || performance.now() >= deadline) throw error;
      failure = error;
      if (!keyLock.isHeld(performance.now())) break;
      await new Promise((resolve) => setTimeout(resolve, backOff(failures, 20, 500)));
    }
  }
  if (failure) throw failure;
  return false;
}
