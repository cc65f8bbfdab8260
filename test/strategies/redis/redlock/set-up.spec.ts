import { readFileSync } from 'node:fs';
import { beforeAll, describe, expect, test } from '@jest/globals';
import { Cluster, Redis } from 'ioredis';
import { Redis as Redis5 } from 'ioredis5';
import { redlock } from 'nestjs-distributed/redis';
import { onCleanup } from '../../../support/cleanup.js';
import { Proxy } from '../../../support/proxy.js';
import { freePort } from '../../../support/ports.js';
import { RedisServer } from '../../../support/redis-server.js';
import { until } from '../../../support/time.js';
import { appOn, appThroughProxies, startNodes, UNAVAILABLE, untilConnected, valuesOf } from './support.js';

const INVALID = { code: 'OPTIONS_INVALID' };

let nodes: RedisServer[];
let urls: [string, string, string];
beforeAll(async () => {
  nodes = await startNodes(3);
  urls = nodes.map(({ url }) => url) as typeof urls;
});

describe('options', () => {
  test.each<[string, () => object, RegExp]>([
    ['two nodes', () => ({ nodes: urls.slice(1) }), /at least three nodes.*has 2/],
    ['nodes in one string', () => ({ nodes: urls.join() }), /must be an array/],
    ['an unset variable', () => ({ nodes: [urls[0], undefined, urls[2]] }), /nodes\[1\].* is undefined/],
    ['a node without an address', () => ({ nodes: [...urls, {}] }), /nodes\[3\].* needs an address/],
    ['a misspelt option of a node', () => ({ nodes: [...urls, { hots: 'x' }] }), /Unknown option 'hots' in nodes\[3\]/],
    ['a maxTtl in seconds', () => ({ nodes: urls, maxTtl: 60 }), /maxTtl.*write '60s'/],
    ['an unknown option', () => ({ nodes: urls, retryCount: 3 }), /Unknown option 'retryCount'/],
  ])('%s is refused', (_, options, message) => {
    expect(() => redlock(options() as never)).toThrow(message);
  });

  test('a lease above maxTtl is refused', async () => {
    const app = await appOn({ nodes: urls, maxTtl: ' 40s ' });
    await expect(app.acquire('key', { ttl: '41s' })).rejects.toMatchObject(INVALID);
    await expect(app.acquire('key', { holdAtLeast: '41s' })).rejects.toMatchObject(INVALID);
    await expect(appOn({ nodes: urls, maxTtl: '5s' })).rejects.toThrow(/maxTtl of 5000 ms/);
  });

  test('a Cluster, Sentinels, or differing key prefixes are refused', async () => {
    const address = { host: '127.0.0.1', port: nodes[0]!.port };
    const startWith = (node: object) => appOn({ nodes: [node, urls[1], urls[2]] });
    await expect(startWith(new Cluster([address], { lazyConnect: true }))).rejects.toThrow(/must be a single server/);
    await expect(startWith({ sentinels: [address], name: 'main' })).rejects.toThrow(/must be a single server/);
    await expect(startWith({ ...address, keyPrefix: 'a:' })).rejects.toThrow(/same keyPrefix/);
  });

  test.each([
    ['6', Redis],
    ['5', Redis5 as unknown as typeof Redis],
  ])('clients of ioredis %s are copied with their settings, and left alone', async (version, Client) => {
    const settings = { keyPrefix: `v${version}:`, db: 2, stringNumbers: true, lazyConnect: true };
    const clients = urls.map((url) => new Client(url, settings));
    onCleanup(() => clients.forEach((client) => client.disconnect()));
    const start = () => appOn({ nodes: clients, prefix: 'mutex/' }, { snowflake: {} });
    const [a, b] = await Promise.all([start(), start()]);
    const lock = await a.acquire('key');
    const { granted } = await b.queue('key', 0);
    await lock.release();
    const { fencingToken } = await granted;
    expect(clients.map(({ status }) => status)).toEqual(['wait', 'wait', 'wait']);
    const values = await Promise.all(clients.map((client) => client.get('mutex/key')));
    expect(values.filter((value) => value?.startsWith(`nd1 ${fencingToken} `)).length).toBeGreaterThan(1);
  });
});

describe('one server given twice', () => {
  const TWICE = { ...INVALID, message: expect.stringMatching(/nodes\[0\] and nodes\[2\].* the same server/) };

  test('fails start-up, under the same name, another name or another database', async () => {
    const proxy = await Proxy.start(nodes[0]!.port);
    for (const twin of [urls[0], `${urls[0]}/1`, proxy.url, `${proxy.url}/1`]) {
      await expect(appOn({ nodes: [urls[0], urls[1], twin] })).rejects.toMatchObject(TWICE);
    }
  });

  test('fails start-up on a server that refuses INFO', async () => {
    const own = await startNodes(2, '--rename-command', 'INFO', '');
    await expect(appOn([...own, await Proxy.start(own[0]!.port)])).rejects.toMatchObject(TWICE);
  });

  test('gets one vote if that shows only later', async () => {
    await appOn(nodes);
    const [twin, other] = await Promise.all([Proxy.start(nodes[0]!.port), Proxy.start(nodes[1]!.port)]);
    twin.hold();
    const app = await appOn([nodes[0]!, other, twin]);
    twin.heal();
    await until(() => app.logs.some((line) => line.includes('the same server')));
    other.drop();
    other.reset();
    await untilConnected(app, 1);
    await expect(app.tryAcquire('key')).rejects.toMatchObject(UNAVAILABLE);
  });
});

