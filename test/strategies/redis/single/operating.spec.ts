import { beforeAll, describe, expect, test } from '@jest/globals';
import { redis } from 'nestjs-distributed/redis';
import { startApp } from '../../../support/app.js';
import { freePort } from '../../../support/ports.js';
import { RedisServer } from '../../../support/redis-server.js';
import { until } from '../../../support/time.js';
import { stageOn } from './support.js';

let server: RedisServer;
beforeAll(async () => void (server = await RedisServer.start()));

describe('revoke', () => {
  test.each([{}, { shared: true }, { holdAtLeast: '50s' }])(
    'passes on the key of a holder (%p) that is cut off only after its ttl, and no later',
    async (kind) => {
      const { app, behindProxy } = stageOn(server);
      const [{ proxy, locks }, rival] = [await behindProxy(), await app()];
      const lock = await locks.acquire('key', { ttl: 1500, ...kind });
      proxy.hold('replies');
      const [stillHeld, revoked] = await Promise.all([rival.withLock('key', () => lock.held), rival.revoke('key')]);
      expect([stillHeld, revoked]).toEqual([false, 1]);
      proxy.heal();
    },
  );

  test('reaches a holder whose message was lost at its next renewal', async () => {
    const { app, behindProxy } = stageOn(server);
    const [{ proxy, locks }, operator] = [await behindProxy(), await app()];
    const lock = await locks.acquire('key', { ttl: 2000 });
    proxy.dropListeners();
    expect(await operator.revoke('key')).toBe(1);
    expect(lock.signal.reason.message).toContain('It was revoked');
  });

  test('frees at once a key that holdAtLeast keeps for a holder whose own ttl is over', async () => {
    const { app, behindProxy } = stageOn(server);
    const [{ proxy, locks }, operator] = [await behindProxy(), await app()];
    const lock = await locks.acquire('key', { ttl: 1000, holdAtLeast: '50s' });
    proxy.hold();
    await until(async () => (await operator.inspect('key')).holders[0]!.kind === 'holdAtLeast');
    expect(lock.held).toBe(false);
    expect(await operator.revoke('key')).toBe(1);
    expect(await operator.tryAcquire('key')).not.toBeNull();
    proxy.heal();
  });

  test('reaches each of 300 readers', async () => {
    const { app } = stageOn(server);
    const [locks, operator] = [await app(), await app()];
    const readers = await Promise.all(Array.from({ length: 300 }, () => locks.acquire('key', { shared: true })));
    expect(await operator.revoke('key')).toBe(300);
    expect(readers.filter(({ held }) => held)).toEqual([]);
  });

  test("leaves another client's lock alone, and names the Redis key", async () => {
    const { app, name } = stageOn(server);
    await server.admin.set(name, 'theirs', 'PX', 600_000);
    await expect((await app()).revoke('key')).rejects.toThrow(`delete the Redis key '${name}'`);
    expect(await server.admin.get(name)).toBe('theirs');
  });
});

describe('list', () => {
  test('finds the contended keys among thousands that are only held, and inspects few of those', async () => {
    const { app, namespace } = stageOn(server);
    const locks = await app();
    const held = Array.from({ length: 5000 }, (_, index) => [`${namespace}:lock:${index}`, 'theirs']);
    await server.admin.mset(held.flat());
    for (const key of ['7', '4242', '4242']) locks.acquire(key).catch(() => {});
    await until(async () => (await locks.inspect('4242')).waiting === 2);
    await server.admin.config('RESETSTAT');
    expect((await locks.list({ limit: 2 })).map(({ key }) => key)).toEqual(['4242', '7']);
    expect(Number(/cmdstat_get:calls=(\d+)/.exec(await server.admin.info('commandstats'))![1])).toBeLessThan(1000);
  });

  test('shows a key that is waited for and not held', async () => {
    const { app, behindProxy, name } = stageOn(server);
    const [{ proxy, locks }, operator] = [await behindProxy(), await app()];
    await operator.acquire('key');
    locks.acquire('key').catch(() => {});
    await until(() => server.admin.exists(`{${name}}:queue`));
    proxy.hold();
    await server.admin.del(name);
    expect(await operator.list()).toEqual([{ key: 'key', holders: [], waiting: 1 }]);
    proxy.heal();
  });

  test.each(['{tag}:', 'a*[b]:'])(
    "with the prefix %p passes over helper keys and the app's other data",
    async (prefix) => {
      const { locks } = await startApp({ strategy: redis({ url: server.url, prefix }), snowflake: false });
      await server.admin.hset(`${prefix}cart`, 'no', 'lock');
      await locks.acquire('key', { shared: true });
      await locks.once('done', () => 1, { keep: '1 min' });
      expect((await locks.list()).map(({ key }) => key)).toEqual(['key']);
    },
  );
});

test('a result is stored beside its lock, and is all that stays, with an expiry', async () => {
  const { app, name } = stageOn(server);
  const text = '\u{1F512}\ud800"\\\0'.repeat(5000);
  const locks = await app();
  await locks.once('key', () => text, { keep: '10 min' });
  expect(await locks.once('key', () => 'again', { keep: '10 min' })).toBe(text);
  await until(async () => (await server.admin.keys(`*${name}*`)).length === 1);
  expect(await server.admin.pttl(`{${name}}:result`)).toBeGreaterThan(500_000);
});

test('a lease whose confirmation was lost in an outage is ended when the server is back', async () => {
  const { behindProxy, name } = stageOn(server);
  const { proxy, locks } = await behindProxy();
  const nowhere = await freePort();
  let answers = 0;
  // The first answer is the grant, and the second confirms the lease.
  proxy.onAnswer = () => {
    if (++answers < 2) return;
    proxy.targetPort = nowhere;
    proxy.reset();
  };
  await expect(locks.lease('key', { ttl: '10 min' })).rejects.toThrow('was not confirmed');
  expect(await server.admin.get(name)).toContain(':lease:');
  proxy.onAnswer = undefined;
  proxy.targetPort = server.port;
  await until(async () => (await server.admin.exists(name)) === 0);
});
