import { workerOf, type Event } from '../history.js';
import type { Violation } from './findings.js';

/** After each round, every worker gets a lock in every lane, and issues ids. It also gives the time that each took. */
export function checkProgress(history: Event[], workers: string[], lanes: string[]) {
  const violations: Violation[] = [];
  const recoveries: number[] = [];
  const idle = new Set<string>();
  const entered = new Set<string>();
  let calmAt = 0;
  const worked = ({ by, at }: Event, lane: string) => {
    if (idle.delete(`${workerOf(by)} (${lane})`) && idle.size === 0) recoveries.push(at - calmAt);
  };

  for (const event of history) {
    if (event.type === 'calm') {
      calmAt = event.at;
      entered.clear();
      for (const worker of workers) for (const lane of [...lanes, 'ids']) idle.add(`${worker} (${lane})`);
    } else if (idle.size === 0) continue;
    else if (event.type === 'ids') worked(event, 'ids');
    else if (event.type === 'enter') entered.add(`${event.by}#${event.call}`);
    else if (event.type === 'settle' && event.outcome === 'ok' && entered.has(`${event.by}#${event.call}`))
      worked(event, event.lane);
    else if (event.type === 'judged') {
      const message = `No work within ${Math.round(event.at - calmAt)} ms of the last fault's end: ${[...idle].join(', ')}.`;
      violations.push({ rule: 'progress', at: event.at, message });
      idle.clear();
    }
  }
  return { violations, recoveries };
}
