// Today's code beside the last release, which is built from git history, and beside itself with no grace.
import { buildRelease, copyOfPackage, RELEASE } from '../test/chaos/builds.js';
import type { StrategySpec } from '../test/support/strategy-spec.js';
import { OURS } from './contenders.js';
import { MANY_KEYS, ONE_CALLER, run, type Contender, type Race } from './races.js';
import { figure, median, percentile, printTable } from './report.js';
import { SERVERS } from './servers.js';
import { target } from './targets.js';

/** Many short rounds, so that a machine whose speed drifts treats both sides alike. */
const SHORT_ROUNDS = { rounds: 15, ms: 150 };

/** The names by which `Child` starts one of the benchmark's workers: on today's code, and on the release. */
export function onBothVersions(worker: string) {
  const path = `../../bench/${worker}`;
  return [path, copyOfPackage(buildRelease()).fixture(path)] as const;
}

type Row = [server: string, spec: StrategySpec | undefined, race: Race, goal: number];

/** Prints the rate of today's code with its defaults, as a multiple of another contender's in the same round. */
async function compare(title: string, other: string, rows: Row[], change: (spec: Row[1]) => Partial<Contender>) {
  const lines = [];
  for (const [server, spec, race, goal] of rows) {
    const today = { name: OURS, spec };
    const warmUp = spec?.kind === 'postgres' ? 3000 : 1200;
    const [[ours, theirs]] = await run([{ ...race, ...SHORT_ROUNDS }], [today, { ...today, ...change(spec) }], warmUp);
    const ratios = ours!.rates.map((rate, round) => rate / theirs!.rates[round]!);
    const [work, ratio] = [`${server}, ${race.title}`, median(ratios)];
    const spread = `${figure(percentile(ratios, 0.25))} to ${figure(percentile(ratios, 0.75))}`;
    lines.push([work, `${figure(ratio)}x`, spread]);
    target(work, `${goal}x the rate of ${other}`, ratio, 'x', ratio >= goal);
  }
  printTable(title, ['Work', `Rate against ${other}`, 'Middle half of the rounds'], lines);
}

const startServers = async () => [await (await SERVERS.Redis())(), await (await SERVERS.PostgreSQL(true))()] as const;

/** `memory()` shows the engine's own cost. */
export async function againstRelease() {
  const [redis, postgres] = await startServers();
  const [, worker] = onBothVersions('race.worker');
  const rows: Row[] = [
    ['memory()', undefined, ONE_CALLER, 0.97],
    ['Redis', redis, ONE_CALLER, 0.97],
    ['Redis', redis, MANY_KEYS, 0.97],
    ['PostgreSQL', postgres, ONE_CALLER, 1.3],
  ];
  await compare('Against the last release', RELEASE, rows, () => ({ worker }));
}

export async function graceCost() {
  const [redis, postgres] = await startServers();
  const rows: Row[] = [
    ['Redis', redis, ONE_CALLER, 0.95],
    ['Redis', redis, MANY_KEYS, 0.95],
    ['PostgreSQL', postgres, ONE_CALLER, 0.95],
  ];
  await compare('The cost of the grace', '`grace: 0`', rows, (spec) => ({
    spec: { ...spec!, options: { ...spec!.options, grace: 0 } },
  }));
}
