import type { Event } from '../history.js';
import type { Violation } from './findings.js';
import type { Waivers } from './holds.js';

type Write = Extract<Event, { type: 'reserve' }>;
type Run = { first: bigint; last: bigint; by: string; at: number; slot: number };

/** Each application's ids increase, and no id is issued twice. */
export function* checkIds(history: Event[], waivers: Waivers): Iterable<Violation> {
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

  const writes = history.filter((event): event is Write => event.type === 'reserve');
  let open: Run[] = [];
  for (const run of runs.sort((a, b) => Number(a.first - b.first))) {
    open = open.filter(({ last }) => last >= run.first);
    for (const other of open.filter(({ by }) => by !== run.by)) {
      yield {
        rule: 'ids',
        at: Math.max(run.at, other.at),
        waived: markWasLost(run, other, writes, waivers) || markWasLost(other, run, writes, waivers),
        message: `${other.by} and ${run.by} both issued the id ${run.first}, as worker ${run.slot}.`,
      };
    }
    open.push(run);
  }
}

/** Whether the newcomer took the slot after a server had lost the owner's mark, and before the owner wrote it back. */
function markWasLost(owner: Run, newcomer: Run, writes: Write[], waivers: Waivers) {
  if (waivers.of('ids').length === 0) return false;
  const owners = writes.filter(({ by, slot }) => by === owner.by && slot === owner.slot);
  const newcomers = writes.filter(({ by, at }) => by === newcomer.by && at <= newcomer.at);
  const arrival = newcomers.findLast(({ slot }, index) => slot === owner.slot && newcomers[index - 1]?.slot !== slot);
  if (!arrival) return false;
  return waivers
    .of('ids')
    .some(
      ({ from, to }) =>
        arrival.at >= from &&
        owners.some(({ asked }) => asked <= to) &&
        !owners.some(({ asked, at }) => asked > to && at < arrival.asked),
    );
}
