import { execFile, spawn } from 'node:child_process';
import { promisify } from 'node:util';
import { expect, test } from '@jest/globals';
import { freePort } from './support/ports.js';
import { Program, scratchFolder } from './support/program.js';
import { RedisServer } from './support/redis-server.js';
import { until } from './support/time.js';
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

test('two instances of the shop sell no more than they have, and one of them ships each order', async () => {
  const shared = { REDIS_URL: (await RedisServer.start()).url, SHOP_DATA: scratchFolder() };
  const start = async () => {
    const env = { ...shared, PORT: `${await freePort()}`, ORDERS_PORT: `${await freePort()}` };
    const program = new Program(spawn(process.execPath, ['build/sample/shop/main.js'], { env }));
    return { program, url: (await until(() => /http:\S+/.exec(program.output)))[0] };
  };
  const shops = await Promise.all([start(), start()]);
  const answers = await Promise.all(
    Array.from({ length: 20 }, async (_, index) => {
      const response = await fetch(shops[index % 2]!.url, {
        method: 'POST',
        body: new URLSearchParams({ sku: 'hat' }),
      });
      return { status: response.status, ...((await response.json()) as any) };
    }),
  );
  const sold = answers.filter(({ status }) => status === 201).map(({ id }) => id);
  const logged = (pattern: RegExp) => shops.map(({ program }) => program.output.match(pattern) ?? []);
  const shipped = () => logged(/(?<=Shipped order )\d+/g);
  await until(() => shipped().flat().length >= sold.length);
  expect(shipped().toSorted()).toEqual([[], expect.arrayContaining(sold)]);
  expect(answers.filter(({ code }) => code === 'SOLD_OUT')).toHaveLength(20 - sold.length);
  expect(await Promise.all(shops.map(({ program }) => program.kill('SIGTERM')))).toEqual([0, 0]);
  // The minute may have turned meanwhile.
  expect(sold.length).toBeGreaterThanOrEqual(5);
  expect(sold.length).toBeLessThanOrEqual(5 + logged(/Added one/g).flat().length);
});
