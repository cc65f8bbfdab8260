import type { Fault } from './fault.js';
import { LEASE } from './lanes.js';
import { Random } from './random.js';

/** One fault of a round. It begins `after` ms into it, and aims at the servers unless it has a `worker`. */
export interface Blow {
  readonly fault: Fault<any>;
  readonly worker?: number;
  readonly after: number;
  readonly ms: number;
}

/** Deals every card once before any comes again, so that a short run is varied and a long one is even. */
function* deal<T>(cards: readonly T[], random: Random): Generator<T, never> {
  for (;;) yield* random.shuffle(cards);
}

/** Rounds of one to three faults at once, `count` in all. No two of a round have the same target. */
export function schedule(
  seed: string,
  count: number,
  workers: number,
  workerFaults: readonly Fault<any>[],
  serverFaults: readonly Fault[],
) {
  const random = new Random(seed);
  const [onWorkers, onServers] = [deal(workerFaults, random), deal(serverFaults, random)];
  const everyone = Array.from({ length: workers }, (_, index) => index);
  const rounds: Blow[][] = [];
  for (let left = count; left > 0; left -= rounds.at(-1)!.length) {
    const serversToo = rounds.length % 2 === 1;
    const victims = random.shuffle(everyone).slice(0, random.pick(serversToo ? [0, 1, 2] : [1, 2, 2, 3]));
    const targets = [...(serversToo ? [undefined] : []), ...victims].slice(0, left);
    rounds.push(
      targets.map((worker) => ({
        fault: (worker === undefined ? onServers : onWorkers).next().value,
        worker,
        after: Math.round(random.between(0, LEASE / 3)),
        // Some end within a lease, some about when it does, and some well after it.
        ms: Math.round(random.between(0.2, 1.9) * LEASE),
      })),
    );
  }
  return rounds;
}
