import { describe, expect, test } from '@jest/globals';
import { redis } from 'nestjs-distributed/redis';
import { startApp } from '../../../support/app.js';
import { Proxy } from '../../../support/proxy.js';
import { QUICK_SYNC, startReplica, untilReplicated } from '../../../support/redis-replicas.js';
import { RedisServer } from '../../../support/redis-server.js';
import { moment, until } from '../../../support/time.js';
import { appAt } from '../connection/support.js';

const UNAVAILABLE = { code: 'BACKEND_UNAVAILABLE' };

/** A master and a replica, with a proxy in the way of replication. */
async function pair() {
  const master = await RedisServer.start(...QUICK_SYNC);
  const replication = await Proxy.start(master.port);
  const replica = await startReplica(replication.port);
  await untilReplicated(master, 1);
  return { master, replica, replication };
}

const appOn = ({ url }: { url: string }, minReplicas: number | string = 0, options = {}) =>
  startApp({ strategy: redis({ url, minReplicas }), snowflake: false, lock: { ttl: '10m' }, ...options });

test('a result counts as stored only once a replica has it, and is still replayed while none confirms', async () => {
  const { master, replica, replication } = await pair();
  const app = await appAt({ url: master.url, minReplicas: 1 }, { namespace: undefined });
  await app.once('before', () => 'done', { keep: '1 min' });
  const { ticket } = await app.grant('key');
  const store = () => app.backend.results!.store(ticket, 'result', 60_000, true);
  replication.hold();
  await expect(store()).rejects.toMatchObject(UNAVAILABLE);
  await expect(store()).rejects.toMatchObject(UNAVAILABLE);
  expect(await app.once('before', () => 'again', { keep: '1 min', wait: '2s' })).toBe('done');
  replication.heal();
  expect(await store()).toBe('stored');
  expect(await replica.admin.exists('{lock:key}:result')).toBe(1);
});

describe('when a replica that was cut off is promoted', () => {
  test('a lock without minReplicas has two holders', async () => {
    const { master, replica, replication } = await pair();
    const { locks } = await appOn(master);
    replication.drop();
    const first = await locks.acquire('key');
    await master.kill();
    await replica.admin.replicaof('NO', 'ONE');

    const second = await (await appOn(replica)).locks.acquire('key', { wait: 0 });
    expect([first.held, second.held]).toEqual([true, true]);
    expect(second.fencingToken).toBeGreaterThan(first.fencingToken);
  });

  test('minReplicas has refused what the replica missed, and the replica has all that was granted', async () => {
    const { master, replica, replication } = await pair();
    const { locks } = await appOn(master, ' 1 ');
    await locks.acquire('before');
    replication.drop();
    await expect(locks.acquire('key', { wait: 0 })).rejects.toMatchObject(UNAVAILABLE);
    await expect(locks.acquire('key', { wait: '2s' })).rejects.toThrow(/minReplicas is 1, but 0 confirmed/);
    await master.kill();
    await replica.admin.replicaof('NO', 'ONE');

    const rival = await appOn(replica);
    expect(await rival.locks.tryAcquire('before')).toBeNull();
    expect(await rival.locks.tryAcquire('key')).not.toBeNull();
  });
});

describe('with minReplicas', () => {
  test('a hand-off counts only once the replica has it', async () => {
    const { master, replica, replication } = await pair();
    const [a, b] = [await appOn(master, 1), await appOn(master, 1)];
    const held = await a.locks.acquire('key');
    const refused = b.locks.acquire('key', { wait: '3s' });
    refused.catch(() => {});
    await until(async () => (await a.locks.inspect('key')).waiting === 1);
    const granted = b.locks.withLock('key', async (lock) => [lock.fencingToken, await replica.admin.get('lock:key')], {
      wait: '40s',
    });
    await until(async () => (await a.locks.inspect('key')).waiting === 2);

    replication.hold();
    await held.release();
    await expect(refused).rejects.toMatchObject(UNAVAILABLE);
    replication.heal();
    const [token, stored] = await granted;
    expect(stored).toContain(` ${token} `);
  });

  test('a renewal that the replica misses does not count, so the holder is told before its copy runs out', async () => {
    const { master, replica, replication } = await pair();
    const lock = await (await appOn(master, 1)).locks.acquire('key', { ttl: '2s' });
    replication.drop();
    await replica.admin.replicaof('NO', 'ONE');
    await (await appOn(replica)).locks.acquire('key');
    expect(lock.held).toBe(false);
  });

  test('a holder hears that its lock is gone even if no replica answers', async () => {
    const { master, replica } = await pair();
    const lock = await (await appOn(master, 1)).locks.acquire('key');
    await replica.kill();
    await master.admin.del('lock:key');
    await master.admin.client('KILL', 'TYPE', 'NORMAL');
    await until(() => lock.signal.aborted);
    expect(() => lock.assertHeld()).toThrow(/The server no longer has it/);
  });

  test("a worker's reservation needs the replica too", async () => {
    const { master, replica, replication } = await pair();
    const context = { namespace: undefined, ttl: 30_000, signal: new AbortController().signal, logger: console };
    const backend = await redis({ url: master.url, minReplicas: 1 }).connect(context);
    try {
      await backend.updateSlot(0, () => 'first');
      expect(await replica.admin.hget('{snowflake}:workers', '0')).toBe('first');
      // The read is confirmed, and the write after it isn't.
      await expect(backend.updateSlot(0, () => (replication.drop(), 'second'))).rejects.toMatchObject(UNAVAILABLE);
    } finally {
      await backend.close();
    }
  });

  test('slow confirmations of many grants do not cost other locks their renewals', async () => {
    const { master, replication } = await pair();
    const { locks } = await appOn(master, 1, { lock: { ttl: '3s', wait: '30s' } });
    replication.delay = 75;
    const held = await Promise.all(Array.from({ length: 200 }, (_, index) => locks.acquire(`held:${index}`)));
    // With a WAIT of its own for each, 50 callers would keep a renewal waiting for 7 s.
    const end = moment() + 3500;
    const caller = async (_: unknown, index: number) => {
      while (moment() < end) await locks.withLock(`busy:${index}`, () => {});
    };
    await Promise.all(Array.from({ length: 50 }, caller));
    expect(held.filter((lock) => !lock.held)).toEqual([]);
  });

  test('too few replicas fail start-up', async () => {
    const { master } = await pair();
    await expect(appOn(master, 2, { connectTimeout: '2.5s' })).rejects.toThrow(
      /minReplicas is 2, but 1 confirmed the write\. Check the replicas/,
    );
  });
});

test('a replica that is given as the master fails start-up, and says so', async () => {
  const { replica } = await pair();
  await expect(appOn(replica, 0, { connectTimeout: '1.5s' })).rejects.toThrow(/READONLY.*This is a replica/);
});

test('an address that moves to the promoted replica is followed, though the old master keeps its connections', async () => {
  const { master, replica } = await pair();
  const address = await Proxy.start(master.port);
  const { locks } = await appOn(address);
  const lock = await locks.acquire('held');
  await untilReplicated(master, 1);
  await replica.admin.replicaof('NO', 'ONE');
  await master.admin.replicaof('127.0.0.1', replica.port);
  address.targetPort = replica.port;

  expect(await locks.withLock('key', () => replica.admin.exists('lock:key'))).toBe(1);
  expect(lock.held).toBe(true);
});
