import ms from 'ms';
import type { LockHolder } from '../core/strategy.js';

/** What a terminal would obey, hide or reorder. */
const UNPRINTABLE = /[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu;

/** In JSON's own notation, so that escaping JSON leaves its meaning alone. */
const escape = (text: string): string =>
  text.replace(UNPRINTABLE, (character) =>
    character
      .split('')
      .map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`)
      .join(''),
  );

/** A key in `text` must be quoted, so that a line break in it doesn't begin a line. */
export function print(text: string): void {
  process.stdout.write(`${text.split('\n').map(escape).join('\n')}\n`);
}

export function printJson(value: unknown): void {
  print(JSON.stringify(value, undefined, 2));
}

/** The last column isn't padded, so it is the place for text of any length and width. */
export function printTable(head: readonly string[], rows: readonly (readonly unknown[])[]): void {
  const lines = [head, ...rows].map((row) => row.map((cell) => escape(String(cell ?? '-'))));
  const widths = head.map((_, column) => lines.reduce((widest, row) => Math.max(widest, row[column]!.length), 0));
  widths[head.length - 1] = 0;
  print(lines.map((row) => row.map((cell, column) => cell.padEnd(widths[column]!)).join('  ')).join('\n'));
}

/** One line on standard error. It may quote what the user typed, or a driver's words, so passwords are taken out. */
export function note(message: string): void {
  const line = message
    .trim()
    .replace(/\s*\n\s*/g, ' ')
    .replace(/:\/\/(?!user:password@).*@/, '://…@')
    .replace(/(password=)[^\s&']*/gi, '$1…');
  process.stderr.write(`nestjs-distributed: ${escape(line)}\n`);
}

/** Such as `'3m ago'` or `'in 25s'`. */
export function relativeTime(time: Date | undefined): string | undefined {
  if (time === undefined) return undefined;
  const ahead = Number(time) - Date.now();
  return ahead > 0 ? `in ${ms(ahead)}` : `${ms(-ahead)} ago`;
}

export function nameHolder({ kind, host, pid }: LockHolder): string {
  if (kind === 'holdAtLeast' || kind === 'lease') return 'no process';
  return host === undefined ? 'unknown' : `${host} pid ${pid}`;
}
