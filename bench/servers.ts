import { PostgresServer } from '../test/support/postgres-server.js';
import { RedisServer } from '../test/support/redis-server.js';
import type { StrategySpec } from '../test/support/strategy-spec.js';
import { ZooKeeperServer } from '../test/support/zookeeper-server.js';
import { through, type Link } from './link.js';

/** Gives the strategy that reaches servers which are running, over a link of the given kind. */
export type Reach = (link?: Link) => Promise<StrategySpec>;

const redisUrl = async ({ port }: RedisServer, link: Link = {}) => `redis://127.0.0.1:${await through(port, link)}`;

const reachRedis =
  (server: RedisServer): Reach =>
  async (link) => ({ kind: 'redis', options: { url: await redisUrl(server, link) } });

/** Starts each strategy's servers. With `durable`, ZooKeeper and PostgreSQL sync to disk, as they do in production. */
export const SERVERS = {
  Redis: async () => reachRedis(await RedisServer.start()),

  async Redlock() {
    const nodes = await Promise.all([1, 2, 3].map(() => RedisServer.start()));
    return async (link) => ({
      kind: 'redlock',
      options: { nodes: await Promise.all(nodes.map((node) => redisUrl(node, link))) },
    });
  },

  async ZooKeeper(durable = false) {
    const { port } = await ZooKeeperServer.start({ javaFlags: [], settings: { forceSync: durable ? 'yes' : 'no' } });
    return async (link = {}) => ({ kind: 'zookeeper', options: { connect: `127.0.0.1:${await through(port, link)}` } });
  },

  async PostgreSQL(durable = false) {
    const { port } = await PostgresServer.start({ fsync: durable ? 'on' : 'off' });
    return async (link = {}) => ({
      kind: 'postgres',
      options: { url: `postgres://postgres@127.0.0.1:${await through(port, link)}/postgres` },
    });
  },
} satisfies Record<string, (durable?: boolean) => Promise<Reach>>;
