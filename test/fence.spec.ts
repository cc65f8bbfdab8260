import { createHash } from 'node:crypto';
import { beforeAll, describe, expect, test } from '@jest/globals';
import knex from 'knex';
import mysql from 'mysql2/promise';
import { fenceSchema, memory, type FenceDialect, type FenceOptions, type Lock } from 'nestjs-distributed';
import pg from 'pg';
import { DataSource } from 'typeorm';
import { startApp } from './support/app.js';
import { onCleanup } from './support/cleanup.js';
import { startMariaDb } from './support/mariadb-server.js';
import { PostgresServer } from './support/postgres-server.js';
import { gate, until } from './support/time.js';

type Run = (sql: string) => PromiseLike<any>;
type Transaction = (work: (run: Run) => Promise<unknown>) => Promise<unknown>;

const urls = {} as Record<FenceDialect, string>;

/** A transaction on a connection of its own, as a user of the bare driver writes it. */
const withDriver =
  (dialect: FenceDialect): Transaction =>
  async (work) => {
    const client: any = dialect === 'mysql' ? await mysql.createConnection(urls.mysql) : new pg.Client(urls.postgres);
    client.on('error', () => {});
    if (dialect === 'postgres') await client.connect();
    const run = (sql: string) => client.query(sql).then((result: any) => result.rows ?? result[0]);
    try {
      await run('BEGIN');
      const result = await work(run);
      await run('COMMIT');
      return result;
    } finally {
      await client.end();
    }
  };

const CLIENTS: Record<string, (dialect: FenceDialect) => Promise<Transaction>> = {
  'its driver': async (dialect) => withDriver(dialect),
  async TypeORM(dialect) {
    const source = await new DataSource({ type: dialect, url: urls[dialect] } as any).initialize();
    onCleanup(() => source.destroy());
    return (work) => source.transaction((manager) => work((sql) => manager.query(sql)));
  },
  async Knex(dialect) {
    const database = knex({ client: dialect === 'mysql' ? 'mysql2' : 'pg', connection: urls[dialect] });
    onCleanup(() => database.destroy());
    return (work) => database.transaction((transaction) => work((sql) => transaction.raw(sql)));
  },
};

beforeAll(async () => {
  [{ url: urls.postgres }, urls.mysql] = await Promise.all([PostgresServer.start(), startMariaDb()]);
  for (const dialect of ['postgres', 'mysql'] as const) {
    await withDriver(dialect)(async (run) => {
      for (const table of [undefined, undefined, 'Order']) await run(fenceSchema(dialect, table));
      await run('CREATE TABLE notes (note VARCHAR(100))');
    });
  }
}, 120_000);

const newLocks = async () => (await startApp({ strategy: memory(), snowflake: false })).locks;
let lastKey = 0;

