import { randomUUID } from 'node:crypto';
import { beforeAll, describe, expect, test } from '@jest/globals';
import { onCleanup } from '../../../support/cleanup.js';
import { Proxy } from '../../../support/proxy.js';
import { RedisServer } from '../../../support/redis-server.js';
import { gate, sleep, until } from '../../../support/time.js';
import { appAt } from '../connection/support.js';
import { scriptsDuring } from './support.js';

const keep = '10 min';

let server: RedisServer;
beforeAll(async () => void (server = await RedisServer.start()));

async function stage(url = server.url) {
  const namespace = randomUUID();
  const [app, other] = [await appAt({ url }, { namespace }), await appAt({ url: server.url }, { namespace })];
  return { app, other, lock: `${namespace}:lock:key`, stored: () => server.admin.keys(`*${namespace}:lock:*`) };
}

test('a first call of once runs two scripts, and a replay one', async () => {
  const { app, lock } = await stage();
  const scriptsOfCall = async () =>
    (await scriptsDuring(server, lock, () => app.once('key', () => 1, { keep }))).length;
  expect([await scriptsOfCall(), await scriptsOfCall()]).toEqual([2, 1]);
});

describe('forget during a run', () => {
  test("outlasts many of the run's ttls, and leaves nothing behind", async () => {
    const { app, other, lock, stored } = await stage();
    const finish = gate();
    const run = app.once('key', () => finish.opened.then(() => 'old price'), { keep, ttl: 1000 });
    await until(() => server.admin.exists(lock));
    await other.forget('key');
    await sleep(2200);
    finish.open();
    expect(await run).toBe('old price');
    expect(await stored()).toEqual([]);
    expect(await other.once('key', () => 'new price', { keep })).toBe('new price');
  });

  test("goes with a holder that dies, and doesn't make its lock last longer however often it comes", async () => {
    const { app, other, lock, stored } = await stage();
    await app.grant('key', 700);
    const expiry = await server.admin.pexpiretime(lock);
    for (let count = 0; count < 50; count++) await other.forget('key');
    expect((await server.admin.pexpiretime(lock)) - expiry).toBeLessThan(20);
    expect(await stored()).toEqual([lock]);
    await until(async () => (await stored()).length === 0);
  });

  test('works on a full server', async () => {
    const { app, other } = await stage();
    const [results, { ticket }] = [app.backend.results!, await app.grant('key')];
    onCleanup(() => server.admin.config('SET', 'maxmemory', '0'));
    await server.admin.config('SET', 'maxmemory', '1');
    await other.forget('key');
    expect(await results.store(ticket, 'old', 60_000, false)).toBe('forgotten');
    await results.read(ticket);
    expect(await results.store(ticket, 'new', 60_000, true)).toBe('stored');
  });

  test("leaves a lease, readers and another client's lock as they are", async () => {
    const { app, lock } = await stage();
    await app.lease('key1', { ttl: keep });
    await app.acquire('key2', { shared: true });
    await server.admin.set(`${lock}3`, 'theirs');
    const values = () => server.admin.mget(`${lock}1`, `${lock}2`, `${lock}3`);
    const before = await values();
    for (const key of ['key1', 'key2', 'key3']) await app.forget(key);
    expect(await values()).toEqual(before);
  });
});

test('if the answer to storing and releasing is lost, the call succeeds, and the next holder keeps the key', async () => {
  const proxy = await Proxy.start(server.port);
  const { app, other } = await stage(proxy.url);
  const [entered, finish] = [gate(), gate()];
  const run = app.once('key', () => (entered.open(), finish.opened.then(() => 'paid')), { keep });
  await entered.opened;
  const { granted } = await other.queue('key', 0);
  proxy.hold('replies');
  finish.open();
  const next = await granted;
  proxy.reset();
  proxy.heal();
  expect(await run).toBe('paid');
  expect(await other.tokensOf('key')).toEqual([next.fencingToken]);
});
