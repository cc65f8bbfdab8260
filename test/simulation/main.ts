// npm run simulate: see docs/faults.md.
import { createHash } from 'node:crypto';
import { parseArgs } from 'node:util';
import { argumentsOrExit, RUN_OPTIONS, wholeNumber } from '../chaos/arguments.js';
import { FAMILIES } from '../chaos/fault.js';
import { count, markdown } from '../chaos/table.js';
import { timeline } from '../chaos/timeline.js';
import { loadCore, type Core } from './core.js';
import { play, shorten } from './episode.js';
import { describePlan, FAULTS_PER_EPISODE, plan, type Plan } from './plan.js';
import { canShow, PLANTED_BUGS } from './planted-bugs.js';

const USAGE =
  'npm run simulate -- [--seed <text>] [--faults <number>] [--episode <number>] [--plant <number>] [--broken]';

/** A planted bug gets this many faults in which to give itself away. */
const CHANCES = 20_000;

const { seed, faults, episode, broken, planted } = argumentsOrExit(USAGE, () => {
  const { values } = parseArgs({
    options: { ...RUN_OPTIONS, episode: { type: 'string' }, plant: { type: 'string' } },
  });
  const optional = (name: 'episode' | 'plant', most: number) => values[name] && wholeNumber(name, values[name], most);
  const faults = wholeNumber('faults', values.faults ?? (values.broken ? CHANCES : 100_000), 1e9);
  const planted = optional('plant', PLANTED_BUGS.length);
  const episode = optional('episode', Math.ceil(faults / FAULTS_PER_EPISODE));
  return { seed: values.seed.trim(), faults, episode, broken: values.broken, planted };
});

function* plans(total = faults) {
  for (let number = 1, left = total; left > 0; number++, left -= FAULTS_PER_EPISODE)
    if (number === (episode || number))
      yield { number, ...plan(`${seed}/${number}`, Math.min(left, FAULTS_PER_EPISODE)) };
}

async function report(core: Core, { number, ...whole }: Plan & { number: number }) {
  const { rule } = (await play(core, whole)).violations[0]!;
  const shortest = await shorten(core, whole, rule);
  const { violations, history } = await play(core, shortest);
  console.log(
    `Seed ${seed}, episode ${number}, shortened from ${whole.steps.length} faults to ${shortest.steps.length}:`,
  );
  console.log(`${describePlan(shortest)}\n`);
  console.log(
    `With these, ${timeline(
      violations.find((each) => each.rule === rule)!,
      history,
    )}\n`,
  );
  const plant = planted ? ` --plant ${planted}` : '';
  console.log(`To see it again: npm run simulate -- --seed ${seed} --faults ${faults} --episode ${number}${plant}\n`);
}

async function simulate() {
  const core = await loadCore(planted ? PLANTED_BUGS[planted - 1] : undefined);
  const digest = createHash('sha256');
  const totals = new Map<string, number>();
  const add = (title: string, amount: number) => totals.set(title, (totals.get(title) ?? 0) + amount);
  const progress = setInterval(() => console.error(`${totals.get('**Faults**')}/${faults}`), 10_000).unref();
  for (const each of plans()) {
    const outcome = await play(core, each);
    const { history, duration, locks, losses, leases, replays, unawaited, ticks, repeats, judged, ids, violations } =
      outcome;
    digest.update(JSON.stringify(history));
    add('**Faults**', history.filter(({ type }) => type === 'fault').length);
    for (const family of FAMILIES)
      add(`of kind ${family}`, each.steps.filter(({ fault }) => fault.family === family).length);
    add('Simulated seconds', duration / 1000);
    add('Locks taken', locks);
    add('Locks reported lost', losses);
    add('Losses of data with a grace', outcome.dataLosses);
    add('of them with no excuse to miss it', outcome.judgedLosses);
    add('Locks kept through a loss of data', outcome.kept);
    add('Calls on the key with turns', outcome.turns);
    add('Leases taken', leases);
    add('Results replayed', replays);
    add('Calls that nobody awaited', unawaited);
    add('Ticks completed', ticks);
    add('Ticks begun again', repeats);
    add('Calls with no excuse to fail', judged);
    add('Ids issued', ids);
    add('**Violations**', violations.length);
    if (violations.length === 0) continue;
    await report(core, each);
    break;
  }
  clearInterval(progress);
  const passed = totals.get('**Violations**') === 0;
  console.log(markdown([['', 'Simulation'], ...[...totals].map(([title, sum]) => [title, count(Math.round(sum))])]));
  console.error(`That took ${Math.round(process.uptime())} s.`);
  console.log(`\n${passed ? 'Passed' : 'FAILED'} with seed ${seed}.\nDigest ${digest.digest('hex')}`);
  return passed;
}

async function tryPlantedBugs() {
  const rows = [['', 'Planted bug', 'Rule', 'Caught']];
  for (const [index, bug] of PLANTED_BUGS.entries()) {
    if (planted && planted !== index + 1) continue;
    const core = await loadCore(bug);
    let [injected, caught] = [0, false];
    for (const each of plans(Infinity)) {
      if (injected >= faults) break;
      if (!canShow(bug, each)) continue;
      injected += each.steps.length;
      if ((caught = (await play(core, each)).violations.some(({ rule }) => rule === bug.rule))) break;
    }
    rows.push([`${index + 1}`, bug.name, bug.rule, caught ? `within ${count(injected)} faults` : '**no**']);
    console.error(rows.at(-1)!.join(', '));
  }
  const passed = rows.every((row) => row[3] !== '**no**');
  console.log(`${markdown(rows)}\n\n${passed ? 'Passed' : 'FAILED'} with seed ${seed}.`);
  return passed;
}

process.exitCode = (await (broken ? tryPlantedBugs() : simulate())) ? 0 : 1;
