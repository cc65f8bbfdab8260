import { beforeAll, expect, test } from '@jest/globals';
import { buildRelease, copyOfPackage } from '../../chaos/builds.js';
import { application, newKey } from '../../strategies/zookeeper/support.js';
import { Child } from '../../support/child.js';
import { moment, until } from '../../support/time.js';
import { ZooKeeperServer } from '../../support/zookeeper-server.js';

let server: ZooKeeperServer;
beforeAll(async () => void (server = await ZooKeeperServer.start()));

async function stage() {
  const options = { connect: server.connect };
  const fixture = copyOfPackage(buildRelease()).fixture('app');
  const old = await Child.start(fixture, { strategy: { kind: 'zookeeper', options } });
  const app = await application(options);
  const key = newKey();
  return { ...app, old, key, oneWaits: () => until(async () => (await app.locks.inspect(key)).waiting === 1) };
}

async function releasedLocks() {
  const fixture = copyOfPackage(buildRelease()).fixture('zookeeper-leases');
  const old = await Child.start(fixture, { connect: server.connect });
  return (method: string, ...args: unknown[]) => old.call('locks', method, ...args);
}

test('a released holder keeps us out, and lets go when we revoke it', async () => {
  const { locks, old, key } = await stage();
  void old.call('hold', key, {});
  await old.event('entered');
  expect(await locks.tryAcquire(key)).toBeNull();
  expect(await locks.revoke(key)).toBe(1);
  await old.event('aborted');
  expect(await locks.tryAcquire(key)).not.toBeNull();
});

test("the release's lease has no secret, and we extend and end it", async () => {
  const [old, { locks }, key] = [await releasedLocks(), await application({ connect: server.connect }), newKey()];
  const lease = await old('lease', key, { ttl: '1min' });
  expect(await locks.tryAcquire(key)).toBeNull();
  await locks.extendLease(lease, '2min');
  await old('extendLease', lease, '3min');
  expect(await locks.endLease(lease)).toBe(true);
  expect(await locks.tryAcquire(key)).not.toBeNull();
});

test('the release sees our lease of 400 days as a lease, and we can end it after the release has extended it', async () => {
  const [old, { locks }, key] = [await releasedLocks(), await application({ connect: server.connect }), newKey()];
  const lease = await locks.lease(key, { ttl: '400d' });
  await expect(old('acquire', key, { wait: 300 })).rejects.toMatchObject({ code: 'LOCK_TIMEOUT' });
  expect(await old('inspect', key)).toMatchObject({ holders: [{ kind: 'lease', fencingToken: lease.fencingToken }] });
  await old('extendLease', lease, '1min');
  expect(await locks.endLease(lease)).toBe(true);
});

test('a lease keeps a released waiter out through its extensions, until it is ended', async () => {
  const { locks, old, key, oneWaits } = await stage();
  const lease = await locks.lease(key, { ttl: '5s' });
  const entered = old.call('enter', key, { wait: '60s' }).then(moment);
  await oneWaits();
  for (const until = moment() + 6000; moment() < until;) await locks.extendLease(lease, '5s');
  const ending = moment();
  expect(await locks.endLease(lease)).toBe(true);
  expect(await entered).toBeGreaterThan(ending);
});

test('a lease ends for a released waiter when no instance of ours is left', async () => {
  const { locks, close, old, key } = await stage();
  const start = moment();
  const lease = await locks.lease(key, { ttl: '2s' });
  await close();
  expect((await old.call('enter', key, { wait: '20s' })).token).toBeGreaterThan(lease.fencingToken);
  expect(moment() - start).toBeGreaterThan(2000);
});
