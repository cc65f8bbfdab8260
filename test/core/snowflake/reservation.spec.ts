import { describe, expect, it } from '@jest/globals';
import { LAYOUTS_SLOT } from '../../../lib/core/snowflake/layout-watch.js';
import { START, thrownBy, World, YEAR, type Machine } from './world.js';

const FIXED = { workerId: 0 };
const TWO_SLOTS = { bits: { datacenter: 0, worker: 1 } };
const UNAVAILABLE = { code: 'WORKER_ID_UNAVAILABLE' };
const slotOf = ({ service }: Machine) => service.datacenterId * 32 + service.workerId;

/** Leases every slot from `first` to `last` to a stranger. */
function occupy(world: World, first: number, last: number) {
  const expires = world.time + 10_000;
  const record = JSON.stringify({ v: 1, mark: expires, owner: 'stranger', floor: 0, expires, lease: 10_000 });
  for (let slot = first; slot <= last; slot++) world.records.set(slot, record);
}

/** Issues ids until a call throws. */
function drain({ service }: Machine) {
  const ids: bigint[] = [];
  const error = thrownBy(() => {
    while (ids.length < 100_000) ids.push(service.nextBigInt());
  });
  return { ids, error };
}

describe('taking a slot', () => {
  it('gives instances that start together different slots, from all datacenters', async () => {
    const world = new World();
    const machines = Array.from({ length: 200 }, () => world.machine());
    await world.finish(Promise.all(machines.map((machine) => machine.start({}))));
    expect(new Set(machines.map(slotOf)).size).toBe(200);
    expect(new Set(machines.map(({ service }) => service.datacenterId)).size).toBeGreaterThan(16);
  });

  it("fills a datacenter's 32 slots, and then says that none is free", async () => {
    const world = new World();
    const machines = Array.from({ length: 32 }, () => world.machine());
    await world.finish(Promise.all(machines.map((machine) => machine.start({ datacenterId: 7 }))));
    expect(machines.map(slotOf).sort()).toEqual(Array.from({ length: 32 }, (_, worker) => 7 * 32 + worker));
    await expect(world.start({ datacenterId: 7 })).rejects.toMatchObject({
      ...UNAVAILABLE,
      message: expect.stringContaining('all 32 worker slots of datacenter 7 are taken'),
    });
  });

  it('finds the last free slot of 1,024, and that none is left, in 17 round trips of probes', async () => {
    const world = new World();
    occupy(world, 0, 1023);
    world.records.delete(613);
    expect(slotOf(await world.start())).toBe(613);
    const [time, requests] = [world.time, world.requests];
    await expect(world.start()).rejects.toThrow('all 1024 worker slots are taken');
    expect([world.time - time, world.requests - requests]).toEqual([17 * 2, 1024]);
  });

  it('probes one slot of a layout that has a million', async () => {
    const world = new World();
    const machine = await world.start({ bits: { datacenter: 0, worker: 20, sequence: 2 } });
    expect([...world.records.keys()]).toEqual([machine.next().workerId, LAYOUTS_SLOT]);
    expect(world.requests).toBe(3 + 2);
  });

  it("takes a crashed instance's slot once its lease has run out, above all that it may have issued", async () => {
    const world = new World();
    const [crashed] = [await world.start(TWO_SLOTS), await world.start(TWO_SLOTS)];
    crashed.frozen = true;
    const { mark } = world.record(slotOf(crashed));
    await expect(world.start(TWO_SLOTS)).rejects.toMatchObject(UNAVAILABLE);
    await world.pass(10_000);
    const heir = await world.start(TWO_SLOTS, Object.assign(world.machine(), { skew: -60_000 }));
    expect(heir.next()).toMatchObject({ workerId: crashed.service.workerId, timestamp: mark + 1 });
  });

  it.each(['{"v":2,"mark":1}', '{"v":1}', '{"v":1,"mark":1,"owner":"x"}', 'null', 'junk', ''])(
    'never uses or overwrites a slot whose record is %j',
    async (text) => {
      const world = new World();
      world.records.set(0, text);
      await expect(world.start(FIXED)).rejects.toThrow('damaged, or was written by a later version');
      expect(slotOf(await world.start(TWO_SLOTS))).toBe(1);
      await expect(world.start(TWO_SLOTS)).rejects.toMatchObject(UNAVAILABLE);
      expect(world.records.get(0)).toBe(text);
    },
  );

  it('stores version 1 of the record', async () => {
    const world = new World();
    const machine = await world.start({ datacenterId: 5, workerId: 3 });
    const owner = expect.stringMatching(new RegExp(`/${process.pid}/[\\w-]{12}$`));
    const expires = START + 1 + 10_000;
    const layout = '1514736000000:41/5/5/12';
    expect(world.record(163)).toEqual({ v: 1, mark: expires, owner, floor: START, expires, lease: 10_000, layout });
    expect(world.record(LAYOUTS_SLOT)).toEqual({ v: 1, layouts: [{ layout, slot: 163 }] });
    const { timestamp } = machine.next();
    await machine.stop();
    expect(world.records.get(163)).toBe(`{"v":1,"mark":${timestamp}}`);
  });

  it.each(['refused', 'silent'] as const)('fails within connectTimeout when requests are %s', async (link) => {
    const world = new World();
    await expect(world.start({}, Object.assign(world.machine(), { link }))).rejects.toMatchObject({
      code: 'BACKEND_UNAVAILABLE',
    });
    expect(world.time - START).toBeLessThanOrEqual(5000);
    expect(world.time - START).toBeGreaterThan(4500);
    expect(world.tasks.size).toBe(0);
  });

  it.each([[FIXED], [{}]])('recognises its own claim when the answer was lost (%j)', async (options) => {
    const world = new World();
    const machine = Object.assign(world.machine(), { link: 'unacknowledged' });
    const starting = machine.start(options);
    await world.pass(1000);
    machine.link = 'up';
    await world.finish(starting);
    expect([[...world.records.keys()], machine.warnings]).toEqual([[slotOf(machine), LAYOUTS_SLOT], []]);
    expect(machine.next().timestamp).toBe(world.time);
    expect(world.time - START).toBeLessThan(1500);
  });
});

