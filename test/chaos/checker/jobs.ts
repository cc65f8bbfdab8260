import type { Event } from '../history.js';
import { BEAT } from '../lanes.js';
import type { Call, Calls } from './calls.js';
import type { Violation } from './findings.js';
import type { Waivers } from './waivers.js';

/**
 * A job with `catchUp: 'all'` completes every tick, in order, and repeats one only after a run that threw, died or lost its
 * lock. Its runs hold a lock, so the rule of exclusion keeps them apart.
 */
export function* checkJobs(history: Event[], calls: Calls, waivers: Waivers): Iterable<Violation> {
  const lost = new Set(history.flatMap((event) => (event.type === 'lost' ? [`${event.by}#${event.call}`] : [])));
  const completed = new Set<number>();

  /** The server may not have heard of a run's end if the runner died or lost its lock just after it. */
  const mayBeRepeated = (run: Call, at: number) =>
    run.outcome !== 'ok' || lost.has(run.name) || calls.lastHeardOf(run.by) < at;

  function complaintAbout(previous: Call, run: Call) {
    const [before, due] = [previous.question.due!, run.question.due!];
    if (due < before) return `ran the tick ${due} after ${previous.name} had begun ${before}`;
    if (due > before)
      return !completed.has(due - BEAT) && `ran the tick ${due}, though ${due - BEAT} was never completed`;
    return !mayBeRepeated(previous, run.entered!) && `repeated the tick ${due}, which ${previous.name} had completed`;
  }

  // A runner that is paused on its way in records its beginning late, so the tokens tell the order.
  const runs = calls.all.filter(({ question, token }) => question.due !== undefined && token !== undefined);
  let previous: Call | undefined;
  for (const run of inOrderOfGrants(runs, waivers)) {
    const complaint = previous && complaintAbout(previous, run);
    if (previous && complaint) {
      const waived = waivers.mayHaveLostData(previous.asked, run.entered!);
      const message = `${run.name} ${complaint}.`;
      yield { rule: 'jobs', at: run.entered!, calls: [previous.name, run.name], waived, message };
    }
    if (run.outcome === 'ok') completed.add(run.question.due!);
    previous = run;
  }

  for (const event of history) {
    if (event.type !== 'owed' || [...completed].some((due) => due >= event.due)) continue;
    yield { rule: 'jobs', at: event.at, message: `The job never caught up with the tick ${event.due}.` };
  }
}

/** Where tokens may have started again, the time tells the order. */
function inOrderOfGrants(runs: Call[], waivers: Waivers) {
  const era = ({ entered }: Call) => waivers.of('tokens').filter(({ from }) => from < entered!).length;
  return runs.toSorted((a, b) => era(a) - era(b) || a.token! - b.token!);
}
