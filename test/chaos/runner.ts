import { mkdirSync, mkdtempSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { moment, sleep, until } from '../support/time.js';
import { buildRelease, copyOfPackage } from './builds.js';
import { check } from './checker/check.js';
import type { Rule } from './checker/findings.js';
import type { Fault } from './fault.js';
import { EXCUSES, readHistory, recorder } from './history.js';
import { RECOVERY, SIDE_LANES } from './lanes.js';
import { Random } from './random.js';
import { schedule, type Blow, type Repertoire } from './schedule.js';
import type { Servers, SetUp } from './set-ups/set-up.js';
import { StallWatch } from './stalls.js';
import { timeline } from './timeline.js';
import { CHANGE_VERSION, EVERYDAY_FAULTS, IDLE_FAULTS, WORKER_FAULTS } from './worker-faults.js';
import { Worker } from './worker.js';

const WORKERS = ['w1', 'w2', 'w3'];
/** How long anything may take before it counts as stuck. It is far beyond any lease, for a busy machine's sake. */
const PATIENCE = 60_000;

export type Fleet = 'current' | 'mixed' | 'released';

export interface RunOptions {
  readonly seed: string;
  readonly faults: number;
  /** The worker's program, if it is to run on another build. */
  readonly fixture?: string;
  /** In a mixed fleet some workers run the release, and are upgraded and rolled back. */
  readonly fleet?: Fleet;
  /** Ends the run after the round by which this rule is broken. */
  readonly until?: Rule;
  /** The names of some faults on workers. The run then has no other faults. */
  readonly only?: string[];
  /** Asked before each round. Runs that share one number of faults end by it. */
  goesOn?(): boolean;
  onProgress?(faults: number): void;
}

export type Result = Awaited<ReturnType<typeof run>>;

/** Puts one set-up through a schedule of faults, and checks its history. The servers stop at clean-up. */
export async function run(setUp: SetUp, options: RunOptions) {
  const { lanes, lease, grace, title, companions = 0, onlyLosses } = setUp;
  const sideLanes = SIDE_LANES.filter((lane) => (lane === 'long' ? grace : !onlyLosses));
  const { fixture = 'chaos-worker', fleet = 'current' } = options;
  const released = fleet === 'current' ? undefined : copyOfPackage(buildRelease()).fixture('chaos-worker');
  const fixtures = { current: fixture, released };
  const seed = `${options.seed}/${title}`;
  mkdirSync('build/histories', { recursive: true });
  const folder = mkdtempSync(`build/histories/${title.replace(/\W/g, '-')}-`);
  const record = recorder(join(folder, 'runner'), 'runner');
  const servers = await setUp.start();
  const workers: Worker[] = [];
  for (const name of WORKERS) {
    const worker = await Worker.create(name, servers, {
      fixtures,
      folder,
      seed,
      lanes,
      sideLanes,
      grace,
      record,
      companions,
    });
    if (fleet === 'released' || (fleet === 'mixed' && workers.length > 0)) worker.version = 'released';
    workers.push(worker);
  }
  const stalls = new StallWatch('runner', (stall, now) => record(now, { type: 'stall', ...stall }));
  const everyWorker = (step: (worker: Worker) => Promise<unknown>) => Promise.all(workers.map(step));
  const injected: Fault[] = [];
  let newcomers = 0;

  async function strike({ fault, worker, after, ms }: Blow) {
    const number = injected.push(fault);
    const victim = worker === undefined ? undefined : workers[worker];
    const { name, waives = [], excuses = EXCUSES, lanes: only } = fault;
    await sleep(after);
    record(moment(), {
      type: 'fault',
      fault: number,
      name,
      target: victim?.name ?? 'servers',
      waives,
      // The release takes no part in a grace. A fleet of it alone is held to the promise, to show that it fails.
      withinGrace: fleet !== 'mixed' && fault.withinGrace,
      excuses,
      lanes: only,
    });
    await patiently(`"${name}" to end`, fault.inject(ms, new Random(`${seed}/${number}`), victim));
    record(moment(), { type: 'heal', fault: number });
  }

  async function strikeInTurn(round: Blow[], target: number | undefined) {
    for (const blow of round) if (blow.worker === target) await strike(blow);
  }

  /** Starts one new instance after another, for as long as `faults` last. */
  async function hostNewcomers(faults: Promise<unknown>) {
    const round = { over: false };
    void Promise.allSettled([faults]).then(() => (round.over = true));
    while (!round.over) await patiently('a new instance', workers[newcomers++ % workers.length]!.hostNewcomer());
  }

  /** Only waits. Whether work did resume is for the checker to say. */
  async function awaitWork() {
    const since = moment();
    record(since, { type: 'calm' });
    const worked = everyWorker(({ child }) => child.call('untilWorked', since));
    try {
      await patiently('work to resume', worked);
    } finally {
      record(moment(), { type: 'judged' });
    }
  }

  /** Gives the job the time to make up for every tick until now. */
  async function awaitTicks() {
    const due = Date.now();
    const caughtUp = Promise.any(workers.map(({ child }) => child.call('untilCompleted', due)));
    await patiently('the job to catch up', caughtUp).finally(() => record(moment(), { type: 'owed', due }));
  }

  /** Finishes the upgrade, and then rolls every worker back onto what the new version has written. */
  async function upgradeAndRollBack() {
    for (const version of ['current', 'released']) {
      const behind = [...workers.keys()].filter((index) => workers[index]!.version !== version);
      await Promise.all(behind.map((worker) => strike({ fault: CHANGE_VERSION, worker, after: 0, ms: 0 })));
      await awaitWork();
      if (version === 'current') await awaitTicks();
    }
  }

  /** Looks while the applications still run: closing them would hide what their sessions keep alive. */
  async function windDown() {
    await patiently(
      'the last calls to settle',
      everyWorker(({ child }) => child.call('finishWork')),
    );
    await until(async () => (await servers.leftovers()).length === 0, PATIENCE).catch(async () => {
      record(moment(), { type: 'leftover', message: `The servers still have ${await servers.leftovers()}.` });
    });
    await patiently(
      'the workers to exit by themselves',
      everyWorker((worker) => worker.retire()),
    ).catch(({ message }) => record(moment(), { type: 'leftover', message }));
  }

  async function isBroken(rule: Rule) {
    const history = readHistory(folder);
    if (servers.books) history.push({ at: moment(), by: 'runner', type: 'books', ...(await servers.books()) });
    return check(history).violations.some((violation) => violation.rule === rule);
  }

  record(moment(), { type: 'begin', lease, recovery: RECOVERY, grace, workers: WORKERS, lanes });
  try {
    await patiently(
      'the workers to start',
      everyWorker((worker) => worker.boot()),
    );
    await awaitWork();
    for (const round of schedule(seed, options.faults, workers.length, repertoire(setUp, servers, options))) {
      if (options.goesOn?.() === false) break;
      const faults = Promise.all([undefined, ...workers.keys()].map((target) => strikeInTurn(round, target)));
      await Promise.all([faults.then(awaitWork), onlyLosses && hostNewcomers(faults)]);
      options.onProgress?.(injected.length);
      if (options.until && (await isBroken(options.until))) break;
    }
    if (fleet === 'mixed') await upgradeAndRollBack();
    else if (!options.until && !onlyLosses) await awaitTicks();
    if (!options.until) await windDown();
  } catch (error) {
    record(moment(), { type: 'crash', message: `The run could not go on. ${(error as Error).stack}` });
  }
  await everyWorker((worker) => worker.kill());
  stalls.stop();
  if (servers.books) record(moment(), { type: 'books', ...(await servers.books()) });

  const history = readHistory(folder);
  const verdict = check(history);
  if (verdict.violations.length === 0 || options.until) rmSync(folder, { recursive: true });
  // The first violation of each rule.
  const firsts = verdict.violations.filter(({ rule }, index, all) => all.findIndex((it) => it.rule === rule) === index);
  const failure =
    firsts.map((each) => `${title}, seed ${options.seed}: ${timeline(each, history)}`).join('\n\n') || undefined;
  return { title, injected, newcomers, folder, failure, ...verdict };
}

function repertoire(
  { hasSessions, onlyLosses }: SetUp,
  servers: Servers,
  { fleet = 'current', only }: RunOptions,
): Repertoire {
  const none = { workers: [], servers: [], everyday: [], everydayOnServers: [] };
  if (only) return { ...none, workers: WORKER_FAULTS.filter(({ name }) => only.includes(name)) };
  if (onlyLosses) return { ...none, servers: servers.faults.filter(({ withinGrace }) => withinGrace) };
  const everyday = [...EVERYDAY_FAULTS, ...(hasSessions ? [] : IDLE_FAULTS)];
  // The release is known to fail under these.
  const everydayOnServers = (fleet === 'current' && servers.everyday) || [];
  const deploys = Array(fleet === 'mixed' ? 5 : 0).fill(CHANGE_VERSION);
  return { workers: [...WORKER_FAULTS, ...deploys], servers: servers.faults, everyday, everydayOnServers };
}

async function patiently<T>(what: string, work: Promise<T>) {
  let timer: NodeJS.Timeout | undefined;
  const late = new Promise<never>((_, reject) => {
    timer = setTimeout(() => reject(new Error(`Waited ${PATIENCE} ms in vain for ${what}.`)), PATIENCE);
  });
  return Promise.race([work, late]).finally(() => clearTimeout(timer));
}
