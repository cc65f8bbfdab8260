// What a failover to a standby that is behind, and emptied tables, do to locks and worker slots.
import { beforeAll, describe, expect, test } from '@jest/globals';
import { postgresSchema } from 'nestjs-distributed/postgres';
import { PgBouncer } from '../../support/pgbouncer.js';
import { PostgresServer } from '../../support/postgres-server.js';
import { Proxy } from '../../support/proxy.js';
import { SteppedClock } from '../../support/stepped-clock.js';
import { gate, sleep, until } from '../../support/time.js';
import { stage, start, times, unavailable, urlOn } from './support.js';

let server: PostgresServer;
beforeAll(async () => void (server = await PostgresServer.start({}, await SteppedClock.build())));

const LONG = { ttl: '1m' };
/** A test that waited for this grace would time out. */
const ENDLESS = { grace: '1h' };

/** A standby that has all that was written so far, and gets nothing more. */
async function laggingStandby() {
  const link = await Proxy.start(server.port);
  const standby = await server.replica(link.port);
  link.drop();
  return async (...addresses: Proxy[]) => {
    link.targetPort = standby.port;
    link.reset();
    await standby.promote();
    for (const address of addresses) {
      address.targetPort = standby.port;
      address.reset();
    }
    return standby;
  };
}

async function empty(schema: string) {
  const tables = await server.query('SELECT tablename FROM pg_tables WHERE schemaname = $1 ORDER BY 1', [schema]);
  await server.query(`TRUNCATE ${tables.map(({ tablename }) => `${schema}.${tablename}`)} RESTART IDENTITY`);
}

const isClosed = async (schema: string, on = server) =>
  (await on.query(`SELECT FROM ${schema}.lock_epoch WHERE closed_until IS NOT NULL`)).length > 0;

