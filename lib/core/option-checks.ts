import { inspect } from 'node:util';
import ms from 'ms';
import { InvalidOptionsError } from './errors.js';

/** Milliseconds, or a string with a unit such as `'500ms'`, `'30s'` or `'2 min'`. */
export type Duration = number | string;

const DAY = ms('1d');

/** Renders a value for a message: on one line, cut short, and without anything that may hold a password. */
export function show(value: unknown): string {
  if (typeof value === 'string' && /:\/\/|@/.test(value)) return 'an address (not shown)';
  if (typeof value === 'function') return 'a function';
  if (Array.isArray(value)) return 'an array';
  if (typeof value === 'object' && value !== null && !(value instanceof Date)) return 'an object';
  return inspect(value, { maxStringLength: 80, breakLength: Infinity });
}

export function invalid(name: string, value: unknown, expected: string): InvalidOptionsError {
  return new InvalidOptionsError(`${name} must be ${expected}, but is ${show(value)}.`);
}

/** Checks that `value` is an object of options, with no names but the `known` ones. */
export function optionsOf<K extends string>(name: string, value: unknown, known: readonly K[]): { [_ in K]?: unknown } {
  if (typeof value !== 'object' || value === null || Array.isArray(value)) {
    throw new InvalidOptionsError(
      `${name} must be an object, but is ${show(value)}. Name each option, as in { ${known[0]}: … }.`,
    );
  }
  for (const key in value) {
    if (!known.includes(key as K)) {
      // Its value stays out of the message: a misspelt name may well be that of a password.
      throw new InvalidOptionsError(`Unknown option ${show(key)} in ${name}. The options are: ${known.join(', ')}.`);
    }
  }
  return value;
}

/** Reads a duration of at least `min`, as whole milliseconds. Only an `endless` one may be `Infinity`. */
export function duration(name: string, value: unknown, min: number, endless = false): number {
  const millis = anyDuration(name, value, min);
  // Timers fire at once above 2^31 ms.
  if (millis > 24 * DAY && !(endless && millis === Infinity)) {
    throw invalid(name, value, `at most 24 days${endless ? ', or Infinity' : ''}`);
  }
  return millis;
}

/** Reads how long a server keeps something, which needs no timer of ours. */
export function longDuration(name: string, value: unknown): number {
  const millis = anyDuration(name, value, 1);
  // `ms` reads M as minutes, and Day.js and Moment as months. Only here could a duration be that long.
  if (typeof value === 'string' && /\d *M\s*$/.test(value))
    throw invalid(name, value, "in a clear unit, such as '30d' or '30 min', since M may mean months or minutes");
  if (millis > 400 * DAY) throw invalid(name, value, 'at most 400 days');
  return millis;
}

function anyDuration(name: string, value: unknown, min: number): number {
  const written = typeof value === 'string' ? value.trim() : '';
  const millis = /^infinity$/i.test(written) ? Infinity : written ? ms(written as ms.StringValue) : value;
  if (typeof millis !== 'number' || !(millis >= 0)) {
    throw invalid(name, value, "milliseconds or a duration such as '30s'");
  }
  if (millis < min) {
    const hint =
      millis > 0 && Number(value) === millis ? ` (a bare number is milliseconds: for seconds write '${millis}s')` : '';
    throw invalid(name, value, `at least ${min} ms${hint}`);
  }
  return Math.ceil(millis);
}

/** Reads a whole number within `min` and `max`, also from its decimal digits. */
export function integer(name: string, value: unknown, min: number, max: number): number {
  const number = typeof value === 'string' && /^\s*[+-]?\d+\s*$/.test(value) ? Number(value) : value;
  if (typeof number !== 'number' || !Number.isInteger(number) || number < min || number > max) {
    throw invalid(name, value, `a whole number from ${min} to ${max}`);
  }
  return number;
}

/** Reads one of a few lower-case words, whatever its letter case and surrounding spaces. */
export function oneOf<T extends string>(name: string, value: unknown, choices: readonly T[]): T {
  const word = (typeof value === 'string' ? value.trim().toLowerCase() : value) as T;
  if (!choices.includes(word)) throw invalid(name, value, choices.map((choice) => `'${choice}'`).join(' or '));
  return word;
}

export function flag(name: string, value: unknown): boolean {
  return typeof value === 'boolean' ? value : oneOf(name, value, ['true', 'false']) === 'true';
}

/** Reads a string that isn't blank, without its surrounding spaces. */
export function text(name: string, value: unknown): string {
  if (value === undefined) throw new InvalidOptionsError(`${name} is undefined. Is its environment variable set?`);
  if (typeof value !== 'string' || value.trim() === '') throw invalid(name, value, "a string that isn't empty");
  return value.trim();
}