describe.each(['postgres', 'mysql'] as const)('on %s', (dialect) => {
  const transaction = withDriver(dialect);
  const notes = (note: string) => transaction((run) => run(`SELECT note FROM notes WHERE note = '${note}'`) as any);

  /** Each application has a server of its own, so an earlier holder goes on believing that it holds. */
  async function holder(keys: string | string[], options?: { shared: boolean }) {
    const locks = await newLocks();
    const lock: Lock = await locks.acquire(keys, options);
    const fence = (run: Run, more?: FenceOptions) => locks.fence(run, { dialect, lock, ...more });
    return { lock, fence, pass: (more?: FenceOptions) => transaction((run) => fence(run, more)) };
  }

  test.each(Object.keys(CLIENTS))('with %s, a holder writes until a later one has been there', async (name) => {
    const inTransaction = await CLIENTS[name]!(dialect);
    const locks = await newLocks();
    const key = `it's a ? :name $1 \\ \0 ${++lastKey}`;
    const write = (note: string) =>
      inTransaction(async (run) => {
        await locks.fence(run, { dialect });
        await run(`INSERT INTO notes VALUES ('${note} ${name}')`);
      });
    await locks.withLock(['other', key], async () => {
      await write('first');
      await locks.withLock(key, () => write('first'));
      await (await holder(key)).pass();
      await expect(write('stale')).rejects.toMatchObject({ code: 'LOCK_LOST', keys: ['other', key] });
    });
    expect(await notes(`first ${name}`)).toHaveLength(2);
    expect(await notes(`stale ${name}`)).toHaveLength(0);
  });

  test("a successor waits for an earlier holder's open transaction, and sees its write", async () => {
    const [earlier, later] = [await holder('open'), await holder('open')];
    const [fenced, thawed] = [gate(), gate()];
    const first = transaction(async (run) => {
      await earlier.fence(run);
      fenced.open();
      await thawed.opened;
      await run("INSERT INTO notes VALUES ('late')");
    });
    await fenced.opened;
    const second = transaction((run) => later.fence(run).then(() => run("SELECT * FROM notes WHERE note = 'late'")));
    const blocked = {
      postgres: 'SELECT 1 FROM pg_locks WHERE NOT granted',
      mysql: "SELECT 1 FROM information_schema.processlist WHERE info LIKE 'INSERT INTO%'",
    };
    await until(async () => ((await transaction(async (run) => run(blocked[dialect]))) as unknown[]).length);
    thawed.open();
    await first;
    expect(await second).toHaveLength(1);
  });

  test('shared holders pass in any order, and are checked against exclusive ones both ways', async () => {
    const writer = await holder('shared');
    const [one, two] = [await holder('shared', { shared: true }), await holder('shared', { shared: true })];
    await two.pass();
    await one.pass();
    await expect(writer.pass()).rejects.toMatchObject({ code: 'LOCK_LOST' });
    await (await holder('shared')).pass();
    await expect(two.pass()).rejects.toMatchObject({ code: 'LOCK_LOST' });
  });

  test('keys that differ only in letter case, a space or a lone surrogate are apart', async () => {
    const holders = [];
    for (const key of ['case', 'CASE', 'case ', '\ud800', '\ud801']) holders.push(await holder(key));
    for (const { pass } of holders.toReversed()) await expect(pass()).resolves.toBeUndefined();
  });

  test('a higher generation starts afresh with lower tokens, and shuts out the old instances', async () => {
    const [low, next, high] = [await holder('moved'), await holder('moved'), await holder('moved')];
    await high.pass();
    await expect(low.pass()).rejects.toThrow(/a higher generation/);
    await low.pass({ generation: '1' as any });
    await expect(high.pass()).rejects.toMatchObject({ code: 'LOCK_LOST' });
    await next.pass({ generation: 1 });
    await expect(low.pass({ generation: 1 })).rejects.toMatchObject({ code: 'LOCK_LOST' });
  });

  test('on the pool, or with a function that runs nothing, it fails', async () => {
    const { fence } = await holder('unprotected');
    const pool: any =
      dialect === 'mysql' ? mysql.createPool(urls.mysql) : new pg.Pool({ connectionString: urls.postgres });
    onCleanup(() => pool.end());
    await expect(transaction(() => fence((sql) => pool.query(sql)))).rejects.toThrow('outside a transaction');
    for (const answer of [undefined, 1, [], { rows: [] }, [{}]])
      await expect(transaction(() => fence(async () => answer))).rejects.toThrow('may have run nothing');
  });

  test('two namespaces that refuse each other are told to use a table each, which works', async () => {
    const [shop, bank] = [await holder('namespaces'), await holder('namespaces')];
    await bank.pass();
    await expect(shop.pass()).rejects.toThrow(/two namespaces.* a table of its own/);
    for (const pass of [() => shop.pass({ table: 'Order' }), bank.pass, () => shop.pass({ table: 'Order' })])
      await pass();
  });

  test('a row in the released format still refuses an earlier holder', async () => {
    const [earlier, later] = [await holder('released'), await holder('released')];
    const hash = createHash('sha256').update('released', 'utf16le').digest('hex');
    const token = later.lock.fencingToken;
    await transaction(
      (run) => run(`INSERT INTO distributed_fence VALUES ('${hash}', 0, ${token}, ${token}, now())`) as any,
    );
    await expect(earlier.pass()).rejects.toMatchObject({ code: 'LOCK_LOST' });
    await later.pass();
  });

  test('a lock that ends while the statement runs is refused, though the table has no later token', async () => {
    const { lock, fence } = await holder('pruned');
    const slow = transaction((run) =>
      fence(async (sql) => [await run(sql), /token/.test(sql) && (await lock.release())][0]),
    );
    await expect(slow).rejects.toMatchObject({ code: 'LOCK_LOST' });
  });

  test('each table has tokens of its own; a missing table and the wrong dialect name their remedy', async () => {
    const [earlier, later] = [await holder('tables'), await holder('tables')];
    await later.pass();
    await earlier.pass({ table: ' Order ' });
    await expect(later.pass({ table: 'missing' })).rejects.toThrow(`fenceSchema('${dialect}', 'missing')`);
    await expect(later.pass({ dialect: dialect === 'mysql' ? 'postgres' : 'mysql' })).rejects.toThrow('Set dialect');
  });
});

