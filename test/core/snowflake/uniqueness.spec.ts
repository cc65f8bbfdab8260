import { describe, expect, it } from '@jest/globals';
import fc from 'fast-check';
import { onCleanup } from '../../support/cleanup.js';
import { World, YEAR, type Machine } from './world.js';

// Two slots and two ids a millisecond, so that five processes meet all the time and ranges get spent.
const OPTIONS = { bits: { datacenter: 0, worker: 1, sequence: 1 }, lease: 1000 };
const SEATS = 5;
const EXPECTED_CODES = ['WORKER_ID_UNAVAILABLE', 'CLOCK_MOVED_BACKWARDS', 'SHUTTING_DOWN', 'BACKEND_UNAVAILABLE'];

const seat = fc.nat(SEATS - 1);
const skew = fc.oneof(fc.integer({ min: -4000, max: 4000 }), fc.constantFrom(0, YEAR, -YEAR));
const action = <K extends string, T extends object>(
  kind: K,
  weight: number,
  fields: { [F in keyof T]: fc.Arbitrary<T[F]> },
) => ({
  weight,
  arbitrary: fc.record<T>(fields).map((values) => ({ ...(values as T), kind })),
});
const actions = fc.oneof(
  action('issue', 6, { count: fc.constantFrom(1, 3, 50, 400), batch: fc.boolean() }),
  action('pass', 6, { ms: fc.oneof(fc.nat(10), fc.nat(1500)) }),
  action('restart', 4, {
    seat,
    cleanly: fc.boolean(),
    workerId: fc.constantFrom(undefined, 0, 1),
    onClockRollback: fc.constantFrom('continue', 'continue', 'throw'),
  }),
  action('step', 3, { seat, skew }),
  action('stepServer', 1, { skew }),
  action('pause', 2, { seat, frozen: fc.boolean() }),
  action('link', 3, {
    seat,
    link: fc.constantFrom('up', 'up', 'up', 'refused', 'silent', 'unacknowledged', 'held'),
    latency: fc.constantFrom(1, 1, 20, 700),
  }),
);
const schedules = fc.record({
  seed: fc.integer(),
  steps: fc.array(actions, { minLength: 20, maxLength: 120, size: 'max' }),
});
type Schedule = typeof schedules extends fc.Arbitrary<infer T> ? T : never;

/** Makes the choice of slots repeat with the schedule. */
function seedRandom(seed: number) {
  const { random } = Math;
  onCleanup(() => (Math.random = random));
  Math.random = () => ((seed = Math.imul(seed, 1664525) + 1013904223) >>> 0) / 2 ** 32;
}

function rethrowUnexpected(error: any) {
  if (!EXPECTED_CODES.includes(error.code)) throw error;
}

/** Plays a schedule, and throws if an id repeats or falls. `sabotage` may break each machine before it starts. */
async function play({ seed, steps }: Schedule, sabotage?: (machine: Machine) => void) {
  seedRandom(seed);
  const world = new World();
  const seats = Array.from({ length: SEATS }, () => world.machine());
  const seen = new Set<bigint>();
  const lastOf = new Map<Machine, bigint>();
  const unexpected: unknown[] = [];

  function issue(machine: Machine, count: number, batch: boolean) {
    const ids: bigint[] = [];
    try {
      if (batch) ids.push(...machine.service.nextBatch(count));
      else while (ids.length < count) ids.push(machine.service.nextBigInt());
    } catch (error) {
      rethrowUnexpected(error);
    }
    for (const id of ids) {
      if (seen.has(id)) throw new Error(`The id ${id} was repeated`);
      if (id <= (lastOf.get(machine) ?? -1n)) throw new Error(`The id ${id} is below the one before`);
      seen.add(id);
      lastOf.set(machine, id);
    }
  }

  for (const step of steps) {
    if (step.kind === 'pass') await world.pass(step.ms);
    else if (step.kind === 'stepServer') world.serverSkew = step.skew;
    else if (step.kind === 'step') seats[step.seat]!.skew = step.skew;
    else if (step.kind === 'pause') seats[step.seat]!.frozen = step.frozen;
    else if (step.kind === 'link') Object.assign(seats[step.seat]!, { link: step.link, latency: step.latency });
    else if (step.kind === 'issue') {
      // Paused machines issue too, as a process does that wakes to a request before its timers run. Each starts from
      // the same instant, as they would side by side.
      const from = world.time;
      let until = from;
      for (const machine of seats.filter(({ ids }) => ids)) {
        world.time = from;
        issue(machine, step.count, step.batch);
        until = Math.max(until, world.time);
      }
      world.time = until;
    } else {
      const old = seats[step.seat]!;
      if (step.cleanly && old.ids) void old.ids.stop();
      else old.frozen = true;
      const machine = (seats[step.seat] = Object.assign(world.machine(), { skew: old.skew }));
      sabotage?.(machine);
      const options = { ...OPTIONS, workerId: step.workerId, onClockRollback: step.onClockRollback };
      void machine
        .start(options)
        .catch(rethrowUnexpected)
        .catch((error) => unexpected.push(error));
      await world.pass(5);
    }
  }
  expect(unexpected).toEqual([]);

  // Once the faults end, someone issues ids again.
  world.serverSkew = 0;
  for (const machine of seats) Object.assign(machine, { frozen: true });
  const survivor = world.machine();
  sabotage?.(survivor);
  await world.pass(3000);
  await world.start({ ...OPTIONS, workerId: 0 }, survivor);
  const before = seen.size;
  issue(survivor, 100, false);
  expect(seen.size).toBe(before + 100);
  return { ids: seen.size, generators: lastOf.size };
}

describe('generators that share two slots through clock steps, pauses, crashes, outages and restarts', () => {
  it('never repeat an id, and each issues increasing ids', async () => {
    const total = { ids: 0, generators: 0 };
    const property = fc.asyncProperty(schedules, async (schedule) => {
      const { ids, generators } = await play(schedule);
      total.ids += ids;
      total.generators += generators;
    });
    await fc.assert(property, { seed: 4, numRuns: 300 });
    expect(total.ids).toBeGreaterThan(500_000);
    expect(total.generators).toBeGreaterThan(1200);
  });

  it('do repeat ids when the reservation is taken out, and only the leases are left', async () => {
    const forgetMarks = (machine: Machine) => {
      const updateSlot = machine.updateSlot.bind(machine);
      machine.updateSlot = (slot, change, timeout) =>
        updateSlot(
          slot,
          (stored, now) => change(stored && JSON.stringify({ ...JSON.parse(stored), mark: 0 }), now),
          timeout,
        );
    };
    const property = fc.asyncProperty(schedules, async (schedule) => void (await play(schedule, forgetMarks)));
    const { errorInstance } = await fc.check(property, { seed: 4, numRuns: 300, endOnFailure: true });
    expect(errorInstance).toMatchObject({ message: expect.stringContaining('was repeated') });
  });
});
