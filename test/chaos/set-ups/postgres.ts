import { rmSync } from 'node:fs';
import { PgBouncer } from '../../support/pgbouncer.js';
import { PostgresServer } from '../../support/postgres-server.js';
import { Proxy } from '../../support/proxy.js';
import { SteppedClock } from '../../support/stepped-clock.js';
import type { StrategySpec } from '../../support/strategy-spec.js';
import { sleep, until } from '../../support/time.js';
import { freeze, type Fault } from '../fault.js';
import { EVERY_KIND, LEASE } from '../lanes.js';
import type { SetUp } from './set-up.js';

/** The defaults under which a careless lock grants twice. */
const HAZARDS = { synchronous_commit: 'off', default_transaction_isolation: 'repeatable read' };

export const urlOf = (port: number) => `postgres://postgres@127.0.0.1:${port}/postgres`;
const specOf = (port: number, options = {}): StrategySpec => ({
  kind: 'postgres',
  options: { url: urlOf(port), ...options },
});

async function rowsLeft(server: PostgresServer) {
  const selects = ['lock_holders', 'lock_waiters', 'once_results'].map(
    (table) => `SELECT '${table} ' || encode(key, 'escape') AS name FROM nestjs_distributed.${table}`,
  );
  return (await server.query(selects.join(' UNION ALL '))).map(({ name }) => name);
}

/** None of these waives a rule. */
export const serverFaults = (server: () => PostgresServer): Fault[] => [
  { name: 'freeze the server', family: 'server', inject: (ms) => freeze([server()], ms) },
  { name: 'end every session', family: 'server', inject: () => server().cutConnections() },
  ...(['crash', 'stop'] as const).map((how): Fault => ({
    name: how === 'crash' ? 'crash the server' : 'restart the server',
    family: 'server',
    async inject(ms, random) {
      await server()[how]();
      // After a short break, the leases from before it still run.
      await sleep(random.pick([0, ms / 2]));
      await server().boot();
    },
  })),
];

export const onePostgres: SetUp = {
  title: 'PostgreSQL',
  lanes: EVERY_KIND,
  lease: LEASE,
  async start() {
    const server = await PostgresServer.start(HAZARDS, await SteppedClock.build());
    return {
      ports: [server.port],
      strategies: (via) => ({ strategy: specOf(via(server.port)) }),
      leftovers: () => rowsLeft(server),
      faults: [
        ...serverFaults(() => server),
        {
          name: "step the server's clock back",
          family: 'clock',
          inject: (ms) => server.stepClock(-ms).then(() => sleep(ms)),
        },
        {
          name: "step the server's clock ahead",
          family: 'clock',
          waives: ['exclusion'],
          inject: (ms) => server.stepClock(ms),
        },
      ],
    };
  },
};

/** The most backends that one instance may have on average while a table is locked. It usually has two. */
const BACKENDS = 3;

/** Locks one of the package's tables, as `VACUUM FULL` does. Clients that wait for it must not pile up backends. */
async function lockTable(server: PostgresServer, table: string, ms: number, instances: number) {
  const client = await server.connect();
  try {
    await client.query(`BEGIN; LOCK TABLE nestjs_distributed.${table}`);
    await sleep(ms);
    // The release does pile them up, in a function that only it calls.
    const [{ count }] = await server.query(
      `SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend' AND query !~ '[.]lock_steps[(]'`,
    );
    // Two of them are this function's.
    if (count - 2 > BACKENDS * instances)
      throw new Error(`With ${table} locked for ${ms} ms, ${instances} instances had ${count - 2} backends.`);
  } finally {
    await client.end();
  }
}