test("PostgreSQL ends a frozen holder's transaction, and its successor goes on", async () => {
  const transaction = withDriver('postgres');
  const locks = await newLocks();
  const [fenced, thawed] = [gate(), gate()];
  const lock = await locks.acquire('frozen', { ttl: 1000 });
  const frozen = transaction(async (run) => {
    await locks.fence(run, { lock });
    fenced.open();
    await thawed.opened;
  });
  await fenced.opened;
  await lock.release();
  await locks.withLock('frozen', () => transaction((run) => locks.fence(run)));
  thawed.open();
  await expect(frozen).rejects.toThrow(/not queryable|idle-in-transaction/);
});

test("on PostgreSQL the idle limit is the lock's ttl, keeps a shorter one of the user's, and ends with the transaction", async () => {
  const locks = await newLocks();
  const limits = await locks.withLock('idle', () =>
    withDriver('postgres')(async (run) => {
      const limit = async () => Object.values((await run('SHOW idle_in_transaction_session_timeout'))[0])[0];
      const during = await locks.fence(run).then(limit);
      const after = await run('COMMIT').then(limit);
      await run("BEGIN; SET LOCAL idle_in_transaction_session_timeout = '20s'");
      return [during, after, await locks.fence(run).then(limit)];
    }),
  );
  expect(limits).toEqual(['30s', '0', '20s']);
});

test('with no lock, a limit lock or a bad option, no statement is run', async () => {
  const locks = await newLocks();
  const sent: string[] = [];
  const run = async (sql: string) => sent.push(sql);
  await expect(locks.fence(run)).rejects.toThrow('outside a lock');
  await expect(locks.withLock('key', () => locks.fence(run), { limit: 2 })).rejects.toThrow('has a limit');
  await expect(locks.withLock('key', () => locks.fence())).rejects.toThrow('outside any transaction');
  const bad = [
    { table: 'a; DROP TABLE b' },
    { dialect: 'sqlite' },
    { generation: '1; --' },
    { lock: null },
    { tabel: 'a' },
  ];
  for (const options of bad) {
    const call = locks.withLock('key', () => locks.fence(run, options as any));
    await expect(call).rejects.toMatchObject({ code: 'OPTIONS_INVALID' });
  }
  expect(sent).toEqual([]);
  expect(() => fenceSchema('postgres', 'a"b')).toThrow('table must be');
});

test("any other error of the database is the caller's to handle", async () => {
  const locks = await newLocks();
  const conflict = Object.assign(new Error('could not serialize access'), { code: '40001' });
  await expect(locks.withLock('key', () => locks.fence(() => Promise.reject(conflict)))).rejects.toBe(conflict);
});
