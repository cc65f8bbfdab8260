import { randomUUID } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { beforeAll, describe, expect, test } from '@jest/globals';
import { Cluster } from 'ioredis';
import { WhileLeader, type DistributedOptions, type Lock, type LockService } from 'nestjs-distributed';
import { redis, type RedisStrategyOptions } from 'nestjs-distributed/redis';
import { startApp } from '../../../support/app.js';
import { owned } from '../../../support/ioredis.js';
import { Proxy } from '../../../support/proxy.js';
import { RedisCluster } from '../../../support/redis-cluster.js';
import { RedisSentinels } from '../../../support/redis-sentinel.js';
import { RedisServer } from '../../../support/redis-server.js';
import { gate, sleep, until } from '../../../support/time.js';
import { appAt } from '../connection/support.js';
import { startShardedEndpoint, untilWaiting } from './support.js';

const GRACE = 1200;
const BUSY = { code: 'LOCK_TIMEOUT' };
const KINDS = { exclusive: {}, shared: { shared: true }, limited: { limit: 2 } };

/** Starts apps in one namespace. Their ttl is so long that no renewal and no expiry plays a part. */
function fleet(namespace = `n${randomUUID()}`) {
  const start = (address: RedisStrategyOptions, options: DistributedOptions = {}) =>
    startApp({ strategy: redis(address), namespace, snowflake: false, lock: { ttl: '10m', wait: '15s' }, ...options });
  return { namespace, start, locksAt: async (address: RedisStrategyOptions) => (await start(address)).locks };
}

/** A holder behind a proxy and a rival, on a server that was in use before, so that they don't wait at start-up. */
async function pair(server: RedisServer, options: RedisStrategyOptions = { grace: GRACE }, namespace?: string) {
  const apps = fleet(namespace);
  await server.admin.set(`${apps.namespace}:{fence}:token`, 1);
  const proxy = await Proxy.start(server.port);
  const holder = await apps.locksAt({ ...options, url: proxy.url });
  const rival = await apps.locksAt({ ...options, url: server.url });
  const record = `${apps.namespace}:{fence}:epoch`;
  const untilClosed = () => until(() => server.admin.hexists(record, 'until'));
  return { ...apps, proxy, holder, rival, record, untilClosed, name: `${apps.namespace}:lock:key` };
}

const holdEachKind = (locks: LockService) =>
  Promise.all(Object.entries(KINDS).map(([key, options]) => locks.acquire(key, options)));

/** The rival is refused each key, and the server shows the holder with its old token. */
async function expectKept(held: Lock[], rival: LockService, keys = Object.keys(KINDS)) {
  await Promise.all(keys.map((key) => expect(rival.acquire(key, { wait: 0 })).rejects.toMatchObject(BUSY)));
  for (const [index, key] of keys.entries()) {
    expect((await rival.inspect(key)).holders).toMatchObject([{ fencingToken: held[index]!.fencingToken }]);
    expect(held[index]!.signal.aborted).toBe(false);
  }
}

/** A call during the outage itself would end in BACKEND_UNAVAILABLE. */
const untilBack = (locks: LockService, key = 'any') => until(() => locks.inspect(key).catch(() => false));

let server: RedisServer;
beforeAll(async () => void (server = await RedisServer.start()));

