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

/** The same servers, with one lane, and with no `minReplicas` to keep them from losing a grant. */
const withOnlyLosses = (setUp: SetUp): SetUp => ({
  ...setUp,
  lanes: ['exclusive'],
  onlyLosses: true,
  async start() {
    const servers = await setUp.start();
    return {
      ...servers,
      strategies(via) {
        const { strategy, second } = servers.strategies(via);
        return { strategy: strategy.options?.minReplicas ? second! : strategy };
      },
    };
  },
});

/** Those of `--losses`. */
export const LOSS_SET_UPS: Record<string, SetUp> = Object.fromEntries(
  ['redis', 'sentinel', 'cluster', 'postgres-replica'].map((name) => [name, withOnlyLosses(SET_UPS[name]!)]),
);