describe('a failover to a standby that is behind', () => {
  test('keeps every kind of lock and the worker slot, frees what was released, and takes no token back', async () => {
    const { schema } = stage(server);
    await server.query(`${postgresSchema(schema)}; CREATE ROLE app LOGIN; GRANT USAGE ON SCHEMA ${schema} TO app;
      GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA ${schema} TO app;
      GRANT SELECT, UPDATE ON ALL SEQUENCES IN SCHEMA ${schema} TO app`);
    const [early, late] = [await Proxy.start(server.port), await Proxy.start(server.port)];
    const on = (port: number, options = {}) =>
      start({ url: urlOn(port, 'app'), schema, grace: '3s' }, { lock: LONG, ...options });
    const rival = await on(early.port);
    const [released, handedOn] = [await rival.locks.acquire('released'), await rival.locks.acquire('handed on')];
    const leaving = new AbortController();
    const left = rival.locks.acquire('released', { signal: leaving.signal }).catch(() => {});
    await rival.untilWaiting('released', 1);
    const [next, departed] = [await on(late.port), await on(server.port)];
    await departed.locks.acquire('exclusive');
    const queued = await rival.locks.acquire('queued');
    const inherited = next.locks.acquire('queued');
    await rival.untilWaiting('queued', 1);
    rival.locks.acquire('queued', { wait: '1m' }).catch(() => {});
    await rival.untilWaiting('queued', 2);
    const failOver = await laggingStandby();
    await Promise.all([departed.close(), queued.release(), inherited]);

    // The standby's clock is an hour behind from here on, and it hears of nothing that follows.
    // The grants are extended first, since a waiter that polls in between would find them expired.
    await server.query(`UPDATE ${schema}.lock_holders SET held_until = held_until + interval '1 hour'`);
    await server.stepClock(3_600_000);
    leaving.abort();
    await Promise.all([left, released.release(), handedOn.release()]);
    const owner = await on(late.port, { snowflake: { workerId: 1 } });
    const held = {
      queued: await inherited,
      exclusive: await owner.locks.acquire('exclusive'),
      'handed on': await owner.locks.acquire('handed on'),
      shared: await owner.locks.acquire('shared', { shared: true }),
      limited: await owner.locks.acquire('limited', { limit: 2 }),
    };
    await rival.locks.acquire('limited', { limit: 2 });
    const waiter = rival.locks.acquire('exclusive', { wait: '1m' });
    await rival.untilWaiting('exclusive', 1);
    const lastToken = await owner.locks.withLock('short', ({ fencingToken }) => fencingToken);

    late.hold();
    const standby = await failOver(early);
    await until(() => isClosed(schema, standby));
    const tries = ['exclusive', 'handed on', 'shared', 'released'].map((key) => rival.locks.tryAcquire(key));
    tries.push(rival.locks.tryAcquire('limited', { limit: 2 }));
    const newcomer = on(early.port, { snowflake: { workerId: 1 }, connectTimeout: '1m' });
    const started = newcomer.then(() => 'started').catch(() => 'refused');
    await expect(rival.locks.tryAcquire('any', { onOutage: 'throw' })).rejects.toMatchObject(unavailable(/grace/));
    await sleep(300);
    late.targetPort = standby.port;
    late.reset();
    late.heal();

    expect((await Promise.all(tries)).map(Boolean)).toEqual([false, false, false, true, false]);
    for (const [key, lock] of Object.entries(held)) {
      expect(lock.held).toBe(true);
      expect((await rival.locks.inspect(key)).holders[0]).toMatchObject({ fencingToken: lock.fencingToken });
    }
    expect(await Promise.race([started, sleep(300)])).not.toBe('started');
    await held.exclusive.release();
    expect((await waiter).fencingToken).toBeGreaterThan(lastToken);
    expect([owner.ids.workerId, owner.warnings.filter((line) => /lost|taken/.test(line))]).toEqual([1, []]);
    await owner.close();
    await started;
    await server.stepClock(-3_600_000);
  });

  test('behind PgBouncer is noticed on a connection that stays, and an instance that misses the grace is told', async () => {
    const { schema, start, backend } = stage(server);
    const address = await Proxy.start(server.port);
    const pooler = await PgBouncer.start(address.port);
    const [owner, rival] = [
      await start({ lock: LONG }, pooler.port, { grace: '2s' }),
      await backend(pooler.port, { grace: '2s' }),
    ];
    const cutOff = await Proxy.start(server.port);
    const absent = await start({ lock: LONG }, cutOff.port);
    const failOver = await laggingStandby();
    const [kept, missed] = [await owner.locks.acquire('kept'), await absent.locks.acquire('missed')];
    cutOff.hold();
    const standby = await failOver(address);

    const first = rival.ask('kept', { queue: false });
    await until(() => isClosed(schema, standby));
    const second = rival.ask('missed', { queue: false });
    await Promise.all([first.hears('busy'), second.hears('held')]);
    expect([kept.held, await isClosed(schema, standby)]).toEqual([true, false]);
    cutOff.targetPort = standby.port;
    cutOff.reset();
    cutOff.heal();
    await until(() => !missed.held, 10_000);
  });
});

