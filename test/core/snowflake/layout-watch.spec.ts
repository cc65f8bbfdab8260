import { describe, expect, it } from '@jest/globals';
import { START, thrownBy, World, YEAR } from './world.js';

const LATER = { epoch: '2020-01-01' };
const SAME_ID = expect.stringMatching(/another id layout.*The two can issue the same id/);
const REFUSED = { code: 'OPTIONS_INVALID', message: SAME_ID };

describe('instances that share worker slots', () => {
  it.each([
    ['epoch', LATER],
    ['sequence bits', { bits: { sequence: 11 } }],
    ['worker bits', { bits: { worker: 4 } }],
  ])('refuse a newcomer whose %s differ, which issues no id and leaves nothing behind', async (_, options) => {
    const world = new World();
    const first = await world.start({ workerId: 1 });
    const second = world.machine();
    const outcome = second.start({ ...options, workerId: 2 }).catch((error) => error);
    await world.pass(1000);
    expect(thrownBy(() => second.next())).toMatchObject({ code: 'WORKER_ID_UNAVAILABLE' });
    const refusal = await world.finish(outcome);
    expect(refusal).toMatchObject(REFUSED);
    expect(refusal.message).toContain(`'${world.record(1).owner}' uses`);
    expect(refusal.message).toContain('epoch 2017-12-31T16:00:00.000Z and bits 41/5/5/12');
    expect(world.time - START).toBeLessThan(3600);
    expect([world.record(2).owner, world.record(-1).layouts.length]).toEqual([undefined, 1]);
    await world.pass(130_000);
    expect([first.warnings, first.ids.status().healthy]).toEqual([[], true]);
  });

  it('refuse it also when the instance that recorded their layout is long gone', async () => {
    const world = new World();
    const recorded = await world.start();
    await world.start();
    await recorded.stop();
    await expect(world.start(LATER)).rejects.toMatchObject(REFUSED);
  });

  it.each([0, -YEAR])("let it start once a crashed instance's slot has expired (server's clock: %d)", async (skew) => {
    const world = new World();
    (await world.start({ workerId: 1 })).frozen = true;
    world.serverSkew = skew;
    const { ids, warnings } = await world.start({ ...LATER, workerId: 2 });
    expect(world.time - START).toBeLessThan(10_300);
    expect([ids.status().healthy, warnings[0]]).toEqual([true, expect.stringContaining('Waiting up to 10000 ms')]);
  });

  it('refuse it when one instance has crashed and another runs', async () => {
    const world = new World();
    (await world.start({ workerId: 1 })).frozen = true;
    await world.start({ workerId: 2 });
    await expect(world.start({ ...LATER, workerId: 3 })).rejects.toMatchObject(REFUSED);
  });

  it('let another of their own start while a newcomer is being refused', async () => {
    const world = new World();
    await world.start({ workerId: 1 });
    const outcome = world
      .machine()
      .start({ ...LATER, workerId: 2 })
      .catch((error) => error);
    await world.pass(100);
    expect((await world.start({ workerId: 3 })).ids.status().healthy).toBe(true);
    expect(await outcome).toMatchObject(REFUSED);
  });

  it('only warn, once, of a clash that arose while the record of layouts was lost', async () => {
    const world = new World();
    const first = await world.start({ workerId: 1 });
    world.records.delete(-1);
    const second = await world.start({ ...LATER, workerId: 2 });
    await world.pass(300_000);
    expect([first.warnings, second.warnings]).toEqual([[SAME_ID], [SAME_ID]]);
  });

  it('are told that only parsing differs when the same bits are split another way', async () => {
    const world = new World();
    await world.start();
    const { warnings } = await world.start({ bits: { datacenter: 0, worker: 10 } });
    expect(warnings).toEqual([expect.stringContaining('read different datacenter and worker ids')]);
  });

  it('are not warned of the same layout, or of one with more timestamp bits', async () => {
    const world = new World();
    const machines = [await world.start({ bits: { timestamp: 40 } }), await world.start(), await world.start()];
    await world.pass(130_000);
    expect(machines.flatMap(({ warnings }) => warnings)).toEqual([]);
  });

  it.each([false, true])('never both start at the same moment (after a crash: %p)', async (crashed) => {
    const world = new World();
    if (crashed) (await world.start({ workerId: 0, lease: '30s' })).frozen = true;
    const outcomes = await world.finish(
      Promise.allSettled([world.machine().start({ ...LATER, workerId: 1 }), world.machine().start({ workerId: 2 })]),
    );
    expect(outcomes.filter(({ status }) => status === 'rejected')).toMatchObject([{ reason: REFUSED }]);
  });

  it('are warned once of a layout that is no longer used', async () => {
    const world = new World();
    await (await world.start(LATER)).stop();
    expect((await world.start()).warnings).toEqual([expect.stringContaining('which may have stopped')]);
    expect((await world.start()).warnings).toEqual([]);
  });

  it('find out in one more round trip, with a million slots', async () => {
    const world = new World();
    const options = { bits: { datacenter: 0, worker: 20, sequence: 2 } };
    await world.start({ ...options, workerId: 0 });
    const { requests } = world;
    await world.start({ ...options, workerId: 999_999 });
    expect(world.requests - requests).toBe(2 + 1);
  });

  it.each(['{"v":2,"layouts":[]}', '{"v":1,"layouts":[null]}', 'junk'])('leave the record %s alone', async (text) => {
    const world = new World();
    world.records.set(-1, text);
    expect((await world.start()).ids.status().healthy).toBe(true);
    expect(world.records.get(-1)).toBe(text);
  });

  it('do not start unchecked if the record of layouts gets no answer', async () => {
    const world = new World();
    const machine = world.machine();
    const updateSlot = machine.updateSlot.bind(machine);
    machine.updateSlot = (slot, change, timeout) => {
      if (slot < 0) machine.link = 'silent';
      return updateSlot(slot, change, timeout);
    };
    await expect(world.start({}, machine)).rejects.toMatchObject({ code: 'BACKEND_UNAVAILABLE' });
    expect(thrownBy(() => machine.next())).toMatchObject({ code: 'WORKER_ID_UNAVAILABLE' });
  });
});
