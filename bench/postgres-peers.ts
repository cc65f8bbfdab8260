import { createRequire } from 'node:module';
import { resolve } from 'node:path';
import pg from 'pg';
import type { Locked } from './contenders.js';

export const ADVISORY = 'session advisory locks';
export const VERROU = 'Verrou';

/** Of each process. An advisory lock needs a connection for as long as it is held or awaited. */
export const POOL_SIZE = 16;

const peer = createRequire(resolve('bench/package.json'));

/** The peers on PostgreSQL. */
export const POSTGRES_PEERS: Record<string, (url: string) => Locked> = {
  [ADVISORY](url) {
    const pool = new pg.Pool({ connectionString: url, max: POOL_SIZE, idleTimeoutMillis: 0 });
    return async (key, work) => {
      const client = await pool.connect();
      await client.query('SELECT pg_advisory_lock(hashtextextended($1, 0))', [key]);
      await work();
      await client.query('SELECT pg_advisory_unlock(hashtextextended($1, 0))', [key]);
      client.release();
    };
  },

  [VERROU](url) {
    const connection = peer('knex')({ client: 'pg', connection: url, pool: { max: POOL_SIZE } });
    const store = peer('@verrou/core/drivers/knex').knexStore({ connection }).factory();
    const factory = new (peer('@verrou/core').LockFactory)(store);
    return (key, work) => factory.createLock(key, 30_000).run(work);
  },
};
