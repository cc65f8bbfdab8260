import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { onCleanup } from '../../support/cleanup.js';
import { PostgresServer } from '../../support/postgres-server.js';
import { RedisCluster } from '../../support/redis-cluster.js';
import { RedisServer } from '../../support/redis-server.js';
import type { StrategySpec } from '../../support/strategy-spec.js';
import { ZooKeeperServer } from '../../support/zookeeper-server.js';

/** Two slots: one stays taken, and one is handed back. */
export const SNOWFLAKE = { bits: { timestamp: 41, datacenter: 0, worker: 1, sequence: 12 } };

/** A result with a value of each type that the release stores. */
export const RESULT = {
  text: 'é "€" \ud800',
  numbers: [1.5, -0, NaN, -Infinity, 2n ** 64n],
  nothing: [null, undefined],
  at: new Date(86_400_000),
  pattern: /a+/gi,
  bytes: Buffer.from([0, 255]),
  members: new Map([['set', new Set([true])]]),
};

/** Servers whose whole content can be read and written as plain data. They stop at clean-up. */
export interface Store<Data = any> {
  readonly spec: StrategySpec;
  dump(): Promise<Data>;
  load(data: Data): Promise<void>;
}

type RedisKey = { write: [command: string, key: string, ...values: string[]]; expires: boolean };

/** It stands for a server's `run_id`, which Redlock stores. */
const THIS_RUN = 'this run';

function redisStore(nodes: RedisServer[], spec: StrategySpec): Store<RedisKey[][]> {
  const runOf = async ({ admin }: RedisServer) => (await admin.info('server')).match(/run_id:(\w+)/)![1]!;

  async function read({ admin }: RedisServer, key: string): Promise<RedisKey['write']> {
    const type = await admin.type(key);
    if (type === 'string') return ['SET', key, (await admin.get(key))!];
    if (type === 'hash') return ['HSET', key, ...Object.entries(await admin.hgetall(key)).flat()];
    return ['ZADD', key, ...(await admin.zrange(key, '0', '-1', 'WITHSCORES')).toReversed()];
  }

  async function dump(node: RedisServer) {
    const [run, keys] = [await runOf(node), [] as RedisKey[]];
    for (const key of (await node.admin.keys('*')).sort()) {
      const write = (await read(node, key)).map((word) => (word === run ? THIS_RUN : word)) as RedisKey['write'];
      keys.push({ write, expires: (await node.admin.pttl(key)) > 0 });
    }
    return keys;
  }

  async function load(node: RedisServer, keys: RedisKey[]) {
    const run = await runOf(node);
    for (const { write, expires } of keys) {
      const [command, ...words] = write.map((word) => (word === THIS_RUN ? run : word));
      await node.admin.call(command!, words);
      if (expires) await node.admin.expire(write[1], 3600);
    }
  }

  return {
    spec,
    dump: () => Promise.all(nodes.map(dump)),
    load: async (data) => void (await Promise.all(nodes.map((node, index) => load(node, data[index]!)))),
  };
}

type Znode = { path: string; data: string; ephemeral: boolean; version?: number };

async function zooKeeperStore(): Promise<Store<Znode[]>> {
  const { connect } = await ZooKeeperServer.start();
  const ZooKeeper = createRequire(import.meta.url)('zookeeper');
  const client = new ZooKeeper({ connect, timeout: 60_000, debug_level: ZooKeeper.constants.ZOO_LOG_LEVEL_ERROR });
  client.init({});
  await once(client, 'connect');
  onCleanup(() => client.close());

  async function dump(path: string): Promise<Znode[]> {
    const [{ ephemeralOwner, version }, data] = await client.get(path, false);
    const children: string[] = await client.get_children(path, false);
    const below = await Promise.all(children.sort().map((name) => dump(`${path}/${name}`)));
    return [{ path, data: `${data ?? ''}`, ephemeral: /[1-9a-f]/.test(ephemeralOwner), version }, ...below.flat()];
  }

  return {
    spec: { kind: 'zookeeper', options: { connect } },
    dump: () => dump('/shop'),
    async load(nodes) {
      for (const { path, data, ephemeral, version = 0 } of nodes) {
        await client.create(path, data, ephemeral ? ZooKeeper.constants.ZOO_EPHEMERAL : 0);
        for (let written = 0; written < version; written++) await client.set(path, data, written);
      }
    },
  };
}

/** Each table's rows, with times in Unix milliseconds and the rest as text. A sequence is its last value. */
type Database = Record<string, Record<string, unknown>[] | string>;

async function postgresStore(): Promise<Store<Database>> {
  const server = await PostgresServer.start({ bytea_output: 'escape', search_path: 'nestjs_distributed' });
  const client = await server.connect();
  const isTime = (column: string) => /_(at|until)$/.test(column);
  const types = { getTypeParser: () => (text: string) => text } as any;

  async function dump(name: string, kind: string) {
    const { rows } = await client.query({ text: `SELECT * FROM ${name}`, types });
    if (kind === 'S') return rows[0].last_value;
    for (const row of rows) for (const column in row) if (isTime(column)) row[column] &&= Date.parse(row[column]);
    return rows;
  }

  return {
    spec: { kind: 'postgres', options: { url: server.url } },
    async dump() {
      const { rows } = await client.query(`SELECT relname, relkind FROM pg_class
        WHERE relnamespace = 'nestjs_distributed'::regnamespace AND relkind IN ('r', 'S') ORDER BY relname`);
      const database: Database = {};
      for (const { relname, relkind } of rows) database[relname] = await dump(relname, relkind);
      return database;
    },
    async load(database) {
      await client.query(readFileSync(sampleFile(2, 'postgres.sql'), 'utf8'));
      for (const [name, content] of Object.entries(database)) {
        if (typeof content === 'string') await client.query('SELECT setval($1, $2)', [name, content]);
        for (const row of typeof content === 'string' ? [] : content) {
          const values = Object.entries(row).map(([column, it]) => (it && isTime(column) ? new Date(Number(it)) : it));
          await client.query(`INSERT INTO ${name} VALUES (${values.map((_, at) => `$${at + 1}`)})`, values);
        }
      }
    },
  };
}

/** By the name of their sample. */
export const STORES: Record<string, () => Promise<Store>> = {
  async redis() {
    const server = await RedisServer.start();
    return redisStore([server], { kind: 'redis', options: { url: server.url } });
  },
  async cluster() {
    const cluster = await RedisCluster.start({ nodeTimeout: 60_000 });
    return redisStore(cluster.nodes, cluster.spec());
  },
  async redlock() {
    const nodes = await Promise.all([1, 2, 3].map(() => RedisServer.start()));
    return redisStore(nodes, { kind: 'redlock', options: { nodes: nodes.map(({ url }) => url) } });
  },
  zookeeper: zooKeeperStore,
  postgres: postgresStore,
};

export const sampleFile = (format: number, file: string) => `test/chaos/release-sample/format-${format}/${file}`;