describe.each([
  ['a fixed worker id', FIXED],
  ['the one slot of a layout without worker bits', { bits: { datacenter: 0, worker: 0 } }],
])('%s', (_, options) => {
  it('is refused once its holder renews, after a log line that says why start-up waits', async () => {
    const world = new World();
    const [holder, rival] = [await world.start(options), world.machine()];
    await expect(world.start(options, rival)).rejects.toMatchObject({
      ...UNAVAILABLE,
      message: expect.stringContaining('has worker id 0 of datacenter 0'),
    });
    expect(rival.warnings).toEqual([expect.stringContaining('Waiting up to 10000 ms for worker id 0')]);
    expect(world.time - START).toBeLessThan(3600);
    expect(holder.ids.status().healthy).toBe(true);
  });

  it('comes back after a crash, when the lease has run out, even if that outlasts connectTimeout', async () => {
    const world = new World();
    (await world.start(options)).frozen = true;
    const heir = await world.start(options);
    expect(world.time - START).toBeGreaterThan(10_000);
    expect(world.time - START).toBeLessThan(10_200);
    expect(heir.next().timestamp).toBe(world.time);
  });

  it('goes to a waiting instance as soon as it is handed back', async () => {
    const world = new World();
    const holder = await world.start(options);
    const starting = world.machine().start(options);
    await world.pass(500);
    await holder.stop();
    await world.finish(starting);
    expect(world.time - START).toBeLessThan(700);
  });
});

