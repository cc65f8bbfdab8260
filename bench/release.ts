// Today's code beside the last release, which is built from git history.
import { buildRelease, copyOfPackage, RELEASE } from '../test/chaos/builds.js';
import { Child } from '../test/support/child.js';
import { cleanupScope } from '../test/support/cleanup.js';
import type { StrategySpec } from '../test/support/strategy-spec.js';
import { OURS } from './contenders.js';
import { MANY_KEYS, ONE_CALLER, type Race } from './races.js';
import { figure, median, printTable, progress } from './report.js';
import { SERVERS } from './servers.js';
import { target } from './targets.js';

/** Many short rounds, so that a machine whose speed drifts treats both sides alike. */
const ROUNDS = 15;
const ROUND = 200;

/** The names by which `Child` starts one of the benchmark's workers: on today's code, and on the release. */
export function onBothVersions(worker: string) {
  const path = `../../bench/${worker}`;
  return [path, copyOfPackage(buildRelease()).fixture(path)] as const;
}

/** Each side's calls a second, round by round. */
async function takeTurns(spec: StrategySpec | undefined, { keys }: Race) {
  const cleanUp = cleanupScope();
  const sides = await Promise.all(
    onBothVersions('race.worker').map(async (worker) => ({
      child: await Child.start(worker, { name: OURS, spec }),
      rates: [] as number[],
    })),
  );
  for (const { child } of sides) await child.call('race', keys, 1500, 0);
  for (let round = 0; round < ROUNDS; round++) {
    for (const { child, rates } of round % 2 ? sides : sides.toReversed()) {
      const { locks, ms } = await child.call('race', keys, ROUND, 0);
      rates.push((1000 * locks) / ms);
    }
  }
  await cleanUp();
  return sides.map(({ rates }) => rates) as [number[], number[]];
}

/** A method with `@WithLock` that is not nested. `memory()` shows the engine's own cost. */
export async function againstRelease() {
  const redis = await (await SERVERS.Redis())();
  const rows = [];
  for (const [name, spec, race] of [
    ['memory()', undefined, ONE_CALLER],
    ['Redis', redis, ONE_CALLER],
    ['Redis', redis, MANY_KEYS],
  ] as const) {
    const title = `${name}, ${race.title}`;
    progress(`Against the release: ${title}`);
    const [today, release] = await takeTurns(spec, race);
    const ratios = today.map((rate, round) => rate / release[round]!);
    const ratio = median(ratios);
    const spread = `${figure(Math.min(...ratios))} to ${figure(Math.max(...ratios))}`;
    rows.push([title, figure(median(today)), figure(median(release)), `${figure(ratio)}x`, spread]);
    target(title, "The release's rate, within 3%", ratio, 'x', ratio >= 0.97);
  }
  printTable('A plain call, in calls a second', ['Work', 'Today', RELEASE, 'Ratio', 'Spread'], rows);
}
