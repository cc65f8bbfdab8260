// npm run chaos: see docs/faults.md.
import { randomInt } from 'node:crypto';
import { parseArgs } from 'node:util';
import { cleanupScope } from '../support/cleanup.js';
import { moment } from '../support/time.js';
import { BROKEN_BUILDS, expose } from './broken-builds.js';
import { run, type Result } from './runner.js';
import { SET_UPS } from './set-ups/all.js';
import { markdown, table } from './table.js';

const USAGE = `npm run chaos -- [--seed <text>] [--faults <for each set-up>] [--only <${Object.keys(SET_UPS)}>] [--broken]`;

/** Set-ups that run side by side. More would starve each other on two cores. */
const AT_ONCE = 3;

function readArguments() {
  const { values } = parseArgs({
    options: {
      seed: { type: 'string', default: `${randomInt(1e9)}` },
      faults: { type: 'string', default: '200' },
      only: { type: 'string', default: Object.keys(SET_UPS).join() },
      broken: { type: 'boolean', default: false },
    },
  });
  const names = [...new Set(values.only.split(',').map((name) => name.trim().toLowerCase()))];
  const faults = Number(values.faults);
  for (const name of names) if (!Object.hasOwn(SET_UPS, name)) throw new Error(`No set-up is named "${name}".`);
  if (!Number.isInteger(faults) || faults < 1 || faults > 5000)
    throw new Error(`--faults must be a whole number from 1 to 5000, not "${values.faults}".`);
  return { seed: values.seed.trim(), faults, names, broken: values.broken };
}

type Arguments = ReturnType<typeof readArguments>;

const startedAt = moment();
const seconds = () => `${Math.round((moment() - startedAt) / 1000)} s`;

async function trySetUps({ seed, faults, names }: Arguments) {
  const done = Object.fromEntries(names.map((name) => [name, 0]));
  const progress = () =>
    console.error(`${seconds()}: ${names.map((name) => `${name} ${done[name]}/${faults}`).join(', ')}`);
  const timer = setInterval(progress, 10_000).unref();
  const results: Result[] = [];
  // From the back, where the slowest are.
  const waiting = [...names];
  const takeTurns = async () => {
    while (waiting.length > 0) {
      const name = waiting.pop()!;
      const result = await run(SET_UPS[name]!, { seed, faults, onProgress: (count) => (done[name] = count) });
      results[names.indexOf(name)] = result;
      if (!result.failure) continue;
      console.error(`\n${result.failure}\nThe whole history is in ${result.folder}. For the same faults again:`);
      console.error(`npm run chaos -- --seed ${seed} --faults ${faults} --only ${name}\n`);
    }
  };
  await Promise.all(Array.from({ length: AT_ONCE }, takeTurns));
  clearInterval(timer);
  console.log(`\n${table(results)}\n`);
  return results.every(({ failure }) => !failure);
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

let options: Arguments;
try {
  options = readArguments();
} catch (error) {
  console.error(`${(error as Error).message}\n${USAGE}`);
  process.exit(2);
}

const cleanUp = cleanupScope();
// Faults that are under way may still start servers, so the process ends the moment that none is left.
const end = (code: number) => cleanUp().finally(() => process.exit(code));
for (const signal of ['SIGINT', 'SIGTERM'] as const) process.once(signal, () => void end(130));
console.error(`Seed ${options.seed}`);
const passed = await (options.broken ? tryBrokenBuilds : trySetUps)(options).catch(console.error);
console.log(`${passed ? 'Passed' : 'FAILED'} with seed ${options.seed}, in ${seconds()}.`);
await end(passed ? 0 : 1);
