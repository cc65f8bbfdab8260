import { setImmediate as nextTurn } from 'node:timers/promises';
import { check } from '../chaos/checker/check.js';
import type { Rule } from '../chaos/checker/findings.js';
import { EXCUSES, type Event, type Happening } from '../chaos/history.js';
import { LEASE, LONG_TTL } from '../chaos/lanes.js';
import { Random } from '../chaos/random.js';
import type { Core } from './core.js';
import { GRACE } from './epochs.js';
import { Machine } from './machine.js';
import { MACHINES, type Plan } from './plan.js';
import { ModelServer } from './server.js';
import { World } from './world.js';

/** How long after an outage a call may still be refused for it, in milliseconds. */
const RECOVERY = 300;
/** How long anything may take before it counts as stuck. */
const PATIENCE = 30_000;

export type Outcome = Awaited<ReturnType<typeof play>>;

/** Runs one plan in a new world, from the start of the applications to their close, and checks its history. */
export async function play(core: Core, plan: Plan) {
  const world = new World();
  const server = new ModelServer(world);
  const history: Event[] = [];
  const record = (happening: Happening) => history.push({ at: world.now, by: 'runner', ...happening });
  const stage = { core, world, server, history };
  const machines = MACHINES.map((name) => new Machine(name, stage, plan));
  const newcomer = new Machine('new', stage, { ...plan, lanes: [], sideLanes: [], leaders: false, connect: 'await' });
  let visit: Promise<unknown> | undefined;
  const everyMachine = (step: (machine: Machine) => Promise<unknown>) => Promise.all(machines.map(step));

  function patiently(what: string, work: Promise<unknown>) {
    return new Promise((resolve, reject) => {
      const stuck = () => reject(new Error(`Waited ${PATIENCE} ms in vain for ${what}.`));
      void work.then(resolve, reject).finally(world.at(world.now + PATIENCE, () => world.soon(stuck)));
    });
  }

  async function reaches(condition: () => boolean, within: number) {
    for (const end = world.now + within; !condition() && world.now < end;) await world.sleep(50);
    return condition();
  }

  function startNewcomer() {
    visit ??= newcomer
      .boot()
      .then(() => world.sleep(LEASE / 3))
      .then(() => newcomer.close())
      .finally(() => (visit = undefined));
  }

  async function strikeInTurn(target: string, start: number) {
    const machine = machines.find(({ name }) => name === target)!;
    const aim = { world, server, machine, cutOff: machine ? [machine] : machines, startNewcomer };
    for (const { number, fault, at, ms } of plan.steps.filter((step) => step.target === target)) {
      const { name, waives = [], withinGrace, excuses = EXCUSES } = fault;
      await world.until(start + at);
      record({ type: 'fault', fault: number, name, target: machine?.name ?? 'servers', waives, withinGrace, excuses });
      await patiently(`"${name}" to end`, fault.inject(ms, new Random(`${plan.seed}/${number}`), aim));
      record({ type: 'heal', fault: number });
      await world.sleep(50);
    }
  }

  async function story() {
    await patiently(
      'the start',
      everyMachine((machine) => machine.boot()),
    );
    const start = world.now;
    await Promise.all([...MACHINES, 'servers'].map((target) => strikeInTurn(target, start)));
    if (visit) await patiently('the new instance to close', visit);
    await strikeInTurn('everyone', start);

    const calmAt = world.now;
    record({ type: 'calm' });
    await reaches(() => machines.every(({ workload }) => workload.hasWorked(calmAt + 1)), PATIENCE);
    await world.sleep(1);
    record({ type: 'judged' });
    if (plan.sideLanes.includes('billing')) {
      const due = server.time;
      await reaches(() => machines.some(({ workload }) => workload.completedTick >= due), PATIENCE);
      record({ type: 'owed', due });
    }

    await patiently(
      'the last calls to settle',
      everyMachine((machine) => machine.finishWork()),
    );
    if (!(await reaches(() => server.keys().length === 0, 3 * LONG_TTL)))
      record({ type: 'leftover', message: `The server still has ${server.keys()}.` });
    await patiently(
      'the applications to close',
      everyMachine((machine) => machine.close()),
    );
  }

  const crashed = (error: any) => record({ type: 'crash', message: `${error?.stack ?? error}` });
  record({ type: 'begin', lease: LEASE, recovery: RECOVERY, grace: GRACE, workers: MACHINES, lanes: [...plan.lanes] });
  process.on('unhandledRejection', crashed);
  await world.run(story).catch(crashed);
  await nextTurn(); // Node reports unhandled rejections between turns.
  process.off('unhandledRejection', crashed);
  history.sort((a, b) => a.at - b.at);
  return { history, duration: world.now, ...check(history) };
}

/** Leaves out as many faults as it can while the rule is still broken: first many at a time, in the end one by one. */
export async function shorten(core: Core, whole: Plan, rule: Rule): Promise<Plan> {
  let plan = whole;
  for (let size = plan.steps.length; size > 0; size >>= 1) {
    for (let end = plan.steps.length; end > 0; end -= size) {
      const shorter = { ...plan, steps: plan.steps.filter((_, index) => index < end - size || index >= end) };
      if ((await play(core, shorter)).violations.some((violation) => violation.rule === rule)) plan = shorter;
    }
  }
  // A fault that was needed for its timing may not be now that others are gone.
  return plan.steps.length < whole.steps.length ? shorten(core, plan, rule) : plan;
}
