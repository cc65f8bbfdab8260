import { WorkerIdUnavailableError } from '../errors.js';
import type { StrategyContext } from '../strategy.js';
import { systemClock, type Clock, type WallClock } from './clock.js';
import { Generator, type RangeSource } from './generator.js';
import { Reservation, shuttingDown } from './reservation.js';
import type { SlotServer } from './slot-store.js';
import type { SnowflakeSettings } from './snowflake.options.js';
import { SnowflakeService } from './snowflake.service.js';

/** The state of the worker slot. The ids are missing where no slot is reserved. */
export interface IdsStatus {
  /** False once the slot has expired or is lost, or no id can be issued. */
  readonly healthy: boolean;
  readonly reason?: string;
  readonly datacenterId?: number;
  readonly workerId?: number;
}

/** One application's ids. */
export interface Ids {
  readonly service: SnowflakeService;
  status(): IdsStatus;
  /** Stops issuing at once and hands the slot back. It takes a second at most, and never rejects. */
  stop(): Promise<void>;
}

export interface PreparedIds extends Ids {
  /**
   * Reserves a worker slot and keeps it. It may be called again after it has failed, or after `stop()` has resolved. A
   * `stop()` that comes meanwhile makes it reject with `ShuttingDownError`.
   */
  reserve(server: SlotServer): Promise<void>;
  /** Writes the worker slot at once. Resolves when a write that began after the call is confirmed or has failed. Never rejects. */
  renew(): Promise<void>;
}

export interface IdsContext {
  readonly logger: StrategyContext['logger'];
  /** How long the server may leave a request unanswered. Waiting for a fixed worker id doesn't count. */
  readonly connectTimeout: number;
  readonly clock?: Clock;
}

const YEAR = 365 * 24 * 60 * 60 * 1000;

const SWITCHED_OFF: RangeSource = {
  runningLow() {},
  refusal: () =>
    new WorkerIdUnavailableError(
      'This application has no worker id, as it sets snowflake: false. Remove that to issue ids.',
    ),
};

/** Ids that exist before their server is reached. They throw `WorkerIdUnavailableError` until `reserve` has resolved. */
export function prepareIds(
  settings: SnowflakeSettings,
  { logger, connectTimeout, clock = systemClock }: IdsContext,
): PreparedIds {
  const { layout, onClockRollback } = settings;
  if (!settings.enabled) {
    const generator = new Generator(layout, clock, SWITCHED_OFF, { onClockRollback, firstSequence: 0 });
    const service = new SnowflakeService(layout, generator);
    return { service, status: () => ({ healthy: true }), async reserve() {}, async renew() {}, async stop() {} };
  }
  if (layout.end - clock.now() < YEAR) {
    logger.warn(
      `The id layout has under a year left: its time runs out on ${new Date(layout.end).toISOString()}. ` +
        'Give snowflake.bits.timestamp more bits before then.',
    );
  }
  const reservation = new Reservation(settings, clock, logger);
  return {
    service: new SnowflakeService(layout, reservation.generator),
    status() {
      const reason = reservation.problem();
      const { range } = reservation.generator;
      return { healthy: !reason, ...(reason && { reason }), ...(range && layout.splitSlot(range.slot)) };
    },
    reserve: (server) => reservation.start(server, connectTimeout),
    renew: () => reservation.renew(),
    stop: () => reservation.stop(),
  };
}

const UNTIL_STOPPED: RangeSource = { runningLow() {}, refusal: shuttingDown };

/**
 * Ids for tests: the same ones on every run, counting up from sequence 0 of the pool's first slot at `start` (Unix
 * milliseconds; by default the start of 2024, or the epoch if that is later). They use no server, timer or clock.
 */
export function predictableIds({ layout, pool }: SnowflakeSettings, start = Date.UTC(2024, 0, 1)): Ids {
  let time = Math.max(start, layout.epoch);
  const clock: WallClock = { now: () => time, nextReading: () => ++time };
  const generator = new Generator(layout, clock, UNTIL_STOPPED, { onClockRollback: 'continue', firstSequence: 0 });
  generator.assign({ slot: pool.first, floor: time - 1, mark: Infinity });
  return {
    service: new SnowflakeService(layout, generator),
    status: () => ({ healthy: generator.room > 0, ...layout.splitSlot(pool.first) }),
    stop: async () => generator.revoke(),
  };
}
