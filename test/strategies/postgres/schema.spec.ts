import { createHash } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { beforeAll, describe, expect, test } from '@jest/globals';
import knex from 'knex';
import { postgresSchema } from 'nestjs-distributed/postgres';
import { PostgresServer } from '../../support/postgres-server.js';
import { until } from '../../support/time.js';
import { stage, start, times, unavailable, urlOn } from './support.js';

let server: PostgresServer;
beforeAll(async () => void (server = await PostgresServer.start({ wal_level: 'logical' })));

/** What `postgresSchema()` of commit 0ce8195 gave. test/scale runs the instances of that commit too. */
const version1 = (schema: string) =>
  readFileSync('test/chaos/release-sample/format-2/postgres.sql', 'utf8').replaceAll(
    '"nestjs_distributed"',
    `"${schema}"`,
  );

const hex = (text: string) => Buffer.from(text).toString('hex');
const functionsOf = (schema: string) =>
  server.query(`SELECT proname, xmin::text FROM pg_proc WHERE pronamespace = '${schema}'::regnamespace ORDER BY 1`);

/** Sends steps as an instance of version 1 does, and gives its grants by request. */
async function oldSteps(schema: string, steps: Partial<Record<'renewals' | 'others' | 'releases' | 'asks', object[]>>) {
  const lists = [steps.renewals, steps.others, steps.releases, steps.asks].map((list) => JSON.stringify(list ?? []));
  const [{ reply }] = await server.query(
    `SELECT ${schema}.lock_steps(7, 0, NULL, 1, '', $1, $2, $3, $4) AS reply`,
    lists,
  );
  return Object.fromEntries(reply[3] ?? []);
}
const oldAsk = (key: string, request: number) =>
  ({ key: hex(`/${key}`), request, ms: 60_000, kind: 'exclusive', max_holders: 1, queue: true }) as const;

test('a change to the SQL comes with a new version, or it would reach no existing database', () => {
  const sql = postgresSchema();
  expect([/version (\d+)/.exec(sql)![1], createHash('sha256').update(sql).digest('hex').slice(0, 16)]).toEqual([
    '2',
    '56cfa1850a54768a',
  ]);
});

describe('a database of version 1', () => {
  test('is upgraded by instances that boot together, and keeps its locks, leases, results and functions', async () => {
    const { schema, start, backend } = stage(server);
    await server.query(version1(schema));
    const tokens = await oldSteps(schema, { asks: [oldAsk('held', 1), oldAsk('leased', 2)] });
    await oldSteps(schema, {
      others: [
        { ...oldAsk('held', 1), action: 'store result', value: hex('old result') },
        { ...oldAsk('leased', 2), action: 'become lease' },
      ],
    });
    const before = await functionsOf(schema);

    const [{ locks, untilWaiting }] = (await Promise.all(times(5, () => start()))) as [
      Awaited<ReturnType<typeof start>>,
    ];
    expect(await functionsOf(schema)).toEqual(expect.arrayContaining(before));
    const next = await backend();
    const waiter = next.ask('held');
    await untilWaiting('held', 1);
    expect(await oldSteps(schema, { renewals: [oldAsk('held', 1)] })).toEqual({ 1: tokens[1] });
    await oldSteps(schema, { releases: [oldAsk('held', 1)] });
    await waiter.hears('held');
    expect(waiter.grants[0]!.token).toBeGreaterThan(tokens[2]);
    expect(await next.backend.results!.read(waiter.ticket)).toBe('old result');
    expect(await locks.tryAcquire('leased')).toBeNull();
    expect(await next.backend.leases!.change('leased', tokens[2], undefined, 0)).toBe(true);
    expect(await locks.tryAcquire('leased')).toMatchObject({ held: true });
  });

  test('does not lose the upgrade when the SQL of version 1 runs again', async () => {
    const { schema, start } = stage(server);
    const { locks } = await start();
    const before = await functionsOf(schema);
    await server.query(version1(schema));
    expect(await functionsOf(schema)).toEqual(expect.arrayContaining(before));
    expect(await locks.once('key', () => 1, { keep: '1s' })).toBe(1);
  });

  test('does not show its polls a grant of ours, which may not be on disk yet, but gives it when they ask again', async () => {
    const { schema, start } = stage(server);
    await server.query(version1(schema));
    const lock = await (await start()).locks.acquire('key');
    await oldSteps(schema, { asks: [oldAsk('key', 1)] });
    await lock.release();
    expect((await server.query(`SELECT ${schema}.lock_news(7) AS news`))[0].news).toMatchObject({
      waiting: [],
      unread: [],
    });
    const { 1: token } = await oldSteps(schema, { asks: [{ ...oldAsk('key', 1), again: true }] });
    expect(token).toBeGreaterThan(lock.fencingToken);
  });

  test("gives its instances a token above all that a turn has reserved, though the server's clock is behind them", async () => {
    const { schema, backend } = stage(server);
    await server.query(
      `${version1(schema)}; SELECT setval('${schema}.lock_tokens', ${(Date.now() + 3_600_000) * 1000})`,
    );
    const ours = await backend();
    const { ticket } = await ours.hold('key');
    const first = await ours.backend.turns!.reserve(ticket, 999);
    await ticket.release();
    expect((await oldSteps(schema, { asks: [oldAsk('key', 1)] }))[1]).toBeGreaterThanOrEqual(first! + 999);
  });

  test('needs no grace for the upgrade, and its instances go on locking through a later one', async () => {
    const { schema, backend, count } = stage(server);
    await server.query(version1(schema));
    const tokens = await oldSteps(schema, { asks: [oldAsk('held', 1)] });
    await (await backend(server.port, { grace: '1h' })).hold('ours');
    await server.query(`UPDATE ${schema}.lock_epoch SET server = 'another', started_at = now()`);
    await until(() => count('lock_epoch WHERE closed_until IS NOT NULL'));
    expect(
      await oldSteps(schema, { renewals: [oldAsk('held', 1)], asks: [oldAsk('free', 2), oldAsk('ours', 3)] }),
    ).toEqual({
      1: tokens[1],
      2: expect.any(Number),
    });
  });

  test('with migrate: false is left alone, and the error says what is missing and which SQL adds it', async () => {
    const { schema } = stage(server);
    await server.query(version1(schema));
    const before = await functionsOf(schema);
    await expect(start({ url: server.url, schema, migrate: false })).rejects.toMatchObject(
      unavailable(
        new RegExp(`has version 1 .* needs version 2: it lacks .*tick_records.*lock_v2_.*sql --schema=${schema}"`),
      ),
    );
    expect(await functionsOf(schema)).toEqual(before);
  });

  test('holds up no lock while the transaction that upgrades it stays open', async () => {
    const { schema } = stage(server);
    await server.query(version1(schema));
    const migration = await server.connect();
    await migration.query(`BEGIN; ${postgresSchema(schema)}`);
    const { rows } = await migration.query(`SELECT relation::regclass::text FROM pg_locks
      WHERE pid = pg_backend_pid() AND relation::regclass::text ~ '\\.(lock_(holders|waiters|processes|tokens)|once_|worker_)'`);
    expect(rows).toEqual([]);
    // An instance that boots meanwhile waits for the migration.
    const booting = start({ url: server.url, schema });
    await until(async () => (await server.query('SELECT FROM pg_locks WHERE NOT granted'))[0]);
    await migration.query('COMMIT');
    expect(await (await booting).locks.withLock('key', () => 'ran')).toBe('ran');
  });
});

