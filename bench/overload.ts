import { RELEASE } from '../test/chaos/builds.js';
import { Child } from '../test/support/child.js';
import { cleanupScope } from '../test/support/cleanup.js';
import type { StrategySpec } from '../test/support/strategy-spec.js';
import type { Kind } from './overload.worker.js';
import { onBothVersions } from './release.js';
import { figure, median, printTable, progress } from './report.js';
import { SERVERS } from './servers.js';
import { target } from './targets.js';

/** One process can't make ten times the calls that Redis serves on loopback, so a narrow link makes the server slower. */
const NARROW = { bytesPerSecond: 500_000 };
const BURST = 90_000;

/** `loads` are multiples of the best rate. */
const KINDS: Record<Kind, { title: string; loads: number[]; servers: (keyof typeof SERVERS)[] }> = {
  lock: { title: 'locks', loads: [10], servers: ['Redis', 'Redlock', 'ZooKeeper', 'PostgreSQL'] },
  once: { title: 'once', loads: [2, 10], servers: ['Redis', 'PostgreSQL'] },
  lease: { title: 'leases', loads: [2, 10], servers: ['Redis', 'ZooKeeper', 'PostgreSQL'] },
};

async function start(spec: StrategySpec, kind: Kind, worker = '../../bench/overload.worker') {
  const child = await Child.start(worker, { spec, kind }, ['--expose-gc']);
  await child.call('steady', 64, spec.kind === 'zookeeper' ? 4000 : 1000);
  return child;
}

/** What each strategy still serves of one kind of call, when it is offered more than it can. */
export async function overload(kind: Kind) {
  const { title, servers, loads } = KINDS[kind];
  const rows = [];
  for (const name of servers) {
    progress(`Overload of ${title} on ${name}`);
    const cleanUp = cleanupScope();
    const child = await start(await (await SERVERS[name]())(NARROW), kind);
    let best = 0;
    for (const callers of [64, 512])
      best = Math.max(best, (await child.call('steady', callers, callers > 64 ? 2000 : 1200)).rate);
    const shares = [];
    let harm = 0;
    for (const times of loads) {
      const { offered, rate, falseTimeouts, lost } = await child.call('offer', times * best, 4000);
      const [load, share] = [`${figure(offered / best)}x`, (100 * rate) / best];
      shares.push(`${figure(share)}% at ${load}`);
      harm += falseTimeouts + lost;
      const work = `${name}, ${title}, offered ${load} the capacity`;
      const goal = `70% of the best rate, none lost (${lost} lost, ${falseTimeouts} false timeouts)`;
      target(work, goal, share, '%', share >= 70 && lost + falseTimeouts === 0);
    }
    rows.push([name, figure(best), shares.join(', '), figure(harm)]);
    await cleanUp();
  }
  printTable(`Overload of ${title}`, ['Strategy', 'Best rate', 'Served', 'Harmed'], rows);
}

/** What it costs to hold calls back, today and in the release. */
export async function burst() {
  const spec = await (await SERVERS.Redis())();
  const sides = [];
  for (const worker of onBothVersions('overload.worker'))
    sides.push({ child: await start(spec, 'lock', worker), rounds: [] as Record<string, number>[] });
  for (let round = 1; round <= 3; round++) {
    progress(`${figure(BURST)} calls at once: round ${round} of 3`);
    for (const { child, rounds } of sides) rounds.push(await child.call('burst', BURST));
  }
  const rows = [];
  for (const [index, { child, rounds }] of sides.entries()) {
    const version = index === 0 ? 'Today' : RELEASE;
    const kilobytes = (await child.call('heapPerCall', BURST)) / 1024;
    const [seconds, served] = [median(rounds.map(({ ms }) => ms! / 1000)), median(rounds.map((each) => each.served!))];
    const harm = rounds.reduce((sum, { falseTimeouts, lost }) => sum + falseTimeouts! + lost!, 0);
    rows.push([version, figure(served), `${figure(seconds)} s`, `${figure(kilobytes)} KB`, figure(harm)]);
    if (index > 0) continue;
    const work = `${figure(BURST)} calls at once, with a wait of 2 s`;
    target(work, 'The last answer within 3 s, no lock lost', seconds, ' s', seconds <= 3 && harm === 0);
    target(work, 'Under 1.4 KB of heap for each call', kilobytes, ' KB', kilobytes < 1.4);
  }
  printTable('A burst', ['Version', 'Served', 'Last answer', 'Heap for each call', 'Harmed'], rows);
}
