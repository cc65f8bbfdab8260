import { expect, test } from '@jest/globals';
import { Child } from '../support/child.js';
import { Proxy } from '../support/proxy.js';
import { RedisServer } from '../support/redis-server.js';

test('in a steady stream of more calls than a far Redis can serve, once is served about as often as withLock', async () => {
  const proxy = await Proxy.start((await RedisServer.start()).port);
  const strategy = { kind: 'redis', options: { url: proxy.url, grace: 0 } };
  const crowds = await Promise.all([1, 2].map(() => Child.start('crowd', { strategy })));
  proxy.delay = 300;
  const [lock, once] = await Promise.all(['lock', 'once'].map((kind, at) => crowds[at]!.call('stream', kind, '1s')));
  proxy.heal();
  expect(lock.served).toBeGreaterThan(400);
  expect(once.served).toBeGreaterThan(lock.served / 2);
  expect(await crowds[1]!.call('findLosses')).toEqual([]);
});
