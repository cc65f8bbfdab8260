import type { Calls } from './calls.js';
import type { Violation } from './findings.js';
import type { Hold } from './holds.js';
import type { Waivers } from './waivers.js';

/** A key that is only kept taken is freed at once by a revocation. That excuses no holder's belief. */
export function applyRevocations(holds: Hold[], calls: Calls) {
  for (const hold of holds) {
    if (hold.keptUntil < hold.at) continue;
    for (const { asked } of calls.operationsOn('revoke', Object.keys(hold.tokens), hold.asked, hold.keptUntil))
      hold.keptUntil = Math.min(hold.keptUntil, asked);
  }
}

/** Once a revocation has resolved, whoever held its key before it no longer believes so. */
export function* checkRevocations(holds: Hold[], calls: Calls, waivers: Waivers): Iterable<Violation> {
  for (const { lane, outcome, name, keys, asked, ended } of calls.all) {
    if (lane !== 'revoke' || outcome !== 'ok') continue;
    for (const hold of holds) {
      if (hold.at >= asked || hold.believedUntil <= ended || !(keys[0]! in hold.tokens)) continue;
      yield {
        rule: 'losses',
        at: ended,
        calls: [hold.name, name],
        // Nobody puts a revocation back.
        waived: waivers.lossesOf(hold, ended).length > 0,
        message: `${hold.name} still believed in "${keys}" after ${name} had revoked it.`,
      };
    }
  }
}
