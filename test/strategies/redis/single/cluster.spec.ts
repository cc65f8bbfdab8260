import { randomUUID } from 'node:crypto';
import { beforeAll, describe, expect, test } from '@jest/globals';
import slotOf from 'cluster-key-slot';
import { Cluster, type ClusterOptions } from 'ioredis';
import { redis } from 'nestjs-distributed/redis';
import { startApp } from '../../../support/app.js';
import { Child } from '../../../support/child.js';
import { DRIVERS, owned } from '../../../support/ioredis.js';
import { Proxy } from '../../../support/proxy.js';
import { RedisCluster } from '../../../support/redis-cluster.js';
import { untilReplicated } from '../../../support/redis-replicas.js';
import type { RedisServer } from '../../../support/redis-server.js';
import { startSale } from '../../../support/sale.js';
import { sleep, until } from '../../../support/time.js';
import { describeContract } from './support.js';

const KEYS = Array.from({ length: 30 }, (_, index) => `{same}:${index}`);

const clientOf = ({ seeds }: Pick<RedisCluster, 'seeds'>, options: ClusterOptions = {}, Driver = Cluster) =>
  owned(new Driver(seeds, { lazyConnect: true, ...options }));

/** Two applications. No renewal falls within a test, so none can hide a missed failover. */
async function twoApps(client: Cluster, options = {}) {
  const namespace = randomUUID();
  const start = () =>
    startApp({ strategy: redis({ client, ...options }), namespace, lock: { ttl: '10m', wait: '40s' } });
  const [{ locks: a }, { locks: b }] = [await start(), await start()];
  const queue = async (key: string, lockOptions = {}) => {
    const { waiting } = await b.inspect(key);
    const granted = b.acquire(key, lockOptions);
    granted.catch(() => {});
    await until(async () => (await b.inspect(key)).waiting > waiting);
    return { granted };
  };
  return { a, b, queue, namespace, stored: (key: string) => `${namespace}:lock:${key}` };
}

const countOf = async (node: RedisServer, pattern: string) => (await node.admin.keys(pattern)).length;

describe('on three shards', () => {
  let cluster: RedisCluster;
  beforeAll(async () => void (cluster = await RedisCluster.start({ nodeTimeout: 30_000 })));

  describeContract(() => new Cluster(cluster.seeds, { lazyConnect: true }));

  test('keys spread over the shards, braces or not, and one call takes them all or none', async () => {
    const { a, b, namespace } = await twoApps(clientOf(cluster));
    const counts = () => Promise.all(cluster.nodes.map((node) => countOf(node, `${namespace}:lock:*`)));
    const all = await a.acquire(KEYS);
    expect(await counts()).not.toContain(0);
    await all.release();

    await a.acquire('{same}:9');
    expect(await b.tryAcquire(KEYS)).toBeNull();
    await until(async () => (await counts()).reduce((sum, count) => sum + count) === 1);
  });

  test('a hash tag in the prefix keeps all locks on one shard', async () => {
    const { a, queue } = await twoApps(clientOf(cluster), { prefix: '{tagged}:' });
    const all = await a.acquire(KEYS);
    expect(await countOf(await cluster.masterOf('tagged'), '{tagged}:*')).toBe(KEYS.length);
    const { granted } = await queue(KEYS[0]!);
    await all.release();
    expect((await granted).held).toBe(true);
  });

  test.each(DRIVERS)(
    'a client of ioredis $version with keyPrefix and stringNumbers works, and stays untouched',
    async (driver) => {
      const client = clientOf(cluster, { redisOptions: { keyPrefix: 'app:', stringNumbers: true } }, driver.Cluster);
      const { a, queue, namespace } = await twoApps(client);
      const all = await a.acquire(KEYS);
      for (const node of cluster.nodes) expect(await countOf(node, `app:${namespace}:lock:*`)).toBeGreaterThan(0);
      const { granted } = await queue(KEYS[0]!);
      await all.release();
      expect((await granted).fencingToken).toBeGreaterThan(all.fencingToken);
      expect(client.status).toBe('wait');
    },
  );

  test('a node that is given as a plain URL fails start-up, and says so', async () => {
    for (const { url } of cluster.nodes) {
      await expect(startApp({ strategy: redis({ url }) })).rejects.toThrow(/pass an ioredis Cluster as client/);
    }
  });

  test.each(['app', 'app-on-ioredis5'])('%s exits by itself after closing', async (fixture) => {
    const child = await Child.start(fixture, { strategy: cluster.spec() });
    await child.call('enter', 'key');
    await child.call('close');
    expect(await child.exited).toBe(0);
  });

  test("a sale stays exact, with no call refused, while its key's hash slot moves from shard to shard", async () => {
    const namespace = randomUUID();
    const sale = await startSale(cluster.spec(), { options: { namespace, lock: { wait: '40s' } } });
    for (const sold of [20, 80, 140]) {
      await sale.untilSold(sold);
      await cluster.moveSlot(`${namespace}:lock:stock:sku`, () => sleep(30));
    }
    expect(sale.sold().length).toBeLessThan(300);
    await sale.expectExact();
    expect(sale.refusals()).toEqual([]);
  });

  test('a lock, its queue and its tokens move with their hash slot, also to a shard whose clock is behind', async () => {
    const { a, b, queue, namespace, stored } = await twoApps(clientOf(cluster));
    await a.withLock('key', () => {});
    const node = await cluster.masterOf(stored('key'));
    const counters = await node.admin.keys(`${namespace}:*:token`);
    const anHourAhead = (Date.now() + 3_600_000) * 1000;
    await node.admin.set(
      counters.find((name) => slotOf(name) === slotOf(stored('key')))!,
      anHourAhead,
    );
    const held = await a.acquire('key');
    const [first, second] = [await queue('key'), await queue('key')];

    await cluster.moveSlot(stored('key'));
    expect(await b.tryAcquire('key')).toBeNull();
    await held.release();
    await (await first.granted).release();
    const tokens = [held, await first.granted, await second.granted].map((lock) => lock.fencingToken - anHourAhead);
    expect(tokens[0]).toBeGreaterThan(0);
    expect(tokens).toEqual([...new Set(tokens)].toSorted((x, y) => x - y));
  });

  test('a release that meets a moving hash slot is not stopped half-way', async () => {
    const { a, queue, stored } = await twoApps(clientOf(cluster));
    // A shared lock with a waiter is the one case in which all of a lock's keys exist.
    const reader = await a.acquire('key', { shared: true });
    const { granted } = await queue('key', { wait: '15s' });
    await cluster.moveSlot(stored('key'), undefined, () => reader.release());
    expect((await granted).held).toBe(true);
  });

  test('the Cluster is found again through its start-up node when all other addresses have changed', async () => {
    const proxiesOf = () => Promise.all(cluster.ports.map((port) => Proxy.start(port)));
    const [before, after, seed] = [await proxiesOf(), await proxiesOf(), await Proxy.start(cluster.ports[0]!)];
    let proxies = before;
    const natMap = (address: string) => ({
      host: '127.0.0.1',
      port: proxies[cluster.ports.indexOf(Number(address.split(':')[1]))]!.port,
    });
    const { a } = await twoApps(
      clientOf({ seeds: [{ host: '127.0.0.1', port: seed.port }] }, { natMap, slotsRefreshTimeout: 300 }),
    );
    const held = await a.acquire('held');
    proxies = after;
    for (const proxy of before) proxy.drop();
    for (const proxy of before) proxy.reset();
    expect(await a.withLock(KEYS, () => held.held)).toBe(true);
  });
});

