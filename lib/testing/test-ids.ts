import { randomInt } from 'node:crypto';
import { ignore } from '../core/caught.js';
import { systemClock, type WallClock } from '../core/snowflake/clock.js';
import { Generator, SPREAD, type Range } from '../core/snowflake/generator.js';
import { shuttingDown, type Ids } from '../core/snowflake/ids.js';
import type { Layout } from '../core/snowflake/layout.js';
import type { SnowflakeSettings } from '../core/snowflake/snowflake.options.js';
import { SnowflakeService } from '../core/snowflake/snowflake.service.js';

/** Ids that need no worker slot from a server. */
interface TestIds extends Ids {
  /** Issues ids again after `stop`. */
  resume(): void;
}

/**
 * The same ids on every run, counting up from sequence 0 of the pool's first slot at the start of 2024, or at the epoch if that
 * is later. They use no server, timer or clock.
 */
export function predictableIds({ layout, pool }: SnowflakeSettings): TestIds {
  let time = Math.max(Date.UTC(2024, 0, 1), layout.epoch);
  const clock: WallClock = { now: () => time, nextReading: () => ++time };
  return unreservedIds(layout, clock, { slot: pool.first, floor: time - 1, mark: Infinity }, 0);
}

/** With no server to reserve a worker slot on, a random one keeps apart the test files that run side by side. */
export function idsFromClock({ layout, pool }: SnowflakeSettings): TestIds {
  const slot = pool.first + randomInt(Math.min(pool.count, 2 ** 32));
  // An earlier kit may have used this very millisecond.
  return unreservedIds(layout, systemClock, { slot, floor: Date.now(), mark: Infinity }, randomInt(SPREAD));
}

function unreservedIds(layout: Layout, clock: WallClock, range: Range, firstSequence: number): TestIds {
  const source = { runningLow: ignore, refusal: shuttingDown };
  const generator = new Generator(layout, clock, source, { onClockRollback: 'continue', firstSequence });
  generator.assign(range);
  return {
    service: new SnowflakeService(layout, generator),
    status: () => ({ healthy: generator.room > 0, ...layout.splitSlot(range.slot) }),
    stop: async () => generator.revoke(),
    resume: () => generator.assign(range),
  };
}
