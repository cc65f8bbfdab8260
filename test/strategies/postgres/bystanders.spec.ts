// Trouble with one key, one table or one connection must cost only those who need it.
import { beforeAll, describe, expect, test } from '@jest/globals';
import pg from 'pg';
import { onCleanup } from '../../support/cleanup.js';
import { PgBouncer } from '../../support/pgbouncer.js';
import { PostgresServer } from '../../support/postgres-server.js';
import { Proxy } from '../../support/proxy.js';
import { sleep, until } from '../../support/time.js';
import { stage, start, times, unavailable, urlOn } from './support.js';

let server: PostgresServer;
beforeAll(async () => void (server = await PostgresServer.start({ max_connections: 120 })));

const sessions = async (where: string) =>
  (await server.query(`SELECT pid FROM pg_stat_activity WHERE ${where} ORDER BY pid`)).map(({ pid }) => pid);
const hanging = () => sessions(`wait_event = 'SyncRep'`);

async function configure(name: string, value: string) {
  await server.query(`ALTER SYSTEM SET ${name} = '${value}'`);
  await server.query('SELECT pg_reload_conf()');
  await until(async () => (await server.query(`SHOW ${name}`))[0][name] === value);
}

/** Makes every durable commit hang, until the function that it gives is called. */
async function loseStandby() {
  const restore = () => configure('synchronous_standby_names', '');
  onCleanup(restore);
  await configure('synchronous_standby_names', 'absent');
  // The setting only counts once the checkpointer has read it.
  await server.query('CHECKPOINT');
  return restore;
}

/** Runs SQL in a transaction that stays open, and gives the function that ends it. */
async function inOpenTransaction(sql: string) {
  const client = await server.connect();
  await client.query(`BEGIN; ${sql}`);
  return () => client.query('COMMIT');
}

describe('slow commits', () => {
  test('40 instances that each try one common key beside a free one share their commits, and none is refused', async () => {
    const slow = await PostgresServer.start({ fsync: 'on', commit_delay: 100_000, commit_siblings: 0 });
    const { start } = stage(slow);
    const apps = await Promise.all(times(40, () => start()));
    // One after another, these commits would outlast the ttl several times over.
    const options = { onBusy: 'skip', ttl: '2s' } as const;
    for (let round = 0; round < 2; round++) {
      const calls = apps.map(({ locks }, index) =>
        Promise.all([locks.withLock('common', () => {}, options), locks.withLock(`free:${index}`, () => 1, options)]),
      );
      expect((await Promise.all(calls)).map(([, free]) => free)).toEqual(times(40, () => 1));
    }
    expect(slow.program.output).not.toMatch(/ERROR|FATAL/);
  });

  test('others use a key while its commit hangs, and nobody hears of a grant or a result until that is over', async () => {
    const { backend, untilListening } = stage(server);
    const pooler = await PgBouncer.start(server.port);
    const [a, rival, listening, reader] = [await backend(), await backend(), await backend(), await backend()];
    const polling = await backend(pooler.port);
    await untilListening(4, a, rival, listening, reader);
    const holder = await a.hold('common');
    await reader.store('earlier', 'old result', 60_000);
    const waiters = [listening, polling].map(({ ask }) => ask('common', { kind: 'shared' }));
    await Promise.all(waiters.map(({ hears }) => hears('busy')));

    const restore = await loseStandby();
    const stored = a.backend.results!.store(holder.ticket, 'result', 60_000, true);
    await until(async () => (await hanging()).length > 0);
    await rival.ask('common', { queue: false }).hears('busy');
    const found: string[] = [];
    const lookUp = (key: string) =>
      reader.backend.results!.request(
        { key, kind: 'exclusive', limit: 1, ttl: 1000, queue: false },
        { found: (result) => found.push(result), held() {}, busy() {}, lost() {}, failed() {} },
      );
    // A result that is on disk is replayed without a commit.
    lookUp('earlier');
    await until(() => found.pop());
    lookUp('common');
    // Each of them has polled or asked by now, and waits for a commit of its own.
    await until(async () => (await hanging()).length === 4);
    expect([waiters.map(({ heard }) => heard), found]).toEqual([[['busy'], ['busy']], []]);

    await restore();
    await Promise.all([...waiters.map(({ hears }) => hears('held')), until(() => found[0])]);
    expect(await stored).toBe('stored');
  });
});

