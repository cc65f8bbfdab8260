import { clearTimeout, now, setTimeout } from '../shared/real-time.js';

// Each interval is in milliseconds, and grows with the count, so that a process asks at a bounded rate.

/** How often a process rechecks each of the `locks` that it waits for. That is what a lost wake-up costs. */
export const recheckInterval = (locks: number): number => Math.max(1000, locks);

/** The same where no wake-up arrives: 2,500 polls a second at most. */
export const pollInterval = (locks: number): number => Math.max(100, locks / 2.5);

/** How often `tickets` are asked for again in an outage: 10,000 a second at most. */
export const retryInterval = (tickets: number): number => Math.max(250, tickets / 10);

/**
 * Where no message arrives, a holder learns of a revocation by renewing. `renew` renews those holders, and returns how many
 * they are. This returns a function that stops the polling.
 */
export function pollForRevocations(renew: () => number): () => void {
  let timer: NodeJS.Timeout;
  const pause = (holders: number): void => {
    timer = setTimeout(() => pause(renew()), Math.max(750, holders / 10)).unref();
  };
  pause(0);
  return () => clearTimeout(timer);
}

/** When a process next rechecks a lock that it waits for. */
export class RecheckTimer {
  #timer: NodeJS.Timeout | undefined;
  #dueAt = Infinity;

  /** Calls `recheck` in `ms`, in place of a later one. It does nothing if an earlier one is due. */
  within(ms: number, recheck: () => void): void {
    const dueAt = now() + ms;
    if (dueAt >= this.#dueAt) return;
    clearTimeout(this.#timer);
    this.#dueAt = dueAt;
    this.#timer = setTimeout(() => {
      this.#dueAt = Infinity;
      recheck();
    }, ms).unref();
  }

  clear(): void {
    clearTimeout(this.#timer);
    this.#dueAt = Infinity;
  }
}