test('postgresSchema() in an open transaction holds up no lock, result or new instance', async () => {
  const { schema, start } = stage(server);
  const { locks } = await start();
  await locks.withLock('migrations', async () => {
    await (await server.connect()).query(`BEGIN; ${postgresSchema(schema)}`);
    const other = await start({ connectTimeout: '3s' });
    expect(await other.locks.once('key', () => 'ran', { keep: '1s', wait: '3s' })).toBe('ran');
    expect(await locks.tryAcquire('free')).toMatchObject({ held: true });
  });
});

test('postgresSchema() runs through Knex, which takes any question mark for a placeholder', async () => {
  const { schema } = stage(server);
  const database = knex({ client: 'pg', connection: server.url });
  await database.raw(postgresSchema(schema)).finally(() => database.destroy());
  expect(await (await start({ url: server.url, schema, migrate: false })).locks.withLock('key', () => 1)).toBe(1);
});

test('a later version that has dropped our functions is not written over', async () => {
  const { schema, start } = stage(server);
  await server.query(`CREATE SCHEMA ${schema}; CREATE PROCEDURE ${schema}.lock_v3_steps() LANGUAGE sql AS ''`);
  await expect(start()).rejects.toMatchObject(unavailable(/has version 3 .* Upgrade the package/));
});

describe('logical replication', () => {
  test('FOR ALL TABLES is refused, its steps keep the subscriber going, and check takes it for no standby', async () => {
    const subscriber = await PostgresServer.start();
    await server.query('CREATE DATABASE published');
    const [url, shop] = [urlOn(server.port, 'postgres', 'published'), await server.connect('published')];
    const orders = 'CREATE TABLE orders (id integer PRIMARY KEY)';
    await shop.query(`${orders}; CREATE PUBLICATION "All of it" FOR ALL TABLES`);
    await subscriber.query(orders);
    await subscriber.query(`CREATE SUBSCRIPTION copy CONNECTION '${url}' PUBLICATION "All of it"`);

    await expect(start({ url })).rejects.toMatchObject(
      unavailable(/publication "All of it".*postgresSchema\(\).*first on each subscriber and then here/),
    );
    expect((await shop.query(`SELECT to_regnamespace('nestjs_distributed') AS made`)).rows).toEqual([{ made: null }]);
    await subscriber.query(postgresSchema());
    await shop.query(postgresSchema());
    await (await start({ url })).locks.once('key', () => 1, { keep: '1 min' });
    await shop.query('INSERT INTO orders VALUES (1)');
    await until(async () => (await subscriber.query('SELECT FROM orders'))[0]);

    // This role may not read the statistics of others.
    const { schema, backend } = stage(server);
    await server.query(`CREATE ROLE checker LOGIN; CREATE SCHEMA ${schema} AUTHORIZATION checker`);
    const { operating } = (await backend(server.port, { url: urlOn(server.port, 'checker') })).backend;
    const replicas = async () => (await operating!.check()).find(({ check }) => check === 'replicas')!;
    expect(await replicas()).toMatchObject({ status: 'ok', message: expect.stringMatching(/no standby/) });
    await server.replica();
    const { remedy } = await until(async () => (await replicas()).status === 'warning' && replicas());
    expect(remedy).toContain(`"synchronous_standby_names = 'walreceiver'"`);
  });

  test('a publication of our schema is refused too, and one that lists its tables is not', async () => {
    const { schema, start } = stage(server);
    await server.query(`CREATE SCHEMA ${schema}; CREATE PUBLICATION of_schema FOR TABLES IN SCHEMA ${schema}`);
    await expect(start()).rejects.toMatchObject(unavailable(/publication of_schema/));
    await server.query(`CREATE TABLE listed (); ALTER PUBLICATION of_schema SET TABLE listed`);
    expect(await (await start()).locks.withLock('key', () => 'ran')).toBe('ran');
  });
});
