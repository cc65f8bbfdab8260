import { afterEach, beforeAll, expect, it } from '@jest/globals';
import { block, until } from '../../support/time.js';
import { ZooKeeperEnsemble } from '../../support/zookeeper-server.js';
import { connect, hold, newKey, Request, take, wait } from './support.js';

let ensemble: ZooKeeperEnsemble;
beforeAll(async () => void (ensemble = await ZooKeeperEnsemble.start()));
afterEach(() => ensemble.boot());

const open = (sessionTimeout?: number) => connect({ connect: ensemble.connect, sessionTimeout });

it('loses no lock and no place in the queue to a leader election', async () => {
  const [a, b, key] = [await open(), await open(), newKey()];
  const queue = [await hold(a, key), await wait(b, key), await wait(a, key), await wait(b, key)];
  await (await ensemble.leader()).kill();
  await until(() => a.ping().then(() => true));
  await queue[0]!.renew();
  for (const [index, request] of queue.entries()) {
    await request.hears('held');
    expect(queue.slice(index + 1).flatMap(({ heard }) => heard)).not.toContain('held');
    await request.release();
  }
  expect(queue.flatMap(({ heard }) => heard)).not.toContain('lost');
  expect(queue.map(({ token }) => token)).toEqual(queue.map(({ token }) => token).sort((x, y) => x - y));
});

it('moves away from a server that has frozen before its grant runs out', async () => {
  const followers = await ensemble.followers();
  const backend = await connect({ connect: followers.map((each) => each.connect).join(), sessionTimeout: 9000 });
  const holder = await hold(backend, newKey());
  const { deadline } = holder;
  const inUse = (await followers[0]!.ask('cons')).includes('to=9000') ? followers[0]! : followers[1]!;
  inUse.freeze();
  await until(() => (holder.ticket.renew(), holder.since > deadline - holder.duration + 100));
  expect(holder.since).toBeLessThan(deadline);
  expect(holder.heard).not.toContain('lost');
});

it("doesn't count on a request that a follower never reported to the leader", async () => {
  const [leader, [follower], key] = [await ensemble.leader(), await ensemble.followers(), newKey()];
  const rival = await connect({ connect: leader.connect });
  const backend = await connect({ connect: follower!.connect, sessionTimeout: 4000 });
  await (await take(backend, key)).release();
  block(1200); // No heartbeat either.
  const [since, duration] = await new Promise<number[]>((resolve) => {
    const held = (_: number, ...lease: number[]) => (follower!.freeze(), resolve(lease));
    backend.request(
      { key, kind: 'exclusive', limit: 1, ttl: 4000, queue: true },
      { held, busy() {}, lost() {}, failed() {} },
    );
  });
  expect((await hold(rival, key)).grantedAt).toBeGreaterThan(since! + duration!);
});

it("doesn't take a follower's answers for proof once the quorum is gone", async () => {
  const [leader, [follower, other]] = [await ensemble.leader(), await ensemble.followers()];
  const backend = await connect({ connect: follower!.connect, sessionTimeout: 3000 });
  const holder = await hold(backend, newKey());
  leader.freeze();
  other!.freeze();
  const frozen = performance.now() + 50;
  await until(() => (holder.ticket.renew(), holder.heard.includes('failed')));
  expect(holder.since).toBeLessThan(frozen);
  await expect(backend.ping()).rejects.toMatchObject({ code: 'BACKEND_UNAVAILABLE' });
});

it('carries its session through a restart of every server, and deletes what was released meanwhile', async () => {
  const [backend, key] = [await open(), newKey()];
  const holder = await hold(backend, key);
  await Promise.all(ensemble.servers.map((server) => server.kill()));
  const next = await new Request(backend, key).hears('failed');
  await expect(holder.ticket.release()).rejects.toMatchObject({ code: 'BACKEND_UNAVAILABLE' });
  await ensemble.boot();
  expect((await next.hears('held')).token).toBeGreaterThan(holder.token);
  expect(await backend.inspect(key)).toMatchObject({ holders: [{ fencingToken: next.token }], waiting: 0 });
  expect(backend.logs.join()).not.toContain('expired');
});
