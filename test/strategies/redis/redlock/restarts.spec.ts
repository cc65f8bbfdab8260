import { describe, expect, test } from '@jest/globals';
import type { RedlockBackend } from '../../../../lib/strategies/redis/redlock/redlock.backend.js';
import { Child } from '../../../support/child.js';
import { moment, until } from '../../../support/time.js';
import {
  appOn,
  appThroughProxies,
  MARKER,
  readSlot,
  specOn,
  startNodes,
  UNAVAILABLE,
  untilConnected,
  valuesOf,
} from './support.js';

const maxTtl = 2000;

describe('a majority that loses its data while a lock is held', () => {
  test('grants it to nobody before it would have run out, and then with a higher token', async () => {
    const nodes = await startNodes(5);
    const strategy = specOn(
      nodes.map(({ port }) => port),
      { maxTtl: 3000 },
    );
    const start = () => Child.start('app', { strategy, lock: { ttl: 3000, wait: '30s' }, snowflake: false });
    const [holder, running] = await Promise.all([start(), start()]);
    void holder.call('hold', 'key');
    const { token } = await holder.event('entered');
    // Frozen, it can neither notice nor release.
    holder.freeze();
    const runsOut = moment() + (await nodes[0]!.admin.pttl('lock:key'));
    await Promise.all(nodes.slice(0, 3).map((node) => node.restart()));
    const entries = [running.call('enter', 'key'), start().then((started) => started.call('enter', 'key'))];
    for (const entry of await Promise.all(entries)) {
      expect(entry.at).toBeGreaterThan(runsOut);
      expect(entry.token).toBeGreaterThan(token);
    }
  });

  test('tells the holder, and refuses others as unavailable, saying why', async () => {
    const nodes = await startNodes(3);
    const app = await appOn(nodes, { lock: { ttl: '60s' } });
    const lock = await app.acquire('key');
    await Promise.all(nodes.slice(1).map((node) => node.restart()));
    await until(() => !lock.held, 15_000);
    await untilConnected(app, 3);
    await expect(app.tryAcquire('key')).rejects.toMatchObject({
      ...UNAVAILABLE,
      message: expect.stringMatching(/no vote for another \d+ ms/),
    });
    await expect(readSlot(app)).rejects.toMatchObject(UNAVAILABLE);
    expect(app.logs.join('\n')).toContain('may have lost data');
  });

  test('is noticed without a restart too', async () => {
    const nodes = await startNodes(3);
    const [holder, rival] = await Promise.all([appOn(nodes), appOn(nodes)]);
    await holder.acquire('key');
    for (const { admin } of nodes.slice(1)) await admin.flushall();
    await expect(rival.tryAcquire('key')).rejects.toMatchObject(UNAVAILABLE);
    await until(async () => (await nodes[1]!.admin.hget(MARKER, 'origin')) === 'latecomer');
  });

  test('is noticed when it comes back with an old snapshot', async () => {
    const nodes = await startNodes(3);
    const holder = await appOn(nodes);
    for (const { admin } of nodes) await admin.save();
    await holder.acquire('key');
    await Promise.all(nodes.slice(1).map((node) => node.restart()));
    expect(await nodes[1]!.admin.exists(MARKER)).toBe(1);
    await expect((await appOn(nodes)).tryAcquire('key')).rejects.toMatchObject(UNAVAILABLE);
  });
});