describe('a crash loop', () => {
  it.each([1000, 1500, 10_000])('does not push the mark into the future with a lease of %d ms', async (lease) => {
    const world = new World();
    for (let turn = 0; turn < 30; turn++) {
      const machine = await world.start({ ...FIXED, lease });
      expect(machine.next().timestamp - world.time).toBeLessThanOrEqual(1000);
      expect(world.record().mark - world.time).toBeLessThanOrEqual(Math.max(lease, 2000));
      machine.frozen = true;
    }
  });

  it('does not gain on the clock from a mark that is already in the future', async () => {
    const world = new World();
    world.records.set(0, JSON.stringify({ v: 1, mark: START + 3_600_000 }));
    for (let turn = 0; turn < 30; turn++) (await world.start({ ...FIXED, lease: 1000 })).frozen = true;
    expect(world.record().mark - world.time).toBeLessThanOrEqual(3_601_000);
  });
});

describe('an outage or a pause', () => {
  const SMALL = { ...FIXED, bits: { sequence: 4 } };

  it('follows the clock for as long as the server answers, with three renewals a lease', async () => {
    const world = new World();
    const machine = await world.start();
    for (let second = 0; second < 100; second++) {
      await world.pass(1000);
      expect(machine.next().timestamp).toBe(world.time);
    }
    expect(world.requests).toBe(3 + 2 * 29 + (2 + 1)); // The layout is recorded once, and looked at each minute.
    expect([machine.warnings, machine.logs]).toEqual([[], [expect.stringContaining('Issuing ids as worker id')]]);
  });

  it.each(['refused', 'silent', 'unacknowledged', 'held'] as const)(
    'issues the end of its range while requests are %s, then throws, then recovers',
    async (link) => {
      const world = new World();
      const machine = await world.start(SMALL);
      const { mark } = world.record();
      machine.link = link;
      await world.pass(60_000);
      expect(machine.ids.status()).toMatchObject({ healthy: false });

      const { ids, error } = drain(machine);
      expect(ids).toHaveLength(1001 * 16);
      expect([ids[0]!, ids.at(-1)!].map((id) => machine.service.parse(id).timestamp)).toEqual([mark - 1000, mark]);
      expect(error).toMatchObject({ ...UNAVAILABLE, message: expect.stringContaining('Could not') });

      machine.link = 'up';
      await world.pass(4000);
      expect(machine.next().timestamp).toBe(world.time);
      expect(machine.ids.status()).toEqual({ healthy: true, datacenterId: 0, workerId: 0 });
      expect([machine.warnings.length, machine.logs.length]).toEqual([1, 2]);
    },
  );

  it.each(['1s', '10s'])('has 4,096,000 ids left after a pause of a year, with a lease of %s', async (lease) => {
    const world = new World();
    const machine = await world.start({ lease });
    machine.frozen = true;
    await world.pass(YEAR);
    for (let batch = 0; batch < 8; batch++) expect(machine.service.nextBatch(512_000)).toHaveLength(512_000);
    expect(thrownBy(() => machine.service.nextBatch(5000))).toMatchObject(UNAVAILABLE);
    expect(machine.service.nextBatch(4000)).toHaveLength(4000);
  });

  it('refuses a batch that is larger than the end of its range without using that up', async () => {
    const world = new World();
    const machine = await world.start(SMALL);
    machine.frozen = true;
    await world.pass(60_000);
    expect(thrownBy(() => machine.service.nextBatch(20_000))).toMatchObject(UNAVAILABLE);
    expect(drain(machine).ids).toHaveLength(1001 * 16);
  });

  it('wakes inside its old range when its slot was taken, and then moves to another', async () => {
    const world = new World();
    const [sleeper, other] = [await world.start(TWO_SLOTS), await world.start(TWO_SLOTS)];
    const slot = slotOf(sleeper);
    sleeper.frozen = true;
    await world.pass(20_000);
    const heir = await world.start(TWO_SLOTS);
    await other.stop();

    sleeper.frozen = false;
    const stale = sleeper.next();
    expect([stale.workerId, heir.service.workerId]).toEqual([slot, slot]);
    expect(stale.timestamp).toBeLessThanOrEqual(world.record(slot).floor);
    await world.pass(100);
    expect(sleeper.next()).toMatchObject({ workerId: 1 - slot, timestamp: world.time });
    expect(sleeper.warnings).toEqual([expect.stringContaining('Another instance has taken')]);
  });

  it('leaves a fixed id to the instance that took it, and gets it back when that one stops', async () => {
    const world = new World();
    const sleeper = await world.start(SMALL);
    sleeper.frozen = true;
    const heir = await world.start(SMALL);
    sleeper.frozen = false;
    await world.pass(30_000);
    const { ids, error } = drain(sleeper);
    expect(ids.at(-1)).toBeLessThan(heir.service.nextBigInt());
    expect(error).toMatchObject(UNAVAILABLE);
    expect([sleeper.ids.status().healthy, heir.ids.status().healthy]).toEqual([false, true]);

    const last = heir.service.nextBigInt();
    await heir.stop();
    await world.pass(3500);
    expect(sleeper.service.nextBigInt()).toBeGreaterThan(last);
    expect(sleeper.warnings).toHaveLength(1);
  });

  it('searches a full table three times a lease at most, however many calls it refuses', async () => {
    const world = new World();
    const machine = await world.start();
    occupy(world, 0, 1023);
    await world.pass(3400);
    const { requests } = world;
    for (let call = 0; call < 50; call++) {
      expect(thrownBy(() => machine.next()).message).toContain('all 1024 worker slots are taken');
      await world.pass(100);
    }
    expect(world.requests - requests).toBe(1 + 1024);
  });

  it('extends ahead of its timer when ids use the range up', async () => {
    const world = new World();
    world.records.set(0, JSON.stringify({ v: 1, mark: START + YEAR }));
    const machine = await world.start(SMALL);
    for (let batch = 0; batch < 50; batch++) {
      expect(machine.service.nextBatch(100 * 16)).toHaveLength(1600);
      await world.pass(5);
    }
  });
});

