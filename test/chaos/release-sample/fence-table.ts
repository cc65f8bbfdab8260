import mysql from 'mysql2/promise';
import pg from 'pg';
import { startMariaDb } from '../../support/mariadb-server.js';
import { PostgresServer } from '../../support/postgres-server.js';

/** Each starts a database for the fence's table, and gives its URL. */
export const DATABASES = {
  postgres: async () => (await PostgresServer.start()).url,
  mysql: () => startMariaDb(),
};

/** Commits if `work` resolves. Its `run` gives a statement's rows. */
export async function inTransaction<T>(url: string, work: (run: (sql: string) => Promise<any[]>) => Promise<T>) {
  const client: any = url.startsWith('mysql') ? await mysql.createConnection(url) : new pg.Client(url);
  await client.connect();
  const run = (sql: string) => client.query(sql).then((result: any) => result.rows ?? result[0]);
  try {
    await run('BEGIN');
    const result = await work(run);
    await run('COMMIT');
    return result;
  } finally {
    await client.end();
  }
}
