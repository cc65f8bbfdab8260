import { cluster } from './cluster.js';
import { oneRedis } from './one-redis.js';
import { onePostgres, pgBouncer, postgresFleet, postgresReplica } from './postgres.js';
import { redlock } from './redlock.js';
import { sentinel } from './sentinel.js';
import type { SetUp } from './set-up.js';
import { wallet } from './wallet.js';
import { zookeeper } from './zookeeper.js';

/** By their names on the command line. */
export const SET_UPS: Record<string, SetUp> = {
  redis: oneRedis,
  sentinel,
  cluster,
  redlock,
  wallet,
  postgres: onePostgres,
  pgbouncer: pgBouncer,
  'postgres-replica': postgresReplica,
  'postgres-fleet': postgresFleet,
  zookeeper,
};
