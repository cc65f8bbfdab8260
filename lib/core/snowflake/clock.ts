/** The wall clock, as a generator uses it. */
export interface WallClock {
  /** Unix milliseconds. It may step either way, or stand still. */
  now(): number;
  /** Blocks until `now()` is no longer `reading`, but only for about a millisecond, and returns the latest reading. */
  nextReading(reading: number): number;
}

/** All the time that ids depend on, so that a test can supply its own. */
export interface Clock extends WallClock {
  /** Milliseconds on the monotonic clock. */
  elapsed(): number;
  /** Sets a timer, and returns what cancels it. */
  after(ms: number, callback: () => void, keepAlive: boolean): () => void;
}

const MAX_WAIT_SECONDS = 0.002;
const MAX_SPINS = 200_000;

export const systemClock: Clock = {
  now: () => Date.now(),
  elapsed: () => performance.now(),

  // It spins, because a sleep would overshoot into the millisecond that it waits for. Fake timers leave
  // `process.uptime` alone, and the count ends the wait where even that stands still.
  nextReading(reading) {
    const deadline = process.uptime() + MAX_WAIT_SECONDS;
    for (let spins = 0; ; spins++) {
      // Checked before the wall clock is read, so that a pause between the two isn't taken for a stopped clock.
      const late = process.uptime() > deadline || spins === MAX_SPINS;
      const now = Date.now();
      if (now !== reading || late) return now;
    }
  },

  after(ms, callback, keepAlive) {
    const timer = setTimeout(callback, ms);
    if (!keepAlive) timer.unref();
    return () => clearTimeout(timer);
  },
};

/** A gain on the monotonic clock of more milliseconds than this is a jump. */
const JUMP = 1000;

/**
 * The time that a reservation is counted from. A mark can't be taken back after a crash, so no single clock may push it
 * ahead: not this machine's, not the server's, and not both for a moment, as when they are one machine.
 */
export class TrustedTime {
  /** Trusted time less monotonic time. It never falls, so a server whose clock steps back doesn't hold ids back. */
  #offset: number | undefined;
  #jumpSeenAt: number | undefined;

  /** A jump that both clocks show is believed once it has lasted for `probation` ms. */
  constructor(
    private readonly clock: Pick<Clock, 'elapsed'>,
    private readonly probation: number,
  ) {}

  /** Never later than `own`. */
  read(own: number, server: number): number {
    const elapsed = this.clock.elapsed();
    const offset = Math.min(own, server) - elapsed;
    this.#offset ??= offset;
    this.#jumpSeenAt = offset > this.#offset + JUMP ? (this.#jumpSeenAt ?? elapsed) : undefined;
    if (this.#jumpSeenAt === undefined || elapsed - this.#jumpSeenAt >= this.probation) {
      this.#offset = Math.max(this.#offset, offset);
      this.#jumpSeenAt = undefined;
    }
    return Math.floor(Math.min(own, Math.round(this.#offset + elapsed)));
  }
}
