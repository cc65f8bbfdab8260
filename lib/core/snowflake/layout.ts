import { InvalidIdError, InvalidOptionsError } from '../errors.js';
import { show } from '../option-checks.js';

/** The width of each field of an id, from the top. They total 63 at most, and a field may have none. */
export interface SnowflakeBits {
  readonly timestamp: number;
  readonly datacenter: number;
  readonly worker: number;
  readonly sequence: number;
}

export const FIELDS = ['timestamp', 'datacenter', 'worker', 'sequence'] as const;

/** Such as `'41/5/5/12'`. */
export const writeBits = (bits: SnowflakeBits): string => FIELDS.map((field) => bits[field]).join('/');

/** The fields of an id. */
export interface ParsedSnowflake {
  /** Unix milliseconds. */
  readonly timestamp: number;
  readonly date: Date;
  readonly datacenterId: number;
  readonly workerId: number;
  readonly sequence: number;
}

/** The last Unix millisecond that a `Date` can hold. */
const END_OF_DATES = 8.64e15;
const TEXT = /^(\d{1,15}):(\d\d?)\/(\d\d?)\/(\d\d?)\/(\d\d?)$/;

/** Turns fields into ids and back. A slot is the datacenter and worker fields, read as one number. */
export class Layout {
  readonly width: number;
  /** How many values each field has. */
  readonly workers: number;
  readonly slots: number;
  readonly sequences: number;
  /** The last Unix millisecond that an id can carry. */
  readonly end: number;
  readonly maxId: bigint;
  /** How records store it, such as `'1514736000000:41/5/5/12'`. */
  readonly text: string;
  readonly #slotShift: bigint;
  readonly #timeShift: bigint;

  constructor(
    readonly epoch: number,
    readonly bits: SnowflakeBits,
  ) {
    this.width = bits.timestamp + bits.datacenter + bits.worker + bits.sequence;
    this.workers = 2 ** bits.worker;
    this.slots = 2 ** (bits.datacenter + bits.worker);
    this.sequences = 2 ** bits.sequence;
    this.end = Math.min(epoch + 2 ** bits.timestamp - 1, END_OF_DATES);
    this.#slotShift = BigInt(bits.sequence);
    this.#timeShift = BigInt(this.width - bits.timestamp);
    this.maxId = this.compose(this.end + 1, 0) - 1n;
    this.text = `${epoch}:${writeBits(bits)}`;
  }

  static fromText(text: unknown): Layout | undefined {
    const fields = typeof text === 'string' && TEXT.exec(text)?.slice(1).map(Number);
    if (!fields) return undefined;
    const [epoch, timestamp, datacenter, worker, sequence] = fields as [number, number, number, number, number];
    return new Layout(epoch, { timestamp, datacenter, worker, sequence });
  }

  toJSON(): SnowflakePreset {
    return { epoch: this.epoch, bits: this.bits };
  }

  describe(): string {
    return `epoch ${new Date(this.epoch).toISOString()} and bits ${writeBits(this.bits)}`;
  }