describe('handing back', () => {
  it('stops issuing at once, frees the slot, and leaves no timer', async () => {
    const world = new World();
    const machine = await world.start(FIXED);
    const last = machine.service.nextBigInt();
    const stopping = machine.ids.stop();
    for (const issue of ['nextId', 'nextBigInt', 'nextBatch'] as const) {
      expect(thrownBy(() => machine.service[issue](1))).toMatchObject({ code: 'SHUTTING_DOWN' });
    }
    await world.finish(stopping);
    await machine.stop();
    expect([world.tasks.size, machine.ids.status().healthy]).toEqual([0, false]);

    const heir = await world.start(FIXED, Object.assign(world.machine(), { skew: -5000 }));
    expect(heir.service.nextBigInt()).toBeGreaterThan(last);
    expect(heir.next().timestamp).toBeLessThan(START + 100);
  });

  it('keeps the mark that it inherited, though it issued nothing', async () => {
    const world = new World();
    world.records.set(0, JSON.stringify({ v: 1, mark: START + 5000 }));
    await (await world.start(FIXED)).stop();
    expect(world.record()).toEqual({ v: 1, mark: START + 5000 });
  });

  it("leaves a successor's record alone", async () => {
    const world = new World();
    const sleeper = await world.start(FIXED);
    sleeper.frozen = true;
    await world.start(FIXED);
    const record = world.record();
    sleeper.frozen = false;
    await sleeper.stop();
    expect(world.record()).toEqual(record);
  });

  it.each(['refused', 'silent'] as const)('gives up within a second when requests are %s', async (link) => {
    const world = new World();
    const machine = await world.start();
    machine.link = link;
    const time = world.time;
    await machine.stop();
    expect(world.time - time).toBeLessThanOrEqual(1000);
    expect([world.tasks.size, machine.warnings]).toEqual([0, [expect.stringContaining('Could not hand')]]);
  });

  it('is not undone by an extension that was still on its way', async () => {
    const world = new World();
    const machine = await world.start(FIXED);
    machine.link = 'held';
    await world.pass(3400);
    machine.link = 'up';
    await machine.stop();
    await world.pass(1000);
    expect(world.record().owner).toBeUndefined();
    expect(thrownBy(() => machine.next())).toMatchObject({ code: 'SHUTTING_DOWN' });
  });

  it('frees a slot that it claimed without hearing the answer', async () => {
    const world = new World();
    const machine = await world.start(TWO_SLOTS);
    const slot = slotOf(machine);
    await world.pass(11_000);
    const { mark } = world.record(slot);
    world.records.set(slot, JSON.stringify({ ...world.record(slot), owner: 'rival', floor: mark }));
    machine.link = 'unacknowledged';
    await world.pass(3500);
    expect(world.record(1 - slot).owner).toBeDefined();
    machine.link = 'up';
    await machine.stop();
    expect(world.record(1 - slot).owner).toBeUndefined();
  });
});

