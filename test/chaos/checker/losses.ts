import type { Violation } from './findings.js';
import type { Hold } from './holds.js';

/** A loss shows in `held`, the signal and the call's outcome alike, and is final. No waiver covers this. */
export function* checkLosses(holds: Hold[]): Iterable<Violation> {
  for (const { name, readings, outcome } of holds) {
    const first = readings.findIndex(({ held, aborted }) => held === false || aborted);
    if (first < 0) continue;
    const broken = (at: number, what: string): Violation => ({
      rule: 'losses',
      at,
      calls: [name],
      message: `${name} lost its lock, but ${what}.`,
    });
    const silent = readings.slice(first).find(({ aborted }) => !aborted);
    const revived = readings.slice(first + 1).find(({ held }) => held);
    if (silent) yield broken(silent.at, 'its signal was not aborted');
    else if (revived) yield broken(revived.at, 'held was true afterwards');
    else if (outcome !== undefined && outcome !== 'LOCK_LOST')
      yield broken(readings[first]!.at, `its call ended with ${outcome}`);
  }
}
