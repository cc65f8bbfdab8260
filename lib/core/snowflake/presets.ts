import type { SnowflakeBits } from './layout.js';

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
