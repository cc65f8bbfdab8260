import { isDate } from 'node:util/types';
import { InvalidOptionsError } from '../errors.js';
import { duration, flag, integer, invalid, oneOf, optionsOf, type Duration } from '../option-checks.js';
import { DEFAULTS, FIELDS, Layout, type SnowflakeBits } from './layout.js';

/** How ids are laid out, and which worker slot this instance takes. */
export interface SnowflakeOptions {
  /** The time of timestamp 0. Never change it once ids are stored. Default: 1514736000000. */
  epoch?: Instant;
  /** Default: `{ timestamp: 41, datacenter: 5, worker: 5, sequence: 12 }`. A field left out keeps its default. */
  bits?: Partial<SnowflakeBits>;
  /** Keeps this instance to one datacenter's slots. Default: any, or 0 if `workerId` is set. */
  datacenterId?: number | string;
  /** Fixes the slot. Default: a free one. */
  workerId?: number | string;
  /** How far ahead time is reserved, and how long a crashed instance keeps its slot. At least 1 s. Default: `'10s'`. */
  lease?: Duration;
  /** What a call does after the clock stepped back. Neither choice repeats an id. Default: `'continue'`. */
  onClockRollback?: 'continue' | 'throw';
}

/** The slots that a process may take: `count` of them, a power of two, from `first` on. */
export interface SlotPool {
  readonly first: number;
  readonly count: number;
}

export interface SnowflakeSettings {
  /** Whether to reserve a slot and issue ids. */
  readonly enabled: boolean;
  readonly layout: Layout;
  readonly pool: SlotPool;
  readonly lease: number;
  readonly onClockRollback: 'continue' | 'throw';
}

const OPTIONS = ['epoch', 'bits', 'datacenterId', 'workerId', 'lease', 'onClockRollback'] as const;
const MAX_BITS = 63;

/** Checks the module's `snowflake` option. */
export function snowflakeSettings(options: unknown = {}): SnowflakeSettings {
  const isSwitch =
    typeof options === 'boolean' || (typeof options === 'string' && /^\s*(true|false)\s*$/i.test(options));
  const {
    epoch = DEFAULTS.epoch,
    bits = {},
    datacenterId,
    workerId,
    lease = '10s',
    onClockRollback = 'continue',
  } = optionsOf('snowflake', isSwitch ? {} : options, OPTIONS);
  const enabled = !isSwitch || flag('snowflake', options);
  const layout = new Layout(epochOf(epoch), bitsOf(bits));
  if (enabled && layout.epoch > Date.now()) {
    throw invalid(
      'snowflake.epoch',
      epoch,
      `in the past, not the future (the clock reads ${new Date().toISOString()})`,
    );
  }
  if (enabled && layout.end <= Date.now()) throw layout.runOut();
  return {
    enabled,
    layout,
    pool: poolOf(layout, datacenterId, workerId),
    lease: duration('snowflake.lease', lease, 1000),
    onClockRollback: oneOf('snowflake.onClockRollback', onClockRollback, ['continue', 'throw']),
  };
}

function epochOf(value: unknown): number {
  const epoch = instant('snowflake.epoch', value);
  if (epoch < 0) throw invalid('snowflake.epoch', value, 'in 1970 or later');
  return epoch;
}

function bitsOf(value: unknown): SnowflakeBits {
  const given = optionsOf('snowflake.bits', value, FIELDS);
  const bits = { ...DEFAULTS.bits };
  for (const field of FIELDS) {
    if (given[field] !== undefined) bits[field] = integer(`snowflake.bits.${field}`, given[field], 0, MAX_BITS);
  }
  const total = FIELDS.reduce((sum, field) => sum + bits[field], 0);
  if (total > MAX_BITS) {
    const terms = FIELDS.map((field) => `${field} ${bits[field]}`).join(', ');
    throw new InvalidOptionsError(
      `snowflake.bits must total ${MAX_BITS} or fewer, to fit a signed 64-bit integer, but total ${total} (${terms}).`,
    );
  }
  return bits;
}

function poolOf({ slots, workers }: Layout, datacenterId: unknown, workerId: unknown): SlotPool {
  const datacenter =
    datacenterId === undefined ? 0 : integer('snowflake.datacenterId', datacenterId, 0, slots / workers - 1);
  const first = datacenter * workers;
  if (workerId === undefined) return { first, count: datacenterId === undefined ? slots : workers };
  return { first: first + integer('snowflake.workerId', workerId, 0, workers - 1), count: 1 };
}

/** Unix milliseconds, a `Date`, or an ISO 8601 string: a date alone (UTC), or a date and time with its zone. */
export type Instant = number | Date | string;

const ISO = /^(\d{4}-\d\d-\d\d)(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(Z|[+-]\d\d:?\d\d)?)?$/;
const EXPECTED = "Unix milliseconds, a Date or an ISO date such as '2024-01-01T00:00:00Z'";

/** Reads an `Instant` as Unix milliseconds. */
export function instant(name: string, value: unknown): number {
  if (isDate(value) && !Number.isNaN(value.getTime())) return value.getTime();
  const written = typeof value === 'string' ? value.trim().toUpperCase() : '';
  const [, day, zone] = ISO.exec(written) ?? [];
  if (day) {
    // Such a time is local, so machines in different zones would disagree on it.
    if (day !== written && !zone) throw invalid(name, value, "a time with its zone, such as a 'Z' at the end");
    const millis = Date.parse(written);
    // Date.parse takes 30 February for a day in March.
    if (Number.isNaN(millis) || !new Date(day).toISOString().startsWith(day)) throw invalid(name, value, 'a real date');
    return millis;
  }
  // Fewer digits are more likely a year, or a date without its dashes.
  const millis = /^(0|\d{9,})$/.test(written) ? Number(written) : value;
  if (typeof millis !== 'number' || !Number.isSafeInteger(millis)) throw invalid(name, value, EXPECTED);
  if (millis >= 1e8 && millis <= 1e11) {
    throw invalid(name, value, `in milliseconds, not seconds (write ${millis * 1000})`);
  }
  return millis;
}
