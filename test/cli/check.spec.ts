import { beforeAll, describe, expect, test } from '@jest/globals';
import { blocksOf } from '../support/markdown.js';
import { PgBouncer } from '../support/pgbouncer.js';
import { PostgresServer } from '../support/postgres-server.js';
import { Proxy } from '../support/proxy.js';
import { RedisCluster } from '../support/redis-cluster.js';
import { QUICK_SYNC, startReplica, untilReplicated } from '../support/redis-replicas.js';
import { RedisServer } from '../support/redis-server.js';
import { SteppedClock } from '../support/stepped-clock.js';
import { until } from '../support/time.js';
import { ZooKeeperServer } from '../support/zookeeper-server.js';
import { cli, config } from './command.js';

/** Runs `check`. `faults` has the status of each finding that isn't ok, and `about` gives one's message and remedy. */
async function check(...flags: string[]) {
  const { status, stdout, stderr } = await cli(['check', '--json', ...flags]);
  expect(stderr).toBe('');
  const all: { check: string; status: string; message: string; remedy?: string }[] = JSON.parse(stdout);
  const found = all.filter((finding) => finding.status !== 'ok');
  return {
    status,
    faults: Object.fromEntries(found.map((finding) => [finding.check, finding.status])),
    about: (name: string) =>
      found.flatMap((each) => (each.check === name ? `${each.message} ${each.remedy}` : [])).join(),
    /** What the remedies say to type. */
    quoted: found.flatMap(({ remedy = '' }) => Array.from(remedy.matchAll(/"(.*?)"/g), ([, words]) => words!)),
  };
}

async function expectNoFaults(...flags: string[]) {
  const { status, faults } = await check(...flags);
  expect([status, faults]).toEqual([0, {}]);
}

/** A set-up on which no app could start. */
async function refusal(...flags: string[]) {
  const { status, stderr } = await cli(['check', ...flags]);
  expect([status, stderr]).toEqual([69, expect.stringMatching(/^nestjs-distributed: .*\n$/)]);
  return stderr;
}

