import type { Fault } from './fault.js';
import { LEASE, RECOVERY } from './lanes.js';
import { Random } from './random.js';
import { STOP_WITH_ALL } from './worker-faults.js';

/** One fault of a round. It aims at the servers unless it has a `worker`, and begins `after` ms from its target's turn. */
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

/** The faults that a schedule is made of. */
export interface Repertoire {
  readonly workers: readonly Fault<any>[];
  readonly servers: readonly Fault[];
  /** Those on workers under which the servers stay healthy and in reach. */
  readonly everyday: readonly Fault<any>[];
  readonly everydayOnServers: readonly Fault[];
}

/** Rounds with `count` faults in all. No two faults have the same target at the same time. */
export function schedule(seed: string, count: number, workers: number, repertoire: Repertoire) {
  const random = new Random(seed);
  const [onWorkers, onServers] = [deal(repertoire.workers, random), deal(repertoire.servers, random)];
  const blameless = repertoire.everyday.filter(({ excuses }) => excuses?.length === 0);
  // Beside a pause or an overload, a key that stands free is excused. So every second time there are none.
  const decks = [deal(blameless, random), deal(repertoire.everyday, random)];
  const everyone = Array.from({ length: workers }, (_, index) => index);
  const soon = () => random.integer(0, LEASE / 3);

  /** One to three faults at once. Some end within a lease, some about when it does, and some well after it. */
  function harshRound(serversToo: boolean): Blow[] {
    const victims = random.shuffle(everyone).slice(0, random.pick(serversToo ? [0, 1, 2] : [1, 2, 2, 3]));
    return [...(serversToo ? [undefined] : []), ...victims].map((worker) => ({
      fault: (worker === undefined ? onServers : onWorkers).next().value,
      worker,
      after: soon(),
      ms: random.integer(0.2 * LEASE, 1.9 * LEASE),
    }));
  }

  /** Two faults for each worker and each of the servers' own, one after the other, once the last outage excuses nothing any more. */
  function everydayRound(): Blow[] {
    const [deck] = decks.reverse();
    const ofServers = random
      .shuffle(repertoire.everydayOnServers)
      .map((fault, index) => ({ fault, after: index === 0 ? RECOVERY : 0, ms: 3 * LEASE }));
    const ofWorkers = [RECOVERY, 0].flatMap((rest) =>
      everyone.map((worker) => ({ fault: deck!.next().value, worker, after: rest + soon(), ms: LEASE })),
    );
    return [...ofServers, ...ofWorkers];
  }

  const fullStop = (): Blow[] => everyone.map((worker) => ({ fault: STOP_WITH_ALL, worker, after: 0, ms: 2 * LEASE }));
  const harsh = [() => harshRound(false), () => harshRound(true)];
  const onServersAlone = (): Blow[] => [
    { fault: onServers.next().value, after: random.integer(0, 60), ms: random.integer(0.2 * LEASE, LEASE) },
  ];
  let cycle = [...harsh, everydayRound, ...harsh, fullStop, ...harsh];
  if (repertoire.servers.length === 0) cycle = [harsh[0]!];
  if (repertoire.workers.length === 0) cycle = [onServersAlone];
  const rounds: Blow[][] = [];
  for (let left = count; left > 0; left -= rounds.at(-1)!.length) {
    rounds.push(cycle[rounds.length % cycle.length]!().slice(0, left));
  }
  return rounds;
}
