import { expect, test } from '@jest/globals';
import { ShuttingDownError } from 'nestjs-distributed';
import { DistributedTestKit } from 'nestjs-distributed/testing';
import { sleep } from '../support/time.js';

test("with realIds, a kit's ids have today's date and come after those of the run before, even on the same worker slot", async () => {
  const issued: string[] = [];
  for (let run = 0; run < 3; run++) {
    const kit = new DistributedTestKit({ realIds: true, snowflake: { epoch: '2020-01-01', workerId: 7 } });
    const before = Date.now();
    const id = kit.ids.nextId();
    expect(BigInt(id)).toBeGreaterThanOrEqual(BigInt(kit.ids.minIdAt(new Date(before))));
    expect(BigInt(id)).toBeLessThan(BigInt(kit.ids.minIdAt(new Date(Date.now() + 2))));
    expect(kit.ids.workerId).toBe(7);
    issued.push(id);
    await kit.close();
    expect(() => kit.ids.nextId()).toThrow(ShuttingDownError);
    await sleep(2);
  }
  expect(issued).toEqual([...new Set(issued)].toSorted());
});

test('kits that run side by side spread over the worker slots', () => {
  const kits = Array.from({ length: 20 }, () => new DistributedTestKit({ realIds: true }));
  expect(new Set(kits.map(({ ids }) => `${ids.datacenterId}/${ids.workerId}`)).size).toBeGreaterThan(12);
});
