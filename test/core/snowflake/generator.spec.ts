import { afterEach, describe, expect, it, jest } from '@jest/globals';
import { snowflakePresets } from 'nestjs-distributed';
import { Generator } from '../../../lib/core/snowflake/generator.js';
import { Layout } from '../../../lib/core/snowflake/layout.js';
import { snowflakeSettings } from '../../../lib/core/snowflake/snowflake.options.js';
import { ReservedIds } from '../../../lib/core/snowflake/ids.js';
import { predictableIds } from '../../../lib/testing/test-ids.js';
import { onCleanup } from '../../support/cleanup.js';
import { increasing, START, thrownBy, World, YEAR } from './world.js';

const FIXED = { workerId: 0 };
const STRICT = { ...FIXED, onClockRollback: 'throw' };

describe('the sequence', () => {
  it('gives the id that the format prescribes', async () => {
    const world = new World();
    world.time = 1514736000000 + 30918367028 - 100;
    const { service } = await world.start({ datacenterId: 5, workerId: 3 });
    world.time = 1514736000000 + 30918367028;
    expect([service.nextId(), service.nextBigInt()]).toEqual(['129681030499676160', 129681030499676161n]);
    expect([...service.nextBatch(2)]).toEqual([129681030499676162n, 129681030499676163n]);
    expect([service.datacenterId, service.workerId]).toEqual([5, 3]);
  });

  it('fills each millisecond and then waits for the next', async () => {
    const world = new World();
    const machine = await world.start(FIXED);
    const first = world.time;
    for (let count = 0; count < 3 * 4096; count++) {
      const { timestamp, sequence } = machine.next();
      if (count % 4096 > 1 && count % 4096 < 4095) continue;
      expect([timestamp, sequence]).toEqual([first + Math.floor(count / 4096), count % 4096]);
      expect(world.time).toBe(timestamp);
    }
  });

  it('waits for the clock when it inherits the present millisecond', async () => {
    const world = new World();
    world.records.set(0, JSON.stringify({ v: 1, mark: START + 50 }));
    const machine = await world.start(FIXED);
    world.time = START + 50;
    expect([machine.next().timestamp, world.time]).toEqual([START + 51, START + 51]);
  });

  it.each([1, 2, 3, 16])('spreads ids evenly over id %% 16 at %d a millisecond', async (burst) => {
    const world = new World();
    const { service } = await world.start();
    const shards = Array(16).fill(0);
    for (let tick = 0; tick < 160; tick++, world.time += 7) {
      for (let id = 0; id < burst; id++) shards[Number(service.nextBigInt() % 16n)]++;
    }
    expect(shards).toEqual(Array(16).fill(10 * burst));
  });

  it('spreads the first ids of unconfigured processes too', async () => {
    const world = new World();
    const shards = new Set<bigint>();
    for (let run = 0; run < 100; run++) shards.add((await world.start()).service.nextBigInt() % 16n);
    expect(shards.size).toBeGreaterThan(8);
  });

  it.each([
    { datacenter: 0, worker: 0, sequence: 0 },
    { datacenter: 0, worker: 21, sequence: 1 },
    { timestamp: 63, datacenter: 0, worker: 0, sequence: 0 },
    { datacenter: 3, worker: 0, sequence: 19 },
  ])('issues increasing ids of its own slot with %j', async (bits) => {
    const world = new World();
    const { service } = await world.start({ bits });
    const ids = [service.nextBigInt(), ...service.nextBatch(500), BigInt(service.nextId())];
    expect(increasing(ids)).toBe(true);
    const { datacenterId, workerId } = service;
    expect(service.parse(ids.at(-1)!)).toMatchObject({ timestamp: world.time, datacenterId, workerId });
  });

  it("refuses to go past the end of the layout's time, and warns of it at start-up", async () => {
    const world = new World();
    world.time = Date.now();
    const epoch = world.time - 1000;
    const machine = await world.start({ epoch, bits: { timestamp: 20 } });
    expect(machine.warnings).toEqual([expect.stringContaining('under a year left')]);
    await world.pass(epoch + 2 ** 20 - 1 - world.time);
    expect(machine.next().timestamp).toBe(epoch + 2 ** 20 - 1);
    world.time++;
    expect(thrownBy(() => machine.next()).message).toContain('ran out');
  });
});

