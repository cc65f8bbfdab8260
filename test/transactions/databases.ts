import mysql from 'mysql2/promise';
import { fenceSchema, onceSchema, type FenceDialect } from 'nestjs-distributed';
import pg from 'pg';

export const dialectAt = (url: string): FenceDialect => (url.startsWith('mysql') ? 'mysql' : 'postgres');

/** A connection of a bare driver. `run` gives what the driver does, and `rows` only the rows. */
export async function connect(url: string) {
  const client: any = dialectAt(url) === 'mysql' ? await mysql.createConnection(url) : new pg.Client(url);
  client.on('error', () => {});
  if (client instanceof pg.Client) await client.connect();
  const run = (sql: string): Promise<any> => client.query(sql);
  const rows = (sql: string): Promise<any[]> => run(sql).then((result) => result.rows ?? result[0]);
  return { run, rows, end: (): Promise<void> => client.end() };
}

export type Connection = Awaited<ReturnType<typeof connect>>;

/** Runs one statement on a connection of its own. */
export async function rowsAt(url: string, sql: string) {
  const { rows, end } = await connect(url);
  return rows(sql).finally(end);
}

/** A transaction as a user of the bare driver writes it. */
export async function transactionAt<T>(url: string, work: (tx: Connection) => Promise<T>, isolation?: string) {
  const connection = await connect(url);
  try {
    if (isolation && dialectAt(url) === 'mysql') await connection.run(`SET TRANSACTION ISOLATION LEVEL ${isolation}`);
    await connection.run(isolation && dialectAt(url) === 'postgres' ? `BEGIN ISOLATION LEVEL ${isolation}` : 'BEGIN');
    const result = await work(connection);
    await connection.run('COMMIT');
    return result;
  } finally {
    await connection.end();
  }
}

export async function createTables(url: string) {
  const tables = ['counters (name VARCHAR(100) PRIMARY KEY, total INT NOT NULL)', 'payments (id VARCHAR(100))'];
  const own = [fenceSchema, onceSchema, onceSchema].map((schema) => schema(dialectAt(url)));
  for (const sql of [...own, ...tables.map((table) => `CREATE TABLE ${table}`)]) await rowsAt(url, sql);
}

let last = 0;

/** A counter at 0, whose name also serves as a key and as a payment's id. */
export async function newCounter(url: string) {
  const name = `counter ${++last}`;
  await rowsAt(url, `INSERT INTO counters VALUES ('${name}', 0)`);
  return {
    name,
    total: async () => (await rowsAt(url, `SELECT total FROM counters WHERE name = '${name}'`))[0].total as number,
    payments: async () => (await rowsAt(url, `SELECT id FROM payments WHERE id = '${name}'`)).length,
  };
}