describe('a missing standby', () => {
  test('leaves no key locked behind a request that went alone, and its caller is not told', async () => {
    const { backend, untilListening } = stage(server);
    const [a, rival] = [await backend(), await backend()];
    await untilListening(2, a, rival);
    const restore = await loseStandby();
    const asked = a.ask('key');
    await until(async () => (await sessions(`wait_event = 'SyncRep' AND query LIKE '%take(%'`))[0]);
    await rival.ask('key', { queue: false }).hears('busy');
    expect(asked.heard).toEqual([]);
    await restore();
    await asked.hears('held');
  });

  test('leaves one backend hanging, however often the process reconnects, and the error names it', async () => {
    const proxy = await Proxy.start(server.port);
    const { locks } = await start({ url: urlOn(proxy.port), schema: stage(server).schema, application_name: 'stuck' });
    const restore = await loseStandby();
    const call = locks.withLock('key', () => 'ran');
    await until(async () => (await hanging()).length === 1);
    for (let round = 0; round < 2; round++) {
      proxy.reset();
      // The reset can hit an attempt that is under way, whose failure is reported first.
      if (round > 0) await locks.inspect('key').catch(() => {});
      await expect(locks.inspect('key')).rejects.toMatchObject(unavailable(/synchronous standby/));
    }
    expect(await hanging()).toHaveLength(1);
    await until(async () => (await sessions(`application_name = 'stuck'`)).length === 3, 3000);
    await restore();
    expect(await call).toBe('ran');
  });

  test("grants nothing when the role's statement_timeout ends the wait", async () => {
    const { schema, backend, untilListening } = stage(server);
    const waiting = await backend();
    const { locks } = await start({ url: server.url, schema, options: '-c statement_timeout=200' });
    await untilListening(2, waiting, { locks });
    const lock = await locks.acquire('handed on');
    const waiter = waiting.ask('handed on');
    await waiter.hears('busy');
    await loseStandby();
    void lock.release();
    await expect(locks.tryAcquire('free')).rejects.toMatchObject({ code: 'BACKEND_UNAVAILABLE' });
    expect(waiter.heard).not.toContain('held');
  });

  test('is a problem for check', async () => {
    const { backend } = await stage(server).backend();
    await loseStandby();
    expect(await backend.operating!.check()).toContainEqual(
      expect.objectContaining({ check: 'replicas', status: 'problem' }),
    );
  });

  test('grants nothing when an administrator cancels the wait', async () => {
    const { ask } = await stage(server).backend();
    await loseStandby();
    const { heard } = ask('key');
    const [first] = await until(async () => (await hanging())[0] && hanging());
    await server.query('SELECT pg_cancel_backend($1)', [first]);
    await until(async () => heard.length > 0 || (await hanging()).some((pid) => pid !== first));
    expect(heard).toEqual([]);
  });
});

describe('a locked table', () => {
  test('of results costs only once, says so, and leaves no backend waiting', async () => {
    const { schema } = stage(server);
    const { locks } = await start({ url: server.url, schema, application_name: 'results' }, { lock: { wait: 500 } });
    const bystander = await locks.acquire('bystander', { ttl: '2s' });
    const before = await sessions(`application_name = 'results'`);
    const unlock = await inOpenTransaction(`LOCK ${schema}.once_results`);

    const patient = locks.once('patient', () => 'ran', { keep: '1 min', wait: '30s' });
    // More than the server is given at once.
    const crowd = Promise.allSettled(
      times(600, (index) => locks.once(`${index}`, () => 1, { keep: '1s', wait: 1000 })),
    );
    await expect(locks.forget('key')).rejects.toMatchObject(unavailable(/locked the table once_results/));
    for (const key of ['patient', 'other']) expect(await locks.withLock(key, () => key, { wait: 0 })).toBe(key);
    expect(await server.query(`SELECT ${schema}.lock_v2_sweep() AS more`)).toEqual([{ more: false }]);
    expect((await crowd)[0]).toMatchObject({ reason: unavailable(/once_results/) });
    expect([bystander.held, await sessions(`application_name = 'results'`)]).toEqual([true, before]);

    await unlock();
    expect(await patient).toBe('ran');
  });

  test('of results, for a while, does not lose the result of a handler that has run', async () => {
    const { schema, start } = stage(server);
    const { locks } = await start();
    const handler = async () => {
      setTimeout(await inOpenTransaction(`LOCK ${schema}.once_results`), 500);
      return 'first';
    };
    expect(await locks.once('key', handler, { keep: '1 min' })).toBe('first');
    expect(await locks.once('key', () => 'second', { keep: '1 min' })).toBe('first');
  });

  test('of holders is an outage that says so, on the same two connections', async () => {
    const { schema } = stage(server);
    const { locks } = await start({ url: server.url, schema, application_name: 'holders' });
    const before = await sessions(`application_name = 'holders'`);
    const unlock = await inOpenTransaction(`LOCK ${schema}.lock_holders`);
    const call = locks.withLock('key', () => 'ran');
    const booting = start({ url: server.url, schema }, { connectTimeout: '30s' });
    await expect(locks.inspect('key')).rejects.toMatchObject(unavailable(/locked the tables of the schema/));
    expect(await sessions(`application_name = 'holders'`)).toEqual(before);
    await sleep(300);
    await unlock();
    expect(await call).toBe('ran');
    expect(await (await booting).locks.withLock('key', () => 'ran')).toBe('ran');
  });
});