describe('a new range that arrives in the middle of a millisecond', () => {
  it.each([
    ['an extension leaves that millisecond open', { slot: 1, floor: START - 9 }, [START, 1]],
    ['another slot, even a lower one, begins with the next', { slot: 0, floor: START - 9 }, [START + 1, 0]],
    ['a floor at that millisecond closes it', { slot: 1, floor: START }, [START + 1, 1]],
    ['a floor above it is skipped to', { slot: 1, floor: START + 70 }, [START + 71, 1]],
  ])('%s', (_, range, expected) => {
    const { layout } = snowflakeSettings();
    const source = { runningLow() {}, refusal: () => new Error('Refused') };
    const { clock } = new World().machine();
    const generator = new Generator(layout, clock, source, { onClockRollback: 'continue', firstSequence: 0 });
    generator.assign({ slot: 1, floor: START - 9, mark: START + 5000 });
    generator.next();
    generator.assign({ ...range, mark: START + 9000 });
    const { timestamp, workerId } = layout.decompose(generator.next());
    expect([timestamp, workerId]).toEqual(expected);
  });
});

describe('nextBatch', () => {
  it('gives the ids that single calls would', () => {
    const [single, batched] = [0, 1].map(() => predictableIds(snowflakeSettings({ datacenterId: 31, workerId: 31 })));
    for (const count of [0, 1, 4094, 2, 10_000]) {
      const batch = batched!.service.nextBatch(count);
      expect(batch).toEqual(BigInt64Array.from({ length: count }, () => single!.service.nextBigInt()));
    }
  });

  it('carries from the low 32 bits into the high ones, as a sequence of 33 bits or more needs', async () => {
    const { service } = await new World().start();
    // The millisecond starts just below the carry, which would otherwise take four billion ids to reach.
    const base = 2n ** 32n - 50n;
    const compose = jest.spyOn(Layout.prototype, 'compose').mockReturnValue(base);
    onCleanup(() => compose.mockRestore());
    const first = service.nextBigInt();
    expect(first).toBeLessThan(2n ** 32n - 1n);
    expect([...service.nextBatch(100)]).toEqual(Array.from({ length: 100 }, (_, i) => first + BigInt(i + 1)));
  });

  it('gives a million increasing ids, and refuses any count but 0 to a million', async () => {
    const { service } = await new World().start();
    const ids = service.nextBatch(1_000_000);
    expect([ids.length, increasing(ids)]).toEqual([1_000_000, true]);
    for (const count of [1_000_001, -1, 1.5, NaN, undefined, 'many']) {
      expect(() => service.nextBatch(count as number)).toThrow('a whole number from 0 to 1000000');
    }
  });
});

describe('nextNumber', () => {
  it('gives safe integers in a 53-bit layout', async () => {
    const { service } = await new World().start(snowflakePresets.safeInteger);
    const id = service.nextNumber();
    expect(service.nextId()).toBe(String(id + 1));
    expect(service.maxIdAt('2999-01-01')).toBe(String(Number.MAX_SAFE_INTEGER));
  });

  it('is refused in a wider layout', async () => {
    const { service } = await new World().start({ bits: { datacenter: 0, sequence: 8 } });
    expect(() => service.nextNumber()).toThrow('53 bits or fewer, but this one has 54');
  });
});

describe('a clock that steps back', () => {
  it('lets ids go on increasing, at the usual pace, without waiting for it', async () => {
    const world = new World();
    const machine = await world.start(FIXED);
    const [time, first] = [world.time, machine.service.nextBigInt()];
    machine.skew = -3_600_000;
    expect(increasing([first, machine.service.nextBigInt(), ...machine.service.nextBatch(10 * 4096)])).toBe(true);
    expect(world.time - time).toBe(9);
  });

  it("throws the size of the step under 'throw' until the clock has caught up, and repeats nothing", async () => {
    const world = new World();
    const machine = await world.start(STRICT);
    const first = machine.service.nextBigInt();
    machine.skew = -5000;
    const error = { name: 'ClockMovedBackwardsError', code: 'CLOCK_MOVED_BACKWARDS', step: 5000 };
    expect(thrownBy(() => machine.service.nextId())).toMatchObject(error);
    expect(thrownBy(() => machine.service.nextBatch(1))).toMatchObject(error);
    await world.pass(4999);
    expect(thrownBy(() => machine.service.nextId()).step).toBe(1);
    await world.pass(1);
    expect(machine.service.nextBigInt()).toBe(first + 1n);
  });

  it.each(['continue', 'throw'])("repeats nothing when it does so during the wait for a tick ('%s')", async (mode) => {
    const world = new World();
    const machine = await world.start({ ...FIXED, onClockRollback: mode });
    const last = machine.service.nextBatch(4096).at(-1)!;
    machine.clock.nextReading = () => ((machine.skew = -50), machine.clock.now());
    if (mode === 'throw') {
      expect(thrownBy(() => machine.service.nextId()).step).toBe(50);
      await world.pass(51);
    }
    expect(machine.service.nextBigInt()).toBe(last - 4095n + (1n << 22n));
  });

  it('does not take an inherited mark for a step', async () => {
    const world = new World();
    world.records.set(0, JSON.stringify({ v: 1, mark: START + 5000 }));
    const machine = await world.start(STRICT);
    expect(machine.service.nextBatch(10_000)).toHaveLength(10_000);
    await world.pass(100);
    expect(machine.next().timestamp).toBe(START + 5003);
  });

  it("throws for less than a lease under 'throw' after a moment years ahead", async () => {
    const world = new World();
    const machine = await world.start(STRICT);
    machine.skew = 10 * YEAR;
    const ahead = machine.service.nextBigInt();
    machine.skew = 0;
    expect(thrownBy(() => machine.next()).step).toBe(10 * YEAR);
    await world.pass(9000);
    expect(machine.service.nextBigInt()).toBeGreaterThan(ahead);
  });

  it('reports a shutdown rather than the step', async () => {
    const machine = await new World().start(STRICT);
    machine.next();
    machine.skew = -5000;
    await machine.stop();
    expect(thrownBy(() => machine.next()).code).toBe('SHUTTING_DOWN');
  });
});

