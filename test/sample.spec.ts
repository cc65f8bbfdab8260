import { execFile, spawn } from 'node:child_process';
import { promisify } from 'node:util';
import { expect, test } from '@jest/globals';
import { freePort } from './support/ports.js';
import { PostgresServer } from './support/postgres-server.js';
import { Program, scratchFolder } from './support/program.js';
import { RedisServer } from './support/redis-server.js';
import { until } from './support/time.js';
import { ZooKeeperServer } from './support/zookeeper-server.js';

test.each([
  ['one process on memory', async () => ({})],
  ['3 processes on redis', async () => ({ REDIS_URL: (await RedisServer.start()).url })],
  ['3 processes on postgres', async () => ({ DATABASE_URL: (await PostgresServer.start()).url })],
  ['3 processes on zookeeper', async () => ({ ZOOKEEPER_CONNECT: (await ZooKeeperServer.start()).connect })],
])('the flash sale oversells only without the lock, in %s', async (where, settings) => {
  const env = { PATH: process.env.PATH, ...(await settings()) };
  const { stdout } = await promisify(execFile)(process.execPath, ['build/sample/flash-sale/main.js'], { env });
  expect(stdout).toContain(where);
  expect(Number(/Without the lock: sold (\d+)/.exec(stdout)![1])).toBeGreaterThan(50);
  expect(stdout).toMatch(/With @WithLock: sold 50 of 50, with 50 distinct order ids\n {2}\d{18,19}, /);
  const rates = stdout.match(/\w.*(?=: sold 50 of 50, and served [1-9]\d* buyers a second)/g);
  expect(rates).toEqual(/redis|postgres/.test(where) ? ['In strict order', 'With callsPerTurn: 16'] : null);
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

/** Starts a sample that serves HTTP, and gives a function that sends it JSON. */
async function serving(sample: string, REDIS_URL: string) {
  const env = { REDIS_URL, PORT: `${await freePort()}` };
  const program = new Program(spawn(process.execPath, [`build/sample/${sample}/main.js`], { env }));
  const [url] = await until(() => /http:\S+/.exec(program.output));
  const send = async (body: unknown, method = 'POST') => {
    const headers = { 'content-type': 'application/json' };
    const response = await fetch(url, { method, headers, body: JSON.stringify(body) });
    return { status: response.status, body: response.status === 204 ? undefined : await response.json() };
  };
  return { program, send };
}

test('copies of a webhook to two instances are booked once, and all get the same receipt', async () => {
  const { url } = await RedisServer.start();
  const instances = await Promise.all([serving('webhook', url), serving('webhook', url)]);
  const event = { id: 'evt_1', order: '7', amount: 500 };
  const answers = await Promise.all([0, 1, 0, 1].map((to) => instances[to]!.send(event)));
  answers.push(await instances[0].send(event));
  expect(answers).toEqual(Array(5).fill({ status: 200, body: { ...(answers[0]!.body as object), order: '7' } }));
  expect((await instances[1].send({ ...event, amount: 1 })).status).toBe(422);
  const booked = () => instances.flatMap(({ program }) => program.output.match(/Booked/g) ?? []);
  await until(() => booked().length > 0);
  expect(booked()).toHaveLength(1);
});

test('seats stay held when the instance that held them is killed, until another gives them up', async () => {
  const { url } = await RedisServer.start();
  const [first, second] = await Promise.all([serving('seats', url), serving('seats', url)]);
  const { body: leases } = await first.send(['A2', 'A3']);
  await first.program.kill();
  expect((await second.send(['A1', 'A2'])).status).toBe(409);
  const guessed = leases.map((lease: any) => ({ ...lease, secret: leases[0].secret.replace(/./g, '0') }));
  await second.send(guessed, 'DELETE');
  expect((await second.send(leases, 'PUT')).status).toBe(200);
  expect((await second.send(leases, 'DELETE')).status).toBe(204);
  expect((await second.send(leases, 'PUT')).status).toBe(410);
  expect((await second.send(['A1', 'A2'])).status).toBe(201);
});

test('the wallet loses money to frozen holders without the fence, and with it neither loses nor refuses any', async () => {
  const env = { DATABASE_URL: (await PostgresServer.start()).url, FREEZES: '5' };
  const { stdout } = await promisify(execFile)(process.execPath, ['build/sample/wallet/main.js'], { env });
  expect(stdout).toMatch(/Without the fence: the total went from 30000 to (?!30000)/);
  expect(stdout).toMatch(
    /With the fence: the total went from 30000 to 30000 .* [1-9]\d* interrupted, 0 wrongly refused/,
  );
}, 120_000);
