import { beforeAll, describe, expect, test } from '@jest/globals';
import type { DistributedOptions } from 'nestjs-distributed';
import { RedisServer } from '../../../support/redis-server.js';
import { moment, until } from '../../../support/time.js';
import { expectHarmlessExodus, expectListAmong } from './crowds.js';
import { scriptsDuring, stageOn, untilWaiting } from './support.js';

let server: RedisServer;
beforeAll(async () => void (server = await RedisServer.start()));

const stage = (defaults?: DistributedOptions) => stageOn(server, defaults);

describe('fifty waiters of one process', () => {
  async function queueOfFifty(ttl: number) {
    const { app, child, name } = stage({ lock: { ttl, wait: '40s' } });
    const [locks, doomed] = [await app(), await child()];
    const lock = await locks.acquire('key', { ttl: '10 min' });
    const calls = Promise.all(Array.from({ length: 50 }, () => doomed.call('enter', 'key')));
    calls.catch(() => {});
    await untilWaiting(locks, 50);
    const next = locks.acquire('key', { ttl: '10 min' });
    await untilWaiting(locks, 51);
    return { locks, name, doomed, lock, next, calls };
  }

  test('that was killed are not counted, and delay nobody', async () => {
    const { locks, doomed, lock, next } = await queueOfFifty(600_000);
    await doomed.kill();
    await untilWaiting(locks, 1);
    await lock.release();
    expect((await next).held).toBe(true);
  });

  test('that was killed leave the queue after their ttl, while the key is still held', async () => {
    const { name, doomed, lock, next } = await queueOfFifty(1500);
    await doomed.kill();
    await until(async () => (await server.admin.zcard(`{${name}}:queue`)) === 1);
    expect(await server.admin.zcard(`{${name}}:seen`)).toBe(1);
    await lock.release();
    expect((await next).held).toBe(true);
  });

  test('that is frozen cost one ttl between them, and are served once it wakes', async () => {
    const { doomed, lock, next, calls } = await queueOfFifty(2000);
    doomed.freeze();
    await lock.release();
    const releasedAt = moment();
    const granted = await next;
    expect(moment() - releasedAt).toBeLessThan(2 * 2000);
    doomed.thaw();
    await granted.release();
    expect(await calls).toHaveLength(50);
  });
});

describe('20,000 dead waiters', () => {
  async function stageWithDead() {
    const { app, name } = stage();
    const [locks, rival] = [await app(), await app()];
    const lock = await locks.acquire('key');
    const entries = Array.from({ length: 20_000 }, (_, id) => [id + 1, `exclusive 1 30000 ${id}:gone${id % 7}/1/host`]);
    await server.admin.call('ZADD', [`{${name}}:queue`, ...entries.flat()]);
    return { locks, rival, lock, name };
  }

  function expectFewAndShort(scripts: string[][][]) {
    const removed = scripts
      .map((calls) => calls.filter(([command]) => command === 'ZREM').flatMap((call) => call.slice(2)).length)
      .filter((count) => count > 0);
    expect(removed.reduce((sum, count) => sum + count)).toBeGreaterThanOrEqual(20_000);
    expect(removed.length).toBeLessThanOrEqual(8);
    expect(Math.max(...removed)).toBeLessThan(4100);
    expect(Math.max(...scripts.map((calls) => calls.length))).toBeLessThan(150);
  }

  test('ahead of a live one are cleared by a few scripts, none of which removes over 4,100', async () => {
    const { locks, rival, lock, name } = await stageWithDead();
    const next = rival.acquire('key');
    await untilWaiting(locks, 1);
    expectFewAndShort(await scriptsDuring(server, name, () => Promise.all([lock.release(), next])));
  });

  test('are cleared in the same way while the key is held', async () => {
    const { rival, name } = await stageWithDead();
    await server.admin.zadd(`{${name}}:seen`, 1, 'gone0/1/host');
    const scripts = await scriptsDuring(server, name, () => {
      rival.acquire('key').catch(() => {});
      return until(async () => (await server.admin.zcard(`{${name}}:queue`)) === 1);
    });
    expectFewAndShort(scripts);
  });

  test('with nobody behind them are cleared by one script of a few commands, which grants the key', async () => {
    const { rival, name } = await stageWithDead();
    await server.admin.del(name);
    const scripts = await scriptsDuring(server, name, () => rival.acquire('key', { wait: 0 }));
    expect(scripts).toHaveLength(1);
    expect(scripts.flat(2).length).toBeLessThan(100);
  });
});

test("a waiter with a short ttl does not shorten how long its process's other places are kept", async () => {
  const { app, behindProxy, name } = stage({ lock: { ttl: '10 min', wait: '20s' } });
  const [{ proxy, locks }, rival] = [await behindProxy(), await app()];
  const lock = await rival.acquire('key');
  const patient = locks.acquire('key');
  const hasty = locks.acquire('key', { ttl: 500 });
  await untilWaiting(rival, 2);
  const later = rival.acquire('key');
  await untilWaiting(rival, 3);
  proxy.hold();
  const pausedAt = moment();
  await until(() => moment() > pausedAt + 600);
  await lock.release();
  expect(await server.admin.zcard(`{${name}}:queue`)).toBe(2);
  proxy.heal();
  for (const turn of [patient, hasty, later]) await (await turn).release();
});

describe('when the listening connection is dropped without a word', () => {
  async function stageWithLostWakeUps(count: number, shared: boolean) {
    const { app, behindProxy, name } = stage({ lock: { ttl: '10 min', wait: '6s' } });
    const [{ proxy, locks }, rival] = [await behindProxy(), await app()];
    const lock = await rival.acquire('key');
    const waiters = Array.from({ length: count }, () => locks.acquire('key', { shared }));
    await untilWaiting(rival, count);
    expect(proxy.dropListeners()).toBe(1);
    proxy.delay = 20;
    return scriptsDuring(server, name, () => Promise.all([lock.release(), ...waiters]));
  }

  test('a waiter finds its grant at its next recheck', async () => {
    // The release, a recheck that was on its way, and the one that finds the grant.
    expect((await stageWithLostWakeUps(1, false)).length).toBeLessThanOrEqual(3);
  });

  test('200 readers find theirs in a few rechecks, not one after another', async () => {
    expect((await stageWithLostWakeUps(200, true)).length).toBeLessThan(50);
  });
});

test('5,000 waiters that give up together cost no other key its lock or its turn', () =>
  expectHarmlessExodus(server, 5000));

test('list pages through 50,000 other keys and 3,000 locks, and every holder keeps its lock', async () => {
  await expectListAmong(await RedisServer.start('--enable-debug-command', 'local'), 50_000, 3000);
});
