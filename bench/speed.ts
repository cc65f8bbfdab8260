// The races against other libraries.
import { PostgresServer } from '../test/support/postgres-server.js';
import type { StrategySpec } from '../test/support/strategy-spec.js';
import { DEFAULT_PEERS, EAGER_PEER, OURS, OURS_IN_TURNS, OURS_UNAWAITED } from './contenders.js';
import { ADVISORY, POOL_SIZE, VERROU } from './postgres-peers.js';
import { ARRIVALS, HOT_KEY, MANY_KEYS, ONE_CALLER, run, type Race, type Standing } from './races.js';
import { figure, median, percentile, printTable } from './report.js';
import { SERVERS } from './servers.js';
import { target } from './targets.js';

const on = (spec: StrategySpec, names: string[]) => names.map((name) => ({ name, spec }));
const p99 = ({ waits }: Standing) => percentile(waits, 0.99);

/** The median rate, and half the distance between the slowest round and the fastest. */
const rateOf = ({ rate, rates }: Standing) =>
  `${figure(rate)} ±${Math.round((50 * (Math.max(...rates) - Math.min(...rates))) / rate)}%`;

/** The fastest peer on Redis that runs with its defaults. */
const bestPeer = (standings: Standing[]) =>
  standings.filter(({ name }) => DEFAULT_PEERS.includes(name)).toSorted((a, b) => b.rate - a.rate)[0]!;

function rateTarget(work: string, ours: Standing, peer: Standing, goal: number, wording = `${goal}x`) {
  const ratio = ours.rate / peer.rate;
  target(work, `${wording}, against ${peer.name}`, ratio, 'x', ratio >= goal);
}

/** Runs a race on loopback and a millisecond away, prints it, and gives both standings. */
async function onFreeKeys(title: string, race: Race, ours: string[]) {
  const reach = await SERVERS.Redis();
  const names = [...ours, ...DEFAULT_PEERS];
  const [near] = await run([race], on(await reach(), names), 1200);
  const [far] = await run([race], on(await reach({ delay: 1 }), names), 1200);
  printTable(
    title,
    ['Locks a second', 'Loopback', '1 ms away', 'CPU, µs'],
    near.map((each, index) => [each.name, rateOf(each), rateOf(far[index]!), figure(each.cpu)]),
  );
  return { near, far };
}

function printHotKey(title: string, standings: Standing[]) {
  printTable(
    title,
    ['Library', 'Locks a second', 'p99 wait, ms', 'Overtaken by', 'Gave up'],
    standings.map((each) => [each.name, rateOf(each), ...[p99(each), each.overtaken, each.gaveUp].map(figure)]),
  );
}

export async function oneCaller() {
  const { near } = await onFreeKeys('One caller on Redis', ONE_CALLER, [OURS, OURS_UNAWAITED]);
  rateTarget('Redis, one caller, loopback', near[0]!, bestPeer(near), 0.68);
}

export async function manyKeys() {
  const { near, far } = await onFreeKeys('64 keys on Redis', MANY_KEYS, [OURS]);
  rateTarget('Redis, 64 keys, 1 ms away', far[0]!, bestPeer(far), 0.95);
  rateTarget('Redis, 64 keys, loopback', near[0]!, bestPeer(near), 1.6, 'No worse than 1.6x to 2.0x');
}

export async function hotKey() {
  const spec = await (await SERVERS.Redis())({ delay: 1 });
  const names = [OURS, OURS_IN_TURNS, ...DEFAULT_PEERS, EAGER_PEER];
  const [hot, arrivals] = await run([HOT_KEY, ARRIVALS], on(spec, names), 1000);
  printHotKey('A hot key on Redis', hot);
  printTable(
    'Random arrivals on Redis',
    ['Library', 'Median wait, ms', 'p99 wait, ms', 'Gave up'],
    arrivals.map((each) => [each.name, ...[median(each.waits), p99(each), each.gaveUp].map(figure)]),
  );
  const [strict, inTurns, peer] = [hot[0]!, hot[1]!, bestPeer(hot)];
  const work = 'Redis, hot key, 4 x 16 callers, 1 ms away';
  rateTarget(`${work}, callsPerTurn: 16`, inTurns, peer, 2.4);
  const share = p99(inTurns) / p99(peer);
  target(`${work}, callsPerTurn: 16`, `At most 0.2x the p99 wait of ${peer.name}`, share, 'x', share <= 0.2);
  rateTarget(`${work}, default options`, strict, peer, 1, 'No worse than 1.0x to 1.1x');
}

/** On loopback, with durable commits. */
export async function onPostgres() {
  const { url } = await PostgresServer.start({
    fsync: 'on',
    max_connections: 2 * HOT_KEY.processes * POOL_SIZE + 50,
    // Each of Verrou's refusals is an error, which the server would log.
    log_min_messages: 'log',
  });
  const spec: StrategySpec = { kind: 'postgres', options: { url } };
  const [many, one] = await run([MANY_KEYS, ONE_CALLER], on(spec, [OURS, VERROU, ADVISORY]), 3000);
  printTable(
    'Free keys on PostgreSQL',
    ['Locks a second', 'One caller', '64 keys'],
    one.map((each, index) => [each.name, rateOf(each), rateOf(many[index]!)]),
  );
  const [hot] = await run([HOT_KEY], on(spec, [OURS, OURS_IN_TURNS, VERROU, ADVISORY]), 1500);
  printHotKey('A hot key on PostgreSQL', hot);
  rateTarget('PostgreSQL, hot key, 4 x 16 callers, loopback, callsPerTurn: 16', hot[1]!, hot[2]!, 3);
}