  /** The id with sequence 0 of a Unix millisecond and a slot. */
  compose(timestamp: number, slot: number): bigint {
    return (BigInt(timestamp - this.epoch) << this.#timeShift) | (BigInt(slot) << this.#slotShift);
  }

  decompose(id: bigint): ParsedSnowflake {
    const timestamp = this.epoch + Number(id >> this.#timeShift);
    const slot = Number((id >> this.#slotShift) % BigInt(this.slots));
    const sequence = Number(id % BigInt(this.sequences));
    return { timestamp, date: new Date(timestamp), ...this.splitSlot(slot), sequence };
  }

  splitSlot(slot: number): { datacenterId: number; workerId: number } {
    return { datacenterId: Math.floor(slot / this.workers), workerId: slot % this.workers };
  }

  nameSlot(slot: number): string {
    const { datacenterId, workerId } = this.splitSlot(slot);
    return `worker id ${workerId} of datacenter ${datacenterId}`;
  }

  /** Checks that a value from outside is an id of this layout. */
  read(value: unknown): bigint {
    if (typeof value === 'number' && Number.isInteger(value) && value > Number.MAX_SAFE_INTEGER) {
      throw new InvalidIdError(
        `The number ${value} is above 2^53 - 1, so it may have lost digits. Keep the id as a string or a bigint.`,
      );
    }
    const whole =
      typeof value === 'string' ? /^\d{1,20}$/.test(value) : typeof value === 'bigint' || Number.isSafeInteger(value);
    if (!whole) {
      throw new InvalidIdError(
        `An id is a string of up to 20 decimal digits and nothing else, a bigint or a safe integer, not ${show(value)}.`,
      );
    }
    const id = BigInt(value as string | bigint | number);
    if (id < 0n || id > this.maxId) {
      throw new InvalidIdError(`An id of this layout is from 0 to ${this.maxId}, which ${show(value)} is not.`);
    }
    return id;
  }

  /** The error for a time past `end`. */
  runOut(): InvalidOptionsError {
    return new InvalidOptionsError(
      `The time of this id layout ran out on ${new Date(this.end).toISOString()}: ${this.bits.timestamp} timestamp ` +
        `bits reach no further from the epoch ${new Date(this.epoch).toISOString()}. Raise snowflake.bits.timestamp, ` +
        'or, if no id has been stored yet, choose a later snowflake.epoch.',
    );
  }
}

/** An epoch and a layout, to pass as the `snowflake` option or spread into it. */
export interface SnowflakePreset {
  readonly epoch: number;
  readonly bits: SnowflakeBits;
}

const preset = (epoch: number, bits: SnowflakeBits): SnowflakePreset =>
  Object.freeze({ epoch, bits: Object.freeze(bits) });

export const DEFAULTS = preset(1514736000000, { timestamp: 41, datacenter: 5, worker: 5, sequence: 12 });

/** Well-known layouts. */
export const snowflakePresets = Object.freeze({
  twitter: preset(1288834974657, DEFAULTS.bits),
  /** Discord's worker is the datacenter field here, and its process the worker field. */
  discord: preset(1420070400000, DEFAULTS.bits),
  /** 53 bits, for `nextNumber()`: 32 instances, each with 128 ids a millisecond. */
  safeInteger: preset(DEFAULTS.epoch, { timestamp: 41, datacenter: 0, worker: 5, sequence: 7 }),
});

const ANY_63_BITS = new Layout(DEFAULTS.epoch, DEFAULTS.bits);

/** Throws `InvalidIdError` unless `value` could be an id of some layout. @internal */
export function readSnowflake(value: unknown): bigint {
  return ANY_63_BITS.read(value);
}

/**
 * Whether `value` could be an id: a string of decimal digits, a bigint or a safe integer, from 0 to 2^63 - 1. For DTO
 * validators. A larger number is refused, since it has been rounded.
 */
export function isSnowflake(value: unknown): boolean {
  try {
    readSnowflake(value);
    return true;
  } catch (error) {
    if (error instanceof InvalidIdError) return false;
    throw error;
  }
}

/** Draws an id's bits, one field a line and each in its own columns, with the fields' values. */
export function explain(layout: Layout, id: bigint): string {
  const { timestamp, date, datacenterId, workerId, sequence } = layout.decompose(id);
  const values = {
    timestamp: `${timestamp - layout.epoch} ms after the epoch: ${date.toISOString()}`,
    datacenter: datacenterId,
    worker: workerId,
    sequence,
  };
  const binary = id.toString(2).padStart(layout.width, '0');
  const lines = [`${'id'.padEnd(10)} ${binary} ${id}`];
  let column = 0;
  for (const field of FIELDS) {
    const end = column + layout.bits[field];
    const drawn = binary.slice(column, end).padStart(end, '.').padEnd(layout.width, '.');
    if (end > column) lines.push(`${field.padEnd(10)} ${drawn} ${values[field]}`);
    column = end;
  }
  return lines.join('\n');
}
