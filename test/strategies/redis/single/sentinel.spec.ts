import { randomUUID } from 'node:crypto';
import { beforeAll, describe, expect, test } from '@jest/globals';
import { Redis } from 'ioredis';
import { redis } from 'nestjs-distributed/redis';
import { startApp } from '../../../support/app.js';
import { Child } from '../../../support/child.js';
import { DRIVERS, owned } from '../../../support/ioredis.js';
import { freePort } from '../../../support/ports.js';
import { Proxy } from '../../../support/proxy.js';
import { untilReplicated } from '../../../support/redis-replicas.js';
import { RedisSentinels } from '../../../support/redis-sentinel.js';
import { startSale } from '../../../support/sale.js';
import { until } from '../../../support/time.js';
import { describeContract } from './support.js';

// No renewal falls within a test, so only a reconnection can bring a holder news.
const lock = { ttl: '10m', wait: '40s' };

describe('while the master stays', () => {
  let group: RedisSentinels;
  beforeAll(async () => void (group = await RedisSentinels.start({ sentinels: 3, downAfter: 30_000 })));

  describe('with a replica confirming', () => {
    describeContract(() => new Redis({ ...group.options, lazyConnect: true }), { minReplicas: 1 });
  });

  test('a dead Sentinel is passed over', async () => {
    const sentinels = [{ host: '127.0.0.1', port: await freePort() }, ...group.options.sentinels];
    const { locks } = await startApp({ strategy: redis({ ...group.options, sentinels }) });
    expect(await locks.withLock('key', () => group.servers[0]!.admin.exists('lock:key'))).toBe(1);
  });

  test('a name that the Sentinels do not know fails start-up, and says so', async () => {
    const strategy = redis({ ...group.options, name: 'misspelt' });
    await expect(startApp({ strategy, connectTimeout: 1500 })).rejects.toThrow(/Sentinels of misspelt.*Check name/);
  });

  test('a Sentinel that is given as a server fails start-up, and says so', async () => {
    const strategy = redis(group.options.sentinels[0]!);
    await expect(startApp({ strategy })).rejects.toThrow(/If this is a Sentinel, pass it in sentinels/);
  });

  test.each(['app', 'app-on-ioredis5'])('%s exits by itself after closing', async (fixture) => {
    const child = await Child.start(fixture, { strategy: group.spec() });
    await child.call('enter', 'key');
    await child.call('close');
    expect(await child.exited).toBe(0);
  });
});

test('a sale with minReplicas stays exact while the master is killed', async () => {
  const group = await RedisSentinels.start({ replicas: 2 });
  const options = { namespace: randomUUID(), lock: { ttl: '20s', wait: '40s' } };
  const sale = await startSale(group.spec({ minReplicas: 1 }), { options });
  await sale.untilSold(50);
  await group.servers[0]!.kill();
  expect(sale.sold().length).toBeLessThan(300);
  await sale.expectExact();
});

describe.each(DRIVERS)('a failover on ioredis $version', ({ Redis }) => {
  test('keeps a lock and its waiter, and puts back a lock that has vanished', async () => {
    const group = await RedisSentinels.start();
    const [master, replica] = group.servers;
    // Slow answers keep ioredis busy asking for the master when the failover is announced.
    const proxy = await Proxy.start(group.sentinels[0]!.port);
    const client = owned(
      new Redis({ ...group.options, sentinels: [{ host: '127.0.0.1', port: proxy.port }], lazyConnect: true }),
    );
    const [a, b] = [
      await startApp({ strategy: redis({ client, grace: 1000 }), lock }),
      await startApp({ strategy: redis({ client, grace: 1000 }), lock }),
    ];
    const [kept, vanished] = [await a.locks.acquire('kept'), await a.locks.acquire('vanished')];
    const waiter = b.locks.acquire('kept');
    await until(async () => (await b.locks.inspect('kept')).waiting === 1);
    await master!.admin.del('lock:vanished');
    await untilReplicated(master!, 1);

    proxy.delay = 150;
    await master!.kill();
    await until(() => replica!.admin.exists('lock:vanished'));
    expect([kept.held, vanished.held]).toEqual([true, true]);
    await until(
      async () => ((await replica!.admin.pubsub('CHANNELS', 'nestjs-distributed:*')) as string[]).length === 3,
    );
    await kept.release();
    expect((await waiter).fencingToken).toBeGreaterThan(kept.fencingToken);
  });

  test('is followed although the old master lives and would go on granting', async () => {
    const group = await RedisSentinels.start({ downAfter: 30_000 });
    const client = owned(new Redis({ ...group.options, lazyConnect: true }));
    const { locks } = await startApp({ strategy: redis({ client, grace: 200 }), lock });
    const [old, promoted] = group.servers;
    // Keeps the Sentinel from ending our connections, as when it can't reach the old master.
    await old!.admin.acl('SETUSER', 'default', '-replicaof', '-slaveof');
    expect(await group.failover()).toBe(promoted);
    await until(() => locks.withLock(randomUUID(), ({ keys }) => promoted!.admin.exists(`lock:${keys[0]}`)));
    expect(await old!.admin.info('replication')).toContain('role:master');
  });
});
