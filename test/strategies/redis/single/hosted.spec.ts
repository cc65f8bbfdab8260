import { beforeAll, describe, expect, test } from '@jest/globals';
import type { LockService } from 'nestjs-distributed';
import { redis } from 'nestjs-distributed/redis';
import { failureOf, unavailable } from '../../../../lib/strategies/redis/connection/failures.js';
import { startApp } from '../../../support/app.js';
import { Proxy } from '../../../support/proxy.js';
import { QUICK_SYNC, startReplica, untilReplicated } from '../../../support/redis-replicas.js';
import { RedisServer } from '../../../support/redis-server.js';
import { until } from '../../../support/time.js';
import {
  clientOn,
  describeContract,
  scriptsDuring,
  stageOn,
  startShardedEndpoint,
  untilWaiting,
  without,
} from './support.js';

/** Waiters of two applications queue in turns, and must be served in that order. */
async function expectFairness(a: LockService, b: LockService) {
  const first = await a.acquire('key');
  const [order, calls] = [[] as number[], [] as Promise<unknown>[]];
  for (const [index, locks] of [b, a, b, b, a, b].entries()) {
    calls.push(locks.withLock('key', () => order.push(index)));
    await untilWaiting(a, index + 1);
  }
  await Promise.all([first.release(), ...calls]);
  expect(order).toEqual([0, 1, 2, 3, 4, 5]);
}

describe('shards behind one endpoint, with no TIME, PUBSUB or UNLINK', () => {
  let url: string;
  beforeAll(async () => void ({ url } = await startShardedEndpoint(...without('TIME', 'PUBSUB', 'UNLINK'))));

  describeContract(() => clientOn(url));

  test("tokens and ids follow the server's clock", async () => {
    const before = Date.now();
    const { locks, ids } = await startApp({ strategy: redis({ url }) });
    const { fencingToken } = await locks.acquire('key');
    for (const time of [fencingToken / 1000, Number(ids.parse(ids.nextId()).timestamp)]) {
      expect(time).toBeGreaterThanOrEqual(before - 50);
      expect(time).toBeLessThanOrEqual(Date.now() + 50);
    }
  });
});

test('a hash tag that the server reads in its own way gets the remedy', () => {
  // Redis Enterprise takes the tag up to the last brace. Its refusal is imitated, since Redis takes it up to the first.
  const refusal = new Error("CROSSSLOT Keys in request don't hash to the same slot");
  expect(failureOf(unavailable('host', refusal)).remedy).toEqual({
    final: true,
    advice: expect.stringContaining('take the braces out'),
  });
});

describe('a server without SUBSCRIBE and PUBLISH', () => {
  let server: RedisServer;
  beforeAll(async () => void (server = await RedisServer.start(...without('SUBSCRIBE', 'PUBLISH', 'PUBSUB'))));

  describeContract(() => clientOn(server.url));

  test('serves waiters in order', async () => {
    const { app } = stageOn(server);
    await expectFairness(await app(), await app());
  });

  test('is polled every 100 ms for a key, however many wait for it', async () => {
    const { app, name } = stageOn(server);
    const [locks, rival] = [await app(), await app()];
    await rival.acquire('key');
    const crowd = Array.from({ length: 100 }, () => locks.acquire('key').catch(() => {}));
    await untilWaiting(rival, crowd.length);
    const pollsUntil = async () =>
      Number((await server.admin.zrange(`{${name}}:seen`, '0', '0', 'WITHSCORES')).flat()[1]);
    const times = new Set<number>();
    const scripts = await scriptsDuring(server, name, () => until(async () => times.add(await pollsUntil()).size > 6));
    const gaps = [...times].slice(1).map((time, index) => time - [...times][index]!);
    expect(Math.min(...gaps)).toBeGreaterThan(50);
    expect(Math.min(...gaps)).toBeLessThan(250);
    expect(scripts.length).toBeLessThan(crowd.length / 2);
  });

  test("keeps a killed waiter's turn for seconds, not for its ttl", async () => {
    const { app, child } = stageOn(server, { lock: { ttl: '10 min', wait: '20s' } });
    const [locks, doomed] = [await app(), await child()];
    const lock = await locks.acquire('key');
    void doomed.call('enter', 'key');
    await untilWaiting(locks, 1);
    const next = locks.acquire('key');
    await doomed.kill();
    await lock.release();
    expect((await next).held).toBe(true);
  });
});

test("waiters are served in order where a script can't see who listens", async () => {
  const master = await RedisServer.start(...QUICK_SYNC);
  const replica = await startReplica(master.port);
  await untilReplicated(master, 1);
  const { app } = stageOn(master, { lock: { ttl: '10 min', wait: '20s' } });
  const proxy = await Proxy.start(master.port);
  const [a, b] = [await app(proxy.url), await app(proxy.url)];
  // A replica passes on its master's messages, but the master doesn't count the replica's listeners.
  proxy.targetPort = replica.port;
  for (const connection of proxy.connections) if (connection.listens) connection.close();
  await until(async () => (await replica.admin.pubsub('CHANNELS', 'nestjs-distributed:*/*')).length === 2);
  await expectFairness(a, b);
});

test('on a full server, holders of every kind renew and release, waiters are served, and ids go on', async () => {
  const server = await RedisServer.start();
  const lock = { ttl: 2000, wait: '20s' };
  const { locks, ids } = await startApp({ strategy: redis({ url: server.url }), lock, snowflake: { lease: 2000 } });
  const kinds = [{}, { shared: true }, { limit: 2 }, { holdAtLeast: 3000 }];
  const holders = await Promise.all(kinds.map((kind, index) => locks.acquire(`${index}`, kind)));
  const waiters = kinds.map((kind, index) => locks.acquire(`${index}`, index === 0 ? { shared: true } : {}));
  const lease = await locks.lease('lease', { ttl: '1 min' });
  await locks.once('once', () => server.admin.config('SET', 'maxmemory', '1'), { keep: '1 min' });
  const fullAt = Date.now();
  await expect(locks.tryAcquire('new')).rejects.toThrow(/OOM/);

  await until(() => Date.now() > fullAt + 2200);
  expect(holders.map(({ held }) => held)).toEqual([true, true, true, true]);
  expect(Number(ids.parse(ids.nextId()).timestamp)).toBeGreaterThan(fullAt + 2000);
  expect(await locks.once('once', () => 'ran again', { keep: '1 min' })).toBe('OK');
  expect(await locks.endLease(await locks.extendLease(lease, '2 min'))).toBe(true);
  await Promise.all(holders.map((holder) => holder.release()));
  for (const waiter of waiters) await (await waiter).release();
  expect(await server.admin.keys('*lock*')).toEqual(['{lock:once}:result']);
});

test('start-up names the commands that scripts may not run', async () => {
  const server = await RedisServer.start();
  await server.admin.call('ACL', 'SETUSER', 'default', '-zcount', '-hdel');
  await expect(startApp({ strategy: redis({ url: server.url }) })).rejects.toThrow(/may not run ZCOUNT, HDEL.*rights/);
});
