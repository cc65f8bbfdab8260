/** A reading of a node's clock is carried forward for this many ms at most, so that our own drift can't add up. */
const MAX_READING_AGE = 10_000;

/**
 * Guesses the next fencing token, which follows the nodes' clocks in microseconds. A guess that a majority records with
 * the lock saves the round trip that writes a token back. A wrong one costs only that round trip.
 */
export class TokenClock {
  /** The highest token known. */
  last = 0;
  #micros = 0;
  #readAt = 0;

  saw(token: number, micros: number): void {
    this.last = Math.max(this.last, token);
    this.#micros = micros;
    this.#readAt = performance.now();
  }

  /** Roughly the nodes' time in microseconds, which processes agree on whatever their own clocks say. */
  now(): number {
    return this.#after(performance.now() - this.#readAt);
  }

  propose(): number {
    return (this.last = Math.max(
      this.last + 1,
      this.#after(Math.min(performance.now() - this.#readAt, MAX_READING_AGE)),
    ));
  }

  #after(ms: number): number {
    return this.#micros + Math.floor(ms * 1000);
  }
}