describe('on Redis', () => {
  const DURABLE = ['--appendonly', 'yes', '--appendfsync', 'always'];

  test('finds eviction, a nearly full memory and no persistence', async () => {
    const { url, admin } = await RedisServer.start('--maxmemory-policy', 'allkeys-lru');
    await admin.setrange('ballast', 40_000_000, 'x');
    await admin.config('SET', 'maxmemory', Math.ceil(Number(/used_memory:(\d+)/.exec(await admin.info())![1]) * 1.05));
    const { status, faults, quoted } = await check('--url', url);
    expect([status, faults]).toEqual([1, { eviction: 'problem', memory: 'problem', persistence: 'warning' }]);
    expect((await cli(['run', 'key', '--url', url, '--', 'true'])).stderr).toContain('allowEviction');
    for (const setting of quoted) await admin.call('CONFIG', 'SET', ...setting.split(' '));
    await expectNoFaults('--url', url);
  });

  test('prints a table with each remedy under its finding, and passes with warnings', async () => {
    const { url } = await RedisServer.start('--appendonly', 'yes');
    const { status, stdout } = await cli(['check', '--url', url]);
    expect(stdout).toMatch(/^warning {2}persistence {2}Redis .* appendfsync everysec.*\n {22}Remedy: Set /m);
    expect(status).toBe(0);
  });

  test('finds each right that a user lacks', async () => {
    const { url, admin } = await RedisServer.start(...DURABLE);
    const manual = blocksOf('docs/redis.md').find(({ code }) => code.startsWith('ACL SETUSER locks'))!.code;
    const [, ...rights] = manual.trim().split(/\s+/);
    const change = (...rules: string[]) => admin.call('ACL', 'SETUSER', 'locks', ...rules);
    const flags = ['--url', url.replace('//', '//locks:password@'), '--namespace', 'shop'];
    await admin.call('ACL', ...rights, '-zadd');
    expect(await refusal(...flags)).toContain('rights that the manual lists');

    await change('+zadd', '-scan', 'resetchannels');
    const { status, faults, about, quoted } = await check(...flags);
    expect([status, faults]).toEqual([
      1,
      { rights: 'problem', 'wake-ups': 'warning', polling: 'warning', settings: 'unknown' },
    ]);
    expect(about('rights')).toMatch(/^Trying list failed.*scan/i);
    expect(about('polling')).toContain('nestjs-distributed:*');
    await admin.call('ACL', ...rights, ...quoted);
    await expectNoFaults(...flags);
  });

  test('finds a replica that confirms nothing, and the address of a replica', async () => {
    const master = await RedisServer.start(...DURABLE, ...QUICK_SYNC);
    const replica = await startReplica(master.port);
    await untilReplicated(master, 1);
    const { faults, about } = await check('--url', master.url);
    expect(faults).toEqual({ replicas: 'warning' });
    const option = /minReplicas: \d+/.exec(about('replicas'));
    await expectNoFaults(...config(`{ strategy: redis({ url: '${master.url}', ${option} }) }`));
    const flags = config(`{ strategy: redis({ url: '${replica.url}' }), connectTimeout: '2s' }`);
    expect(await refusal(...flags)).toContain('give the address of its master');
  });

  test('finds a server that is full', async () => {
    const { url } = await RedisServer.start('--maxmemory', '1000');
    const flags = config(`{ strategy: redis({ url: '${url}' }), connectTimeout: '2s' }`);
    expect(await refusal(...flags)).toContain('raise its maxmemory');
  });

  test("finds that a URL is a Cluster's node, and says where its options go", async () => {
    const { ports } = await RedisCluster.start();
    expect(await refusal('--url', `redis://127.0.0.1:${ports[0]}`)).toMatch(/This is a Cluster.*--config/);
  });

  test('finds a server that is far away', async () => {
    const proxy = await Proxy.start((await RedisServer.start(...DURABLE)).port);
    proxy.delay = 55;
    expect((await check('--url', proxy.url)).faults).toEqual({ 'round trip': 'warning' });
  });

  test('finds a Redlock node that evicts, and one that is down', async () => {
    const servers = await Promise.all([1, 2, 3].map(() => RedisServer.start(...DURABLE)));
    const flags = config(
      `{ strategy: redlock({ nodes: ${JSON.stringify(servers.map(({ url }) => url))}, allowEviction: true }) }`,
    );
    await expectNoFaults(...flags);
    const [evicting, down] = servers as [RedisServer, RedisServer];
    await Promise.all([
      evicting.admin.config('SET', 'maxmemory-policy', 'volatile-lru', 'maxmemory', '1gb'),
      down.kill(),
    ]);
    const { faults, about, quoted } = await check(...flags);
    expect(faults).toEqual({ eviction: 'problem', nodes: 'warning' });
    expect(about('eviction')).toContain(`:${evicting.port} `);
    expect(about('nodes')).toContain(`:${down.port} `);
    await Promise.all([evicting.admin.call('CONFIG', 'SET', ...quoted[0]!.split(' ')), down.boot()]);
    await expectNoFaults(...flags);
  });
});

