// The libraries that the checkout has. test/package has the heavy ones.
import knex, { type Knex } from 'knex';
import { DataSource, type EntityManager } from 'typeorm';
import { byCallback, type Library } from './bank.js';

const isMysql = (url: string) => url.startsWith('mysql');
export const dataSourceAt = (url: string) =>
  new DataSource({ type: isMysql(url) ? 'mysql' : 'postgres', url }).initialize();
let last = 0;

export async function typeOrm(url: string): Promise<Library> {
  const source = await dataSourceAt(url);
  const { Transactional, tx } = byCallback<EntityManager>((work, parent) => (parent ?? source).transaction(work));
  return {
    metadata: { providers: [{ provide: `source ${++last}`, useValue: source }] },
    Transactional,
    query: (sql) => (tx() ?? source).query(sql),
    close: () => source.destroy(),
  };
}

export async function knexAt(url: string): Promise<Library & { database: Knex }> {
  const database = knex({ client: isMysql(url) ? 'mysql2' : 'pg', connection: url });
  const { Transactional, tx } = byCallback<Knex.Transaction>((work, parent) => (parent ?? database).transaction(work));
  return {
    database,
    metadata: { providers: [{ provide: 'Knex', useValue: database }] },
    Transactional,
    query: (sql) => (tx() ?? database).raw(sql).then((result) => result.rows ?? result[0]),
    close: () => database.destroy(),
  };
}
