import { readFileSync } from 'node:fs';
import { beforeAll, beforeEach, describe, expect, test } from '@jest/globals';
import { owned } from '../../../support/ioredis.js';
import type { RedisServer } from '../../../support/redis-server.js';
import { moment, until } from '../../../support/time.js';
import { appOn, appThroughProxies, MARKER, startNodes, UNAVAILABLE, valuesOf } from './support.js';

const RELEASED_SCRIPT = readFileSync('test/strategies/redis/redlock/released-script.lua', 'utf8');

let nodes: RedisServer[];
let [key, keys] = ['', 0];
beforeAll(async () => void (nodes = await startNodes(3)));
beforeEach(() => void (key = `key-${++keys}-`));

const untilOnAll = () => until(async () => (await valuesOf(nodes, `lock:${key}`)).every(Boolean));

describe('list', () => {
  test('finds each lock that a majority has, past a silent node, and no stray vote', async () => {
    const { app, proxies } = await appThroughProxies(nodes);
    for (const [index, { admin }] of nodes.entries()) {
      await app.acquire(key + index);
      await until(() => admin.del(`lock:${key}${index}`));
    }
    await nodes[0]!.admin.set(`lock:${key}stray`, 'vote');
    const listed = async () => (await app.list({ prefix: key })).map((lock) => lock.key.slice(key.length));
    expect(await until(async () => (await listed()).join() === '0,1,2')).toBe(true);
    proxies[2]!.hold();
    // The silent node may be the second that has it.
    expect(await listed()).toEqual(['0', '1', '2', 'stray']);
  });

  test('is refused where too many nodes have lost their data to know', async () => {
    const own = await startNodes(3);
    const app = await appOn(own);
    await app.acquire(key);
    for (const { admin } of own.slice(1)) await admin.flushall();
    await own[0]!.admin.acl('SETUSER', 'default', '-scan');
    await expect(app.list()).rejects.toMatchObject(UNAVAILABLE);
  });
});

describe('revoke', () => {
  test('leaves the key with a holder that is cut off until its lease ends', async () => {
    const [{ app, proxies }, operator] = await Promise.all([appThroughProxies(nodes), appOn(nodes)]);
    const lock = await app.acquire(key, { ttl: 1500 });
    await untilOnAll();
    for (const proxy of proxies) proxy.drop();
    const heldAtGrant = operator.acquire(key).then(() => lock.held);
    expect([await operator.revoke(key), lock.held, await heldAtGrant]).toEqual([1, false, false]);
  });

  test('reaches a holder that missed the message at its next renewal', async () => {
    const [{ app, proxies }, operator] = await Promise.all([appThroughProxies(nodes), appOn(nodes)]);
    const lock = await app.acquire(key, { ttl: 2000 });
    for (const proxy of proxies) proxy.dropListeners();
    expect(await operator.revoke(key)).toBe(1);
    expect(lock.signal.reason.message).toContain('It was revoked.');
  });

  test("refuses another client's lock, and leaves it", async () => {
    for (const { admin } of nodes) await admin.set(`lock:${key}`, 'theirs');
    await expect((await appOn(nodes)).revoke(key)).rejects.toThrow(/held by another client/);
    expect(await valuesOf(nodes, `lock:${key}`)).toEqual(['theirs', 'theirs', 'theirs']);
  });
});

test("a job's record outlives a node that loses it and one that is silent, and list gives the latest", async () => {
  const { app, proxies } = await appThroughProxies(nodes);
  const [ticks, hash] = [app.backend.ticks!, 'lock:%ticks:redlock'];
  const stored = () => Promise.all(nodes.map(({ admin }) => admin.hget(hash, JSON.stringify(key))));
  const write = async (record: string) => {
    await ticks.update(key, () => record);
    await until(async () => (await stored()).every((value) => value?.includes(record)));
  };
  await write('first');
  const [stale] = await stored();
  await write('second');
  for (const [index, { admin }] of nodes.entries()) {
    await admin.hset(hash, JSON.stringify(key), stale!);
    proxies[(index + 1) % 3]!.hold('replies');
    expect((await ticks.list()).get(key)).toBe('second');
    await admin.del(hash);
    let read: string | undefined;
    await ticks.update(key, (record) => void (read = record));
    expect(read).toBe('second');
    proxies[(index + 1) % 3]!.heal();
    await write('second');
  }
});

describe('beside an instance of the last release', () => {
  /** It listens as one does, and runs that release's script on every node. */
  async function releasedInstance() {
    const process = `${key}/1/old`;
    const messages: string[] = [];
    for (const { admin } of nodes) {
      const listener = owned(admin.duplicate()).on('message', (_, message) => messages.push(message));
      await listener.subscribe(`nestjs-distributed:${process}`);
    }
    const run = async ({ admin }: RedisServer, step: unknown[]) => {
      const args = [JSON.stringify([step]), process, '{', '}:', 60_000];
      return ((await admin.eval(RELEASED_SCRIPT, 3, '{fence}:token', `lock:${key}`, MARKER, ...args)) as any[])[0];
    };
    const step = (...words: unknown[]) => Promise.all(nodes.map((node) => run(node, words)));
    const acquire = (ttl: number) => step('acquire', '1', `${ttl}`, `${(Date.now() + 1000) * 1000}`, '1');
    return { step, acquire, messages };
  }

  test('each excludes the other and wakes it, and tokens grow', async () => {
    const [app, old] = [await appOn(nodes), await releasedInstance()];
    const [[, token]] = await old.acquire(60_000);
    expect(await app.tryAcquire(key)).toBeNull();
    const { granted } = await app.queue(key, 0);
    expect((await old.step('inspect')).map(([waiting]) => waiting)).toContain(1);
    await old.step('release', '1', 0);
    expect((await granted).fencingToken).toBeGreaterThan(token);

    await untilOnAll();
    expect((await old.acquire(60_000)).map(([vote]) => vote)).toEqual([0, 0, 0]);
    await old.step('wait', '1', 1, 5000);
    await (await granted).release();
    await until(() => old.messages.includes(`0 lock:${key}`));
  });

  test('revoking its lock refuses its renewals, and frees the key only when its ttl ends', async () => {
    const [app, old] = [await appOn(nodes), await releasedInstance()];
    const askedAt = moment();
    const [[, token]] = await old.acquire(1500);
    const revoked = app.revoke(key);
    await until(async () => (await valuesOf(nodes, `lock:${key}`)).every((value) => value!.includes('revoked')));
    for (const name of ['extend', 'spread']) expect(await old.step(name, '1', '60000', `${token}`)).toEqual([2, 2, 2]);
    expect(await revoked).toBe(1);
    expect(moment() - askedAt).toBeGreaterThanOrEqual(1499);
  });
});
