import type { Call, Calls } from './calls.js';
import type { Rule, Violation } from './findings.js';
import type { Spell } from './holds.js';
import type { Waivers } from './waivers.js';

/** A lost wake-up may cost a waiter about a second. A key that stands free for this long was not handed on. */
export const LONGEST_HAND_OVER = 1800;

const broken = (rule: Rule, calls: Call[], message: string): Violation => ({
  rule,
  at: Math.max(...calls.map(({ ended }) => ended)),
  calls: calls.map(({ name }) => name),
  message,
});

/** Unless a fault excuses it, a free key is granted, a tick runs somewhere, and a holder keeps its lock. */
export function* checkRefusals(calls: Calls, waivers: Waivers): Iterable<Violation> {
  const ticks = new Map<string, Call[]>();
  for (const call of calls.all) {
    const { name, keys, outcome } = call;
    if (call.lane === 'tick') ticks.set(keys[0]!, [...(ticks.get(keys[0]!) ?? []), call]);
    if (outcome === 'LOCK_LOST' && !mayLose(call, calls, waivers)) {
      yield broken('bystanders', [call], `${name} lost "${keys}", though it ran and its server was in reach.`);
    } else if (outcome === 'BACKEND_UNAVAILABLE' && !calls.isExcused(call, 'refusals')) {
      yield broken('outages', [call], `${name} was told of an outage, though its server was healthy.`);
    } else if (outcome === 'BACKEND_UNAVAILABLE' && call.entered !== undefined && !calls.isExcused(call, 'losses')) {
      yield broken(
        'bystanders',
        [call],
        `${name} could not change its lease on "${keys}", though its server was in reach.`,
      );
    } else if ((outcome === 'LOCK_TIMEOUT' || outcome === 'skipped') && !calls.isExcused(call, 'refusals')) {
      const free = timeFree(call, calls);
      if (free) yield broken('free keys', [call], `${name} was refused "${keys}", which was free ${free}.`);
    }
  }

  for (const [key, askers] of ticks) {
    const missed = (call: Call) => call.outcome && call.entered === undefined && !calls.isExcused(call, 'refusals');
    if (askers.every(missed)) yield broken('ticks', askers, `The job "${key}" ran nowhere.`);
  }
}

function mayLose(call: Call, calls: Calls, waivers: Waivers) {
  const { question, keys, asked, ended } = call;
  return (
    ended - asked >= (question.maxHold ?? Infinity) * 0.98 ||
    calls.isExcused(call, 'losses') ||
    waivers.mayHaveMissedGrace(call.by, asked, ended) ||
    calls.operationsOn('revoke', keys, asked, ended).length > 0
  );
}

/** Says for how long the keys of a refused call are proved to have been free, if that was long enough to get them. */
function timeFree(call: Call, calls: Calls) {
  const rivals = calls.rivalsOf(call);
  if (!rivals.some((rival) => mayBlock(rival, call))) return 'all the while';

  const taken = [...rivals.map(mayHaveHeld), ...calls.excuses.of(call, 'delays')];
  let [freeSince, longest] = [call.asked, 0];
  for (const { from, to } of [...taken, { from: call.ended, to: call.ended }].sort((a, b) => a.from - b.from)) {
    longest = Math.max(longest, Math.min(from, call.ended) - freeSince);
    freeSince = Math.max(freeSince, to);
  }
  return longest > LONGEST_HAND_OVER * call.keys.length ? `for ${Math.round(longest)} ms of its wait` : undefined;
}

function mayBlock(rival: Call, call: Call) {
  if (rival.question.shared && call.question.shared) return false;
  // An application's next request is ordered after its own release.
  const released = rival.outcome === 'ok' && !rival.hindered && !rival.question.keep && rival.ended <= call.asked;
  return !(released && rival.by === call.by);
}

/**
 * A healthy waiter doesn't explain why a key stands free: if it is first in the queue, it should have the key. But it may
 * have been handed the key just as it left, and one that wants several keys holds some while it waits for the rest.
 */
function mayHaveHeld({ asked, entered, ended, goneAt, hindered, keys, question }: Call): Spell {
  if (hindered) return { from: asked, to: goneAt };
  return { from: keys.length > 1 ? asked : (entered ?? ended), to: ended + (question.keep ?? 0) };
}
