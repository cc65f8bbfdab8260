import type { Event } from '../history.js';
import type { Calls } from './calls.js';
import type { Violation } from './findings.js';
import type { Waivers, Weakening } from './waivers.js';

type Write = Extract<Event, { type: 'reserve' }>;
type Run = { first: bigint; last: bigint; by: string; at: number; slot: number };

/** Each application's ids increase, and no id is issued twice. */
export function* checkIds(history: Event[], calls: Calls, waivers: Waivers): Iterable<Violation> {
  const runs: Run[] = [];
  const latest = new Map<string, bigint>();
  for (const event of history) {
    if (event.type !== 'ids') continue;
    const { by, at, slot } = event;
    for (const [text, count] of event.runs) {
      const first = BigInt(text);
      if (first <= (latest.get(by) ?? -1n))
        yield { rule: 'ids', at, message: `${by} issued the id ${first} after ${latest.get(by)}.` };
      latest.set(by, first + BigInt(count - 1));
      runs.push({ first, last: latest.get(by)!, by, at, slot });
    }
  }

  const writes = history.filter((event): event is Write => event.type === 'reserve' && event.slot >= 0);
  let open: Run[] = [];
  for (const run of runs.sort((a, b) => Number(a.first - b.first))) {
    open = open.filter(({ last }) => last >= run.first);
    for (const other of open.filter(({ by }) => by !== run.by)) {
      yield {
        rule: 'ids',
        at: Math.max(run.at, other.at),
        waived: markWasLost(run, other, writes, calls, waivers) || markWasLost(other, run, writes, calls, waivers),
        message: `${other.by} and ${run.by} both issued the id ${run.first}, as worker ${run.slot}.`,
      };
    }
    open.push(run);
  }
}

/** Whether the newcomer took the slot after a server had lost the owner's mark, and before the owner wrote it back. */
function markWasLost(owner: Run, newcomer: Run, writes: Write[], calls: Calls, waivers: Waivers) {
  if (waivers.of('ids').length === 0) return false;
  const owners = writes.filter(({ by, slot }) => by === owner.by && slot === owner.slot);
  const newcomers = writes.filter(({ by, at }) => by === newcomer.by && at <= newcomer.at);
  const arrival = newcomers.findLast(({ slot }, index) => slot === owner.slot && newcomers[index - 1]?.slot !== slot);
  if (!arrival) return false;
  // Only an application that still runs, and still has that slot, writes it back within the grace.
  const keepsSlot = (fault: Weakening) =>
    waivers.arrivesInTime(owner.by, fault) &&
    calls.lastHeardOf(owner.by) > Math.max(fault.to, arrival.asked) &&
    writes.findLast(({ by, asked }) => by === owner.by && asked <= fault.to)?.slot === owner.slot;
  return waivers
    .of('ids')
    .filter((fault) => !keepsSlot(fault))
    .some(
      ({ from, to }) =>
        arrival.at >= from &&
        owners.some(({ asked }) => asked <= to) &&
        !owners.some(({ asked, at }) => asked > to && at < arrival.asked),
    );
}
