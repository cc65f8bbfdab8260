import type { Violation } from './findings.js';
import { byKey, type Hold } from './holds.js';
import type { Waivers } from './waivers.js';

const endOf = ({ believedUntil, keptUntil }: Hold) => Math.max(believedUntil, keptUntil);

const mayCoexist = (holds: Hold[]) =>
  holds.length < 2 ||
  holds.every(({ kind }) => kind === 'shared') ||
  holds.every(({ kind, limit }) => kind === 'limited' && holds.length <= limit);

/** No more believe in a key at once than its kind of lock admits. */
export function* checkExclusion(holds: Hold[], waivers: Waivers): Iterable<Violation> {
  // Where a waiver runs out, an overlap that it covered must have ended.
  const lapses = [...waivers.of('exclusion'), ...waivers.of('confirmed')].map(({ to }) => to + waivers.lease);
  for (const [key, all] of byKey(holds.filter((hold) => endOf(hold) >= hold.at))) {
    const moments = [...all.map((hold) => ({ at: hold.at, hold })), ...lapses.map((at) => ({ at, hold: undefined }))];
    let present: Hold[] = [];
    for (const { at, hold } of moments.sort((a, b) => a.at - b.at)) {
      present = present.filter((other) => endOf(other) >= at);
      if (hold) present.push(hold);
      if (mayCoexist(present)) continue;
      const waived = mayCoexist(present.filter((other) => !waivers.mayBeForgotten(other, at)));
      if (waived && !hold) continue;
      const calls = present.map(({ name }) => name);
      yield { rule: 'exclusion', at, calls, waived, message: `${calls.join(' and ')} had the key "${key}" at once.` };
    }
  }
}
