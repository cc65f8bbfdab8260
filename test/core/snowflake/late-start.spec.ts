import { describe, expect, it } from '@jest/globals';
import { thrownBy, World } from './world.js';

const FIXED = { workerId: 0 };

describe('ids whose slot is reserved later', () => {
  it('refuse with the reason, and are issued once an attempt succeeds', async () => {
    const world = new World();
    const machine = world.machine().prepare(FIXED);
    expect(thrownBy(() => machine.next())).toMatchObject({ code: 'WORKER_ID_UNAVAILABLE' });
    expect(thrownBy(() => machine.next()).message).toContain('No worker slot');
    expect(machine.ids.status()).toEqual({ healthy: false });

    machine.link = 'refused';
    await expect(world.finish(machine.ids.reserve(machine))).rejects.toMatchObject({ code: 'BACKEND_UNAVAILABLE' });
    expect(thrownBy(() => machine.service.workerId).message).toContain('The server is away');

    machine.link = 'up';
    await world.finish(Promise.all([machine.ids.reserve(machine), machine.ids.reserve(machine)]));
    expect(machine.next().timestamp).toBe(world.time);
    expect(machine.ids.status()).toEqual({ healthy: true, datacenterId: 0, workerId: 0 });
    await machine.stop();
    expect(world.tasks.size).toBe(0);
  });

  it("fail with the server's refusal, also if the last attempt had too little time to hear it", async () => {
    const world = new World();
    const machine = Object.assign(world.machine(), { link: 'refused' as const, latency: 1000 });
    await expect(world.start(FIXED, machine)).rejects.toThrow('The server is away');
  });

  it.each([[FIXED], [{}]])(
    'begin again after a stop, but not while the slot is being handed back (%j)',
    async (options) => {
      const world = new World();
      const machine = await world.start(options);
      const last = machine.service.nextBigInt();
      const stopping = machine.ids.stop();
      await expect(machine.ids.reserve(machine)).rejects.toMatchObject({ code: 'SHUTTING_DOWN' });
      await world.finish(stopping);
      machine.skew = -5000;
      await world.finish(machine.ids.reserve(machine));
      expect(machine.service.nextBigInt()).toBeGreaterThan(last);
      await world.pass(60_000);
      expect(machine.ids.status().healthy).toBe(true);
      await machine.stop();
      expect([[...world.records.values()].filter((record) => JSON.parse(record).owner), world.tasks.size]).toEqual([
        [],
        0,
      ]);
    },
  );

  it.each([0, 1, 2, 3, 4, 5, 6, 7, 8, 9])('leave no slot or timer when stopped %d ms into the attempt', async (ms) => {
    const world = new World();
    const machine = world.machine().prepare({});
    const outcome = machine.ids.reserve(machine).catch((error) => error.code);
    await world.pass(ms);
    await machine.stop();
    await world.pass(10);
    expect([undefined, 'SHUTTING_DOWN']).toContain(await outcome);
    expect(thrownBy(() => machine.next())).toMatchObject({ code: 'SHUTTING_DOWN' });
    expect([...world.records.values()].filter((record) => JSON.parse(record).owner)).toEqual([]);
    expect(world.tasks.size).toBe(0);
  });

  it("stop waiting for a crashed instance's slot when stopped", async () => {
    const world = new World();
    (await world.start(FIXED)).frozen = true;
    const record = world.record();
    const machine = world.machine().prepare(FIXED);
    const outcome = machine.ids.reserve(machine).catch((error) => error.code);
    await world.pass(500);
    expect(thrownBy(() => machine.next()).message).toContain('Waiting up to 10000 ms');
    await machine.stop();
    expect(await outcome).toBe('SHUTTING_DOWN');
    expect(world.record()).toEqual(record);
  });
});