describe('start-up', () => {
  test('needs a majority, and names the nodes that are missing without their passwords', async () => {
    const own = await startNodes(3, '--requirepass', 'hunter2');
    const options = { nodes: own.map(({ port }) => `redis://:hunter2@127.0.0.1:${port}`) };
    await appOn(options);
    await own[0]!.kill();
    const app = await appOn(options, { namespace: 'new', snowflake: {} });
    expect(await app.tryAcquire('key')).not.toBeNull();
    expect(app.logs[0]).toMatch(new RegExp(`:${own[0]!.port} is unavailable.*goes on with the other nodes`));

    await own[1]!.kill();
    const error = await appOn(options, { connectTimeout: 500 }).catch((error) => error);
    expect(error).toMatchObject({ ...UNAVAILABLE, message: expect.stringContaining(`127.0.0.1:${own[1]!.port}`) });
    expect(error.message + app.logs.join()).not.toContain('hunter2');
  });

  test('says so when the password is wrong', async () => {
    const wrong = nodes.map(({ port }) => `redis://nobody:wrong@127.0.0.1:${port}`);
    await expect(appOn({ nodes: wrong })).rejects.toThrow(/Check the user name and password/);
  });

  test('refuses a maxTtl below snowflake.lease, and each remedy works', async () => {
    const start = (maxTtl: number, snowflake: { lease: number } | false) =>
      appOn(nodes, { maxTtl, snowflake, namespace: 'short-max-ttl' });
    await expect(start(5000, { lease: 6000 })).rejects.toMatchObject({
      ...INVALID,
      message: expect.stringMatching(/maxTtl of 5000 ms, below snowflake\.lease \(6000 ms\).*Raise maxTtl to 6000/),
    });
    const apps = [await start(6000, { lease: 6000 }), await start(5000, { lease: 5000 }), await start(5000, false)];
    expect(apps.flatMap(({ logs }) => logs).join()).not.toContain('maxTtl');
  });

  test('names the commands that scripts may not run, and sends nodes of a Cluster to redis()', async () => {
    const own = await startNodes(3);
    for (const { admin } of own) await admin.acl('SETUSER', 'default', '-hgetall');
    await expect(appOn(own)).rejects.toThrow(/may not run HGETALL.*rights/);
    const shards = await Promise.all(
      own.map(async () => RedisServer.start('--cluster-enabled', 'yes', '--cluster-port', `${await freePort()}`)),
    );
    await expect(appOn(shards)).rejects.toThrow(/must be a single server.*use redis\(\)/);
  });

  test('refuses a node that evicts, unless that is allowed', async () => {
    await nodes[1]!.admin.config('SET', 'maxmemory-policy', 'allkeys-lru', 'maxmemory', '100mb');
    onCleanup(() => nodes[1]!.admin.config('SET', 'maxmemory-policy', 'noeviction', 'maxmemory', '0'));
    await expect(appOn(nodes)).rejects.toThrow(/allkeys-lru.*allowEviction: true to redlock\(\)/);
    await appOn({ nodes: nodes.map(({ url }) => url), allowEviction: true });
  });

  test('a holder whose lock was deleted on a majority is told at its release', async () => {
    const namespace = 'robbed';
    const { app, proxies } = await appThroughProxies(nodes, { namespace });
    const majority = Math.floor(nodes.length / 2) + 1;
    const robbedOn = (count: number) =>
      app.withLock('key', async () => {
        for (const { admin } of nodes) await until(() => admin.exists(`${namespace}:lock:key`));
        for (const { admin } of nodes.slice(0, count)) await admin.del(`${namespace}:lock:key`);
        // A release doesn't wait for a slow node, so the robbed ones must be those that answer.
        if (count === majority) for (const proxy of proxies.slice(count)) proxy.hold();
        return 'ran';
      });
    expect(await robbedOn(majority - 1)).toBe('ran');
    await expect(robbedOn(majority)).rejects.toMatchObject({ code: 'LOCK_LOST' });
    for (const proxy of proxies) proxy.heal();
  });

  test('the rights that the manual lists are enough', async () => {
    const own = await startNodes(3);
    const [, rights] = /^ACL SETUSER (.*?)\n```/ms.exec(readFileSync('docs/redlock.md', 'utf8'))!;
    for (const { admin } of own) await admin.call('ACL', 'SETUSER', ...rights!.split(/\s+/));
    const options = { nodes: own.map(({ port }) => `redis://locks:secret@127.0.0.1:${port}/0`) };
    const [a, b] = await Promise.all([1, 2].map(() => appOn(options, { snowflake: {} })));
    const lock = await a!.acquire('key', { holdAtLeast: 100 });
    const { granted } = await b!.queue('key', 0);
    await lock.release();
    await granted;
    expect([(await a!.list()).length, await a!.revoke('key')]).toEqual([1, 1]);
    await a!.backend.ticks!.update('billing', () => 'done');
    expect([...(await b!.backend.ticks!.list())]).toEqual([['billing', 'done']]);
    await until(async () => !(await valuesOf(own, 'lock:key')).some(Boolean));
    for (const { admin } of own) {
      const denied = ((await admin.call('ACL', 'LOG')) as string[][]).map(
        (entry) => entry[entry.indexOf('object') + 1],
      );
      // ioredis tries to introduce itself, and does without.
      expect(denied.filter((command) => !command!.startsWith('client'))).toEqual([]);
    }
  });
});
