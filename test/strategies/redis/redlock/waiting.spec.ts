import { beforeAll, beforeEach, expect, test } from '@jest/globals';
import { Child } from '../../../support/child.js';
import type { RedisServer } from '../../../support/redis-server.js';
import { moment, sleep, until } from '../../../support/time.js';
import { appOn, appThroughProxies, scriptsRun, specOn, startNodes, valuesOf } from './support.js';

let nodes: RedisServer[];
let [key, keys] = ['', 0];
beforeAll(async () => void (nodes = await startNodes(3)));
beforeEach(() => void (key = `key-${++keys}`));

test('a process with a long queue of its own lets an earlier waiter of another go first', async () => {
  const [busy, other] = await Promise.all([appOn(nodes), appOn(nodes)]);
  const lock = await busy.acquire(key);
  const ran: string[] = [];
  const calls = [other.withLock(key, () => ran.push('other'))];
  await until(async () =>
    (await Promise.all(nodes.map(({ admin }) => admin.exists(`{lock:${key}}:waiters`)))).every(Boolean),
  );
  await sleep(200); // More than the two can disagree about the nodes' time.
  for (let n = 0; n < 50; n++) calls.push(busy.withLock(key, () => ran.push('busy')));
  await lock.release();
  await Promise.all(calls);
  expect(ran.indexOf('other')).toBe(0);
});

test('a thousand local waiters cost a few requests while they wait, and run in order', async () => {
  const [holder, app] = await Promise.all([appOn(nodes), appOn(nodes)]);
  const lock = await holder.acquire(key);
  const before = await scriptsRun(nodes[0]!);
  const ran: number[] = [];
  const asked = Array.from({ length: 1000 }, (_, n) => n);
  const calls = Promise.all(asked.map((n) => app.withLock(key, () => ran.push(n), { wait: '50s' })));
  await sleep(500);
  expect((await scriptsRun(nodes[0]!)) - before).toBeLessThan(20);
  await holder.untilWaiting(key, 1000);
  await lock.release();
  await calls;
  expect(ran).toEqual(asked);
});

test('a release wakes a waiter, who would otherwise look again only after a second', async () => {
  const [a, b] = await Promise.all([appOn(nodes), appOn(nodes)]);
  let lock = await a.acquire(key);
  // That many looks would outlast the test.
  for (let round = 0; round < 70; round++) {
    const { granted } = await (round % 2 ? a : b).queue(key, 0);
    await lock.release();
    lock = await granted;
  }
  expect(lock.held).toBe(true);
});

test.each(['kill', 'freeze'] as const)('a waiter that suffers a %s does not hold up the next', async (fault) => {
  const [holder, next] = await Promise.all([appOn(nodes), appOn(nodes)]);
  const waiter = await Child.start('app', { strategy: specOn(nodes.map(({ port }) => port)), snowflake: false });
  const lock = await holder.acquire(key);
  void waiter.call('enter', key, { wait: '50s' });
  await holder.untilWaiting(key, 1);
  await waiter[fault]();
  // A killed process is no longer counted. The nodes would remember a frozen one for five seconds.
  await holder.untilWaiting(key, fault === 'kill' ? 0 : 1);
  const { granted } = await next.queue(key, fault === 'kill' ? 0 : 1, { wait: '3s' });
  await lock.release();
  expect((await granted).held).toBe(true);
});

test('a waiter whose wake-up is lost gets in at its next look, and the listeners are replaced', async () => {
  const [holder, { app, proxies }] = await Promise.all([appOn(nodes), appThroughProxies(nodes)]);
  const lock = await holder.acquire(key);
  const { granted } = await app.queue(key, 0, { wait: '2500ms' });
  expect(proxies.map((proxy) => proxy.dropListeners())).toEqual([1, 1, 1]);
  await lock.release();
  expect((await granted).held).toBe(true);
  // Sooner than the heartbeat would.
  await until(() => proxies.every(({ connections }) => connections.some(({ listens }) => listens)), 6000);
});

test('over a slow link, which sends steps at once, the waiters of many keys all go on rechecking', async () => {
  const { app, proxies } = await appThroughProxies(nodes);
  for (const proxy of proxies) proxy.delay = 2;
  // The first round trips may have been quick, and a connection remembers that.
  for (const proxy of proxies) proxy.reset();
  for (let n = 0; n < 50; n++) await until(() => app.inspect(key));
  const taken = Array.from({ length: 32 }, (_, n) => `${key}-${n}`);
  // Another client's locks end without a wake-up.
  await Promise.all(nodes.flatMap(({ admin }) => taken.map((each) => admin.set(`lock:${each}`, 'other', 'PX', 1000))));
  const calls = taken.map((each) => app.withLock(each, () => each, { wait: '5s' }).catch(({ code }) => code));
  expect(await Promise.all(calls)).toEqual(taken);
});

test('dead waiters are cleared while the key stays held', async () => {
  const app = await appOn(nodes);
  await app.acquire(key);
  const waiters = `{lock:${key}}:waiters`;
  const dead = Object.fromEntries(Array.from({ length: 500 }, (_, n) => [`dead/${n}/host`, `1 1 ${Date.now() - 1}`]));
  for (const { admin } of nodes) await admin.hset(waiters, dead);
  // Not queue(), whose inspect would clear them too.
  app.acquire(key).catch(() => {});
  await until(async () => (await nodes[0]!.admin.hlen(waiters)) === 1);
  expect((await app.inspect(key)).waiting).toBe(1);
});

test('a call that tries once overtakes no waiter, of this process or another', async () => {
  const [holder, { app, proxies }] = await Promise.all([appOn(nodes), appThroughProxies(nodes)]);
  await holder.acquire(key);
  const { granted } = await app.queue(key, 0);
  for (const proxy of proxies) proxy.dropListeners();
  // Free, and nobody has been told.
  await Promise.all(nodes.map(({ admin }) => admin.del(`lock:${key}`)));
  expect(await Promise.all([app.tryAcquire(key), holder.tryAcquire(key)])).toEqual([null, null]);
  await granted;
});

test("it and a plain SET NX client exclude each other, and a waiter follows that client's delete", async () => {
  const app = await appOn(nodes);
  const name = `lock:${key}`;
  const setNx = () => Promise.all(nodes.map(({ admin }) => admin.set(name, 'other', 'PX', 60_000, 'NX')));
  await app.withLock(key, async () => {
    await until(async () => (await valuesOf(nodes, name)).every(Boolean));
    expect(await setNx()).toEqual([null, null, null]);
    expect(await nodes[0]!.admin.pttl(name)).toBeGreaterThan(0);
  });
  await until(async () => !(await valuesOf(nodes, name)).some(Boolean));
  await setNx();
  const { granted } = await app.queue(key, 0);
  expect(await app.inspect(key)).toEqual({ holders: [{}], waiting: 1 });
  await Promise.all(nodes.map(({ admin }) => admin.del(name)));
  const deletedAt = moment();
  await granted;
  expect(moment() - deletedAt).toBeLessThan(1000);
});

test('idle nodes keep no key for any lock', async () => {
  const namespace = 'idle';
  const apps = await Promise.all([appOn(nodes, { namespace }), appOn(nodes, { namespace })]);
  await Promise.all(Array.from({ length: 40 }, (_, n) => apps[n % 2]!.withLock(`key ${n % 5}`, () => sleep(1))));
  for (const { admin } of nodes) {
    await until(async () => (await admin.keys('*idle*')).length === 1, 5000);
    expect(await admin.keys('*idle*')).toEqual(['idle:{fence}:token']);
  }
});
