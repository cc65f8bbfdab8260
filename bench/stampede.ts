import { Child } from '../test/support/child.js';
import { cleanupScope } from '../test/support/cleanup.js';
import { figure, median, printTable, progress } from './report.js';
import { SERVERS } from './servers.js';
import { target } from './targets.js';

const [PROCESSES, CALLERS, ROUNDS] = [4, 250, 5];

/** 1,000 callers want one result whose handler takes 200 ms: through `once`, and through a lock around a cache. */
export async function stampede() {
  const rows = [];
  for (const name of ['Redis', 'PostgreSQL'] as const) {
    progress(`A stampede on ${name}`);
    const cleanUp = cleanupScope();
    const spec = await (await SERVERS[name](true))({ delay: 1 });
    const start = () => Child.start('../../bench/stampede.worker', spec);
    const children = await Promise.all(Array.from({ length: PROCESSES }, start));
    for (const way of ['once', 'lock'] as const) {
      const [spreads, runs]: [number[], number[]] = [[], []];
      // A round through the lock takes seconds, so one is enough.
      for (let round = 0; round < (way === 'once' ? ROUNDS : 1); round++) {
        const reports = await Promise.all(children.map((child) => child.call(way, `${way}-${round}`, CALLERS)));
        const answeredAt = reports.flatMap((report) => report.answeredAt);
        spreads.push(Math.max(...answeredAt) - Math.min(...answeredAt));
        runs.push(reports.reduce((sum, report) => sum + report.runs, 0));
      }
      const label = way === 'once' ? '`once`' : '`withLock` around a cache';
      rows.push([name, label, figure(Math.max(...runs)), figure(median(spreads))]);
      const met = median(spreads) <= 100 && Math.max(...runs) === 1;
      if (way === 'once') target(`${name}, a stampede`, 'the last answer within 100 ms', median(spreads), ' ms', met);
    }
    await cleanUp();
  }
  printTable('A stampede', ['Strategy', 'Through', 'Runs', 'First to last answer, ms'], rows);
}
