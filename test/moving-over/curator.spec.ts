import { beforeAll, expect, test } from '@jest/globals';
import { zookeeper } from 'nestjs-distributed/zookeeper';
import { startApp } from '../support/app.js';
import { Curator } from '../support/curator.js';
import { until } from '../support/time.js';
import { ZooKeeperServer } from '../support/zookeeper-server.js';
import { addOne, countIn, newCounter } from './counter.js';

let connect: string;
let curator: Curator;

beforeAll(async () => {
  ({ connect } = await ZooKeeperServer.start());
  curator = await Curator.start(connect);
});

async function locksAt(root: string, strategies = {}) {
  return (await startApp({ strategy: zookeeper({ connect, root }), strategies, namespace: 'shop' })).locks;
}

test("with root set to the parent of Curator's paths, both take turns in one queue and lose no count", async () => {
  const [locks, file] = [await locksAt('/billing/mutexes'), newCounter()];
  const starter = await locks.acquire('stock:42');
  const theirs = curator.count('/billing/mutexes/stock:42', file, 30);
  await until(async () => (await locks.inspect('stock:42')).waiting === 1);
  expect(countIn(file)).toBe(0);
  await starter.release();
  for (let done = 0; done < 30; done++) await locks.withLock('stock:42', () => addOne(file));
  await theirs;
  expect(countIn(file)).toBe(60);
});

test('a deeper path needs a strategy with its own root, since a slash in a key is no step of the path', async () => {
  const locks = await locksAt('/billing/mutexes', { orders: zookeeper({ connect, root: '/billing/mutexes/orders' }) });
  expect(await curator.acquire('/billing/mutexes/orders/7', 10_000)).toBe(true);
  expect(await locks.tryAcquire('orders/7')).not.toBeNull();
  expect(await locks.tryAcquire('7', { strategy: 'orders' })).toBeNull();
  await curator.release('/billing/mutexes/orders/7');
  await locks.acquire('7', { strategy: 'orders' });
  expect(await curator.acquire('/billing/mutexes/orders/7', 50)).toBe(false);
});
