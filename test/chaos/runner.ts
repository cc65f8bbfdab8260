import { mkdirSync, mkdtempSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { moment, sleep, until } from '../support/time.js';
import { check } from './checker/check.js';
import type { Fault } from './fault.js';
import { readHistory, recorder } from './history.js';
import { Random } from './random.js';
import { schedule, type Blow } from './schedule.js';
import type { SetUp } from './set-ups/set-up.js';
import { timeline } from './timeline.js';
import { WORKER_FAULTS } from './worker-faults.js';
import { Worker } from './worker.js';

const WORKERS = ['w1', 'w2', 'w3'];
/** How long anything may take before it counts as stuck. It is far beyond any lease, for a busy machine's sake. */
const PATIENCE = 60_000;

export interface RunOptions {
  readonly seed: string;
  readonly faults: number;
  /** The worker's program, if it is to run on another build. */
  readonly fixture?: string;
  /** Ends the run after the first round in which this rule is broken. */
  readonly until?: string;
  onProgress?(faults: number): void;
}

export type Result = Awaited<ReturnType<typeof run>>;

/** Puts one set-up through a schedule of faults, and checks its history. The servers stop at clean-up. */
export async function run(setUp: SetUp, options: RunOptions) {
  const { lanes, lease, title } = setUp;
  const { fixture = 'chaos-worker' } = options;
  const seed = `${options.seed}/${title}`;
  mkdirSync('build/histories', { recursive: true });
  const folder = mkdtempSync(`build/histories/${title.replace(/\W/g, '-')}-`);
  const record = recorder(join(folder, 'runner'), 'runner');
  const servers = await setUp.start();
  const workers: Worker[] = [];
  for (const name of WORKERS)
    workers.push(await Worker.create(name, servers, { fixture, folder, seed, lanes, record }));
  const everyWorker = (step: (worker: Worker) => Promise<unknown>) => Promise.all(workers.map(step));
  const injected: Fault[] = [];

  async function strike({ fault, worker, after, ms }: Blow) {
    const number = injected.push(fault);
    const victim = worker === undefined ? undefined : workers[worker];
    const { name, waives = [] } = fault;
    await sleep(after);
    record(moment(), { type: 'fault', fault: number, name, target: victim?.name ?? 'servers', waives });
    await patiently(`"${name}" to end`, fault.inject(ms, new Random(`${seed}/${number}`), victim));
    record(moment(), { type: 'heal', fault: number });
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

  const done = () => options.until && check(readHistory(folder)).violations.some(({ rule }) => rule === options.until);

  record(moment(), { type: 'begin', lease, workers: WORKERS, lanes });
  try {
    await patiently(
      'the workers to start',
      everyWorker((worker) => worker.boot()),
    );
    await awaitWork();
    for (const round of schedule(seed, options.faults, workers.length, WORKER_FAULTS, servers.faults)) {
      await Promise.all(round.map(strike));
      await awaitWork();
      options.onProgress?.(injected.length);
      if (done()) break;
    }
    if (!options.until) await windDown();
  } catch (error) {
    record(moment(), { type: 'crash', message: `The run could not go on. ${(error as Error).stack}` });
  }
  await everyWorker((worker) => worker.kill());

  const history = readHistory(folder);
  const verdict = check(history);
  const shown = verdict.violations.find(({ rule }) => rule === options.until) ?? verdict.violations[0];
  if (!shown || options.until) rmSync(folder, { recursive: true });
  const failure = shown && `${title}, seed ${options.seed}: ${timeline(shown, history)}`;
  return { title, injected, folder, failure, ...verdict };
}

async function patiently<T>(what: string, work: Promise<T>) {
  let timer: NodeJS.Timeout | undefined;
  const late = new Promise<never>((_, reject) => {
    timer = setTimeout(() => reject(new Error(`Waited ${PATIENCE} ms in vain for ${what}.`)), PATIENCE);
  });
  return Promise.race([work, late]).finally(() => clearTimeout(timer));
}
