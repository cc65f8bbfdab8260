import { spawn } from 'node:child_process';
import { readdirSync, readlinkSync } from 'node:fs';
import { beforeAll, describe, expect, it } from '@jest/globals';
import fc from 'fast-check';
import type { Backend } from '../../../lib/core/strategy.js';
import { freePort } from '../../support/ports.js';
import { Program } from '../../support/program.js';
import { block, sleep, until } from '../../support/time.js';
import { jars, QUICK_START, ZooKeeperServer } from '../../support/zookeeper-server.js';
import { connect, connectByProxy, hold, newKey, operator, Request, spyOn, take, wait } from './support.js';

let server: ZooKeeperServer;
let admin: Awaited<ReturnType<typeof operator>>;
const open = (sessionTimeout?: number) => connect({ connect: server.connect, sessionTimeout });
const nodes = (key: string) => admin.list(`/locks/${key}`);
const unavailable = { code: 'BACKEND_UNAVAILABLE' };

beforeAll(async () => {
  server = await ZooKeeperServer.start();
  admin = await operator({ connect: server.connect });
});

describe('a short disconnect', () => {
  it('loses no lock and no place, and nobody hears of it', async () => {
    const [{ backend, proxy }, other, key] = [await connectByProxy(server), await open(), newKey()];
    const queue = [await hold(backend, key), await wait(other, key), await wait(backend, key), await wait(other, key)];
    const before = await nodes(key);
    proxy.reset();
    await backend.ping();
    await queue[0]!.renew();
    expect(await nodes(key)).toEqual(before);
    for (const request of queue) await (await request.hears('held')).release();
    expect(queue.map(({ heard }) => `${heard}`)).toEqual(['held,held', 'busy,held', 'busy,held', 'busy,held']);
  });

  it("doesn't hide a release from a waiter, or a deleted node from a holder", async () => {
    const [{ backend, proxy }, other, key, own] = [await connectByProxy(server), await open(), newKey(), newKey()];
    const [rival, waiter, holder] = [await hold(other, key), await wait(backend, key), await hold(backend, own)];
    proxy.drop();
    await rival.release();
    await admin.delete(`/locks/${own}/${(await nodes(own))[0]}`);
    proxy.heal();
    expect((await waiter.hears('held')).token).toBeGreaterThan(rival.token);
    await holder.hears('lost');
  });

  it('survives a write to a socket that was reset while the event loop stood still', async () => {
    const own = await ZooKeeperServer.start();
    const backend = await connect({ connect: own.connect });
    const holder = await hold(backend, 'held');
    void own.kill();
    block(300);
    const requests = ['a', 'b', 'c'].map((key) => new Request(backend, key));
    await own.restart();
    for (const request of requests) await request.hears('held');
    await holder.renew();
    expect(holder.heard).not.toContain('lost');
  });
});

describe('a lost reply', () => {
  it.each(['requests', 'replies'] as const)(
    'leaves one node for each create, in order, if %s are lost',
    async (way) => {
      const [{ backend, proxy }, key] = [await connectByProxy(server), newKey()];
      const holder = await hold(backend, key);
      proxy.drop(way);
      const waiters = [1, 2, 3].map(() => new Request(backend, key));
      await until(async () => (await nodes(key)).length === (way === 'replies' ? 4 : 1));
      const applied = await nodes(key);
      proxy.reset();
      proxy.heal();
      await waiters[2]!.hears('busy');
      expect(await nodes(key)).toHaveLength(4);
      expect(await nodes(key)).toEqual(expect.arrayContaining(applied));
      await holder.release();
      for (const waiter of waiters) await (await waiter.hears('held')).release();
      expect(await nodes(key)).toEqual([]);
    },
  );

  it('leaves no node for a create whose caller gave up meanwhile', async () => {
    const [{ backend, proxy }, key] = [await connectByProxy(server), newKey()];
    await admin.ensure(`/locks/${key}`);
    proxy.drop('replies');
    const request = new Request(backend, key);
    await until(async () => (await nodes(key)).length === 1);
    const released = request.ticket.release();
    proxy.heal();
    await released;
    expect(await nodes(key)).toEqual([]);
    expect(request.heard).toEqual([]);
  });

  it('leaves no path behind that never had a node', async () => {
    const [backend, key] = [await open(), newKey()];
    let released: Promise<void> | undefined;
    spyOn('create', function (original, path, data, mode) {
      if (path.endsWith(key)) original(path, data, mode, () => ((released = request.ticket.release()), this.drop()));
    });
    const request: Request = new Request(backend, key);
    await until(() => released !== undefined);
    await released;
    await backend.ping();
    expect(await admin.get(`/locks/${key}`)).toBeUndefined();
  });

  it('deletes a second node for one request, as a create that was applied late leaves', async () => {
    const [backend, key] = [await open(), newKey()];
    await admin.ensure(`/locks/${key}`);
    spyOn(
      'create',
      (original, path, data, mode, reply) => (original(path, data, mode), original(path, data, mode, reply)),
    );
    await hold(backend, key);
    await until(async () => `${await nodes(key)}`.length === 55);
    expect(await nodes(key)).toEqual([expect.stringMatching(/0000000001$/)]);
  });

  it.each(['requests', 'replies'] as const)('still ends in a delete, if %s are lost', async (way) => {
    const [{ backend, proxy }, key] = [await connectByProxy(server), newKey()];
    const [holder, waiter] = [await hold(backend, key), await wait(await open(), key)];
    proxy.drop(way);
    const released = holder.ticket.release();
    if (way === 'replies') await waiter.hears('held');
    proxy.reset();
    proxy.heal();
    await released;
    await waiter.hears('held');
    expect(await nodes(key)).toHaveLength(1);
  });

  it("doesn't apply a slot's change twice", async () => {
    const { backend, proxy } = await connectByProxy(server);
    await backend.updateSlot(3, () => '0');
    const updated = backend.updateSlot(3, (stored) => (proxy.drop('replies'), `${Number(stored) + 1}`));
    await until(async () => (await admin.get('/nestjs-distributed/workers/3'))!.data === '1');
    proxy.heal();
    await expect(updated).rejects.toMatchObject(unavailable);
    await backend.ping();
    expect((await admin.get('/nestjs-distributed/workers/3'))!.data).toBe('1');
  });
});

