import { hostname } from 'node:os';
import { beforeAll, beforeEach, expect, test } from '@jest/globals';
import { redis } from 'nestjs-distributed/redis';
import { RedisServer } from '../support/redis-server.js';
import { until } from '../support/time.js';
import { application, cli, Command, config, json } from './command.js';

let server: RedisServer;
let env: Record<string, string>;

beforeAll(async () => {
  server = await RedisServer.start();
  env = { DISTRIBUTED_URL: server.url };
});
beforeEach(() => server.admin.flushall());

const start = (options = {}) => application({ strategy: redis({ url: server.url }), ...options });

/** Cuts each line where the headings begin, so a table that isn't aligned gives wrong cells. */
function cellsOf(table: string) {
  const [head, ...rows] = table.trimEnd().split('\n');
  const columns = [...head!.matchAll(/\S+( \S+)*/g)];
  return rows.map((row) =>
    Object.fromEntries(
      columns.map(({ 0: name, index }, at) => [name, row.slice(index, columns[at + 1]?.index).trimEnd()]),
    ),
  );
}

test('locks prints an aligned table, the most contended first, and with --json what list returns', async () => {
  const { locks } = await start({ lock: { ttl: '10min' } });
  const lease = await locks.lease('a:lease', { ttl: '2h' });
  const lock = await locks.acquire('z:busy');
  for (const _ of [1, 2]) locks.acquire('z:busy', { wait: '1min' }).catch(() => {});
  await until(async () => (await locks.inspect('z:busy')).waiting === 2);
  expect(cellsOf((await cli(['locks'], env)).stdout)).toEqual([
    {
      WAITING: '2',
      KIND: 'exclusive',
      HOLDER: `${hostname()} pid ${process.pid}`,
      SINCE: expect.stringMatching(/^\d+m?s ago$/),
      EXPIRES: 'in 10m',
      TOKEN: `${lock.fencingToken}`,
      KEY: 'z:busy',
    },
    expect.objectContaining({ KIND: 'lease', HOLDER: 'no process', EXPIRES: 'in 2h', KEY: lease.key }),
  ]);
  const withoutExpiry = (text: string) => JSON.parse(text, (name, value) => (name === 'expiresAt' ? !!value : value));
  const { stdout } = await cli(['locks', '--json'], env);
  expect(withoutExpiry(stdout)).toEqual(withoutExpiry(JSON.stringify(await locks.list())));
});

test('a key reaches the terminal as text, and a prefix is no pattern', async () => {
  const { locks } = await start();
  const key = '*\u001B[2J\n\u009B\u202Eé';
  await locks.acquire([key, 'other']);
  const outputs = [await cli(['locks', '*'], env), await cli(['locks', '*', '--json'], env)];
  expect(cellsOf(outputs[0]!.stdout)).toMatchObject([{ KEY: String.raw`*\u001b[2J\u000a\u009b\u202e` + 'é' }]);
  expect(JSON.parse(outputs[1]!.stdout)).toMatchObject([{ key }]);
  expect((await cli(['locks', 'o*'], env)).stdout).toContain('leave out the *');
  outputs.push(await cli(['run', key, '--wait', '0', '--', 'true'], env), await cli(['revoke', key], env));
  expect(outputs.map(({ status }) => status)).toEqual([0, 0, 75, 0]);
  expect(outputs.map(({ stdout, stderr }) => stdout + stderr).join('')).toMatch(/^[ -~é\n]+$/);
});

test('says when it stopped at the limit, and when a namespace may be missing', async () => {
  const { locks } = await start({ namespace: 'shop' });
  const lock = await locks.acquire(['a', 'b']);
  const limited = await cli(['locks', '--limit', ' 1', '--namespace=shop'], env);
  expect([cellsOf(limited.stdout).length, limited.stderr]).toEqual([1, expect.stringContaining('raise --limit')]);
  for (const line of [['locks'], ['revoke', 'a'], ['result', 'a'], ['forget', 'a'], ['workers']]) {
    expect(await cli(line, env)).toEqual({ status: 0, stdout: expect.stringContaining('--namespace'), stderr: '' });
  }
  expect(await json(['revoke', 'a', '--token', '1', '--namespace', 'shop'], env)).toEqual({ key: 'a', revoked: 0 });
  expect(lock.held).toBe(true);
});

