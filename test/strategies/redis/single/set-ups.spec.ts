import { execFileSync } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, test } from '@jest/globals';
import { Cluster } from 'ioredis';
import type { Strategy } from 'nestjs-distributed';
import { redis } from 'nestjs-distributed/redis';
import { EPOCH_SCRIPT } from '../../../../lib/strategies/redis/single/epoch.lua.js';
import { LOCK_SCRIPT } from '../../../../lib/strategies/redis/single/lock.lua.js';
import { startApp } from '../../../support/app.js';
import { Child } from '../../../support/child.js';
import { DRIVERS, owned } from '../../../support/ioredis.js';
import { freePort } from '../../../support/ports.js';
import { scratchFolder } from '../../../support/program.js';
import { Proxy } from '../../../support/proxy.js';
import { RedisCluster } from '../../../support/redis-cluster.js';
import { QUICK_SYNC, startReplica, untilReplicated } from '../../../support/redis-replicas.js';
import { RedisServer } from '../../../support/redis-server.js';
import { until } from '../../../support/time.js';
import { appAt } from '../connection/support.js';

const host = '127.0.0.1';

/** Takes every kind of lock, has a waiter woken, stores a result, revokes a lease and makes ids. `whileHeld` runs while `key` is held. */
async function expectToWork(
  strategy: Strategy,
  options: object = { namespace: 'shop' },
  whileHeld: () => unknown = () => {},
) {
  const start = () => startApp({ strategy, lock: { ttl: '10m', wait: '20s' }, ...options });
  const [a, b] = [await start(), await start()];
  for (const kind of [{}, { shared: true }, { limit: 2 }, { holdAtLeast: 50 }]) {
    const held = await a.locks.acquire('key', kind);
    const waiter = b.locks.acquire('key');
    await until(async () => (await a.locks.inspect('key')).waiting === 1);
    await whileHeld();
    await held.release();
    expect((await waiter).fencingToken).toBeGreaterThan(held.fencingToken);
    await (await waiter).release();
  }
  expect(await a.locks.once('once', () => 1, { keep: '1 min' })).toBe(1);
  expect(await b.locks.forget('once')).toBe(true);
  await b.locks.extendLease(await a.locks.lease('lease', { ttl: '1 min' }), '400d');
  expect(await b.locks.revoke('lease')).toBe(1);
  expect([a.ids.datacenterId, a.ids.workerId]).not.toEqual([b.ids.datacenterId, b.ids.workerId]);
  await Promise.all([a.app.close(), b.app.close()]);
}

let server: RedisServer;
beforeAll(async () => void (server = await RedisServer.start()));

describe.each(DRIVERS)("a user's client of ioredis $version", ({ Redis }) => {
  test('with keyPrefix, stringNumbers and a database has its keys there, and stays open and untouched', async () => {
    await server.admin.flushall();
    const client = owned(new Redis(server.url, { keyPrefix: 'app:', stringNumbers: true, db: 3 }));
    const id = await client.client('ID');
    const settings = { ...client.options };
    await expectToWork(redis({ client }), undefined, async () =>
      expect(await client.exists('shop:lock:key')).toBe('1'),
    );
    expect((await client.keys('*')).toSorted()).toEqual([
      'app:shop:{fence}:epoch',
      'app:shop:{fence}:token',
      'app:shop:{snowflake}:workers',
    ]);
    expect(await server.admin.dbsize()).toBe(0);
    expect(await client.client('ID')).toBe(id);
    expect(client.options).toEqual(settings);
  });

  test('with lazyConnect is never connected', async () => {
    const client = owned(new Redis(server.url, { lazyConnect: true }));
    await expectToWork(redis({ client }));
    expect(client.status).toBe('wait');
  });

  test('that would never reconnect does not pass that on', async () => {
    const client = owned(new Redis(server.url, { lazyConnect: true, retryStrategy: () => null, commandTimeout: 1 }));
    const { locks } = await startApp({ strategy: redis({ client }) });
    await server.admin.client('KILL', 'TYPE', 'NORMAL');
    expect(await locks.withLock('key', () => 'done')).toBe('done');
  });
});

describe.each(['app', 'app-on-ioredis5'])('%s, given a url,', (fixture) => {
  test('locks, and exits by itself after closing, even while the server is silent', async () => {
    const proxy = await Proxy.start(server.port);
    const strategy = { kind: 'redis', options: { url: `${proxy.url}/1` } };
    const child = await Child.start(fixture, { strategy, namespace: randomUUID(), snowflake: false });
    await child.call('enter', 'key');
    proxy.drop();
    await expect(child.call('enter', 'key', { wait: 0 })).rejects.toMatchObject({ code: 'BACKEND_UNAVAILABLE' });
    await child.call('close');
    expect(await child.exited).toBe(0);
  });
});

test('a Unix socket works', async () => {
  const path = join(scratchFolder(), 'socket');
  await RedisServer.start('--unixsocket', path);
  await expectToWork(redis({ path }));
});

test('rediss:// works with a trusted certificate, and refuses another', async () => {
  const [key, certificate] = ['key', 'certificate'].map((name) => join(scratchFolder(), name)) as [string, string];
  const request = `req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext subjectAltName=IP:${host}`;
  execFileSync('openssl', [...request.split(' '), '-keyout', key, '-out', certificate], { stdio: 'pipe' });
  const port = await freePort();
  const tls = { port, 'cert-file': certificate, 'key-file': key, 'auth-clients': 'no' };
  await RedisServer.start(...Object.entries(tls).flatMap(([name, value]) => [`--tls-${name}`, `${value}`]));
  const url = `rediss://${host}:${port}`;
  await expectToWork(redis({ url, tls: { ca: readFileSync(certificate) } }));
  await expect(startApp({ strategy: redis({ url }), connectTimeout: 1000 })).rejects.toThrow(/certificate.*tls\.ca/);
});

