import { beforeAll, describe, expect, jest, test } from '@jest/globals';
import type { DistributedOptions } from 'nestjs-distributed';
import { owned } from '../../../support/ioredis.js';
import { RedisServer } from '../../../support/redis-server.js';
import { sleep, until } from '../../../support/time.js';
import { stageOn, untilWaiting } from './support.js';

let server: RedisServer;
beforeAll(async () => void (server = await RedisServer.start()));

const stage = (defaults?: DistributedOptions) => stageOn(server, defaults);

test('a handler that runs for five ttls keeps its lock', async () => {
  const { app } = stage();
  const [holder, rival] = [await app(), await app()];
  const handler = () =>
    expect(rival.acquire('key', { wait: 5 * 1500 })).rejects.toMatchObject({ code: 'LOCK_TIMEOUT' });
  await holder.withLock('key', handler, { ttl: 1500 });
});

describe('a grant', () => {
  test('that arrives after its ttl ran out lets nobody in beside the next holder', async () => {
    const { app, behindProxy, name } = stage();
    const [{ proxy, locks }, rival] = [await behindProxy(), await app()];
    proxy.hold('replies');
    const late = jest.fn();
    const call = locks.withLock('key', late, { ttl: 1000 });
    await until(() => server.admin.exists(name));
    const lock = await rival.acquire('key');
    proxy.heal();
    await untilWaiting(rival, 1);
    expect(late).not.toHaveBeenCalled();
    await lock.release();
    await call;
    expect(late).toHaveBeenCalledTimes(1);
  });

  test('that is handed over and read too late does the same', async () => {
    const { app, behindProxy, name } = stage();
    const [{ proxy, locks }, rival] = [await behindProxy(), await app()];
    const first = await rival.acquire('key');
    const call = locks.withLock('key', (lock) => lock.fencingToken, { ttl: 1500 });
    await untilWaiting(rival, 1);
    const queue = () => server.admin.zrange(`{${name}}:queue`, '0', '-1');
    const [place] = await queue();
    proxy.hold();
    await first.release();
    const second = await rival.acquire('key');
    proxy.heal();
    // A recheck that was held up takes the old place again, which the release of the late grant must remove.
    await until(async () => (await queue()).some((entry) => entry !== place));
    expect(await queue()).not.toContain(place);
    await second.release();
    expect(await call).toBeGreaterThan(second.fencingToken);
  });

  test.each(['requests', 'replies'] as const)(
    'whose caller left while %s were held up blocks nobody',
    async (direction) => {
      const { behindProxy, name } = stage();
      const { proxy, locks } = await behindProxy();
      proxy.hold(direction);
      await expect(locks.acquire('key', { wait: 0, ttl: '10 min' })).rejects.toMatchObject({
        code: 'BACKEND_UNAVAILABLE',
      });
      proxy.heal();
      await (await locks.acquire('key')).release();
      expect(await server.admin.keys(`*${name}*`)).toEqual([]);
    },
  );

  test('whose reply was lost is found again by its owner', async () => {
    const { behindProxy, name } = stage();
    const { proxy, locks } = await behindProxy();
    proxy.drop('replies');
    const granted = locks.acquire('key', { ttl: '10 min' });
    const value = await until(() => server.admin.get(name));
    proxy.heal();
    expect(value).toContain(` ${(await granted).fencingToken} `);
  });

  test.each([false, true])('within one process needs no message, and survives a lost reply: %s', async (lost) => {
    const { behindProxy, name } = stage({ lock: { ttl: '10 min', wait: '20s' } });
    const { proxy, locks } = await behindProxy();
    const first = await locks.acquire('key');
    const granted = locks.acquire('key');
    await untilWaiting(locks, 1);
    const listener = owned(server.admin.duplicate());
    const messages: string[] = [];
    await listener.on('pmessage', (_, __, message) => messages.push(message)).psubscribe('*');
    if (lost) proxy.drop('replies');
    void first.release();
    await until(async () => !(await server.admin.exists(`{${name}}:queue`)));
    proxy.heal();
    const { fencingToken } = await granted;
    expect(await server.admin.get(name)).toContain(` ${fencingToken} `);
    await listener.ping();
    expect(messages.filter((message) => message.endsWith(name))).toEqual([]);
  });

  test('to a request that reached the server after its release is given back', async () => {
    const { app, name } = stage();
    const [holder, other] = [await app(), await app()];
    const earlier = await other.acquire('key');
    const [, , owner] = (await server.admin.get(name))!.split(' ');
    await earlier.release();
    const lock = await holder.acquire('key');
    await server.admin.zadd(`{${name}}:queue`, 1, `exclusive 1 600000 ${owner}`);
    await server.admin.zadd(`{${name}}:seen`, Date.now() + 600_000, owner!.replace(/^\d+:/, ''));
    await lock.release();
    expect((await holder.acquire('key')).held).toBe(true);
  });
});

