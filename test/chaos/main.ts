// npm run chaos: see docs/faults.md.
import { parseArgs } from 'node:util';
import { cleanupScope } from '../support/cleanup.js';
import { moment } from '../support/time.js';
import { argumentsOrExit, RUN_OPTIONS, someOf, wholeNumber } from './arguments.js';
import { BROKEN_BUILDS, expose } from './broken-builds.js';
import { buildRelease } from './builds.js';
import { run, type Fleet, type Result } from './runner.js';
import { LOSS_SET_UPS, SET_UPS } from './set-ups/all.js';
import { markdown, table } from './table.js';

const MODES = ['mixed', 'full', 'losses', 'broken'] as const;
const USAGE =
  `npm run chaos -- [--seed <text>] [--faults <for each set-up>] [--only <${Object.keys(SET_UPS)}>] ` +
  `[--at-once <set-ups>] [--${MODES.join(' | --')}] [--released]`;

/** For each set-up, or with `--losses` in all. Each run then takes under ten minutes on two cores. */
const DEFAULT_FAULTS = { plain: 50, mixed: 50, full: 22, losses: 500, broken: 1 };

const MIXED_SET_UPS = Object.keys(SET_UPS).filter((name) => !SET_UPS[name]!.withoutRelease);

function readArguments() {
  const flag = { type: 'boolean', default: false } as const;
  const { values } = parseArgs({
    options: {
      ...RUN_OPTIONS,
      only: { type: 'string' },
      'at-once': { type: 'string' },
      mixed: flag,
      full: flag,
      losses: flag,
      released: flag,
    },
  });
  const [mode, another] = MODES.filter((name) => values[name]);
  if (another) throw new Error(`Choose either --${mode} or --${another}.`);
  if (values.released && mode !== 'losses') throw new Error('--released needs --losses.');
  const setUps = mode === 'losses' ? LOSS_SET_UPS : SET_UPS;
  const names = someOf(mode === 'mixed' ? MIXED_SET_UPS : Object.keys(setUps), values.only);
  return {
    seed: values.seed.trim(),
    faults: wholeNumber('faults', values.faults ?? DEFAULT_FAULTS[mode ?? 'plain'], 5000),
    setUps,
    names,
    // On two cores, more than three set-ups with their whole work would starve each other.
    atOnce: wholeNumber('at-once', values['at-once'] ?? (mode === 'losses' ? names.length : 3), 20),
    released: values.released,
    mode,
  };
}

type Arguments = ReturnType<typeof readArguments>;

const startedAt = moment();
const seconds = () => `${Math.round((moment() - startedAt) / 1000)} s`;

async function trySetUps({ seed, faults, setUps, names, atOnce, mode, released }: Arguments) {
  let fleets: Fleet[] = mode === 'full' ? ['current', 'mixed'] : [mode === 'mixed' ? mode : 'current'];
  if (released) fleets = ['released'];
  const flagsOf = (fleet: Fleet) =>
    `${mode === 'losses' ? ' --losses' : ''}${fleet === 'current' ? '' : ` --${fleet}`}`;
  const jobs = names.flatMap((name) =>
    fleets
      .filter((fleet) => fleet !== 'mixed' || MIXED_SET_UPS.includes(name))
      .map((fleet) => ({ name, fleet, flags: name + flagsOf(fleet), done: 0 })),
  );
  // Building it later would block the proxies of the set-ups that are running.
  if (fleets.some((fleet) => fleet !== 'current')) buildRelease();
  let lossesLeft = faults;
  const goesOn = mode === 'losses' ? () => lossesLeft-- > 0 : undefined;
  const results = new Map<unknown, Result>();
  const progress = () => {
    const running = jobs.filter((job) => job.done > 0 && !results.has(job));
    const each = running.map(({ flags, done }) => `${flags} ${done}${goesOn ? '' : `/${faults}`}`);
    console.error([`${seconds()}: ${results.size} of ${jobs.length} set-ups done`, ...each].join(', '));
  };
  const timer = setInterval(progress, 10_000).unref();
  // From the back, where the slowest are.
  const waiting = [...jobs];
  const takeTurns = async () => {
    while (waiting.length > 0) {
      const job = waiting.pop()!;
      const onProgress = (done: number) => (job.done = done);
      const result = await run(setUps[job.name]!, { seed, faults, fleet: job.fleet, goesOn, onProgress });
      results.set(job, result);
      if (!result.failure) continue;
      console.error(`\n${result.failure}\nThe whole history is in ${result.folder}. For the same faults again:`);
      console.error(
        `npm run chaos -- --seed ${seed} --faults ${goesOn ? result.injected.length || 1 : faults} --only ${job.flags}\n`,
      );
    }
  };
  await Promise.all(Array.from({ length: atOnce }, takeTurns));
  clearInterval(timer);
  for (const fleet of fleets) {
    const ofFleet = jobs.filter((job) => job.fleet === fleet).map((job) => results.get(job)!);
    if (ofFleet.length > 0) console.log(`\n${fleet === 'mixed' ? 'With a mixed fleet:\n\n' : ''}${table(ofFleet)}\n`);
  }
  return [...results.values()].every(({ failure }) => !failure);
}

async function tryBrokenBuilds({ seed }: Arguments) {
  const rows = [['Build without', 'Rule', 'Caught']];
  let allCaught = true;
  for (const build of BROKEN_BUILDS) {
    console.error(`${seconds()}: running a build without ${build.without}`);
    const stopServers = cleanupScope();
    const { caught, injected, failure = 'No rule was broken.' } = await expose(build, seed).finally(stopServers);
    console.error(`${failure}\n`);
    rows.push([build.without, build.rule, caught ? `by fault ${injected.length}` : '**no**']);
    allCaught &&= caught;
  }
  console.log(`${markdown(rows)}\n`);
  return allCaught;
}

const options = argumentsOrExit(USAGE, readArguments);
const cleanUp = cleanupScope();
// Faults that are under way may still start servers, so the process ends the moment that none is left.
const end = (code: number) => cleanUp().finally(() => process.exit(code));
for (const signal of ['SIGINT', 'SIGTERM'] as const) process.once(signal, () => void end(130));
console.error(`Seed ${options.seed}`);
const passed = await (options.mode === 'broken' ? tryBrokenBuilds : trySetUps)(options).catch(console.error);
console.log(`${passed ? 'Passed' : 'FAILED'} with seed ${options.seed}, in ${seconds()}.`);
await end(passed ? 0 : 1);
