import type { Violation } from './findings.js';
import { byKey, type Hold } from './holds.js';
import type { Waivers } from './waivers.js';

/** No two grants of a key have one token, and a grant that is known to be the later one has the higher. */
export function* checkTokens(holds: Hold[], waivers: Waivers): Iterable<Violation> {
  for (const [key, all] of byKey(holds)) {
    const token = (hold: Hold) => hold.tokens[key]!;
    const fall = (earlier: Hold, later: Hold): Violation => ({
      rule: 'tokens',
      at: later.at,
      calls: [earlier.name, later.name],
      message: `On the key "${key}", ${later.name} got the token ${token(later)} after ${earlier.name} had ${token(earlier)}.`,
    });
    const higher = (best: Hold | undefined, hold: Hold) => (best && token(best) >= token(hold) ? best : hold);

    let lastOfEarlierEra: Hold | undefined;
    for (const era of eras(all, waivers)) {
      if (lastOfEarlierEra && token(era[0]!) <= token(lastOfEarlierEra))
        yield { ...fall(lastOfEarlierEra, era[0]!), waived: true };
      lastOfEarlierEra = era.at(-1);

      const owners = new Map<number, Hold>();
      /** For each hold so far, the one with the highest token up to it. */
      const highest: Hold[] = [];
      let highestExclusive: Hold | undefined;
      for (const [index, hold] of era.entries()) {
        // Whoever had begun before this call was made had the earlier grant, whatever else went wrong.
        let before = index - 1;
        while (before >= 0 && era[before]!.at >= hold.asked) before--;
        const earlier = [owners.get(token(hold)), highest[before]];
        // So had any earlier holder that this one excludes, if this one's grant still stood when it began.
        if (hold.believedUntil >= hold.at && !waivers.mayBeForgotten(hold, hold.at))
          earlier.push(hold.kind === 'exclusive' ? highest.at(-1) : highestExclusive);
        const rival = earlier.find((other) => other && token(other) >= token(hold));
        if (rival) yield fall(rival, hold);
        else if (!Number.isSafeInteger(token(hold))) {
          const message = `${hold.name} got the token ${token(hold)}, which is no safe integer.`;
          yield { rule: 'tokens', at: hold.at, calls: [hold.name], message };
        }
        owners.set(token(hold), hold);
        highest.push(higher(highest.at(-1), hold));
        if (hold.kind === 'exclusive') highestExclusive = higher(highestExclusive, hold);
      }
    }
  }
}

/** Splits holds where tokens may start again. One that may be from either side of such a fault belongs to neither. */
function eras(holds: Hold[], waivers: Waivers) {
  const spells = waivers.of('tokens');
  return [-Infinity, ...spells.map(({ to }) => to)]
    .map((start, index) => holds.filter(({ asked, at }) => asked > start && at < (spells[index]?.from ?? Infinity)))
    .filter((era) => era.length > 0);
}