describe('a server that lost data', () => {
  it.each(['everything', 'the latest writes'])('gets the mark back after losing %s', async (loss) => {
    const world = new World();
    const machine = await world.start(FIXED);
    const backup = new Map(loss === 'everything' ? [] : world.records);
    await world.pass(60_000);
    const before = world.record();
    world.records = backup;
    await world.pass(3400);
    expect(world.record().owner).toBe(before.owner);
    expect(world.record().mark).toBeGreaterThan(before.mark);
    expect(machine.next().timestamp).toBe(world.time);
  });

  it.each([0, 3334, 3336, 3338])('gets it at once from renew(), also if a renewal is under way (%d ms)', async (ms) => {
    const world = new World();
    const machine = await world.start(FIXED);
    await world.pass(START + 4 + ms - world.time);
    const [{ mark }, time] = [world.record(), world.time];
    world.records.clear();
    await world.finish(machine.ids.renew());
    expect(world.record().mark).toBeGreaterThanOrEqual(mark);
    expect(world.time - time).toBeLessThan(20);
  });

  it('is not waited for by renew() in an outage, before the start, or after a stop', async () => {
    const world = new World();
    const machine = world.machine().prepare(FIXED);
    await machine.ids.renew();
    await world.finish(machine.ids.reserve(machine));
    machine.link = 'refused';
    for (let call = 0; call < 3; call++) await world.finish(machine.ids.renew());
    expect(world.time - START).toBeLessThan(2000);
    const renewal = machine.ids.renew();
    await machine.stop();
    await world.finish(Promise.all([renewal, machine.ids.renew()]));
  });

  it('gets the whole mark back from a process whose clock has stepped back', async () => {
    const world = new World();
    const machine = await world.start(FIXED);
    await world.pass(8000);
    const { mark } = world.record();
    world.records.clear();
    machine.skew = -60_000;
    await world.pass(3400);
    expect(world.record().mark).toBeGreaterThanOrEqual(mark);
  });

  it('gets the mark back from a process that shuts down', async () => {
    const world = new World();
    const machine = await world.start(FIXED);
    const { timestamp } = machine.next();
    world.records.clear();
    await machine.stop();
    expect(world.record()).toEqual({ v: 1, mark: timestamp });
  });

  it('never has a mark lowered by a write-back', async () => {
    const world = new World();
    const machine = await world.start(FIXED);
    world.records.set(0, JSON.stringify({ v: 1, mark: START + YEAR }));
    await world.pass(3400);
    expect(machine.next().timestamp).toBe(START + YEAR + 1);
  });

  it('makes a process leave a slot that was given out again, and moves the newcomer above its ids', async () => {
    const world = new World();
    const first = await world.start(TWO_SLOTS);
    const slot = slotOf(first);
    world.records.clear();
    const newcomer = await world.start(
      { ...TWO_SLOTS, workerId: slot },
      Object.assign(world.machine(), { skew: -9000 }),
    );
    await world.pass(3000);
    const { timestamp } = first.next();
    await world.pass(1000);
    expect(slotOf(first)).toBe(1 - slot);
    expect(newcomer.next()).toMatchObject({ workerId: slot, timestamp: timestamp + 1 });
  });

  it.each(['up', 'unacknowledged'] as const)('stops ids at once on a fixed id given out twice (%s)', async (link) => {
    const world = new World();
    const first = await world.start(FIXED);
    world.records.clear();
    const newcomer = await world.start(FIXED, Object.assign(world.machine(), { skew: -9000 }));
    const { timestamp } = first.next();
    newcomer.frozen = true;
    first.link = link;
    await world.pass(3400);
    expect(thrownBy(() => first.next())).toMatchObject(UNAVAILABLE);

    first.frozen = true;
    const stopping = newcomer.ids.stop();
    newcomer.frozen = false;
    await world.finish(stopping);
    expect(world.record()).toEqual({ v: 1, mark: timestamp });
  });
});

