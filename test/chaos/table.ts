import { FAMILIES } from './fault.js';
import type { Result } from './runner.js';

export const count = (number: number) => number.toLocaleString('en-US');

export function markdown(rows: string[][]) {
  const widths = rows[0]!.map((_, column) => Math.max(3, ...rows.map((row) => row[column]!.length)));
  const line = (row: string[]) => `| ${row.map((cell, column) => cell.padEnd(widths[column]!)).join(' | ')} |`;
  return [rows[0]!, widths.map((width) => '-'.repeat(width)), ...rows.slice(1)].map(line).join('\n');
}

/** A column for each set-up, and one for all of them. */
export function table(results: Result[]) {
  const columns = [...results.map((result) => [result]), results];
  const sum = (title: string, of: (result: Result) => number) => [
    title,
    ...columns.map((column) => count(column.reduce((total, result) => total + of(result), 0))),
  ];
  const waived = (title: string, rule: string) =>
    sum(title, (result) => result.waived.filter((each) => each.rule === rule).length);
  const recovery = (title: string, share: number) => [
    title,
    ...columns.map((column) => {
      const times = column.flatMap(({ recoveries }) => recoveries).sort((a, b) => a - b);
      return times.length > 0 ? `${(times[Math.floor((times.length - 1) * share)]! / 1000).toFixed(1)} s` : '-';
    }),
  ];
  return markdown([
    ['', ...results.map(({ title }) => title), 'All'],
    sum('**Faults**', ({ injected }) => injected.length),
    ...FAMILIES.map((family) =>
      sum(`of kind ${family}`, ({ injected }) => injected.filter((fault) => fault.family === family).length),
    ),
    sum('Locks taken', ({ locks }) => locks),
    sum('Locks reported lost', ({ losses }) => losses),
    sum('Losses of data with a grace', ({ dataLosses }) => dataLosses),
    sum('of them with no excuse to miss it', ({ judgedLosses }) => judgedLosses),
    sum('Locks kept through a loss of data', ({ kept }) => kept),
    sum('Calls on the key with turns', ({ turns }) => turns),
    sum('Leases taken', ({ leases }) => leases),
    sum('Results replayed', ({ replays }) => replays),
    sum('Calls that nobody awaited', ({ unawaited }) => unawaited),
    sum('Ticks completed', ({ ticks }) => ticks),
    sum('Ticks begun again', ({ repeats }) => repeats),
    sum('Transfers booked', ({ transfers }) => transfers),
    sum('Calls with no excuse to fail', ({ judged }) => judged),
    sum('New instances during faults', ({ newcomers }) => newcomers),
    sum('Ids issued', ({ ids }) => ids),
    recovery('Back at work, median', 0.5),
    recovery('Back at work, slowest', 1),
    sum('**Violations**', ({ violations }) => violations.length),
    ...[...new Set(results.flatMap(({ violations }) => violations.map(({ rule }) => rule)))].map((rule) =>
      sum(`of the rule ${rule}`, ({ violations }) => violations.filter((each) => each.rule === rule).length),
    ),
    sum('Faults with a weaker promise', ({ injected }) => injected.filter(({ waives }) => waives).length),
    waived('Overlaps under those', 'exclusion'),
    waived('Token restarts under those', 'tokens'),
    waived('Id repeats under those', 'ids'),
    waived('Ticks skipped or repeated under those', 'jobs'),
  ]);
}
