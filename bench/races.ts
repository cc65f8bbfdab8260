import { Child } from '../test/support/child.js';
import { cleanupScope } from '../test/support/cleanup.js';
import type { StrategySpec } from '../test/support/strategy-spec.js';
import { withoutDelay } from './link.js';
import { median, percentile, progress } from './report.js';

export interface Race {
  title: string;
  processes: number;
  /** In each process. */
  callers: number;
  /** All calls want one key, and hold it for a millisecond. Otherwise each caller has its own. */
  hot?: boolean;
  /** Instead of callers that loop, this many calls a second arrive at random moments, over all processes. */
  arrivals?: number;
  rounds: number;
  /** How long a round lasts. */
  ms: number;
}

export const ONE_CALLER: Race = { title: 'one caller', processes: 1, callers: 1, rounds: 7, ms: 300 };
export const MANY_KEYS: Race = { ...ONE_CALLER, title: '64 keys', callers: 64 };
export const HOT_KEY: Race = { title: 'hot key', processes: 4, callers: 16, hot: true, rounds: 3, ms: 1500 };
export const ARRIVALS: Race = { ...HOT_KEY, title: 'random arrivals', arrivals: 200, ms: 1000 };

/** What one process did in one round. */
export interface Lap {
  /** Locks a second. */
  rate: number;
  /** Processor time for each lock, in microseconds. */
  cpu: number;
  /** On a hot key, when each call was made and when its wait ended, by a clock that all processes share. */
  calls: { askedAt: number; answeredAt: number; gaveUp: boolean }[];
}

export interface Contender {
  name: string;
  spec: StrategySpec | undefined;
  /** Another build of `race.worker`. */
  worker?: string;
}

/** What one contender achieved. A figure is that of the median round, unless it says otherwise. */
export interface Standing {
  name: string;
  rate: number;
  /** Of each round. */
  rates: number[];
  /** Processor time for each lock, in microseconds. */
  cpu: number;
  /** The waits of all rounds, in milliseconds. */
  waits: number[];
  /** The 99th percentile, over all rounds, of how many later calls got the lock before a call did. */
  overtaken: number;
  /** In all rounds. */
  gaveUp: number;
}

/**
 * Warms up each contender for `warmUp` ms, and runs each race in rounds that take turns between them. The races share
 * their processes. It gives each race's standings, in the order of `contenders`.
 */
export async function run<const Races extends [Race, ...Race[]]>(
  races: Races,
  contenders: Contender[],
  warmUp: number,
) {
  const cleanUp = cleanupScope();
  const sides = [];
  for (const { name, spec, worker = '../../bench/race.worker' } of contenders) {
    const start = () => Child.start(worker, { name, spec });
    const children = await Promise.all(Array.from({ length: races[0].processes }, start));
    const lap = (race: Race): Promise<Lap[]> => Promise.all(children.map((child) => child.call('race', race)));
    const warm = () => lap({ ...races[0], ms: warmUp });
    // Callers on many keys make enough calls at any distance. They keep theirs, since a connection adapts to its first round trips.
    await (races[0].callers > 1 && !races[0].hot ? warm() : withoutDelay(warm));
    sides.push({ name, lap });
  }
  const results = [];
  for (const race of races) {
    progress(`Racing on ${contenders[0]!.spec?.kind ?? 'memory'}: ${race.title}`);
    const entries = sides.map((side) => ({ ...side, rounds: [] as Lap[][] }));
    for (let round = 0; round < race.rounds; round++)
      for (const { lap, rounds } of round % 2 ? entries.toReversed() : entries) rounds.push(await lap(race));
    results.push(entries.map(({ name, rounds }) => standingOf(name, rounds)));
  }
  await cleanUp();
  return results as { [Index in keyof Races]: Standing[] };
}

function standingOf(name: string, rounds: Lap[][]): Standing {
  const rates = rounds.map((laps) => laps.reduce((sum, { rate }) => sum + rate, 0));
  const calls = rounds.flat().flatMap((lap) => lap.calls);
  const served = calls.filter(({ gaveUp }) => !gaveUp);
  const overtakers = calls.map(
    (call) => served.filter((other) => other.askedAt > call.askedAt && other.answeredAt < call.answeredAt).length,
  );
  return {
    name,
    rates,
    rate: median(rates),
    cpu: median(rounds.flat().map(({ cpu }) => cpu)),
    waits: calls.map(({ askedAt, answeredAt }) => answeredAt - askedAt),
    overtaken: percentile(overtakers, 0.99),
    gaveUp: calls.length - served.length,
  };
}
