// `npm run bench` runs every part; `npm run bench -- one hot` runs those named.
import { writeFileSync } from 'node:fs';
import { availableParallelism, cpus } from 'node:os';
import { cleanupScope } from '../test/support/cleanup.js';
import { RedisServer } from '../test/support/redis-server.js';
import type { StrategySpec } from '../test/support/strategy-spec.js';
import { ZooKeeperServer } from '../test/support/zookeeper-server.js';
import { chart, type Panel } from './chart.js';
import { growth, idleCosts, leftovers, longestCommand } from './growth.js';
import { benchIds } from './ids.js';
import { HOT_KEY, labelOf, MANY_KEYS, ONE_CALLER, run, type Race, type Standing } from './races.js';
import { figure, printTable, progress } from './report.js';

const targets: string[][] = [];
const panels: Record<string, Panel[]> = {};

function target(work: string, goal: string, measured: number, unit: string, met: boolean) {
  targets.push([work, goal, figure(measured) + unit, met ? 'met' : 'missed']);
}

async function redis() {
  const server = await RedisServer.start();
  return { server, spec: { kind: 'redis', options: { url: server.url } } as StrategySpec };
}

async function zookeeper(): Promise<StrategySpec> {
  return { kind: 'zookeeper', options: { connect: (await ZooKeeperServer.start({ javaFlags: [] })).connect } };
}

/** Runs a race, prints it, and checks our rate against `goal` times the best peer's. */
async function race(work: Race, spec: StrategySpec, goal: number) {
  const standings = await run(work, spec);
  const server = spec.kind === 'redis' ? 'Redis' : 'ZooKeeper';
  const title = `${server}, ${work.title.toLowerCase()}`;
  const columns = Object.entries({
    'Commands a lock': 'commandsPerLock',
    ...(work.hold
      ? ({ 'Work, ms': 'work', 'p99 wait, ms': 'p99', 'Longest, ms': 'longest', 'Gave up': 'gaveUp' } as const)
      : ({ 'CPU in Node, µs': 'nodeCpu', 'CPU in Redis, µs': 'redisCpu' } as const)),
  } as const).filter(([, field]) => standings.every((each) => !Number.isNaN(each[field])));
  printTable(
    title,
    ['Library', 'Locks a second', 'Spread', ...columns.map(([head]) => head)],
    standings.map((each) => [
      labelOf(each),
      figure(each.rate),
      `${figure(Math.min(...each.rates))} to ${figure(Math.max(...each.rates))}`,
      ...columns.map(([, field]) => figure(each[field])),
    ]),
  );
  (panels[server] ??= []).push({ title, standings });
  const [ours, ...peers] = standings as [Standing, ...Standing[]];
  const ratio = ours.rate / Math.max(...peers.map(({ rate }) => rate));
  target(title, `${goal}x the best peer's rate`, ratio, 'x', ratio >= goal);
  return { ours, peers, title };
}

const PARTS: Record<string, () => Promise<unknown>> = {
  one: async () => race(ONE_CALLER, (await redis()).spec, 0.9),
  many: async () => race(MANY_KEYS, (await redis()).spec, 2.5),
  async hot() {
    const { ours, peers, title } = await race(HOT_KEY, (await redis()).spec, 1);
    const share = ours.p99 / Math.min(...peers.filter(({ fast }) => !fast).map(({ p99 }) => p99));
    target(title, "0.1x the best default peer's p99 wait", share, 'x', share <= 0.1);
    target(title, 'at most 2.5 commands a lock', ours.commandsPerLock, '', ours.commandsPerLock <= 2.5);
  },
  async idle() {
    const { commandsPerSecond, commandsPerRound, bytesPerLock } = await idleCosts((await redis()).spec);
    target(
      'Redis, 100 waiters behind one holder',
      'under 10 commands a second',
      commandsPerSecond,
      '',
      commandsPerSecond < 10,
    );
    target(
      'Redis, 10,000 held locks',
      'under 100 commands a renewal round',
      commandsPerRound,
      '',
      commandsPerRound < 100,
    );
    target('Redis, 10,000 held locks', 'under 2 KB of heap a lock', bytesPerLock / 1024, ' KB', bytesPerLock < 2048);
  },
  async zookeeper() {
    const spec = await zookeeper();
    for (const work of [ONE_CALLER, HOT_KEY]) await race(work, spec, 1);
  },
  async growth() {
    const { server, spec } = await redis();
    let onRedis: Record<string, string> = {};
    const longest = await longestCommand(server, async () => (onRedis = await growth(spec)));
    const { heapKB, keys, serverKB } = await leftovers(spec, server);
    const onZooKeeper = await growth(await zookeeper());
    printTable(
      'Growth',
      ['Cost', 'Redis', 'ZooKeeper'],
      [
        ...Object.entries(onRedis).map(([title, cost]) => [title, cost, onZooKeeper[title]!]),
        ['The longest script in all that', `${figure(longest)} ms`, ''],
        [
          'Left by a million distinct keys',
          `${figure(heapKB)} KB of heap; ${keys} keys and ${figure(serverKB)} KB on the server`,
          '',
        ],
      ],
    );
  },
  async ids() {
    const rows = await benchIds();
    const head = [
      'Generator',
      'Ids a second',
      'Spread',
      'Distinct ids, % of the ceiling',
      'Duplicates',
      'Heap growth, KB',
    ];
    printTable(
      'Ids',
      head,
      rows.map((row) => [
        row.generator,
        figure(row.idsPerSecond),
        `${figure(row.lowest)} to ${figure(row.highest)}`,
        `${row.percentOfCeiling}`,
        figure(row.duplicates),
        figure(row.heapGrowthKB ?? NaN),
      ]),
    );
    for (const [index, goal] of [98, 98, 90].entries()) {
      const { generator, percentOfCeiling, duplicates } = rows[index]!;
      target(
        generator,
        `${goal}% of 4,096,000 ids a second`,
        percentOfCeiling,
        '%',
        percentOfCeiling >= goal && duplicates === 0,
      );
    }
  },
};

const chosen = process.argv.length > 2 ? process.argv.slice(2) : Object.keys(PARTS);
const unknown = chosen.find((name) => !Object.hasOwn(PARTS, name));
if (unknown) {
  progress(`There is no part named ${unknown}. The parts are: ${Object.keys(PARTS).join(', ')}.`);
  process.exit(2);
}

const stopAll = cleanupScope();
for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => stopAll().finally(() => process.exit(1)));
console.log(`Node ${process.version} on ${availableParallelism()} cores of ${cpus()[0]?.model}`);
for (const name of chosen) await PARTS[name]!().finally(stopAll);
if (targets.length > 0) printTable('Targets', ['Work', 'Target', 'Measured', ''], targets);
if (Object.keys(panels).length > 0) {
  writeFileSync('build/benchmark.svg', chart(Object.values(panels)));
  progress('The chart is in build/benchmark.svg.');
}
