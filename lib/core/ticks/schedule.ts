/** When a job's ticks are. All moments are Unix milliseconds. */
export interface Schedule {
  /** The first tick that is later than `moment`, or `Infinity`. It never goes down as `moment` goes up. */
  after(moment: number): number;
}

/** Ticks at the multiples of `ms` since 1970, so that instances agree whenever they started. */
export function every(ms: number): Schedule {
  return { after: (moment) => (Math.floor(moment / ms) + 1) * ms };
}

/** The ticks that are later than `from` and no later than `to`, the latest first. Those that aren't read cost nothing. */
export function* ticksBackwards(schedule: Schedule, from: number, to: number): Generator<number, undefined> {
  const first = schedule.after(from);
  if (first > to) return;
  if (schedule.after(first) <= to) {
    const middle = Math.floor((first + to) / 2);
    yield* ticksBackwards(schedule, middle, to);
    yield* ticksBackwards(schedule, first, middle);
  }
  yield first;
}

const MINUTE = 60_000;
const DAY = 1440 * MINUTE;

/** A schedule as a clock on the wall has it. A wall time is written as the moment at which a clock in UTC shows it. */
export interface WallSchedule {
  /** The first wall time after `wall` that is a tick. */
  after(wall: number): number;
  /** By how many minutes the time zone is ahead of UTC at `moment`. */
  offsetAt(moment: number): number;
  /** Whether it names every hour of the day. */
  readonly everyHour: boolean;
}

/**
 * Puts a wall schedule on the time line. Ticks that the clocks jump over become one tick, at the jump. When the clocks go back,
 * the repeated hour has its ticks again only if every hour has them, so a daily job runs once.
 */
export function inTimeZone(schedule: WallSchedule): Schedule {
  const offset = (moment: number): number => schedule.offsetAt(moment) * MINUTE;

  /** The first moment that has the offset of `to`, which `from` has not. */
  function changeBetween(from: number, to: number): number {
    const before = offset(from);
    while (to - from > 1) {
      const middle = Math.floor((from + to) / 2);
      if (offset(middle) === before) from = middle;
      else to = middle;
    }
    return to;
  }

  /** When the clock first shows `wall`, or jumps over it. */
  function reaches(wall: number): number {
    const [before, later] = [offset(wall - DAY), offset(wall + DAY)];
    if (before === later || offset(wall - before) === before) return wall - before;
    return offset(wall - later) === later ? wall - later : changeBetween(wall - later, wall - before);
  }

  return {
    after(moment) {
      const current = offset(moment);
      const wall = schedule.after(moment + current);
      const tick = reaches(wall);
      if (tick <= moment) {
        // The clocks have gone back, and will show this time for the second time.
        if (schedule.everyHour) return wall - current;
        return reaches(schedule.after(changeBetween(tick, moment) - 1 + offset(tick)));
      }
      const then = offset(tick);
      if (!schedule.everyHour || then >= current) return tick;
      // The clocks go back before that tick, and the repeated hour may have an earlier one.
      return Math.min(tick, schedule.after(changeBetween(moment, tick) - 1 + then) - then);
    },
  };
}