describe('after a flush', () => {
  test('every kind of lock is kept, and the epoch opens as soon as all have checked in', async () => {
    const { proxy, holder, rival, untilClosed } = await pair(server, { grace: '1 min' });
    const held = await holdEachKind(holder);
    proxy.hold();
    await server.admin.flushall();
    const free = rival.withLock('free', () => 'ran', { wait: 0 });
    const kept = expectKept(held, rival);
    await untilClosed();
    expect(await Promise.race([free, sleep(300, 'waits')])).toBe('waits');
    proxy.heal();
    await kept;
    expect(await free).toBe('ran');
  });

  test('a leader goes on leading, and its stand-by begins only when it stops', async () => {
    const [namespace, terms] = [`n${randomUUID()}`, [] as Lock[]];
    class Relay {
      @WhileLeader('key')
      async relay(lock: Lock) {
        terms.push(lock);
      }
    }
    const start = () =>
      startApp({ strategy: redis({ url: server.url }), namespace, snowflake: false }, { providers: [Relay] });
    const leader = await start();
    await until(() => terms.length);
    const { locks } = await start();
    await untilWaiting(locks, 1);
    await server.admin.flushall();
    await untilWaiting(locks, 1);
    expect((await locks.inspect('key')).holders).toMatchObject([{ fencingToken: terms[0]!.fencingToken }]);
    expect(terms.map(({ held }) => held)).toEqual([true]);
    await leader.app.close();
    await until(() => terms[1]?.held);
  });

  test('without a grace the rival gets the key, and the holder is told at its release', async () => {
    const { holder, rival } = await pair(server, { grace: 0 });
    const robbed = holder.withLock('key', async () => {
      await server.admin.flushall();
      await rival.acquire('key', { wait: 0 });
    });
    await expect(robbed).rejects.toMatchObject({ code: 'LOCK_LOST' });
  });

  test('a release and a result that are the first to meet the loss succeed', async () => {
    const { holder } = await pair(server);
    const flush = async () => (await server.admin.flushall(), 'ran');
    expect(await holder.withLock('key', flush)).toBe('ran');
    expect(await holder.once('once', flush, { keep: '1 min' })).toBe('ran');
    expect(await holder.once('once', () => 'again', { keep: '1 min' })).toBe('ran');
  });

  test('releases succeed even if they are more than the process sends at once', async () => {
    const { holder } = await pair(server, { grace: '1 min' });
    const finish = gate();
    let running = 0;
    const calls = Array.from({ length: 4000 }, (_, index) =>
      holder.withLock(`key${index}`, () => (running++, finish.opened)).catch((error) => error.code),
    );
    await until(() => running === calls.length);
    await server.admin.flushall();
    finish.open();
    expect((await Promise.all(calls)).filter(Boolean).length).toBe(0);
    await holder.acquire('key0', { wait: 0 });
  });

  test('a holdAtLeast is put back with its holder, and outlasts the release', async () => {
    const { holder, rival, name } = await pair(server);
    const lock = await holder.acquire('key', { holdAtLeast: '1 h' });
    await server.admin.flushall();
    await expectKept([lock], rival, ['key']);
    await lock.release();
    expect(await server.admin.pttl(name)).toBeGreaterThan(3_500_000);
  });

  test('a lease that is being made is kept', async () => {
    const { proxy, holder, rival, name } = await pair(server);
    proxy.hold('replies');
    const lease = holder.lease('key', { ttl: '1 min' });
    await until(() => server.admin.exists(name));
    await server.admin.flushall();
    proxy.heal();
    const { fencingToken } = (await lease)!;
    expect((await rival.inspect('key')).holders).toMatchObject([{ kind: 'lease', fencingToken }]);
  });

  test('a holder that misses the grace is told, and takes nothing back', async () => {
    const { proxy, holder, rival, name } = await pair(server);
    const [lock, finish] = [await holder.acquire('key'), gate()];
    const late = holder.withLock('other', () => finish.opened).catch((error) => error.code);
    await until(async () => (await rival.inspect('other')).holders.length);
    proxy.hold();
    await server.admin.flushall();
    await rival.withLock('key', () => {});
    finish.open();
    proxy.heal();
    await until(() => lock.signal.aborted);
    expect([await late, await server.admin.exists(name)]).toEqual(['LOCK_LOST', 0]);
  });

  test('a holder that hears of the grace, but whose release comes after it, is told', async () => {
    const { holder, rival, proxy, record, untilClosed } = await pair(server);
    // A third process is silent, so that the epoch lasts the whole grace.
    const silent = owned(server.admin.duplicate());
    await silent.subscribe(`nestjs-distributed:all:0:${record.replace('{fence}:epoch', 'lock:')}`);
    const late = holder.withLock('key', async () => {
      await server.admin.flushall();
      await holder.inspect('key');
      await untilClosed();
      proxy.hold();
      await server.admin.del(record.replace('{fence}:epoch', 'lock:key'));
      await rival.withLock('key', () => {});
      proxy.heal();
    });
    await expect(late).rejects.toMatchObject({ code: 'LOCK_LOST' });
  });

  test.each(['shared:', undefined])(
    'a namespace that shares the locks of another (%s) waits for it',
    async (prefix) => {
      const [ours, theirs] = [fleet(), fleet()];
      for (const { namespace } of [ours, theirs]) await server.admin.set(`${namespace}:{fence}:token`, 1);
      const rival = await ours.locksAt({ url: server.url, grace: 1500, ...(prefix && { prefix }) });
      const holder = await theirs.locksAt({
        url: server.url,
        grace: 1500,
        prefix: prefix ?? `${ours.namespace}:lock:`,
      });
      const held = await holder.acquire('key');
      await server.admin.flushall();
      await expectKept([held], rival, ['key']);
    },
  );

  test('a grant whose token a renewal has corrected is put back with that token', async () => {
    const app = await appAt({ url: server.url }, { namespace: 'corrected' });
    const tokens: number[] = [];
    const request = { key: 'key', kind: 'exclusive', limit: 1, ttl: 60_000, queue: true } as const;
    const ticket = app.backend.request(request, {
      held: (token) => tokens.push(token),
      holds: () => true,
      busy() {},
      lost() {},
      failed() {},
    });
    const first = await until(() => tokens[0]);
    // As when a hand-over has expired unread, and the request has been granted again.
    const stored = await server.admin.get('corrected:lock:key');
    await server.admin.set('corrected:lock:key', stored!.replace(`${first}`, `${first + 1}`), 'KEEPTTL');
    ticket.renew();
    await until(() => tokens.includes(first + 1));
    await server.admin.flushall();
    await app.acquire('free');
    expect(await app.tokensOf('key')).toEqual([first + 1]);
  });

  test('a hand-over message from before the loss grants nothing', async () => {
    const { holder: waiter, rival, name } = await pair(server, { grace: '1 min' });
    const held = await rival.acquire('key');
    let ran = false;
    const call = waiter.withLock('key', () => (ran = true));
    await untilWaiting(rival, 1);
    const [entry] = await server.admin.zrange(`{${name}}:queue`, '0', '0');
    const [, id, process] = /(\d+):(.*)/.exec(entry!)!;
    await server.admin.flushall();
    await rival.withLock('free', () => {});
    await server.admin.publish(`nestjs-distributed:${process}`, `${id} 1 ${name}`);
    await sleep(100);
    expect(ran).toBe(false);
    await Promise.all([held.release(), call]);
  });

  test("a turn's reserved tokens stay below the next grant", async () => {
    const { holder, rival, namespace } = await pair(server);
    await server.admin.set(`${namespace}:{fence}:token`, '8000000000000000');
    const finish = gate();
    const calls = [1, 2].map(() => holder.withLock('key', () => finish.opened, { callsPerTurn: 16 }));
    const [{ fencingToken }] = await until(async () => {
      const { holders } = await rival.inspect('key');
      return holders[0]?.turn && (holders as [{ fencingToken: number }]);
    });
    await server.admin.flushall();
    expect((await rival.acquire('free')).fencingToken).toBeGreaterThan(fencingToken + 15);
    expect((await rival.inspect('key')).holders).toMatchObject([{ fencingToken, turn: true }]);
    finish.open();
    await Promise.all(calls);
  });
});