describe('one step that fails', () => {
  test("fails alone, with the server's reason, and leaves no key or result in the server's log", async () => {
    const { schema, backend } = stage(server);
    const { backend: a, hold, ask } = await backend();
    // The detail of such an error has the whole row.
    await server.query(`ALTER TABLE ${schema}.once_results ADD CONSTRAINT is_full CHECK (length(result) < 10);
      ALTER TABLE ${schema}.lock_holders ADD CONSTRAINT is_refused CHECK (key <> '/private key 2')`);
    const [failing, storing, renewing] = [await hold('private key'), await hold('small'), await hold('renewed')];

    const refused = a.results!.store(failing.ticket, 'private result', 60_000, true).catch((error) => error);
    const stored = a.results!.store(storing.ticket, 'fits', 60_000, true);
    renewing.ticket.renew();
    const [badAsk, goodAsk] = [ask('private key 2'), ask('free')];

    expect(await refused).toMatchObject(unavailable(/refused the request: .*is_full/));
    expect(await stored).toBe('stored');
    await Promise.all([badAsk.hears('failed'), goodAsk.hears('held')]);
    expect([renewing.heard, goodAsk.heard]).toEqual([['held', 'held'], ['held']]);
    expect((await a.inspect('private key')).holders).toHaveLength(1);
    expect(server.program.output).not.toMatch(new RegExp(`private|${Buffer.from('private').toString('hex')}`));

    await server.query(`ALTER TABLE ${schema}.lock_holders DROP CONSTRAINT is_refused`);
    await badAsk.hears('held');
  });

  test("a statement that is cancelled leaves no key in the server's log", async () => {
    const { schema } = stage(server);
    const { locks } = await start({ url: server.url, schema, options: '-c statement_timeout=200' });
    await inOpenTransaction(`LOCK ${schema}.lock_holders`);
    await expect(locks.tryAcquire('private key')).rejects.toMatchObject(unavailable(/statement timeout/));
    await until(() => /STATEMENT: .*_steps/.test(server.program.output));
    expect(server.program.output).not.toMatch(new RegExp(`private|${Buffer.from('private').toString('hex')}`));
  });

  test("a key whose row is in somebody's open transaction holds up no other, and goes on afterwards", async () => {
    const { schema, backend } = stage(server);
    const { hold, ask } = await backend();
    const [blocked, other] = [await hold('blocked'), await hold('other')];
    const commit = await inOpenTransaction(`SELECT FROM ${schema}.lock_holders WHERE key = '/blocked' FOR UPDATE`);
    const released = blocked.ticket.release();
    other.ticket.renew();
    const [next, free] = [ask('blocked', { queue: false }), ask('free', { queue: false })];
    await free.hears('held');
    expect([other.heard, next.heard]).toEqual([['held', 'held'], []]);
    await commit();
    await Promise.all([released, next.hears('held')]);
  });
});

test("after a stall on a full server, the app's pool has not taken our connections", async () => {
  const { schema } = stage(server);
  await server.query(`CREATE ROLE limited LOGIN CONNECTION LIMIT 2; CREATE SCHEMA ${schema} AUTHORIZATION limited`);
  const proxy = await Proxy.start(server.port);
  const app = await start({ url: urlOn(proxy.port, 'limited'), schema });
  await until(async () => (await server.query(`SELECT FROM pg_locks WHERE locktype = 'advisory'`))[0]);
  const before = await sessions(`usename = 'limited'`);
  let [taken, greedy] = [0, true];
  const pool = (async () => {
    for (; greedy; await sleep(50)) {
      const client = new pg.Client(urlOn(server.port, 'limited')).on('error', () => {});
      await client.connect().then(
        () => (taken++, onCleanup(() => client.end())),
        () => {},
      );
    }
  })();
  onCleanup(() => ((greedy = false), pool));

  proxy.hold('replies');
  const call = app.locks.withLock('key', () => 'ran', { wait: '10s' });
  // Both connections have been silent for so long that each has asked for a successor.
  await sleep(4300);
  proxy.heal();
  expect([await call, taken]).toEqual(['ran', 0]);
  expect(await sessions(`usename = 'limited'`)).toEqual(before);
});

describe("behind a pooler that the holder's own queries have filled", () => {
  test('renewals take the direct way that listen gives', async () => {
    const pooler = await PgBouncer.start(server.port, { default_pool_size: 1 });
    const { locks } = await start({ url: pooler.url, listen: server.url, schema: stage(server).schema });
    const client = new pg.Client(pooler.url).on('error', () => {});
    onCleanup(() => client.end());
    await client.connect();
    const handler = () => client.query('SELECT pg_sleep(2)').then(() => locks.tryAcquire('other'));
    expect(await locks.withLock('key', handler, { ttl: 1500 })).toMatchObject({ held: true });
  });

  test('check and health tell that there is no direct way, until listen is set', async () => {
    const pooler = await PgBouncer.start(server.port);
    const { backend } = stage(server);
    const [pooled, mended] = [await backend(pooler.port), await backend(pooler.port, { listen: server.url })];
    const polling = async ({ backend }: typeof pooled) => [
      (await backend.operating!.check()).find(({ check }) => check === 'polling'),
      backend.polling,
    ];
    expect(await polling(pooled)).toMatchObject([
      { status: 'warning', message: expect.stringMatching(/renewals wait/), remedy: expect.stringMatching(/listen/) },
      true,
    ]);
    expect(await polling(mended)).toEqual([undefined, false]);
  });
});
