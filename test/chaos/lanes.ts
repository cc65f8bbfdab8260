import type { LockOptions } from 'nestjs-distributed';
import type { Random } from './random.js';

/** The `ttl` of locks and the lease of worker slots, in milliseconds. */
export const LEASE = 1000;
/** The `ttl` in the lane `long`. It outlasts a failover and the grace after it. */
export const LONG_TTL = 12 * LEASE;
/** How long after the end of an outage a worker may still refuse calls: its pause between two attempts to connect. */
export const RECOVERY = 2000;
/** The time between two ticks, and between two keys that are handed over, in milliseconds. */
export const BEAT = 400;
/** The key of the job that runs once for each tick. */
export const JOB = 'billing';

/** Four slots for three workers, so that slots change hands. */
export const SNOWFLAKE = { lease: LEASE, bits: { timestamp: 41, datacenter: 0, worker: 2, sequence: 12 } };
/** How far from the true time a wall clock is set, in milliseconds. */
export const CLOCK_OFFSETS = [0, -40, 40, -2500, 2500, -3_600_000, 3_600_000];

/** What a caller asks for. */
export interface Order {
  readonly keys: string[];
  readonly options: LockOptions<'throw' | 'skip'> & { holdAtLeast?: number; ttl?: number; maxHold?: number };
  /** See `Question`. */
  readonly patient?: boolean;
  readonly startedBy?: number;
  readonly due?: number;
  /** Ends the handler's work early. */
  readonly isOver?: () => boolean;
  /** For a lock that the package asked for by itself: a moment before it did. */
  readonly asked?: number;
}

/** The lanes in which workers contend. Each worker has one caller in each, and a lane says what that caller asks for next. */
export const LANES = {
  exclusive: () => ({ keys: ['one'], options: {} }),
  several: (random) => ({
    keys: random.pick([['left'], ['right'], ['left', 'right'], ['right', 'left', 'one']]),
    options: {},
  }),
  shared: (random) => ({ keys: ['book'], options: { shared: random.chance(0.7) } }),
  limit: (random) => ({ keys: ['pool'], options: random.chance(0.9) ? { limit: 2 } : {} }),
  holdAtLeast: () => ({ keys: ['job'], options: { holdAtLeast: 120 } }),
  second: (random) => ({
    keys: [random.pick(['other', 'another'])],
    options: { strategy: 'second', ...random.pick([{}, {}, { shared: true }, { limit: 2 }]) },
  }),
} satisfies Record<string, (random: Random) => Order>;

export type Lane = keyof typeof LANES;

/** What the lane `long` asks for. Each worker has a caller for each. */
export const LONG_ORDERS: ((random: Random) => Order)[] = [
  () => ({ keys: ['report'], options: {} }),
  (random) => ({ keys: ['index'], options: { shared: random.chance(0.7) } }),
  () => ({ keys: ['export'], options: { limit: 2 } }),
];

export const EVERY_KIND: Lane[] = ['exclusive', 'several', 'shared', 'limit', 'holdAtLeast'];

/**
 * The lanes that every set-up has, as far as its strategy offers them.
 * - `free`: a key that nobody else wants.
 * - `tick`: a key that all workers try once at the same moment, with `holdAtLeast`.
 * - `billing`: a job that runs once for each tick, and makes up for all that it has missed.
 * - `handOver`: a new key that all workers queue for, with so long a ttl that only a wake-up hands it on in time.
 * - `once`: a result that is kept for a moment, and now and then forgotten.
 * - `lease`: leases and locks on one key.
 * - `turns`: several short calls at once on one key, most of them with `callsPerTurn`.
 * - `long`: locks of every kind that are held for seconds, with `LONG_TTL`. Only where there is a grace.
 */
export const SIDE_LANES = ['free', 'tick', 'billing', 'handOver', 'once', 'lease', 'turns', 'long'] as const;
/** Those of a set-up's further instances. `common` is one key that each tries five times a second, as a cron job does. */
export const COMPANION_LANES = ['free', 'common'] as const;
export type SideLane = (typeof SIDE_LANES | typeof COMPANION_LANES)[number];

/** The keys of the contended lanes, for faults that aim at the server which has one. */
export const KEYS = [
  'one',
  'left',
  'right',
  'book',
  'pool',
  'job',
  'other',
  'another',
  'hot',
  'report',
  'index',
  'export',
];
/** The keys that an operator revokes. */
export const REVOCABLE = ['one', 'left', 'book', 'pool', 'job', 'seat', 'answer', 'hot', JOB];
