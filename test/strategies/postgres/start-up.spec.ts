import { execFile } from 'node:child_process';
import dns from 'node:dns';
import { chownSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { inspect, promisify } from 'node:util';
import { beforeAll, describe, expect, jest, test } from '@jest/globals';
import { build } from 'esbuild';
import { postgresSchema } from 'nestjs-distributed/postgres';
import pg from 'pg';
import { Child } from '../../support/child.js';
import { onCleanup } from '../../support/cleanup.js';
import { PgBouncer } from '../../support/pgbouncer.js';
import { freePort } from '../../support/ports.js';
import { PostgresServer } from '../../support/postgres-server.js';
import { scratchFolder } from '../../support/program.js';
import { Proxy } from '../../support/proxy.js';
import { until } from '../../support/time.js';
import { stage, start, times, unavailable, urlOn } from './support.js';

const run = promisify(execFile);
const works = async (app: ReturnType<typeof start>) => (await app).locks.withLock('key', () => true);

let server: PostgresServer;
beforeAll(async () => {
  server = await PostgresServer.start({ default_transaction_isolation: 'repeatable read' });
  const rules = join(server.folder, 'data/pg_hba.conf');
  writeFileSync(rules, `host all guarded 127.0.0.1/32 scram-sha-256\n${readFileSync(rules)}`);
  await server.query(`CREATE ROLE guarded LOGIN SUPERUSER PASSWORD 'first-s3cret'; SELECT pg_reload_conf()`);
});

describe('the schema', () => {
  test('20 instances that boot at once on an empty database all start, with worker slots of their own', async () => {
    const { start } = stage(server);
    const apps = await Promise.all(times(20, () => start({ snowflake: {} })));
    expect(new Set(apps.map(({ ids }) => `${ids.datacenterId}/${ids.workerId}`)).size).toBe(20);
    expect(server.program.output).not.toMatch(/ERROR/);
  });

  test('what is missing is created, and what is there is kept', async () => {
    const { schema, start } = stage(server);
    await (await start()).locks.lease('key', { ttl: '1h' });
    await server.query(`DROP TABLE ${schema}.once_results; DROP FUNCTION ${schema}.lock_v2_state`);
    const { locks } = await start();
    expect(await locks.once('other', () => 7, { keep: '1s' })).toBe(7);
    expect((await locks.inspect('key')).holders).toMatchObject([{ kind: 'lease' }]);
  });

  test('migrate: false creates nothing, and starts once the SQL has been run, however often', async () => {
    const { schema } = stage(server);
    const options = { url: server.url, schema, migrate: false };
    await expect(start(options)).rejects.toMatchObject(
      unavailable(/migrate is false\. Run .*postgresSchema\('s\w+'\)/),
    );
    expect(await server.query('SELECT FROM pg_namespace WHERE nspname = $1', [schema])).toEqual([]);
    await server.query(postgresSchema(schema) + postgresSchema(schema));
    expect(await works(start(options))).toBe(true);
  });

  test('a role with no DDL rights is told what to have run, and can then do everything', async () => {
    const { schema } = stage(server);
    await server.query('CREATE ROLE "plain user" LOGIN');
    const options = { url: urlOn(server.port, 'plain%20user'), schema };
    await expect(start(options)).rejects.toMatchObject(unavailable(/may not create it.*postgresSchema\('s\w+'\)/));
    await server.query(
      `${postgresSchema(schema)}; REVOKE ALL ON ALL ROUTINES IN SCHEMA ${schema} FROM PUBLIC;
      GRANT USAGE ON SCHEMA ${schema} TO "plain user"`,
    );
    const { message } = await start(options).catch((error) => error);
    await server.query(message.split('administrator run: ')[1]);

    const { locks, ids } = await start(options, { snowflake: {} });
    expect(await locks.once('key', () => ids.nextId(), { keep: '1s' })).toMatch(/^\d+$/);
    await locks.lease('key', { ttl: '1h' });
    expect(await locks.revoke('key')).toBe(1);
    expect(await server.query(`SET ROLE "plain user"; SELECT ${schema}.lock_v2_sweep() AS more`)).toEqual([
      { more: false },
    ]);
  });

  test('a role that only owns an empty schema fills it', async () => {
    const { schema } = stage(server);
    await server.query(`CREATE ROLE owner LOGIN; CREATE SCHEMA ${schema} AUTHORIZATION owner`);
    expect(await works(start({ url: urlOn(server.port, 'owner'), schema }))).toBe(true);
  });
});

describe('a refusal comes at once, with its remedy', () => {
  const patient = { connectTimeout: '10 min' };

  test('a standby, until it is promoted', async () => {
    const standby = await server.replica();
    await expect(start({ url: standby.url }, patient)).rejects.toMatchObject(
      unavailable(/127\.0\.0\.1:\d+ is a read-only standby\. Give the address of the primary/),
    );
    await standby.promote();
    expect(await works(start({ url: standby.url }))).toBe(true);
  });

  test.each<[string, () => object, RegExp]>([
    ['a wrong password', () => ({ url: urlOn(server.port, 'guarded:wrong-s3cret') }), /Check the user name and pass/],
    ['no password', () => ({ url: urlOn(server.port, 'guarded') }), /Check the user name and password/],
    [
      'a wrong password in listen',
      () => ({ url: server.url, listen: urlOn(server.port, 'guarded:wrong-s3cret') }),
      /Check the user name and password/,
    ],
    ['an unknown database', () => ({ url: urlOn(server.port, 'guarded:first-s3cret', 'no') }), /database's name/],
    ['TLS that the server lacks', () => ({ url: server.url, ssl: 'true' }), /Turn ssl on/],
    ['a read-only role', () => ({ url: server.url, options: '-c default_transaction_read_only=on' }), /is read-only/],
  ])('%s', async (_, options, message) => {
    const error = await start(options(), patient).catch((error) => error);
    expect(error).toMatchObject(unavailable(message));
    expect(inspect(error, { depth: 9, showHidden: true })).not.toContain('s3cret');
  });

  test('a certificate that nobody vouches for, until it is given as ssl.ca', async () => {
    const [key, certificate] = [join(server.folder, 'data/server.key'), join(server.folder, 'data/server.crt')];
    const request = 'req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=localhost'.split(' ');
    await run('openssl', [...request, '-keyout', key, '-out', certificate]);
    const { uid, gid } = statSync(server.folder);
    chownSync(key, uid, gid);
    await server.query('ALTER SYSTEM SET ssl = on');
    await server.query('SELECT pg_reload_conf()');
    await until(async () => (await server.query('SHOW ssl'))[0].ssl === 'on');
    const url = server.url.replace('127.0.0.1', 'localhost');
    await expect(start({ url, ssl: true }, patient)).rejects.toMatchObject(unavailable(/ssl\.ca/));
    const ssl = { ca: readFileSync(certificate) };
    expect(await works(start({ url, ssl }))).toBe(true);
    // As environment variables give them.
    expect(await works(start({ url, ssl: { ca: `${ssl.ca}`.replaceAll('\n', '\\n'), key: '' } }))).toBe(true);
    expect(await works(start({ url, ssl: { rejectUnauthorized: 'false' as never, ca: 'unused' } }))).toBe(true);

    const required = `${url}?sslmode=require&application_name=encrypted`;
    await expect(start({ url: required }, patient)).rejects.toMatchObject(unavailable(/ssl\.ca/));
    expect(await works(start({ url: required, listen: required, ssl }))).toBe(true);
    const encrypted = `SELECT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'encrypted'`;
    expect(await server.query(encrypted)).toEqual([{ ssl: true }, { ssl: true }]);
    // The URL's file and the option both count.
    const withFile = `${server.url}?sslrootcert=${certificate}`;
    await expect(start({ url: withFile, ssl: {} }, patient)).rejects.toMatchObject(unavailable(/host name/));
    expect(await works(start({ url: withFile, ssl: { checkServerIdentity: () => undefined } }))).toBe(true);
  });

  test.each([
    ['CockroachDB', 'CockroachDB CCL v24.1.0 (x86_64-pc-linux-gnu, built 2024/05/15 21:28:29, go1.22.2)'],
    ['YugabyteDB', 'PostgreSQL 15.2-YB-2.25.0.0-b0 on x86_64-pc-linux-gnu'],
  ])('a server that says it is %s', async (name, version) => {
    await server.query(
      `CREATE SCHEMA ${name}; CREATE FUNCTION ${name}.version() RETURNS text AS $$ SELECT '${version}' $$ LANGUAGE sql`,
    );
    await expect(
      start({ url: server.url, options: `-c search_path=${name},pg_catalog` }, patient),
    ).rejects.toMatchObject(unavailable(new RegExp(`is ${name}, `)));
  });

  test('an SQL error that will not pass, whatever words it has', async () => {
    const { schema, start } = stage(server);
    await server.query(`CREATE SCHEMA ${schema}; CREATE VIEW ${schema}.lock_holders AS SELECT 1 AS password`);
    await expect(start(patient)).rejects.toMatchObject(unavailable(/The address is right/));
  });

  test("PgBouncer's refusal of a setting", async () => {
    const { url } = await PgBouncer.start(server.port);
    await expect(start({ url, options: '-c work_mem=1MB' }, patient)).rejects.toMatchObject(
      unavailable(/A pooler refuses it/),
    );
  });

  test("Prisma's ?schema=, until a schema or a namespace keeps the apps apart", async () => {
    const urlFor = (name: string) => `${server.url}?schema=${name}`;
    await expect(start({ url: urlFor('staging') }, patient)).rejects.toMatchObject({
      code: 'OPTIONS_INVALID',
      message: expect.stringMatching(/\?schema=.*namespace.*schema in postgres/),
    });
    const apps = [
      await start({ url: urlFor('staging') }, { namespace: 'staging' }),
      await start({ url: urlFor('live'), schema: 'live' }),
    ];
    for (const [index, { locks }] of apps.entries())
      expect(await locks.once('key', () => index, { keep: '1 min' })).toBe(index);
  });
});

describe('connecting', () => {
  test('it waits for a server that is still starting', async () => {
    const proxy = await Proxy.start(await freePort());
    const app = start({ url: urlOn(proxy.port) }, { connectTimeout: '30s' });
    setTimeout(() => (proxy.targetPort = server.port), 200);
    expect(await works(app)).toBe(true);
  });

  test("it goes on trying, though the server's complaint has the words of a refusal", async () => {
    await server.query('CREATE ROLE "certificate password" LOGIN CONNECTION LIMIT 0');
    await server.query(`CREATE SCHEMA words AUTHORIZATION "certificate password"`);
    const app = start({ url: urlOn(server.port, 'certificate%20password'), schema: 'words' });
    await until(() => server.program.output.includes('too many connections for role "certificate password"'));
    await server.query('ALTER ROLE "certificate password" CONNECTION LIMIT 2');
    expect(await works(app)).toBe(true);
  });

  test('at connectTimeout it names the address and the last cause', async () => {
    const port = await freePort();
    await expect(start({ url: urlOn(port, 'app:s3cret') }, { connectTimeout: 500 })).rejects.toMatchObject(
      unavailable(new RegExp(`^PostgreSQL at 127.0.0.1:${port} is unavailable: connect ECONNREFUSED.*connectTimeout`)),
    );
  });

  test('a DNS lookup that hangs outlasts neither connectTimeout nor close()', async () => {
    const options = { url: server.url.replace('127.0.0.1', 'localhost') };
    const app = await start(options);
    const lookup = jest.spyOn(dns, 'lookup').mockImplementation((() => {}) as never);
    onCleanup(() => lookup.mockRestore());
    await expect(start(options, { connectTimeout: 200 })).rejects.toMatchObject(
      unavailable(/PostgreSQL at localhost:\d+ gave no answer/),
    );
    await server.cutConnections();
    await until(() => lookup.mock.calls.length > 1);
    const asked = app.locks.inspect('key').catch((error) => error);
    await app.close();
    expect(await asked).toMatchObject({ code: 'SHUTTING_DOWN' });
  });

  test('a password function is asked again for each connection, also beside a url', async () => {
    let password = 'first-s3cret';
    const app = start({ url: urlOn(server.port, 'guarded'), password: async () => password });
    expect(await works(app)).toBe(true);
    await server.query(`ALTER ROLE guarded PASSWORD '${(password = 'second-s3cret')}'`);
    await server.cutConnections();
    expect(await works(app)).toBe(true);
    await until(
      async () => (await server.query(`SELECT FROM pg_stat_activity WHERE usename = 'guarded'`)).length === 2,
    );
  });

  test('a process has two connections however many locks it holds and awaits, and none once it has closed', async () => {
    const { locks, close, untilWaiting } = await start({ url: server.url, application_name: 'counted' });
    const connections = async () =>
      (await server.query(`SELECT FROM pg_stat_activity WHERE application_name = 'counted'`)).length;
    await Promise.all(times(200, (index) => locks.acquire(`key:${index}`)));
    const waiters = Promise.allSettled(times(200, (index) => locks.acquire(`key:${index}`)));
    await untilWaiting('key:199', 1);
    expect(await connections()).toBe(2);
    await close();
    await waiters;
    await until(async () => (await connections()) === 0);
  });
});

describe("in an app's surroundings", () => {
  test("locks work under Jest's fake timers, and after them", async () => {
    const { locks } = await stage(server).start();
    const contend = () => Promise.all(times(3, (index) => locks.withLock('key', () => index)));
    jest.useFakeTimers();
    try {
      expect(await contend()).toEqual([0, 1, 2]);
    } finally {
      jest.useRealTimers();
    }
    expect(await contend()).toEqual([0, 1, 2]);
  });

  test("the app's own type parsers change nothing", async () => {
    for (const type of [pg.types.builtins.JSON, pg.types.builtins.TEXT]) {
      const usual = pg.types.getTypeParser(type);
      onCleanup(() => pg.types.setTypeParser(type, usual));
      pg.types.setTypeParser(type, () => 'spoilt');
    }
    expect(await works(stage(server).start())).toBe(true);
  });

  test("no key or result is in a span of OpenTelemetry's pg instrumentation, and the app's own queries are", async () => {
    const child = await Child.start('traced-postgres', stage(server).spec.options);
    const spans = JSON.stringify(await child.call('spansFor', 'private'));
    expect(spans).not.toMatch(new RegExp(`private|${Buffer.from('private').toString('hex')}`));
    expect(spans).toMatch(/SELECT \$1::text.*the app's own/);
    expect(spans).toContain('_steps(');
  });

  test('an esbuild bundle with --splitting starts, locks, and exits by itself', async () => {
    const outdir = scratchFolder();
    const contents = `import { createDistributed } from './lib/core.ts'; import { postgres } from './lib/postgres.ts';
      const app = await createDistributed({ strategy: postgres({ url: '${server.url}' }), snowflake: false });
      await app.locks.withLock('key', () => console.log('locked'));
      await app.close();`;
    await build({
      stdin: { contents, resolveDir: process.cwd() },
      banner: { js: "import { createRequire as r } from 'node:module'; const require = r(import.meta.url);" },
      outExtension: { '.js': '.mjs' },
      platform: 'node',
      format: 'esm',
      bundle: true,
      splitting: true,
      outdir,
    });
    expect((await run(process.execPath, [join(outdir, 'stdin.mjs')])).stdout).toContain('locked');
  });
});