describe('on PostgreSQL', () => {
  let server: PostgresServer;

  beforeAll(async () => {
    server = await PostgresServer.start({ max_connections: 16 }, await SteppedClock.build());
  });

  test('finds fsync off, few connections left, and a clock that is off', async () => {
    for (let count = 0; count < 8; count++) await server.connect();
    await server.stepClock(-60_000);
    const { status, faults, about, quoted } = await check('--url', server.url);
    expect([status, faults]).toEqual([0, { clock: 'warning', persistence: 'warning', connections: 'warning' }]);
    expect(about('clock')).toMatch(/(60\.0|59\.\d) s behind/);
    await server.stepClock(60_000);
    Object.assign(server.settings, Object.fromEntries(quoted.map((setting) => setting.split(' = '))));
    await server.restart();
    await expectNoFaults('--url', server.url);
  });

  /** The rest don't depend on whether the first test has mended these. */
  async function faultsOf(...flags: string[]) {
    const { faults, ...rest } = await check(...flags);
    return { names: Object.keys(faults).filter((name) => !['persistence', 'connections'].includes(name)), ...rest };
  }

  test('finds a pooler that delivers no wake-ups', async () => {
    const pooler = await PgBouncer.start(server.port, { default_pool_size: 3 });
    const { names, about } = await faultsOf('--url', pooler.url);
    expect([names, about('polling')]).toEqual([
      ['wake-ups', 'polling'],
      expect.stringContaining('Set listen in postgres()'),
    ]);
    const mended = config(`{ strategy: postgres({ url: '${pooler.url}', listen: '${server.url}' }) }`);
    expect((await faultsOf(...mended)).names).toEqual([]);
  });

  test('finds a missing schema and missing rights, and locks creates no schema', async () => {
    await server.query('CREATE DATABASE shop');
    await server.query('CREATE ROLE app LOGIN');
    const admin = await server.connect('shop');
    const url = server.url.replace(/postgres$/, 'shop');
    expect(await cli(['locks', '--url', url])).toMatchObject({
      status: 69,
      stderr: expect.stringContaining("Check the database's name"),
    });
    const flags = ['--url', url.replace('postgres@', 'app@')];
    expect(await refusal(...flags)).toContain('nestjs-distributed sql');
    await admin.query((await cli(['sql'])).stdout);
    await admin.query(/GRANT .*/.exec(await refusal(...flags))![0]);
    expect((await faultsOf(...flags)).names).toEqual([]);
  });

  test('finds a standby that confirms nothing, and the address of a standby', async () => {
    const standby = await server.replica();
    await until(async () => (await server.query("SELECT FROM pg_stat_replication WHERE state = 'streaming'")).length);
    expect(await refusal('--url', standby.url)).toContain('Give the address of the primary');
    const { names, quoted } = await faultsOf('--url', server.url);
    expect(names).toEqual(['replicas']);
    await server.query(`ALTER SYSTEM SET ${quoted.find((setting) => setting.includes('standby'))}`);
    await server.query('SELECT pg_reload_conf()');
    expect((await faultsOf('--url', server.url)).names).toEqual([]);
  });
});

test('on ZooKeeper, finds a session timeout that the server cuts short, and a wrong password', async () => {
  const { connect } = await ZooKeeperServer.start({ settings: { maxSessionTimeout: 20_000 } });
  const { faults, about } = await check('--url', `zookeeper://ann:s3%40cret@${connect}`);
  expect(faults).toEqual({ session: 'warning' });
  expect(about('session')).toMatch(/20000 ms, not 30000 ms.*Change sessionTimeout/);
  const auth = "{ username: 'ann', password: 's3@cret' }";
  await expectNoFaults(
    ...config(`{ strategy: zookeeper({ connect: '${connect}', auth: ${auth}, sessionTimeout: '20s' }) }`),
  );
  expect(await refusal('--url', `zookeeper://ann:wrong@${connect}`)).toMatch(/password|auth/i);
});

describe("on a strategy of the user's own", () => {
  /** It is `memory()` under another name, with `changes` to its backend. */
  const own = (offers: string, changes: string) =>
    config(`{ strategy: ((whole) => ({ name: 'own', offers: ${offers},
      connect: async (context) => Object.assign(await whole.connect(context), ${changes}) }))(memory()) }`);

  test('shows the warnings that it logs, if it offers only locks', async () => {
    const { faults, about } = await check(...own('[]', "{ operating: context.logger.warn('Mind the gap.') }"));
    expect([faults, about('start-up')]).toEqual([{ 'start-up': 'warning' }, expect.stringContaining('Mind the gap.')]);
  });

  test("finds that a turn's tokens can't be reserved", async () => {
    const { about } = await check(
      ...own("['turns']", "{ turns: { reserve: () => Promise.reject(new Error('No.')) } }"),
    );
    expect(about('rights')).toMatch(/^Trying turns failed. No./);
  });

  test("finds that a job's record can't be written, by writing it back as it is", async () => {
    const ticks = `{ list: async () => new Map([['job', 'done']]),
      update: async (key, change) => { throw new Error(key + ' was not set to ' + change('done', 0)); } }`;
    const { status, about } = await check(...own("['ticks']", `{ ticks: ${ticks} }`));
    expect([status, about('rights')]).toEqual([
      1,
      expect.stringMatching(/^Trying ticks failed. job was not set to done/),
    ]);
  });
});