describe('an outage', () => {
  it('is reported as one, and work goes on in the same session after it', async () => {
    const own = await ZooKeeperServer.start();
    const backend = await connect({ connect: own.connect });
    const [holder, waiter, leaver] = [await hold(backend, 'a'), await wait(backend, 'a'), await hold(backend, 'b')];
    await own.kill();
    await waiter.hears('failed');
    const newcomer = new Request(backend, 'b');
    holder.heard.length = 0;
    holder.ticket.renew();
    expect([newcomer.heard, holder.heard]).toEqual([['failed'], ['failed']]);
    expect(newcomer.error).toMatchObject({ ...unavailable, message: expect.stringContaining(own.connect) });
    for (const call of [
      backend.ping(),
      backend.inspect('a'),
      backend.updateSlot(1, () => ''),
      leaver.ticket.release(),
    ]) {
      await expect(call).rejects.toMatchObject(unavailable);
    }

    await own.boot();
    await Promise.all([holder.hears('held'), waiter.hears('busy'), newcomer.hears('held')]);
    expect(backend.logs).toEqual([expect.stringContaining('is unavailable'), expect.stringContaining('Connected')]);
  });

  it('ends in a new session when the server comes back empty', async () => {
    const own = await ZooKeeperServer.start();
    const backend = await connect({ connect: own.connect });
    const holder = await hold(backend, 'a');
    await own.restart({ empty: true });
    await holder.hears('lost');
    expect((await hold(backend, 'a')).heard).not.toContain('busy');
  });

  it("doesn't hold up close, or block the event loop in it", async () => {
    const { backend, proxy } = await connectByProxy(server);
    const key = newKey();
    await hold(backend, key);
    const { stat }: any = await admin.get(`/locks/${key}/${(await nodes(key))[0]}`);
    const connected = async () => (await server.ask('cons')).includes(`sid=0x${stat.ephemeralOwner}`);
    expect(await connected()).toBe(true);
    proxy.hold();
    await backend.close();
    proxy.heal();
    // Had the driver been left to close, it would have sent the request that ends the session, and waited.
    await until(async () => !(await connected()));
    await admin.session.ping();
    expect(await nodes(key)).toHaveLength(1);
    await expect(backend.ping()).rejects.toMatchObject(unavailable);
  });
});

