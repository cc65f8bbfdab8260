import { fenceSchema, onceSchema } from 'nestjs-distributed/core';
import { PostgresServer } from '../../support/postgres-server.js';
import { ACCOUNTS, OPENING_BALANCE } from '../checker/money.js';
import { LEASE } from '../lanes.js';
import { oneRedis } from './one-redis.js';
import { serverFaults, urlOf } from './postgres.js';
import type { SetUp } from './set-up.js';

/** Money in PostgreSQL, and its locks on a Redis that also loses its data. No constraint keeps a transfer from being booked twice. */
export const wallet: SetUp = {
  title: 'A wallet',
  lanes: ['exclusive'],
  lease: LEASE,
  grace: oneRedis.grace,
  withoutRelease: true,
  async start() {
    const [redis, database] = await Promise.all([oneRedis.start(), PostgresServer.start()]);
    await database.query(`
      ${fenceSchema('postgres')} ${onceSchema('postgres')}
      CREATE TABLE transfers (id integer, payer integer, payee integer, amount integer, receipt text);
      CREATE TABLE accounts (id integer PRIMARY KEY, balance integer);
      INSERT INTO accounts VALUES ${ACCOUNTS.map((account) => `(${account}, ${OPENING_BALANCE})`)}`);
    const onDatabase = serverFaults(() => database).map((fault) => ({
      ...fault,
      name: `${fault.name} (the database)`,
    }));
    return {
      ports: [...redis.ports, database.port],
      strategies: (via) => ({ ...redis.strategies(via), database: urlOf(via(database.port)) }),
      faults: [...redis.faults, ...onDatabase],
      leftovers: redis.leftovers,
      // One statement, so that both tables are read at one moment.
      books: async () =>
        (
          await database.query(`SELECT
            (SELECT json_agg(accounts) FROM accounts) AS accounts,
            (SELECT coalesce(json_agg(transfers), '[]') FROM transfers) AS transfers`)
        )[0],
    };
  },
};