describe('emptied tables', () => {
  test('lose no lock, and are in use again once every process has checked in', async () => {
    const { schema, start, backend, untilListening } = stage(server);
    const proxy = await Proxy.start(server.port);
    const [owner, idle] = [await backend(proxy.port, ENDLESS), await backend(server.port, ENDLESS)];
    const rival = await start({}, server.port, ENDLESS);
    await untilListening(3, owner, idle, rival);
    const [turn, kept] = [await owner.hold('turn'), await owner.hold('kept')];
    const first = await owner.backend.turns!.reserve(turn.ticket, 5);
    await kept.ticket.keep(60_000);
    const ended = await rival.locks.acquire('ended');

    proxy.hold();
    await empty(schema);
    const tried = rival.locks.tryAcquire('turn');
    await until(() => isClosed(schema));
    await ended.release();
    await sleep(600);
    expect(await isClosed(schema)).toBe(true);
    proxy.heal();
    expect(await tried).toBeFalsy();
    await kept.ticket.release();
    expect((await rival.locks.inspect('kept')).holders).toMatchObject([{ kind: 'holdAtLeast' }]);
    expect(await idle.backend.operating!.revoke('turn', first! + 4)).toEqual([turn.grants[0]!.token]);
  });

  test('do not fail a call that ends as they are found, or cost once its result', async () => {
    const { schema, start } = stage(server);
    const { locks } = await start({}, server.port, { grace: '1s' });
    await locks.withLock('key', () => empty(schema));
    const run = (result: string) => locks.once('key', () => empty(schema).then(() => result), { keep: '1m' });
    expect([await run('first'), await run('second')]).toEqual(['first', 'first']);
  });

  test('do not fail calls that end as they are found, though most of their releases have to wait in the process', async () => {
    const { schema, start, untilListening } = stage(server);
    const proxy = await Proxy.start(server.port);
    const app = await start({ lock: LONG }, proxy.port, ENDLESS);
    await untilListening(1, app);
    const work = gate();
    let running = 0;
    const handler = () => (running++, work.opened);
    const calls = times(2000, (index) => app.locks.withLock(`${index}`, handler).catch(({ code }) => code));
    await until(() => running === calls.length);
    proxy.hold();
    await empty(schema);
    work.open();
    proxy.heal();
    expect((await Promise.all(calls)).filter(Boolean).length).toBe(0);
    expect(await app.locks.tryAcquire('0')).toBeTruthy();
  });

  test('stay closed for the whole grace where a process polls, since it might not have checked in', async () => {
    const { schema, start, count } = stage(server);
    const pooler = await PgBouncer.start(server.port);
    const proxy = await Proxy.start(pooler.port);
    const [owner, rival] = [await start({ lock: LONG }, proxy.port), await start({}, server.port, { grace: '2s' })];
    await owner.locks.acquire('key');
    await until(() => count('lock_polled_at WHERE is_called'));
    proxy.hold();
    await empty(schema);
    const tried = rival.locks.tryAcquire('key');
    await sleep(600);
    proxy.heal();
    expect(await tried).toBeFalsy();
  });

  test('make a waiter confirm a hand-over that it hears of afterwards', async () => {
    const { schema, backend, untilListening } = stage(server);
    const proxy = await Proxy.start(server.port);
    const [a, b] = [await backend(server.port, { grace: 300 }), await backend(proxy.port, { grace: 300 })];
    await untilListening(2, a, b);
    const holder = await a.hold('key');
    const waiter = b.ask('key');
    await waiter.hears('busy');
    const [commands, wakeUps] = [false, true].map((kind) => proxy.connections.find(({ listens }) => listens === kind)!);
    commands!.sockets[0]!.pause();
    wakeUps!.sockets[1]!.pause();
    await holder.ticket.release();
    await empty(schema);
    await a.hold('key');
    commands!.sockets[0]!.resume();
    await until(() => waiter.heard.length > 1);
    wakeUps!.sockets[1]!.resume();
    await until(() => waiter.heard.length > 2, 1000).catch(() => {});
    expect(new Set(waiter.heard)).toEqual(new Set(['busy']));
  });

  test('with a grace of 0 are not noticed', async () => {
    const { schema, backend, count } = stage(server);
    const { hold } = await backend(server.port, { grace: '0' });
    await hold('key');
    await empty(schema);
    await hold('key');
    expect(await count('lock_epoch')).toBe(0);
  });
});

test('a schema that was dropped and made again gets its locks back', async () => {
  const { schema, start, count } = stage(server);
  const proxy = await Proxy.start(server.port);
  const lock = await (await start({ lock: LONG }, proxy.port)).locks.acquire('key');
  proxy.hold();
  await server.query(`DROP SCHEMA ${schema} CASCADE`);
  await start();
  proxy.heal();
  await until(() => count(`lock_holders WHERE token = ${lock.fencingToken}`));
  expect(lock.held).toBe(true);
});

test('instances that boot together on a new database, and a crash, need no grace', async () => {
  const apps = await Promise.all(times(5, () => start({ url: server.url, ...ENDLESS }, { snowflake: {} })));
  await apps[0]!.locks.acquire('held', LONG);
  await server.crash();
  await server.boot();
  await apps[1]!.locks.acquire('free');
  expect(await apps[1]!.locks.tryAcquire('held')).toBeFalsy();
});
