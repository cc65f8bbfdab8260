import { now } from '../shared/real-time.js';
import { kindOf, type Action } from './batch.js';

/** A key that is tried on its own. */
export interface FailingKey {
  readonly name: string;
  /** When its first batch failed, as a reading of `now()`. */
  readonly since: number;
  /** How long its next attempt may wait for a key or a row, in milliseconds. */
  lockTimeout: number;
  retryAt: number;
}

/** The first timeout is so short that all the keys of a failed batch can be tried in one round trip. */
const FIRST_LOCK_TIMEOUT = 2;
const LONGEST_LOCK_TIMEOUT = 256;
const FORGET_AFTER = 5000;

const nameOf = (action: Action): string => `${kindOf(action)} ${action.key}`;

/**
 * When a batch fails, each of its keys gets a batch of its own, which finds the one to blame and lets the others go on. That
 * key waits a little longer at each attempt, and pauses for twice as long, so it takes a third of the connection's time at most.
 */
export class FailingKeys {
  readonly #keys = new Map<string, FailingKey>();

  find(action: Action): FailingKey | undefined {
    return this.#keys.size === 0 ? undefined : this.#keys.get(nameOf(action));
  }

  suspect(action: Action): void {
    const name = nameOf(action);
    if (!this.#keys.has(name))
      this.#keys.set(name, { name, since: now(), lockTimeout: FIRST_LOCK_TIMEOUT, retryAt: now() });
  }

  failedAgain(key: FailingKey): void {
    key.retryAt = now() + 2 * key.lockTimeout;
    key.lockTimeout = Math.min(2 * key.lockTimeout, LONGEST_LOCK_TIMEOUT);
  }

  succeeded(key: FailingKey): void {
    this.#keys.delete(key.name);
  }

  /** Gives the function that decides which keys the next round trip tries. However many are blocked, they delay it only briefly. */
  nextRoundTrip(): (key: FailingKey) => boolean {
    const moment = now();
    for (const key of this.#keys.values()) if (key.retryAt < moment - FORGET_AFTER) this.#keys.delete(key.name);
    let delay = 0;
    return ({ retryAt, lockTimeout }) => {
      if (retryAt > moment || (lockTimeout > FIRST_LOCK_TIMEOUT && delay >= LONGEST_LOCK_TIMEOUT)) return false;
      delay += lockTimeout;
      return true;
    };
  }
}
