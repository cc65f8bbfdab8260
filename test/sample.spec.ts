import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { expect, test } from '@jest/globals';
import { RedisServer } from './support/redis-server.js';
import { ZooKeeperServer } from './support/zookeeper-server.js';

test.each([
  ['one process on memory', async () => ({})],
  ['3 processes on redis', async () => ({ REDIS_URL: (await RedisServer.start()).url })],
  ['3 processes on zookeeper', async () => ({ ZOOKEEPER_CONNECT: (await ZooKeeperServer.start()).connect })],
])('the flash sale oversells only without the lock, in %s', async (where, settings) => {
  const env = { PATH: process.env.PATH, ...(await settings()) };
  const { stdout } = await promisify(execFile)(process.execPath, ['build/sample/flash-sale/main.js'], { env });
  expect(stdout).toContain(where);
  expect(Number(/Without the lock: sold (\d+)/.exec(stdout)![1])).toBeGreaterThan(50);
  expect(stdout).toMatch(/With @WithLock: sold 50 of 50, with 50 distinct order ids\n {2}\d{18,19}, /);
});