test('a dead holder of a share frees only its own', async () => {
  const { app, child } = stage();
  const [locks, doomed] = [await app(), await child()];
  const live = await locks.acquire('key', { limit: 2, ttl: '10 min' });
  void doomed.call('hold', 'key', { limit: 2, ttl: 1500 });
  await doomed.event('entered');
  await doomed.kill();
  const next = await locks.acquire('key', { limit: 2, ttl: '10 min' });
  expect((await locks.inspect('key')).holders.map(({ fencingToken }) => fencingToken)).toEqual([
    live.fencingToken,
    next.fencingToken,
  ]);
  expect(await locks.tryAcquire('key', { limit: 2 })).toBeNull();
});

test('holdAtLeast outlasts a crash of its holder', async () => {
  const { app, child } = stage();
  const [locks, doomed] = [await app(), await child()];
  void doomed.call('hold', 'key', { holdAtLeast: '50s', ttl: 1000 });
  await doomed.event('entered');
  await sleep(500); // A renewal must not shorten it.
  await doomed.kill();
  await expect(locks.acquire('key', { wait: 1500 })).rejects.toMatchObject({ code: 'LOCK_TIMEOUT' });
});

describe("another client's SET NX PX lock", () => {
  test('excludes us and is excluded, and a waiter gets in within 1 s of its DEL', async () => {
    const { app, name } = stage();
    const locks = await app();
    await server.admin.set(name, 'theirs', 'PX', 600_000, 'NX');
    const granted = locks.acquire('key');
    await untilWaiting(locks, 1);
    expect((await locks.inspect('key')).holders).toEqual([{}]);
    await server.admin.del(name);
    const deletedAt = Date.now();
    // A token is the server's time of the grant.
    expect((await granted).fencingToken / 1000 - deletedAt).toBeLessThan(1000);
    expect(await server.admin.set(name, 'theirs', 'PX', 600_000, 'NX')).toBeNull();
  });

  test.each([{}, { shared: true }])(
    'is neither renewed nor released by a holder (%p) that it has replaced',
    async (options) => {
      const { app, name } = stage();
      const locks = await app();
      const replace = () => server.admin.set(name, 'theirs', 'PX', 600_000);
      const lock = await locks.acquire('key', { ttl: 2000, ...options });
      await replace();
      await until(() => lock.signal.aborted);
      expect(lock.signal.reason.message).toContain('no longer has it');
      await locks.inspect('key');
      expect(await server.admin.pttl(name)).toBeGreaterThan(500_000);
    },
  );
});

describe('after a reconnect', () => {
  test('a lock is still held, and a waiter has not missed its turn', async () => {
    const { app, behindProxy } = stage({ lock: { ttl: '10 min', wait: '20s' } });
    const [{ proxy, locks }, rival] = [await behindProxy(), await app()];
    const [kept, blocking] = [await locks.acquire('kept'), await rival.acquire('key')];
    const granted = locks.acquire('key');
    await untilWaiting(rival, 1);
    proxy.drop();
    await blocking.release();
    proxy.heal();
    proxy.reset();
    expect([(await granted).held, kept.held]).toEqual([true, true]);
  });

  test('a release that failed is made good', async () => {
    const { behindProxy, name } = stage();
    const { proxy, locks } = await behindProxy();
    expect(await locks.withLock('key', () => (proxy.drop(), 'done'), { ttl: '10 min' })).toBe('done');
    proxy.heal();
    await until(async () => (await server.admin.exists(name)) === 0);
  });
});

test('flushed scripts are sent again', async () => {
  const locks = await stage().app();
  await server.admin.script('FLUSH');
  expect(await locks.tryAcquire('key')).not.toBeNull();
});

test("one key's error fails no other call of its batch", async () => {
  const { app, name } = stage();
  const locks = await app();
  await server.admin.hset(name, 'not', 'a lock');
  const [bad, good] = await Promise.allSettled([locks.tryAcquire('key'), locks.tryAcquire('other')]);
  expect(bad).toMatchObject({ reason: { code: 'BACKEND_UNAVAILABLE', message: expect.stringContaining('WRONGTYPE') } });
  expect(good).toMatchObject({ value: { held: true } });
});

test('a release that the server refuses for good is given up once its ttl is over', async () => {
  const { app, name } = stage();
  const locks = await app();
  await server.admin.hset(name, 'not', 'a lock');
  await expect(locks.tryAcquire('key', { ttl: 500 })).rejects.toMatchObject({ code: 'BACKEND_UNAVAILABLE' });
  const refusals = async () => /errorstat_WRONGTYPE:count=\d+/.exec(await server.admin.info('errorstats'))![0];
  // Tries are a second apart at most.
  await until(async () => (await refusals()) === (await sleep(1500).then(refusals)), 15_000);
});

test('through a restart with no data, calls are refused and then work again, and tokens grow', async () => {
  const own = await RedisServer.start();
  const locks = await stage({ lock: { ttl: '10 min' } }).app(own.url, { grace: 200 });
  const before = await locks.acquire('key');
  const waiter = locks.acquire('key', { wait: 1500 }).catch(({ code }) => code);
  await own.kill();
  await expect(locks.tryAcquire('other')).rejects.toMatchObject({
    code: 'BACKEND_UNAVAILABLE',
    message: expect.stringContaining(`${own.port}`),
  });
  expect(await waiter).toBe('BACKEND_UNAVAILABLE');
  const after = locks.acquire('key');
  await own.boot();
  await before.release();
  expect((await after).fencingToken).toBeGreaterThan(before.fencingToken);
});