describe('restarts', () => {
  test('are noticed before a request that was under way is sent again', async () => {
    const [nodes, restored] = await Promise.all([startNodes(3), startNodes(2)]);
    const { app, proxies } = await appThroughProxies(nodes);
    // Each stands for its node after a quick restart from a snapshot that is older than the lock.
    for (const [index, { admin }] of restored.entries())
      await admin.hset(MARKER, await nodes[index]!.admin.hgetall(MARKER));
    await (await appOn(nodes)).acquire('key');
    for (const proxy of proxies) proxy.drop();
    const call = app.tryAcquire('key');
    await new Promise(setImmediate);
    for (const [index, { port }] of restored.entries()) proxies[index]!.targetPort = port;
    for (const proxy of proxies) proxy.reset();
    for (const proxy of proxies) proxy.heal();
    await expect(call).rejects.toThrow(/may have lost data/);
  });

  test('count once, even if a greeting that was meant for the old server is sent again', async () => {
    const [nodes, [restarted]] = await Promise.all([startNodes(3), startNodes(1)]);
    const { app, proxies } = await appThroughProxies(nodes);
    const { membership } = app.backend as RedlockBackend;
    proxies[0]!.drop();
    const surveyed = membership.survey();
    await new Promise(setImmediate);
    proxies[0]!.targetPort = restarted!.port;
    proxies[0]!.reset();
    proxies[0]!.heal();
    await surveyed;
    await membership.survey();
    expect(app.logs).toEqual([expect.stringContaining('may have lost data')]);
  });

  test('cost no vote where every write is synced to disk', async () => {
    const nodes = await startNodes(3, '--appendonly', 'yes', '--appendfsync', 'always');
    const holder = await appOn(nodes);
    const lock = await holder.acquire('key');
    await Promise.all(nodes.map((node) => node.restart()));
    const rival = await appOn(nodes);
    expect(await rival.tryAcquire('key')).toBeNull();
    expect(await rival.tryAcquire('other')).not.toBeNull();
    expect(lock.held).toBe(true);
  });

  test('of every node are no new set to a process that stayed up', async () => {
    const nodes = await startNodes(3);
    const app = await appOn(nodes, { maxTtl });
    // Far ahead of the clocks, so only this process's memory can keep tokens growing.
    await Promise.all(nodes.map(({ admin }) => admin.set('{fence}:token', (Date.now() + 3_600_000) * 1000)));
    const { fencingToken } = await app.acquire('key');
    await Promise.all(nodes.map((node) => node.kill()));
    const killedAt = moment();
    await Promise.all(nodes.map((node) => node.boot()));
    await until(async () => (await valuesOf(nodes, '{fence}:token')).every((token) => Number(token) >= fencingToken));
    const next = await (await appOn(nodes, { maxTtl })).acquire('key');
    expect(moment() - killedAt).toBeGreaterThan(maxTtl);
    expect(next.fencingToken).toBeGreaterThan(fencingToken);
  });

  test('of one node after another leave a lock held', async () => {
    const nodes = await startNodes(3);
    const lock = await (await appOn(nodes, { maxTtl: 1500 })).acquire('key');
    for (const node of nodes.slice(0, 2)) {
      await node.restart();
      await until(() => node.admin.get('lock:key'), 10_000);
    }
    expect(lock.held).toBe(true);
  });
});

describe('empty nodes', () => {
  test('are usable at once by applications that start together, with ids', async () => {
    const nodes = await startNodes(5);
    const use = async (_: unknown, n: number) => (await appOn(nodes, { snowflake: {} })).tryAcquire(`key ${n}`);
    expect(await Promise.all(Array.from({ length: 6 }, use))).not.toContain(null);
  });

  test('are usable at once if whoever founded the set stopped halfway', async () => {
    const nodes = await startNodes(3);
    await (await appOn(nodes)).runtime.close();
    for (const { admin } of nodes.slice(1))
      await admin.hset(MARKER, { origin: 'unknown', since: Date.now(), founders: '' });
    expect(await (await appOn(nodes)).tryAcquire('key')).not.toBeNull();
  });

  test('wait while the rest is silent, and are usable as soon as it turns out empty too', async () => {
    const nodes = await startNodes(3);
    nodes[0]!.program.freeze();
    const app = await appOn(nodes);
    expect(app.logs).toEqual([expect.stringMatching(/^Locks are refused for now.*it is empty/)]);
    await expect(app.tryAcquire('key')).rejects.toMatchObject(UNAVAILABLE);
    nodes[0]!.program.thaw();
    await app.acquire('key');
  });

  test('vote after maxTtl if the rest stays silent, and the rest is then a latecomer', async () => {
    const nodes = await startNodes(3);
    await nodes[0]!.kill();
    const startedAt = moment();
    const app = await appOn(nodes, { maxTtl, snowflake: { lease: maxTtl } });
    await app.acquire('key');
    expect(moment() - startedAt).toBeGreaterThan(maxTtl);
    await app.runtime.close();
    await nodes[0]!.boot();
    await appOn(nodes, { maxTtl });
    expect(await nodes[0]!.admin.hget(MARKER, 'origin')).toBe('latecomer');
  });
});
