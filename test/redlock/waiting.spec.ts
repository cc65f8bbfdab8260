import { beforeAll, beforeEach, expect, test } from '@jest/globals';
import { Child } from '../support/child.js';
import type { RedisServer } from '../support/redis-server.js';
import { moment, sleep, until } from '../support/time.js';
import { appOn, scriptsRun, specOn, startNodes, valuesOf } from './support.js';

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
  await sleep(700);
  expect((await scriptsRun(nodes[0]!)) - before).toBeLessThan(8);
  await holder.untilWaiting(key, 1000);
  await lock.release();
  await calls;
  expect(ran).toEqual(asked);
});

test('a release wakes a waiter, who would otherwise look again only after seconds', async () => {
  const [a, b] = await Promise.all([appOn(nodes), appOn(nodes)]);
  let lock = await a.acquire(key);
  // Twenty-five reminders would outlast the test.
  for (let round = 0; round < 25; round++) {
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
  // The nodes would remember it for ten seconds.
  const { granted } = await next.queue(key, 1, { wait: '6s' });
  await lock.release();
  expect((await granted).held).toBe(true);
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
