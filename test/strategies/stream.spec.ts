import { expect, test } from '@jest/globals';
import { Child } from '../support/child.js';
import { Proxy } from '../support/proxy.js';
import { RedisServer } from '../support/redis-server.js';

test('in a steady stream of more calls than a far Redis can serve, once is served about as often as withLock', async () => {
  const proxy = await Proxy.start((await RedisServer.start()).port);
  const strategy = { kind: 'redis', options: { url: proxy.url, grace: 0 } };
  const crowd = await Child.start('crowd', { strategy });
  proxy.delay = 300;
  const { lock, once } = await crowd.call('stream', 1000, '1s');
  proxy.heal();
  const overloaded = { served: expect.any(Number), BACKEND_UNAVAILABLE: expect.any(Number) };
  expect([lock, once]).toEqual([overloaded, overloaded]);
  expect(once.served).toBeGreaterThan(lock.served * 0.8);
  expect(await crowd.call('findLosses')).toEqual([]);
});