describe('with a replica for each shard', () => {
  let cluster: RedisCluster;
  beforeAll(async () => void (cluster = await RedisCluster.start({ replicas: 1 })));

  test.each(DRIVERS)('on ioredis $version, a lock and its waiter survive the death of their master', async (driver) => {
    await cluster.boot();
    const { a, queue, stored } = await twoApps(clientOf(cluster, {}, driver.Cluster));
    const held = await a.acquire('key');
    const { granted } = await queue('key');
    const master = await cluster.masterOf(stored('key'));
    await untilReplicated(master, 1, stored('key'));
    await master.kill();

    expect(await a.inspect('key').catch((error) => error.code)).toBe('BACKEND_UNAVAILABLE');
    expect(await until(() => a.inspect('key'))).toMatchObject({
      holders: [{ fencingToken: held.fencingToken }],
      waiting: 1,
    });
    expect(held.held).toBe(true);
    await held.release();
    expect((await granted).fencingToken).toBeGreaterThan(held.fencingToken);
  });

  test('a holder puts back a lock that the new master lacks, though no connection broke', async () => {
    await cluster.boot();
    const { a, stored } = await twoApps(clientOf(cluster));
    await until(async () => {
      const channels = await Promise.all(cluster.nodes.map((node) => node.admin.pubsub('CHANNELS', 'nestjs-*')));
      return channels.every((names) => names.length === 3);
    });
    const held = await a.acquire('key');
    await (await cluster.masterOf(stored('key'))).admin.del(stored('key'));
    const promoted = await cluster.failover(stored('key'));
    expect(await until(() => promoted.admin.get(stored('key')))).toContain(`${held.fencingToken}`);
    expect(held.held).toBe(true);
  });

  test('minReplicas refuses the keys of a shard that has lost its replica, and no others', async () => {
    await cluster.boot();
    const { a, queue, stored } = await twoApps(clientOf(cluster), { minReplicas: 1 });
    const keys = Array.from({ length: 40 }, (_, index) => `key:${index}`);
    const masters = await Promise.all(keys.map((key) => cluster.masterOf(stored(key))));
    const other = keys[masters.findIndex((master) => master !== masters[0])]!;
    await (await cluster.replicasOf(masters[0]!))[0]!.kill();

    await expect(a.acquire(keys[0]!, { wait: 0 })).rejects.toMatchObject({ code: 'BACKEND_UNAVAILABLE' });
    const held = await a.acquire(other);
    const { granted } = await queue(other);
    await held.release();
    expect((await granted).held).toBe(true);
  });
});
