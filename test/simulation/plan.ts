import { EVERY_KIND, LEASE, SIDE_LANES } from '../chaos/lanes.js';
import { Random } from '../chaos/random.js';
import {
  EVERYDAY_FAULTS,
  HARSH_FAULTS,
  LOSSES_OF_DATA,
  SERVER_FAULTS,
  STOP_ALL,
  SUSPEND,
  type SimulatedFault,
} from './faults.js';
import type { Setting } from './machine.js';

export const MACHINES = ['w1', 'w2', 'w3'];
export const FAULTS_PER_EPISODE = 50;

/** One fault of a plan. It begins `at` that time, or once the one before it on the same target is over. */
export interface Step {
  /** It keeps this, and with it its choices, when other steps are left out. */
  readonly number: number;
  readonly fault: SimulatedFault;
  /** A machine's name, `servers`, or `everyone` for a fault that comes after all the others. */
  readonly target: string;
  readonly at: number;
  readonly ms: number;
}

/** All that decides an episode. */
export interface Plan extends Setting {
  readonly steps: readonly Step[];
}

/** Each episode has a few lanes and a few kinds of fault. With all at once, the common ones would drown the rare. */
export function plan(seed: string, faults: number): Plan {
  const random = new Random(seed);
  const some = <T>(all: readonly T[], least: number, most: number) =>
    random.shuffle(all).slice(0, random.integer(least, most));
  // In the others the server stays in reach, so that every refusal is judged.
  const harsh = random.chance(0.6);
  const suspends = random.chance(0.25);
  const onMachines = [...some(EVERYDAY_FAULTS, 2, 5), ...(harsh ? some(HARSH_FAULTS, 1, 4) : [])];
  if (suspends) onMachines.push(SUSPEND);
  // A loss of data also comes without an outage, which would excuse a lost lock and a missed grace.
  const losses = random.chance(0.3) ? some(LOSSES_OF_DATA, 1, 2) : [];
  const onServer = [...(harsh ? some(SERVER_FAULTS, 0, 3) : []), ...losses];
  const longestRest = random.pick([200, 200, 600, 1500]);
  const longest = random.pick([0.4, 1.2, 1.9]) * LEASE;

  const freeAt = new Map<string, number>();
  const steps = Array.from({ length: faults }, (_, index): Step => {
    const target = onServer.length > 0 && random.chance(0.15) ? 'servers' : random.pick(MACHINES);
    const rest = random.integer(60, target === 'servers' ? 3 * longestRest : longestRest);
    const [at, ms] = [(freeAt.get(target) ?? 0) + rest, random.integer(10, longest)];
    const fault = random.pick(target === 'servers' ? onServer : onMachines);
    freeAt.set(
      target,
      fault.family === 'network' || fault.family === 'server' || fault.name === 'pause' ? at + ms : at,
    );
    return { number: index + 1, fault, target, at, ms };
  });
  if (harsh && random.chance(0.5)) {
    const at = Math.max(...freeAt.values());
    steps[faults - 1] = { number: faults, fault: STOP_ALL, target: 'everyone', at, ms: random.integer(10, 5 * LEASE) };
  }
  const lanes = some(EVERY_KIND, 0, 1);
  const sideLanes = some(SIDE_LANES, 1 - lanes.length, 2 - lanes.length);
  return {
    seed,
    lanes,
    sideLanes,
    leaders: random.chance(0.2),
    offersShared: lanes.includes('shared') || sideLanes.includes('long') || random.chance(0.7),
    suspends,
    latency: random.pick([1, 3, 10]),
    maxUnanswered: random.pick([undefined, 2, 64]),
    connect: random.pick(['await', 'background']),
    onOutage: random.pick(['wait', 'wait', 'throw']),
    steps: steps.sort((a, b) => a.at - b.at),
  };
}

export function describePlan({ steps, ...setting }: Plan) {
  const line = ({ at, number, target, fault, ms }: Step) =>
    `${(at / 1000).toFixed(3).padStart(9)}  fault ${number} on ${target}: ${fault.name} (${ms} ms)`;
  return [JSON.stringify(setting), ...steps.map(line)].join('\n');
}
