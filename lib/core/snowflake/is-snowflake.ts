import { InvalidIdError } from '../errors.js';
import { Layout } from './layout.js';
import { DEFAULTS } from './presets.js';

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
