import type { Redis } from 'ioredis';
import { Child } from '../test/support/child.js';
import { cleanupScope } from '../test/support/cleanup.js';
import { Curator } from '../test/support/curator.js';
import type { StrategySpec } from '../test/support/strategy-spec.js';
import { clientOf, OURS, PEERS } from './contenders.js';
import type { Lap } from './race.worker.js';
import { median, percentile, progress } from './report.js';

const ROUNDS = 7;
const CURATOR = 'Curator';

export interface Race {
  title: string;
  processes: number;
  /** One key for each caller of a process. */
  keys: string[];
  /** How long a caller holds the lock, and how long a round lasts, in milliseconds. */
  hold: number;
  ms: number;
}

export const ONE_CALLER: Race = { title: 'One caller', processes: 1, keys: ['key'], hold: 0, ms: 1000 };
export const MANY_KEYS: Race = {
  ...ONE_CALLER,
  title: '64 callers on 64 keys',
  keys: Array.from({ length: 64 }, (_, n) => `key-${n}`),
};
export const HOT_KEY: Race = {
  title: 'One hot key, 4 processes x 16 callers',
  processes: 4,
  keys: Array(16).fill('hot'),
  hold: 1,
  ms: 2000,
};

/** One contender's medians over the rounds. */
export interface Standing {
  name: string;
  fast: boolean;
  rate: number;
  rates: number[];
  p99: number;
  longest: number;
  gaveUp: number;
  /** How long the work really took, in milliseconds. */
  work: number;
  commandsPerLock: number;
  /** Processor time for each lock, in microseconds. */
  nodeCpu: number;
  redisCpu: number;
}

/** Runs a race in rounds that take turns between the contenders. Ours comes first in the result. */
export async function run(race: Race, spec: StrategySpec): Promise<Standing[]> {
  const cleanUp = cleanupScope();
  const peers = spec.kind === 'redis' ? Object.keys(PEERS) : [CURATOR];
  const entries = [OURS, ...peers].map((name) => ({ name, fast: false }));
  if (race.hold > 0 && spec.kind === 'redis') entries.push(...peers.map((name) => ({ name, fast: true })));

  const admin = spec.kind === 'redis' ? clientOf(spec) : undefined;
  const sides = [];
  for (const entry of entries) {
    const runners = await Promise.all(Array.from({ length: race.processes }, () => startRunner(entry, spec, race)));
    sides.push({
      ...entry,
      lap: (ms: number) => Promise.all(runners.map((runner) => runner(ms))),
      rounds: [] as Lap[][],
      redisCpu: [] as number[],
    });
  }
  progress(`${race.title} on ${spec.kind}: warming up`);
  // Java, on the server and in Curator, takes longer to compile its hot code.
  for (const { lap } of sides) await lap(spec.kind === 'redis' ? 1500 : 10_000);
  for (let round = 1; round <= ROUNDS; round++) {
    progress(`${race.title} on ${spec.kind}: round ${round} of ${ROUNDS}`);
    for (const { lap, rounds, redisCpu } of round % 2 ? sides : sides.toReversed()) {
      const before = await cpuOf(admin);
      rounds.push(await lap(race.ms));
      redisCpu.push((await cpuOf(admin)) - before);
    }
  }
  admin?.disconnect();
  await cleanUp();

  return sides.map(({ name, fast, rounds, redisCpu }) => {
    const totals = (figure: (lap: Lap) => number) =>
      rounds.map((laps) => laps.reduce((sum, lap) => sum + figure(lap), 0));
    const waits = rounds.map((laps) => laps.flatMap((lap) => lap.waits));
    const rates = totals((lap) => (lap.locks / race.ms) * 1000);
    const taken = totals((lap) => Math.max(lap.locks, lap.waits.length - lap.gaveUp));
    const perLock = (costs: number[]) => median(costs.map((cost, round) => cost / taken[round]!));
    return {
      name,
      fast,
      rates,
      rate: median(rates),
      p99: median(waits.map((each) => percentile(each, 0.99))),
      longest: median(waits.map((each) => percentile(each, 1))),
      gaveUp: median(totals((lap) => lap.gaveUp)),
      work: perLock(totals((lap) => lap.worked ?? NaN)),
      commandsPerLock: perLock(totals((lap) => lap.commands ?? NaN)),
      nodeCpu: perLock(totals((lap) => lap.cpu ?? NaN)),
      redisCpu: perLock(redisCpu),
    };
  });
}

/** The processor time that a Redis server has used, in microseconds. */
async function cpuOf(redis: Redis | undefined) {
  if (!redis) return NaN;
  const info = await redis.info('cpu');
  return [...info.matchAll(/^used_cpu_(?:sys|user):(.*)/gm)].reduce(
    (sum, [, seconds]) => sum + Number(seconds) * 1e6,
    0,
  );
}

async function startRunner(entry: { name: string; fast: boolean }, spec: StrategySpec, { keys, hold }: Race) {
  if (entry.name !== CURATOR) {
    const child = await Child.start('../../bench/race.worker', { ...entry, spec });
    return (ms: number): Promise<Lap> => child.call('race', keys, ms, hold);
  }
  const curator = await Curator.start(spec.options.connect, []);
  return async (ms: number): Promise<Lap> => {
    const waits = await curator.race(`/curator/${keys[0]}`, keys.length, ms, hold);
    // Each thread's last lock ends after the time is up.
    return { locks: waits.length - keys.length, waits: waits.map((micros) => micros / 1000), gaveUp: 0 };
  };
}

export const labelOf = ({ name, fast }: Standing) => (fast ? `${name}, 1 ms retry` : name);