describe('a user with only the rights that the manual lists', () => {
  const manual = readFileSync('docs/redis.md', 'utf8');
  const rules = /^ACL SETUSER ([^`]+)/m.exec(manual)![1]!.trim().split(/\s+/);
  const login = { username: 'locks', password: 'password' };
  const extra = (row: string) =>
    new RegExp(`^\\| ${row} +\\| \`(.*?)\``, 'm').exec(manual)![1]!.replace('\\', '').split(' ');
  const allow = (node: RedisServer, ...more: string[]) => node.admin.call('ACL', 'SETUSER', ...rules, ...more);

  test('may run every command of the script', () => {
    const commands = [...(LOCK_SCRIPT + EPOCH_SCRIPT).matchAll(/(?:call|attempt)(?:\(|, )'(?!INFO)(\w+)'/g)].map(
      ([, name]) => `+${name!.toLowerCase()}`,
    );
    expect(commands).toContain('+set');
    expect(rules.map((rule) => rule.split('|')[0])).toEqual(expect.arrayContaining(commands));
  });

  test.each(DRIVERS)('can use one server on ioredis $version', async ({ Redis }) => {
    const node = await RedisServer.start();
    await allow(node);
    await expectToWork(redis({ client: owned(new Redis(node.url, { ...login, lazyConnect: true })) }));
  });

  test('can use a replica and a database with no namespace, and is refused nothing', async () => {
    const master = await RedisServer.start(...QUICK_SYNC);
    await startReplica(master.port);
    await untilReplicated(master, 1);
    const rows = [
      'No namespace',
      '`minReplicas`',
      'A database other than 0',
      'The check for eviction',
      '`connectionName`',
    ];
    await allow(master, 'resetkeys', ...rows.flatMap(extra));
    await expectToWork(redis({ url: master.url, ...login, db: 1, minReplicas: 1, connectionName: 'shop' }), {});
    expect(await master.admin.acl('LOG')).toEqual([]);
  });

  test.each(['resetchannels', '-pubsub -time -unlink -hscan'])('can still lock after %s', async (loss) => {
    const node = await RedisServer.start();
    await allow(node, ...loss.split(' '));
    await expectToWork(redis({ url: node.url, ...login }));
  });

  test('can list locks, and is told how to allow that after -scan', async () => {
    const node = await RedisServer.start();
    await allow(node, '-scan');
    const { locks } = await startApp({ strategy: redis({ url: node.url, ...login }), namespace: 'shop' });
    await locks.acquire('key');
    await expect(locks.list()).rejects.toThrow('+scan');
    await allow(node);
    expect(await locks.list()).toMatchObject([{ key: 'key' }]);
  });

  test.each([
    ['shop', []],
    [undefined, ['resetkeys', ...extra('No namespace')]],
  ])('can keep the records of jobs with the namespace %p', async (namespace, more) => {
    await allow(server, 'resetkeys', ...(namespace ? rules.filter((rule) => rule.startsWith('~')) : more));
    const { ticks } = (await appAt({ url: server.url, ...login }, { namespace })).backend;
    await ticks!.update('billing', () => 'done');
    expect([...(await ticks!.list())]).toEqual([['billing', 'done']]);
  });

  test('can use a Cluster', async () => {
    const cluster = await RedisCluster.start({ shards: 2 });
    for (const node of cluster.nodes) await allow(node, ...extra('A Cluster'));
    await expectToWork(
      redis({ client: owned(new Cluster(cluster.seeds, { lazyConnect: true, redisOptions: login })) }),
    );
  });

  test.each(['resetkeys', '-eval', '-set'])('fails start-up after %s', async (loss) => {
    const node = await RedisServer.start();
    await allow(node, loss);
    await expect(expectToWork(redis({ url: node.url, ...login }))).rejects.toThrow(/the rights that the manual lists/);
  });
});

describe('the eviction policy', () => {
  const EVICTS = ['--maxmemory-policy', 'volatile-lru', '--maxmemory', '100mb'];

  test('fails start-up if it can drop locks, unless that is allowed or there is no limit', async () => {
    const { url, admin } = await RedisServer.start(...EVICTS);
    await expect(startApp({ strategy: redis({ url }) })).rejects.toMatchObject({
      code: 'OPTIONS_INVALID',
      message: expect.stringMatching(/volatile-lru.*noeviction.*ElastiCache.*allowEviction: true to redis\(\)/),
    });
    await startApp({ strategy: redis({ url, allowEviction: 'true' }) });
    await admin.config('SET', 'maxmemory', '0');
    await startApp({ strategy: redis({ url }) });
  });

  test('does not stop start-up if the server will not tell it', async () => {
    const { url } = await RedisServer.start(...EVICTS, '--rename-command', 'INFO', '');
    const { locks } = await startApp({ strategy: redis({ url }) });
    expect(await locks.withLock('key', () => 'ran')).toBe('ran');
  });
});

test('when an address moves away from a server that fell silent, waiters are woken through the new one', async () => {
  const old = await RedisServer.start();
  const address = await Proxy.start(old.port);
  const options = { namespace: randomUUID(), snowflake: false, lock: { ttl: '10m', wait: '30s' } } as const;
  const moved = await startApp({ strategy: redis({ url: address.url }), ...options });
  const held = await (await startApp({ strategy: redis({ url: server.url }), ...options })).locks.acquire('key');
  old.program.freeze();
  address.targetPort = server.port;
  const waiter = moved.locks.acquire('key');
  await until(async () => (await moved.locks.inspect('key')).waiting === 1);
  await held.release();
  expect((await waiter).held).toBe(true);
});