test("result and forget say what they found, and nothing shows a result or a lease's secret", async () => {
  const { locks } = await start();
  await locks.once('pay', () => 'private', { keep: '2h' });
  const { secret } = await locks.lease('seat', { ttl: '2h' });
  const outputs: string[] = [];
  for (const line of ['result pay', 'forget pay', 'result pay --json', 'locks', 'locks --json'])
    outputs.push((await cli(line.split(' '), env)).stdout);
  expect(outputs).toEqual([
    expect.stringMatching(/^A result is stored for 'pay' until \d{4}-.*Z \(in 2h\)\.\n$/),
    "Forgot the result of 'pay'. The next call runs again.\n",
    '{\n  "key": "pay",\n  "stored": false\n}\n',
    expect.stringContaining('seat'),
    expect.stringContaining('seat'),
  ]);
  expect(outputs.join()).not.toContain(secret!);
  expect(outputs.join()).not.toMatch(/private|secret|[\da-f]{32}/);
});

test('reads a valkey:// URL, also one that has kept its quotes', async () => {
  await (await start()).locks.acquire('a');
  const DISTRIBUTED_URL = `"${server.url.replace('redis', 'Valkey')}"`;
  expect(await json(['locks'], { DISTRIBUTED_URL })).toMatchObject([{ key: 'a' }]);
});

test('locks shows that a holder is a turn', async () => {
  const holders = "[{ kind: 'exclusive', turn: true }]";
  const options = `{ strategy: { name: 'own', offers: ['list'], connect: async (context) => Object.assign(
    await memory().connect(context), { operating: { list: async () => [{ key: 'a', waiting: 0, holders: ${holders} }] } }) } }`;
  expect(cellsOf((await cli(['locks', ...config(options)])).stdout)).toMatchObject([{ KIND: 'turn', KEY: 'a' }]);
});

test('--strategy chooses among the strategies of --config, and connects to no other', async () => {
  await (await start({ namespace: 'shop' })).locks.acquire('a');
  const options = `{ namespace: 'shop', strategy: { name: 'other', offers: [], connect: () => process.exit(9) },
    strategies: { cache: redis({ url: '${server.url}' }) } }`;
  expect(await json(['locks', '--strategy', 'cache', ...config(options)])).toMatchObject([{ key: 'a' }]);
});

test("--config takes the options of createDistributed, and doesn't use their logger", async () => {
  const options = `{ strategy: redis({ url: '${server.url}' }), namespace: 'script', logger: console }`;
  expect(await json(['locks', ...config(options)])).toEqual([]);
});

test('revoke waits for the ttl of a frozen holder, and says so', async () => {
  const holder = new Command(['run', 'frozen', '--', 'sh', '-c', 'echo held; read line'], env);
  await until(() => holder.stdout);
  holder.freeze();
  const revoke = new Command(['revoke', 'frozen', '--json'], env);
  await until(() => revoke.stderr.includes('has not let go yet'));
  expect([revoke.running, await server.admin.exists('lock:frozen')]).toEqual([true, 1]);
  await server.admin.pexpire('lock:frozen', 1);
  expect(JSON.parse((await revoke.result()).stdout)).toEqual({ key: 'frozen', revoked: 1 });
  holder.thaw();
  expect(await holder.exited).toBe(70);
});

test('workers shows each state of a slot, and fails when two layouts share the slots', async () => {
  await start({ snowflake: { workerId: 1 } });
  await (await start({ snowflake: { workerId: 2 } })).close();
  const released = { v: 1, mark: 1704067210000, owner: 'web-1/412/x', floor: 0, expires: 1704067210000, lease: 10000 };
  await server.admin.hset('{snowflake}:workers', 3, JSON.stringify(released), 4, 'damaged');
  const before = await cli(['workers'], env);
  expect([before.status, before.stderr]).toEqual([0, '']);
  expect(cellsOf(before.stdout)).toMatchObject([
    {
      SLOT: '1',
      STATE: 'held',
      'LEASE ENDS': expect.stringMatching(/^in \d+s$/),
      EPOCH: '1514736000000',
      BITS: '41/5/5/12',
    },
    { SLOT: '2', STATE: 'free', OWNER: '-' },
    { SLOT: '3', STATE: 'expired', MARK: '2024-01-01T00:00:10.000Z', BITS: '-', OWNER: 'web-1/412/x' },
    { SLOT: '4', STATE: 'unreadable' },
  ]);

  // Start-up refuses another layout, so this one stands for an instance that has got past that check.
  const options = {
    namespace: 'other',
    snowflake: { bits: { worker: 6, sequence: 11 }, datacenterId: 31, workerId: 63 },
  };
  await start(options);
  const [others] = await server.admin.keys('*other*workers');
  for (const slot of ['2047', '-1'])
    await server.admin.hset('{snowflake}:workers', slot, (await server.admin.hget(others!, slot))!);
  const after = await cli(['workers'], env);
  expect(cellsOf(after.stdout).at(-1)).toMatchObject({ SLOT: '2047', BITS: '41/5/6/11' });
  expect([after.status, after.stderr]).toEqual([1, expect.stringMatching(/Slot 1 .* slot 2047 .*the same id/)]);
});