describe("on the system's clock", () => {
  afterEach(() => void jest.useRealTimers());

  async function start() {
    let stored: string | undefined;
    const backend = { updateSlot: async (_, change) => void (stored = change(stored, Date.now()) ?? stored) };
    const logger = { log() {}, warn() {} };
    const ids = new ReservedIds(snowflakeSettings(FIXED), 1000, logger);
    await ids.reserve(backend);
    onCleanup(() => ids.stop());
    return ids;
  }

  it('never runs ahead of it', async () => {
    const { service } = await start();
    for (let batch = 0; batch < 50; batch++) {
      const last = service.nextBatch(3 * 4096).at(-1)!;
      expect(service.parse(last).timestamp).toBeLessThanOrEqual(Date.now());
    }
  });

  it("starts, issues and stops under jest's fake timers, which stand still", async () => {
    jest.useFakeTimers({ now: START });
    const ids = await start();
    const batch = ids.service.nextBatch(20_000);
    expect([ids.service.parse(batch[0]!).timestamp, increasing(batch)]).toEqual([START, true]);
    await jest.advanceTimersByTimeAsync(60_000);
    expect(ids.service.parse(ids.service.nextId()).timestamp).toBe(START + 60_000);
    await ids.stop();
    expect(jest.getTimerCount()).toBe(0);
  });

  it('stays stopped, whichever step of an extension the stop falls into', async () => {
    jest.useFakeTimers();
    for (let steps = 0; steps < 30; steps++) {
      const ids = await start();
      jest.advanceTimersByTime(3400);
      for (let step = 0; step < steps; step++) await Promise.resolve();
      await ids.stop();
      expect([thrownBy(() => ids.service.nextId()).code, jest.getTimerCount()]).toEqual(['SHUTTING_DOWN', 0]);
    }
  });

  it('ends its wait when every clock stands still', async () => {
    const { service } = await start();
    const [{ now }, { uptime }, frozen] = [Date, process, Date.now()];
    onCleanup(() => ((Date.now = now), (process.uptime = uptime)));
    [Date.now, process.uptime] = [() => frozen, () => 1];
    expect(increasing(service.nextBatch(10_000))).toBe(true);
  });
});

describe('predictable ids', () => {
  it('are the same on every run, whatever the clock says, until they are stopped', async () => {
    const ids = predictableIds(snowflakeSettings({}));
    const first = BigInt(START - 1514736000000) << 22n;
    expect([ids.service.nextBigInt(), ids.service.nextBatch(4096).at(-1)]).toEqual([first, first + (1n << 22n)]);
    expect(ids.status()).toEqual({ healthy: true, datacenterId: 0, workerId: 0 });
    await ids.stop();
    expect([thrownBy(() => ids.service.nextId()).code, ids.status().healthy]).toEqual(['SHUTTING_DOWN', false]);
  });

  it('keep to the configured slot, and start at the epoch if it is later', () => {
    const { service } = predictableIds(snowflakeSettings({ epoch: '2024-06-01', workerId: 1 }));
    expect(service.nextId()).toBe('4096');
  });
});
