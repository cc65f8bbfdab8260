import dns from 'node:dns';
import { beforeAll, expect, jest, test } from '@jest/globals';
import { onCleanup } from '../../../support/cleanup.js';
import { DRIVERS, owned } from '../../../support/ioredis.js';
import { Proxy } from '../../../support/proxy.js';
import { RedisServer } from '../../../support/redis-server.js';
import { block, moment, until } from '../../../support/time.js';
import { appAt, hangUp, host, tryOnce } from './support.js';

let server: RedisServer;
beforeAll(async () => void (server = await RedisServer.start()));

const connectionsMade = async () => /total_connections_received:(\d+)/.exec(await server.admin.info('stats'))![1];

test.each(DRIVERS)('on ioredis $version, a call that tries once outlasts a closed connection', async ({ Redis }) => {
  const proxy = await Proxy.start(server.port);
  const app = await appAt({ client: owned(new Redis(proxy.url, { lazyConnect: true })) });
  // Closed before the request is written, under it, and under its answer.
  for (const lost of [undefined, 'requests', 'replies'] as const) {
    if (lost) proxy.drop(lost);
    else proxy.reset();
    const call = tryOnce(app, `${lost}`);
    if (lost === 'replies') await until(async () => (await server.admin.keys('*:replies')).length > 0);
    else await new Promise(setImmediate);
    proxy.reset();
    proxy.heal();
    expect(await call).toBe('ran');
  }
  expect(app.logs).toEqual([]);
});

test('a server that closes idle connections fails no call', async () => {
  const idle = await RedisServer.start('--timeout', '1', '--hz', '100');
  const app = await appAt({ url: idle.url });
  const ownId = async () => /^id=(\d+) .*cmd=eval/m.exec((await idle.admin.client('LIST')) as string)?.[1];
  const first = await ownId();
  await until(async () => (await ownId()) !== first);
  expect(await tryOnce(app)).toBe('ran');
  expect(app.logs).toEqual([]);
});

test('a server that is gone is an outage at once', async () => {
  const own = await RedisServer.start();
  const app = await appAt({ url: own.url });
  await own.kill();
  await expect(tryOnce(app)).rejects.toThrow(/ECONNREFUSED/);
});

test('a pause of ours, longer than a server may stay silent, costs no call and no connection', async () => {
  const app = await appAt({ url: server.url });
  const before = await connectionsMade();
  const call = tryOnce(app);
  await new Promise((written) => process.nextTick(() => process.nextTick(written)));
  block(3600);
  expect(await call).toBe('ran');
  expect(await connectionsMade()).toBe(before);
});

test('fake timers hang no call, and leave the connection working', async () => {
  const app = await appAt({ url: server.url });
  onCleanup(() => jest.useRealTimers());
  jest.useFakeTimers();
  expect(await app.withLock('key', () => 'ran')).toBe('ran');
  await hangUp(server);
  const call = app.withLock('key', () => 'ran');
  jest.useRealTimers();
  expect(await call).toBe('ran');
  expect(await tryOnce(app)).toBe('ran');
});

test('an application starts under fake timers that leave ioredis its nextTick', async () => {
  onCleanup(() => jest.useRealTimers());
  jest.useFakeTimers({ doNotFake: ['nextTick'] });
  const app = await appAt({ url: server.url });
  expect(await app.withLock('key', () => 'ran')).toBe('ran');
  await app.runtime.close();
});

test('a look-up that hangs outlasts neither connectTimeout nor close(), and its end is the end of the outage', async () => {
  const { lookup } = dns;
  const hanging: (() => void)[] = [];
  const url = `redis://localhost:${server.port}`;
  const [closing, staying] = [await appAt({ url }), await appAt({ url })];
  const spy = jest.spyOn(dns, 'lookup').mockImplementation(((...args: Parameters<typeof lookup>) => {
    if (args[0] === host) lookup(...args);
    else hanging.push(() => lookup(...args));
  }) as never);
  onCleanup(() => spy.mockRestore());

  await hangUp(server);
  await until(() => hanging.length === 4);
  const startedAt = moment();
  await closing.runtime.close();
  const clusters = DRIVERS.map(({ Cluster }) => ({
    client: owned(new Cluster([url], { lazyConnect: true, dnsLookup: dns.lookup })),
  }));
  const starts = [{ url }, ...clusters].map((address) => appAt(address, { connectTimeout: 300 }));
  await Promise.all(starts.map((start) => expect(start).rejects.toThrow(/localhost.*raise connectTimeout/)));
  expect(moment() - startedAt).toBeLessThan(10_000);

  spy.mockRestore();
  for (const answer of hanging) answer();
  expect(await staying.withLock('key', () => 'ran')).toBe('ran');
});
