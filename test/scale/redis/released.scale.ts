import { resolve } from 'node:path';
import { describe, expect, test } from '@jest/globals';
import type { LockService } from 'nestjs-distributed';
import { buildRelease, copyOfPackage } from '../../chaos/builds.js';
import { appAt } from '../../strategies/redis/connection/support.js';
import { stageOn, untilWaiting } from '../../strategies/redis/single/support.js';
import { onCleanup } from '../../support/cleanup.js';
import { RedisServer } from '../../support/redis-server.js';
import { moment, sleep } from '../../support/time.js';

async function stage() {
  const { app, child } = stageOn(await RedisServer.start());
  return { locks: await app(), old: await child(copyOfPackage(buildRelease()).fixture('app')) };
}

test.each([{}, { shared: true }])('a released holder (%p) is told before its revoked key passes on', async (kind) => {
  const { locks, old } = await stage();
  const call = old.call('hold', 'key', { ttl: 3000, ...kind });
  await old.event('entered');
  const [enteredAt, revoked] = await Promise.all([locks.withLock('key', moment), locks.revoke('key')]);
  expect(revoked).toBe(1);
  expect((await old.event('aborted')).lastUntold).toBeLessThan(enteredAt);
  await old.call('finish');
  await expect(call).rejects.toMatchObject({ code: 'LOCK_LOST' });
});

test('a lease keeps a released instance out until it is ended', async () => {
  const { locks, old } = await stage();
  const lease = await locks.lease('key', { ttl: '10 min' });
  await expect(old.call('enter', 'key', { wait: 0 })).rejects.toMatchObject({ code: 'LOCK_TIMEOUT' });
  const entered = old.call('enter', 'key');
  await untilWaiting(locks, 1);
  await locks.endLease(lease);
  expect((await entered).token).toBeGreaterThan(lease.fencingToken);
});

describe("beside the release's own code in this process", () => {
  async function fleet() {
    const { url } = await RedisServer.start();
    const load = (name: string) => import(resolve(buildRelease(), `dist/esm/${name}.js`));
    const [{ createDistributed }, { redis }] = [await load('core'), await load('redis')];
    const old = await createDistributed({ strategy: redis({ url }), lock: { wait: '20s' } });
    onCleanup(() => old.close());
    return { old: old.locks as LockService, locks: await appAt({ url }, { namespace: undefined }) };
  }

  test('once runs once for each of 300 keys, whichever comes first', async () => {
    const { old, locks } = await fleet();
    const runners = new Set<unknown>();
    const race = async (_: unknown, key: number) => {
      let runs = 0;
      const call = async (app: LockService) => {
        await sleep(Math.random() * 300);
        return app.once(`${key}`, () => (runners.add(app), sleep(100, { run: ++runs })), { keep: '1 min' });
      };
      const results = await Promise.all([old, locks, old, locks].map(call));
      expect([runs, ...results.map(({ run }) => run)]).toEqual([1, 1, 1, 1, 1]);
    };
    await Promise.all(Array.from({ length: 300 }, race));
    expect(runners.size).toBe(2);
  });

  test("each can extend and end the other's lease, and the release shows no secret", async () => {
    const { old, locks } = await fleet();
    for (const [maker, other] of [
      [old, locks],
      [locks, old],
    ] as const) {
      const lease = await maker.lease('seat', { ttl: '1 min' });
      const { holders } = await other.inspect('seat');
      expect(holders).toMatchObject([{ kind: 'lease', fencingToken: lease.fencingToken }]);
      expect(JSON.stringify(await other.list())).not.toMatch(/[\da-f]{64}/);
      await other.extendLease(lease, '10 min');
      expect(await other.endLease(lease)).toBe(true);
    }
  });
});