describe('after a restart', () => {
  test('an instance that boots in the grace waits, beyond connectTimeout, and takes no slot in use', async () => {
    const { start, namespace } = fleet();
    await server.admin.set(`${namespace}:{fence}:token`, 1);
    const proxy = await Proxy.start(server.port);
    const snowflake = { workerId: 7, lease: '2s' };
    const running = await start({ url: proxy.url, grace: '3s' }, { snowflake });
    proxy.hold();
    await server.restart();
    const refused = start({ url: server.url, grace: '3s' }, { snowflake, connectTimeout: '1s' }).catch(String);
    await until(() => server.admin.hexists(`${namespace}:{fence}:epoch`, 'until'));
    await sleep(1400);
    proxy.heal();
    expect(await refused).toMatch(/Another running instance/);
    expect(running.ids.parse(running.ids.nextId()).workerId).toBe(7);
  });

  test.each(['with INFO', "with the manual's rights"])(
    'from a snapshot, %s, only live locks remain',
    async (rights) => {
      const [, rule] = /^ACL SETUSER (.*?)\n```/ms.exec(readFileSync('docs/redis.md', 'utf8'))!;
      const own = await RedisServer.start('--user', ...rule!.split(/\s+/));
      const login = rights === 'with INFO' ? {} : { username: 'locks', password: 'password' };
      const { proxy, holder, rival, untilClosed } = await pair(own, { grace: GRACE, ...login }, 'shop');
      // The snapshot has the rival on every key, and has three locks that nobody will hold.
      const released = [
        ...(await holdEachKind(rival)),
        await holder.acquire('a'),
        await holder.acquire('b', { shared: true }),
        await holder.acquire('c', { holdAtLeast: 500 }),
      ];
      const keptTaken = await holder.acquire('kept', { holdAtLeast: '1 min' });
      await own.admin.save();
      await Promise.all([...released, keptTaken].map((lock) => lock.release()));
      const held = await holdEachKind(holder);
      proxy.hold();
      await own.restart();
      await untilClosed();
      const kept = expectKept(held, rival);
      proxy.heal();
      await kept;
      for (const key of ['a', 'b', 'c']) await rival.acquire(key, { wait: 0 });
      await expect(rival.acquire('kept', { wait: 0 })).rejects.toMatchObject(BUSY);
    },
  );

  test('a lock that an instance without epochs has taken since stays with it', async () => {
    const { proxy, holder, locksAt, name } = await pair(server);
    const lock = await holder.acquire('key');
    proxy.hold();
    await server.restart();
    const { fencingToken } = await (await locksAt({ url: server.url, grace: 0 })).acquire('key');
    proxy.heal();
    await until(() => lock.signal.aborted);
    expect(await server.admin.get(name)).toContain(`${fencingToken}`);
  });

  test('a process that remembers makes a new local server keep the whole grace', async () => {
    const { holder, record, untilClosed } = await pair(server, {});
    await holder.acquire('key');
    await server.restart();
    await untilClosed();
    await sleep(1000);
    expect(await server.admin.hexists(record, 'until')).toBe(1);
  });
});

test('a release reports a lock that was deleted, but not one that its own lost reply explains', async () => {
  const { proxy, holder, name } = await pair(server);
  await expect(holder.withLock('key', () => server.admin.del(name))).rejects.toMatchObject({ code: 'LOCK_LOST' });
  const began = gate();
  const call = holder.withLock('key', () => (proxy.drop('replies'), began.open(), 'ran'));
  await began.opened;
  await until(async () => (await server.admin.exists(name)) === 0);
  proxy.heal();
  expect(await call).toBe('ran');
});

test('neither a new connection nor a new instance begins an epoch', async () => {
  const { proxy, holder, record, locksAt } = await pair(server, { grace: '1 min' });
  const id = await server.admin.hget(record, 'id');
  proxy.reset();
  await server.admin.script('FLUSH');
  await (await locksAt({ url: server.url, grace: '1 min' })).acquire('a', { wait: 0 });
  await holder.acquire('b', { wait: 0 });
  expect(await server.admin.hget(record, 'id')).toBe(id);
});

test('locks outlive a failover under Sentinel to a replica that never had them', async () => {
  const group = await RedisSentinels.start({ downAfter: 500 });
  const [master, replica] = group.servers as [RedisServer, RedisServer];
  const { locksAt, namespace } = fleet();
  await master.admin.set(`${namespace}:{fence}:token`, 1);
  const address = { ...group.options, grace: 2000 };
  const [holder, rival] = [await locksAt(address), await locksAt(address)];
  await until(() => replica.admin.exists(`${namespace}:{fence}:epoch`));
  await cutReplication(master, replica);
  const held = await holdEachKind(holder);
  await master.kill();
  await group.master();
  await untilBack(rival);
  await expectKept(held, rival);
});

/** The replica can't log in again, so it gets no further write. */
async function cutReplication(master: RedisServer, replica: RedisServer) {
  await replica.admin.config('SET', 'masteruser', 'nobody', 'masterauth', 'wrong');
  await master.admin.call('CLIENT', 'KILL', 'TYPE', 'REPLICA');
}

test('on a Cluster, locks outlive a flush and a failover, and other shards go on meanwhile', async () => {
  const cluster = await RedisCluster.start({ shards: 2, replicas: 1 });
  const { locksAt, namespace } = fleet();
  const join = () => locksAt({ client: new Cluster(cluster.seeds, { lazyConnect: true }), grace: 2000 });
  const [holder, rival] = await Promise.all([join(), join()]);
  const keys = Array.from({ length: 24 }, (_, index) => `key${index}`);
  const masters = await Promise.all(keys.map((key) => cluster.masterOf(`${namespace}:lock:${key}`)));
  const master = masters[0]!;
  const early = await Promise.all(keys.map((key) => holder.acquire(key)));
  await master.admin.flushall();
  await expectKept(early, rival, keys);
  await Promise.all(early.map((lock) => lock.release()));

  const [replica] = await cluster.replicasOf(master);
  await cutReplication(master, replica!);
  const held = await Promise.all(keys.map((key) => holder.acquire(key)));
  await master.kill();
  await replica!.admin.call('CLUSTER', 'FAILOVER', 'TAKEOVER');
  await untilBack(rival, keys[0]);
  const waiting = rival.acquire(keys[0]!, { wait: 0 }).catch(() => 'the shard that failed');
  const elsewhere = keys[masters.findIndex((each) => each !== master)]!;
  expect(await Promise.race([waiting, rival.acquire(elsewhere, { wait: 0 }).catch(() => 'the other')])).toBe(
    'the other',
  );
  await expectKept(held, rival, keys);
}, 60_000);

test('behind a sharded endpoint, locks outlive a flush', async () => {
  const { node, port, url } = await startShardedEndpoint();
  const proxy = await Proxy.start(port);
  const { locksAt } = fleet();
  const [holder, rival] = await Promise.all(
    [url.replace(`${port}`, `${proxy.port}`), url].map((each) => locksAt({ url: each, grace: GRACE })),
  );
  const held = await holdEachKind(holder!);
  proxy.hold();
  await node.admin.flushall();
  const kept = expectKept(held, rival!);
  await sleep(300);
  proxy.heal();
  await kept;
});
