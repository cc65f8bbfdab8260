import { expect, test } from '@jest/globals';
import { memory } from 'nestjs-distributed/core';
import { block, sleep, until } from '../support/time.js';
import { instance, outage } from './once/support.js';

const ttl = '15 min';

test('a lease is plain data, and extending it counts from now', async () => {
  const { locks } = await instance();
  const before = Date.now();
  const lease = await locks.lease('key', { ttl });
  expect(JSON.parse(JSON.stringify(lease))).toStrictEqual({
    key: 'key',
    fencingToken: (await locks.inspect('key')).holders[0]!.fencingToken,
    expiresAt: lease.expiresAt,
    strategy: 'default',
    secret: expect.stringMatching(/^[\w-]{22}$/),
  });
  const shorter = await locks.extendLease(lease, '1 min');
  expect(shorter).toEqual({ ...lease, expiresAt: shorter.expiresAt });
  for (const start of [lease.expiresAt - 900_000, shorter.expiresAt - 60_000])
    expect(before <= start && start <= Date.now()).toBe(true);
});

test("a taken key is refused at once, unless the call waits, and also inside that key's own lock", async () => {
  const { locks } = await instance(memory(), { lock: { wait: '1h' } });
  await expect(locks.withLock('key', () => locks.lease('key', { ttl }))).rejects.toMatchObject({
    code: 'LOCK_TIMEOUT',
  });
  const first = await locks.lease('key', { ttl });
  await expect(locks.lease('key', { ttl })).rejects.toMatchObject({ code: 'LOCK_TIMEOUT', keys: ['key'] });
  await expect(locks.lease('key', { ttl, wait: '1h', signal: AbortSignal.abort('left') })).rejects.toBe('left');
  const second = locks.lease('key', { ttl, wait: '20s' });
  await locks.endLease(first);
  expect((await second).fencingToken).toBeGreaterThan(first.fencingToken);
});

test("a lease doesn't delay a shutdown, and outlasts it", async () => {
  const server = memory();
  const { locks, close } = await instance(server, { shutdownTimeout: '1h' });
  const lease = await locks.lease('key', { ttl });
  await close();
  await expect(locks.endLease(lease)).rejects.toMatchObject({ code: 'SHUTTING_DOWN' });
  expect(await (await instance(server)).locks.endLease(lease)).toBe(true);
});

test("a lease that comes back expired, changed or from another strategy touches nobody's lock", async () => {
  const { locks } = await instance(memory(), { strategies: { other: memory() } });
  const expired = await locks.lease('key', { ttl: 10 });
  await sleep(20);
  await expect(locks.extendLease(expired, ttl)).rejects.toMatchObject({ code: 'LOCK_LOST', keys: ['key'] });
  const [lease, elsewhere] = [await locks.lease('key', { ttl }), await locks.lease('key', { ttl, strategy: 'other' })];
  const lock = await locks.acquire('locked');
  for (const wrong of [
    { ...expired, expiresAt: lease.expiresAt },
    { ...lease, fencingToken: lease.fencingToken + 1 },
    { ...lease, secret: expired.secret },
    { ...lease, secret: undefined as never },
    { ...lease, strategy: 'other' },
    { ...elsewhere, strategy: 'default' },
    { ...lease, key: 'locked', fencingToken: lock.fencingToken },
  ]) {
    await expect(locks.extendLease(wrong, 1)).rejects.toMatchObject({ code: 'LOCK_LOST' });
    expect(await locks.endLease(wrong)).toBe(false);
  }
  expect([await locks.tryAcquire('locked'), await locks.endLease(lease), await locks.endLease(elsewhere)]).toEqual([
    null,
    true,
    true,
  ]);
});

test('the server never gets the secret, and a lease may last for 400 days', async () => {
  const { locks, around } = await instance();
  let given: unknown;
  around.make = (real, _ticket, secret) => ((given = secret), real());
  const lease = await locks.lease('key', { ttl: '400d' });
  expect(given).toMatch(/^[0-9a-f]{64}$/);
  expect(await locks.endLease({ ...lease, secret: given as string })).toBe(false);
  expect(JSON.stringify([await locks.inspect('key'), await locks.list()])).not.toMatch(
    new RegExp(`${lease.secret}|${given}`),
  );
  await sleep(5);
  expect(await locks.endLease(await locks.extendLease(lease, '400 days'))).toBe(true);
});

test('a malformed lease is refused before the server is asked; numbers that a database made text are read', async () => {
  const { locks, sent } = await instance();
  const lease = await locks.lease('key', { ttl });
  sent.length = 0;
  const changes = [
    { key: 7 },
    { fencingToken: '1 OR 1' },
    { fencingToken: 1.5 },
    { expiresAt: null },
    { strategy: 'gone' },
    { secret: 7 },
  ];
  for (const wrong of [
    null,
    JSON.stringify(lease),
    {},
    ...changes.map((change) => ({ ...lease, ...change })),
  ] as any[]) {
    await expect(locks.extendLease(wrong, ttl)).rejects.toMatchObject({ code: 'OPTIONS_INVALID' });
    await expect(locks.endLease(wrong)).rejects.toMatchObject({ code: 'OPTIONS_INVALID' });
  }
  for (const wrong of [0, -1, 'soon', '401d', Infinity, undefined] as any[]) {
    await expect(locks.extendLease(lease, wrong)).rejects.toThrow("extendLease's second argument");
    await expect(locks.lease('other', { ttl: wrong })).rejects.toThrow("ttl in lease's options");
  }
  expect(sent).toEqual([]);
  expect(await locks.endLease({ ...lease, fencingToken: `${lease.fencingToken}` as any })).toBe(true);
});

test('a grant that lapses in a pause of this process is asked for again', async () => {
  const { locks, around } = await instance(memory(), { lock: { ttl: 500 } });
  around.make = async () => (delete around.make, block(500), false);
  expect(await locks.endLease(await locks.lease('key', { ttl }))).toBe(true);
});

test('when the answers are lost, the errors say so, and a lease that nobody got is ended', async () => {
  const { locks, around } = await instance();
  around.make = (real) => real().then(outage);
  await expect(locks.lease('key', { ttl })).rejects.toMatchObject({ code: 'BACKEND_UNAVAILABLE', keys: ['key'] });
  await until(async () => (await locks.inspect('key')).holders.length === 0);

  around.make = (real) => (delete around.make, real().then(outage));
  const lease = await locks.lease('key', { ttl });
  around.change = outage;
  await expect(locks.endLease(lease)).rejects.toThrow("end the lease on 'key' may or may not have taken effect");
});