describe('the session', () => {
  it('is what a lock lasts, as the server granted it and whatever ttl one lock asks for', async () => {
    const backend = await open(120_000);
    expect((await hold(backend, newKey(), { ttl: 500 })).duration).toBe(60_000);
    expect(backend.logs).toEqual([expect.stringContaining('granted a session timeout of 60000 ms, not 120000 ms')]);
  });

  it("defaults to the module's ttl", async () => {
    const backend = await connect({ connect: server.connect }, { ttl: 7000 });
    expect((await hold(backend, newKey())).duration).toBe(7000);
  });

  it('counts a grant from before the request that proves it', async () => {
    const { backend, proxy } = await connectByProxy(server, { sessionTimeout: 6000 });
    const holder = await hold(backend, newKey());
    await holder.renew();
    proxy.hold('replies');
    holder.ticket.renew();
    const asked = performance.now();
    await admin.session.ping();
    proxy.heal();
    await until(() => holder.heard.length === 3);
    expect(holder.since).toBeLessThanOrEqual(asked);
  });

  it('expires for a holder that is cut off, but only after its deadline, and a new one follows', async () => {
    const [{ backend, proxy }, key] = [await connectByProxy(server, { sessionTimeout: 2000 }), newKey()];
    const [holder, waiter, rival] = [await hold(backend, key), await wait(backend, key), await wait(await open(), key)];
    await holder.renew();
    proxy.drop();
    const unsent = new Request(backend, newKey());
    const renewing = setInterval(() => holder.ticket.renew(), 20);
    await rival.hears('held').finally(() => clearInterval(renewing));
    expect(rival.grantedAt).toBeGreaterThan(holder.deadline);

    proxy.heal();
    await Promise.all([holder.hears('lost'), waiter.hears('lost'), unsent.hears('held')]);
    await Promise.all([holder.ticket.release(), waiter.ticket.release()]);
    const again = await wait(backend, key);
    await rival.release();
    expect((await again.hears('held')).token).toBeGreaterThan(rival.token);
  });

  it('ends at close, which frees its locks at once', async () => {
    const [backend, key] = [await open(), newKey()];
    await hold(backend, key);
    await backend.close();
    expect(await nodes(key)).toEqual([]);
  });

  it('keeps its socket from a child process, and its locks through that', async () => {
    const sockets = (pid: number | 'self') =>
      readdirSync(`/proc/${pid}/fd`).filter((fd) => readlinkSync(`/proc/${pid}/fd/${fd}`).startsWith('socket:'));
    const backend = await open();
    const holder = await hold(backend, newKey());
    const child = new Program(spawn('sleep', ['60'], { stdio: 'ignore' }));
    expect(await until(() => sockets(child.process.pid!))).toEqual([]);
    await holder.renew();
    expect(holder.heard).toEqual(['held', 'held']);
  });
});

it('starts a path afresh when its sequence numbers have run out, and lets nobody in twice', async () => {
  const own = new ZooKeeperServer(await freePort());
  const program = ['-cp', jars('zookeeper', 'slf4j-nop'), 'test/strategies/zookeeper/NearlySpent.java', own.dataFolder];
  expect(await new Program(spawn('java', [...QUICK_START, ...program])).exited).toBe(0);
  await own.boot();
  const [a, b] = [await connect({ connect: own.connect }), await connect({ connect: own.connect })];
  const [first, second] = [await hold(a, 'hot'), await wait(b, 'hot')];
  const third = await new Request(a, 'hot').hears('failed');
  expect(third.error!.message).toContain('/locks/hot has no sequence numbers left');
  await first.release();
  await second.hears('held');
  expect(third.heard).not.toContain('held');
  await second.release();
  expect((await third.hears('held')).token).toBeGreaterThan(second.token);
});

it('admits no rivals together, strands nobody and leaves nothing, with connections dropped at random requests', async () => {
  const options = { connect: `${server.connect}/random`, sessionTimeout: 15_000 };
  const backends = [await connect(options), await connect(options), await connect(options)];
  const dice = fc.sample(fc.noBias(fc.nat(59)), { seed: 7, numRuns: 5003 });
  let [rolls, drops] = [0, 0];
  const roll = () => dice[rolls++ % dice.length]!;
  for (const method of ['create', 'list', 'get', 'delete'] as const) {
    spyOn(method, function (original: any, ...args) {
      original(...args);
      if (roll() === 0 && ++drops) this.drop();
    });
  }

  const kinds = [{ kind: 'exclusive' }, { kind: 'shared' }, { kind: 'limited', limit: 2 }] as const;
  const inside: string[] = [];
  let keptUntil = 0;
  const work = async (backend: Backend) => {
    for (let turn = 0; turn < 30; turn++) {
      const request = kinds[roll() % 3]!;
      if (roll() < 15) await new Request(backend, 'key', request).release();
      const ticket = await take(backend, 'key', request);
      inside.push(request.kind);
      expect(inside.join()).toMatch(/^(exclusive|limited(,limited)?|shared(,shared)*)$/);
      expect(performance.now()).toBeGreaterThan(keptUntil);
      const start = performance.now();
      if (request.kind !== 'exclusive' || roll() > 15) await sleep(1);
      else
        await ticket.keep(20).then(
          () => (keptUntil = start + 20),
          () => {},
        );
      inside.pop();
      await until(() => ticket.release().then(() => true));
    }
  };
  await Promise.all(backends.flatMap((backend) => [1, 2, 3, 4].map(() => work(backend))));
  expect(drops).toBeGreaterThan(20);
  await until(async () => (await admin.list('/random/locks')).length === 0);
});
