import { beforeAll, expect, test } from '@jest/globals';
import { WithLock, type DistributedOptions, type Strategy } from 'nestjs-distributed';
import { redis } from 'nestjs-distributed/redis';
import { zookeeper } from 'nestjs-distributed/zookeeper';
import { startApp } from '../support/app.js';
import { RedisServer } from '../support/redis-server.js';
import { gate } from '../support/time.js';
import { ZooKeeperServer } from '../support/zookeeper-server.js';
import { repeatsBetween } from './ids.js';

let previous: Strategy;
let next: Strategy;

beforeAll(async () => {
  const [{ url }, { connect }] = await Promise.all([RedisServer.start(), ZooKeeperServer.start()]);
  [previous, next] = [redis({ url }), zookeeper({ connect })];
});

class OneLock {
  @WithLock('stock', { wait: 0 })
  async run(work: () => unknown) {
    return work();
  }
}

class BothLocks {
  @WithLock('stock', { wait: 0 })
  @WithLock('stock', { wait: 0, strategy: 'next' })
  async run(work: () => unknown) {
    return work();
  }
}

async function release(options: DistributedOptions, Service: typeof OneLock) {
  const { app, ...services } = await startApp(options, { providers: [Service] });
  return { ...services, service: app.get(Service) };
}

// The worker id is fixed so that the releases would meet on one slot, as they otherwise do only by chance.
const before = () => release({ strategy: previous }, OneLock);
const first = () =>
  release({ strategy: previous, strategies: { next }, snowflake: { datacenterId: 0, workerId: 3 } }, BothLocks);
const second = (datacenterId = 1) => release({ strategy: next, snowflake: { datacenterId, workerId: 3 } }, OneLock);

async function excludes(holder: OneLock, rival: OneLock) {
  const [entered, finish] = [gate(), gate()];
  const holding = holder.run(() => (entered.open(), finish.opened));
  await Promise.race([entered.opened, holding]);
  const outcome = await rival.run(() => 'ran').catch((error) => error.code);
  finish.open();
  await holding;
  return outcome === 'LOCK_TIMEOUT';
}

test('each release excludes the one before it, and skipping the first excludes nobody', async () => {
  const { service: b } = await first(); // Its fixed slot is taken before a free one is picked.
  const [{ service: a }, { service: c }] = [await before(), await second()];
  expect([await excludes(a, b), await excludes(b, a), await excludes(b, c), await excludes(c, b)]).not.toContain(false);
  expect([await excludes(a, c), await excludes(c, a)]).toEqual([false, false]);
});

test("tokens don't carry over, and under both locks current() gives the new strategy's", async () => {
  const [{ locks, service }, after] = [await first(), await second()];
  const oldToken = await locks.withLock('stock', (lock) => lock.fencingToken);
  const underBoth = (await service.run(() => locks.current()!.fencingToken)) as number;
  const newToken = await after.locks.withLock('stock', (lock) => lock.fencingToken);
  expect(underBoth).toBeLessThan(newToken);
  expect(newToken).toBeLessThan(oldToken);
});

test.each([
  [1, false],
  [0, true],
])("marks don't carry over: with the second release in datacenter %i, repeats: %p", async (datacenterId, repeats) => {
  const [one, other] = [await first(), await second(datacenterId)];
  expect(
    repeatsBetween(
      () => one.ids.nextBigInt(),
      () => other.ids.nextBigInt(),
    ) > 0,
  ).toBe(repeats);
});