describe('clocks that jump', () => {
  it.each([
    ["this machine's clock", 10 * YEAR, 0, 60],
    ["the server's clock", 0, 10 * YEAR, 60],
    ['both clocks', 10 * YEAR, 10 * YEAR, 8],
  ])('keeps the ids and the mark from following %s years ahead', async (_, skew, serverSkew, seconds) => {
    const world = new World();
    const machine = await world.start(FIXED);
    [machine.skew, world.serverSkew] = [skew, serverSkew];
    for (let second = 0; second < seconds; second++) {
      await world.pass(1000);
      expect(machine.next().timestamp - world.time).toBeLessThanOrEqual(9000);
      expect(world.record().mark - world.time).toBeLessThanOrEqual(10_000);
    }
    machine.skew = world.serverSkew = 0;
    await world.pass(10_000);
    expect(machine.next().timestamp).toBe(world.time);
    expect(machine.warnings).toEqual(skew ? [expect.stringContaining("ahead of the server's")] : []);
  });

  it("bounds the first reservation by the server's clock too", async () => {
    const world = new World();
    const machine = await world.start(FIXED, Object.assign(world.machine(), { skew: 10 * YEAR }));
    expect(machine.next().timestamp - world.time).toBeLessThanOrEqual(9000);
  });

  it('follows a jump that both clocks keep up, as after a machine was suspended', async () => {
    const world = new World();
    const machine = await world.start(FIXED);
    machine.skew = world.serverSkew = 3_600_000;
    await world.pass(14_000);
    expect(machine.next().timestamp).toBe(world.time + 3_600_000);
  });

  it("keeps following its own clock when the server's steps back", async () => {
    const world = new World();
    const machine = await world.start(FIXED);
    world.serverSkew = -3_600_000;
    await world.pass(60_000);
    expect(machine.next().timestamp).toBe(world.time);
  });

  it.each([[FIXED], [TWO_SLOTS]])(
    "gets a crashed slot back after the server's clock stepped back (%j)",
    async (options) => {
      const world = new World();
      for (const workerId of [0, 1]) (await world.start({ ...options, workerId })).frozen = true;
      world.serverSkew = -YEAR;
      const heir = await world.start(options);
      expect(world.time - START).toBeLessThan(10_300);
      expect(heir.next().timestamp).toBeGreaterThan(START + 10_000);
    },
  );

  it("keeps ranges apart when the server's clock steps ahead and ends a lease early", async () => {
    const world = new World();
    const first = await world.start({ ...FIXED, bits: { sequence: 2 } });
    world.serverSkew = YEAR;
    const second = await world.start({ ...FIXED, bits: { sequence: 2 } });
    const lowest = second.service.nextBigInt();
    expect(drain(first).ids.at(-1)).toBeLessThan(lowest);
  });
});

describe('snowflake: false', () => {
  it('reserves nothing, refuses to issue, and still reads ids', async () => {
    const world = new World();
    const { service, ids } = await world.start(false);
    for (const call of [() => service.nextId(), () => service.nextBatch(1), () => service.workerId]) {
      expect(thrownBy(call)).toMatchObject({ ...UNAVAILABLE, message: expect.stringContaining('snowflake: false') });
    }
    expect(service.parse('129681030499676160').workerId).toBe(3);
    expect(ids.status()).toEqual({ healthy: true });
    await ids.stop();
    expect(world.requests).toBe(0);
  });
});