/** Thirty instances on a server whose commits take 10 ms, as with a standby or a network disk. */
export const postgresFleet: SetUp = {
  title: 'PostgreSQL with 30 instances',
  lanes: EVERY_KIND,
  lease: LEASE,
  companions: 9,
  async start() {
    // PostgreSQL delays only the commits that it syncs to disk.
    const server = await PostgresServer.start({ fsync: 'on', commit_siblings: 0, max_connections: 200 });
    const delayCommits = async (ms: number) => {
      await server.query(`ALTER SYSTEM SET commit_delay = ${ms * 1000}`);
      await server.query('SELECT pg_reload_conf()');
    };
    await delayCommits(10);
    return {
      ports: [server.port],
      strategies: (via) => ({ strategy: specOf(via(server.port)) }),
      leftovers: () => rowsLeft(server),
      faults: [
        ...serverFaults(() => server),
        {
          name: "lock the holders' table",
          family: 'server',
          inject: (ms) => lockTable(server, 'lock_holders', 3 * LEASE + ms, 30),
        },
      ],
      everyday: [
        {
          name: 'make each commit take 30 or 60 ms',
          family: 'server',
          excuses: [],
          async inject(ms, random) {
            await delayCommits(random.pick([30, 60]));
            await sleep(ms);
            await delayCommits(10);
          },
        },
        {
          name: "lock the results' table",
          family: 'server',
          lanes: ['once', 'forget'],
          inject: (ms) => lockTable(server, 'once_results', ms, 30),
        },
      ],
    };
  },
};

/** In transaction mode. The lane `second` has `listen`, and the others poll. */
export const pgBouncer: SetUp = {
  title: 'PgBouncer',
  lanes: [...EVERY_KIND, 'second'],
  lease: LEASE,
  async start() {
    const server = await PostgresServer.start(HAZARDS);
    const pooler = await PgBouncer.start(server.port);
    return {
      ports: [pooler.port, server.port],
      strategies: (via) => ({
        strategy: specOf(via(pooler.port)),
        second: specOf(via(pooler.port), { listen: urlOf(via(server.port)) }),
      }),
      leftovers: () => rowsLeft(server),
      faults: [
        ...serverFaults(() => server),
        { name: 'freeze the pooler', family: 'server', inject: (ms) => freeze([pooler.program], ms) },
        {
          name: 'restart the pooler',
          family: 'server',
          async inject(ms) {
            await pooler.kill();
            await sleep(ms / 2);
            await pooler.boot();
          },
        },
      ],
    };
  },
};

async function emptyTables(server: PostgresServer) {
  const tables = await server.query(`SELECT tablename FROM pg_tables WHERE schemaname = 'nestjs_distributed'`);
  const names = tables.map(({ tablename }) => `nestjs_distributed.${tablename}`);
  // It takes its table locks in another order than the package does, so it gives way at once and tries again.
  await until(() => server.query(`SET lock_timeout = 30; TRUNCATE ${names}`));
}

/** One address that follows the primary, as a hosted database has. Each failover makes a new replica and promotes it. */
export const postgresReplica: SetUp = {
  title: 'PostgreSQL with a replica',
  lanes: EVERY_KIND,
  lease: LEASE,
  grace: 1000,
  async start() {
    let primary = await PostgresServer.start(HAZARDS);
    const address = await Proxy.start(primary.port);
    const failover = (prepare: (link: Proxy) => Promise<unknown>) => async (ms: number) => {
      const link = await Proxy.start(primary.port);
      const replica = await primary.replica(link.port);
      await prepare(link);
      await primary.crash();
      link.reset();
      rmSync(primary.folder, { recursive: true });
      primary = replica;
      // For a moment, the address leads to a standby.
      address.targetPort = replica.port;
      await sleep(ms / 10);
      await replica.promote();
    };
    return {
      ports: [address.port],
      strategies: (via) => ({ strategy: specOf(via(address.port)) }),
      leftovers: () => rowsLeft(primary),
      faults: [
        ...serverFaults(() => primary),
        {
          name: 'empty the tables',
          family: 'server',
          waives: ['exclusion', 'ids'],
          withinGrace: true,
          inject: () => emptyTables(primary),
        },
        {
          name: 'promote a synchronous replica',
          family: 'failover',
          inject: failover(async () => {
            await primary.query(`ALTER SYSTEM SET synchronous_standby_names = '*'`);
            await primary.query('SELECT pg_reload_conf()');
            await until(
              async () => (await primary.query(`SELECT FROM pg_stat_replication WHERE sync_state = 'sync'`))[0],
            );
            // Once such a commit is through, so is all that came before.
            await primary.query(`SET synchronous_commit = on; CREATE TABLE caught_up (); DROP TABLE caught_up`);
          }),
        },
        {
          name: 'promote a replica that lags',
          family: 'failover',
          waives: ['exclusion', 'ids'],
          withinGrace: true,
          inject: failover((link) => (link.drop(), sleep(LEASE / 3))),
        },
      ],
    };
  },
};
