import { randomUUID } from 'node:crypto';
import { beforeAll, describe, expect, test } from '@jest/globals';
import { Redis } from 'ioredis';
import type { Strategy } from 'nestjs-distributed';
import { redis, redlock } from 'nestjs-distributed/redis';
import { startApp } from '../support/app.js';
import { Child } from '../support/child.js';
import { RedisServer } from '../support/redis-server.js';
import { sleep, until } from '../support/time.js';
import { addOne, countIn, newCounter } from './counter.js';

let url: string;
let nodes: string[];
let old: Child;

beforeAll(async () => {
  const servers = await Promise.all([1, 2, 3, 4].map(() => RedisServer.start()));
  [url, ...nodes] = servers.map((server) => server.url) as [string, ...string[]];
  old = await Child.start('other-lock-library');
});

/** The namespace shows that `prefix` replaces it. */
const locksOn = async (strategy: Strategy) => (await startApp({ strategy, namespace: 'shop', snowflake: false })).locks;
const newKey = () => `stock:${randomUUID()}`;

describe.each([
  { library: 'redlock', servers: 'one server', strategy: () => redis({ url, prefix: '' }) },
  { library: 'redlock', servers: 'three servers', strategy: () => redlock({ nodes, prefix: '' }) },
  { library: 'Mutex', servers: 'one server', strategy: () => redis({ url, prefix: 'mutex:' }) },
  { library: 'RedlockMutex', servers: 'three servers', strategy: () => redlock({ nodes, prefix: 'mutex:' }) },
])('beside $library on $servers', ({ library, servers, strategy }) => {
  beforeAll(() => old.call('use', library, servers === 'one server' ? [url] : nodes));

  test('a new instance waits for an old holder, and then keeps the old instance out', async () => {
    const [locks, key] = [await locksOn(strategy()), newKey()];
    await old.call('take', key);
    await expect(locks.acquire(key, { wait: 100 })).rejects.toMatchObject({ code: 'LOCK_TIMEOUT' });
    const waiter = locks.acquire(key, { wait: '30s' }); // Less than the old lease, so only the release can end it.
    await old.call('release');
    const lock = await waiter;
    expect(await old.call('tryTake', key)).toBe(false);
    expect(lock.held).toBe(true);
    await lock.release();
    await old.call('take', key);
  });

  test('old and new instances count together, and lose no count', async () => {
    const [key, file] = [newKey(), newCounter()];
    const instances = [await locksOn(strategy()), await locksOn(strategy())];
    const ours = instances.map(async (locks) => {
      for (let done = 0; done < 30; done++)
        await locks.withLock(key, () => addOne(file), { wait: '50s' }).then(() => sleep(8));
    });
    await Promise.all([old.call('count', key, file, 30), ...ours]);
    expect(countIn(file)).toBe(90);
  });
});

describe('on one server', () => {
  /** Whether the old library is kept from `theirs` while we hold `ours`. */
  async function excludes(strategy: Strategy, ours: string, theirs = ours, options = {}) {
    const locks = await locksOn(strategy);
    const got = await locks.withLock(ours, () => old.call('tryTake', theirs), options);
    if (got) await old.call('release');
    return !got;
  }

  test.each(['redlock', 'Mutex'])('%s is not kept out without the prefix', async (library) => {
    await old.call('use', library, [url]);
    expect(await excludes(redis({ url }), newKey())).toBe(false);
  });

  test("a client's keyPrefix comes before the prefix, as it does for the old library", async () => {
    await old.call('use', 'Mutex', [url], 'app:');
    const client = new Redis(url, { keyPrefix: 'app:', lazyConnect: true });
    expect(await excludes(redis({ client, prefix: 'mutex:' }), newKey())).toBe(true);
    expect(await excludes(redis({ url, keyPrefix: 'app:', prefix: 'mutex:' }), newKey())).toBe(true);
  });

  test('braces and % name the same lock in the prefix, and another one in the key', async () => {
    await old.call('use', 'redlock', [url]);
    expect(await excludes(redis({ url, prefix: '{locks}' }), 'a', '{locks}a')).toBe(true);
    for (const key of ['{locks}a', '5%']) expect(await excludes(redis({ url, prefix: '' }), key)).toBe(false);
  });

  test.each([{ shared: true }, { limit: 3 }])(
    'a lock with %j keeps the old library out, and waits for it',
    async (options) => {
      await old.call('use', 'redlock', [url]);
      const [strategy, key] = [redis({ url, prefix: '' }), newKey()];
      expect(await excludes(strategy, key, key, options)).toBe(true);
      await old.call('take', key);
      expect(await (await locksOn(strategy)).tryAcquire(key, options)).toBeNull();
    },
  );

  test("redis-semaphore's Semaphore counts its holders apart from a lock with a limit", async () => {
    await old.call('use', 'Semaphore', [url]);
    const [locks, key] = [await locksOn(redis({ url, prefix: 'mutex:' })), newKey()];
    for (const _ of [1, 2]) await locks.acquire(key, { limit: 2 });
    expect(await old.call('tryTake', key)).toBe(true);
    await old.call('release');
  });

  test('a release goes straight to a new waiter, past an old instance that keeps asking', async () => {
    await old.call('use', 'redlock', [url]);
    const strategy = redis({ url, prefix: '' });
    const [first, second, key] = [await locksOn(strategy), await locksOn(strategy), newKey()];
    const holder = await first.acquire(key);
    const order: string[] = [];
    const theirs = old.call('take', key).then(() => order.push('old'));
    const ours = second.withLock(key, () => order.push('new'));
    await until(async () => (await first.inspect(key)).waiting === 1);
    await holder.release();
    await Promise.all([theirs, ours]);
    expect(order).toEqual(['new', 'old']);
  });
});
