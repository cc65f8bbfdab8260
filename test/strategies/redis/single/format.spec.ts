import { hostname } from 'node:os';
import { beforeAll, beforeEach, expect, test } from '@jest/globals';
import { Redis } from 'ioredis';
import { redis } from 'nestjs-distributed/redis';
import { startApp } from '../../../support/app.js';
import { onCleanup } from '../../../support/cleanup.js';
import { Proxy } from '../../../support/proxy.js';
import { RedisServer } from '../../../support/redis-server.js';
import { moment, until } from '../../../support/time.js';

let server: RedisServer;
beforeAll(async () => void (server = await RedisServer.start()));
beforeEach(() => server.admin.flushall());

const keys = async () => (await server.admin.keys('*')).toSorted();
const scriptsRun = async () =>
  [...(await server.admin.info('commandstats')).matchAll(/cmdstat_eval\w*:calls=(\d+)/g)].reduce(
    (sum, [, calls]) => sum + Number(calls),
    0,
  );

test.each([
  [undefined, undefined, ['lock:a%25%7Bb%7D:/é', '{fence}:epoch', '{fence}:token', '{snowflake}:workers']],
  [
    'shop',
    undefined,
    ['shop:lock:a%25%7Bb%7D:/é', 'shop:{fence}:epoch', 'shop:{fence}:token', 'shop:{snowflake}:workers'],
  ],
  ['shop', 'mutex:', ['mutex:a%25%7Bb%7D:/é', 'shop:{fence}:epoch', 'shop:{fence}:token', 'shop:{snowflake}:workers']],
  [undefined, '', ['a%25%7Bb%7D:/é', '{fence}:epoch', '{fence}:token', '{snowflake}:workers']],
])('with namespace %p and prefix %p the keys are %p', async (namespace, prefix, expected) => {
  const { locks } = await startApp({ strategy: redis({ url: server.url, prefix }), namespace });
  const { fencingToken } = await locks.acquire('a%{b}:/é');
  expect(await keys()).toEqual(expected);
  expect(await server.admin.get(expected[0]!)).toMatch(
    new RegExp(`^nd1 ${fencingToken} \\d+:[\\w-]+/${process.pid}/${hostname()}$`),
  );
  expect(await server.admin.pttl(expected[0]!)).toBeGreaterThan(0);
});

test('helper keys carry the lock as their hash tag, all expire, and go with the last holder', async () => {
  const { locks } = await startApp({ strategy: redis({ url: server.url }), snowflake: false });
  const [long, short] = [
    await locks.acquire('k', { shared: true, ttl: '60s' }),
    await locks.acquire('k', { shared: true, ttl: '20s' }),
  ];
  const writer = locks.acquire('k');
  await until(async () => (await locks.inspect('k')).waiting === 1);
  const stored = ['lock:k', '{lock:k}:queue', '{lock:k}:seen', '{lock:k}:shares', '{lock:k}:tokens'];
  expect(await keys()).toEqual([...stored, '{fence}:epoch', '{fence}:token'].toSorted());
  for (const key of stored) expect(await server.admin.pttl(key)).toBeGreaterThan(0);
  expect(await server.admin.get('lock:k')).toBe('nd1 shared');
  expect(await server.admin.zrange('{lock:k}:queue', '0', '-1')).toEqual([
    expect.stringMatching(/^exclusive 1 30000 \d+:/),
  ]);

  expect(await server.admin.pttl('lock:k')).toBeGreaterThan(20_001);
  await long.release();
  expect(await server.admin.pttl('lock:k')).toBeLessThanOrEqual(20_001);
  await short.release();
  await (await writer).release();
  expect(await keys()).toEqual(['{fence}:epoch', '{fence}:token']);
});

test('tokens keep growing when the counter is ahead of the clock', async () => {
  const { locks } = await startApp({ strategy: redis({ url: server.url }), snowflake: false });
  await server.admin.set('{fence}:token', '8000000000000001');
  expect((await locks.acquire('k')).fencingToken).toBe(8000000000000002);
});

test('on a slow link, steps go out eight at a time', async () => {
  const proxy = await Proxy.start(server.port);
  proxy.delay = 1;
  const { locks } = await startApp({ strategy: redis({ url: proxy.url }), snowflake: false });
  for (let trip = 0; trip < 32; trip++) await locks.inspect('k');
  const before = await scriptsRun();
  await Promise.all(Array.from({ length: 32 }, (_, index) => locks.acquire(`k${index}`)));
  expect((await scriptsRun()) - before).toBeGreaterThanOrEqual(4);
});

test('a hundred waiters cost one script a second, and many locks are renewed by few scripts', async () => {
  const { locks } = await startApp({ strategy: redis({ url: server.url }), snowflake: false, lock: { ttl: '10 min' } });
  await locks.acquire('k');
  for (let waiter = 0; waiter < 100; waiter++) locks.acquire('k', { wait: Infinity }).catch(() => {});
  await until(async () => (await locks.inspect('k')).waiting === 100);
  const [start, idle] = [moment(), await scriptsRun()];
  await until(async () => (await scriptsRun()) >= idle + 2);
  expect(moment() - start).toBeGreaterThan(900);

  await Promise.all(Array.from({ length: 1000 }, (_, key) => locks.acquire(`${key}`, { ttl: '6s' })));
  const held = await scriptsRun();
  const expiry = await server.admin.pexpiretime('lock:999');
  await until(async () => (await server.admin.pexpiretime('lock:999')) > expiry);
  expect((await scriptsRun()) - held).toBeLessThan(20);
});

test("closing leaves no lock key, and the user's client open", async () => {
  const client = new Redis(server.url);
  onCleanup(() => client.disconnect());
  const { app, locks } = await startApp({ strategy: redis({ client }), snowflake: false });
  await locks.acquire('k');
  const waiter = locks.acquire('k').catch(({ code }) => code);
  await until(async () => (await locks.inspect('k')).waiting === 1);
  await app.close();
  expect([await waiter, await client.keys('*lock*')]).toEqual(['SHUTTING_DOWN', []]);
});
