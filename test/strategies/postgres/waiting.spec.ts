import { beforeAll, describe, expect, test } from '@jest/globals';
import type { PostgresBackend } from '../../../lib/strategies/postgres/postgres.backend.js';
import { Child } from '../../support/child.js';
import { PgBouncer } from '../../support/pgbouncer.js';
import { freePort } from '../../support/ports.js';
import { PostgresServer } from '../../support/postgres-server.js';
import { Proxy } from '../../support/proxy.js';
import { block, sleep, until } from '../../support/time.js';
import { stage, start, times } from './support.js';

/** So long that no waiter gets in through an expiry. */
const LONG = { lock: { ttl: '10 min' } };

let server: PostgresServer;
let pooler: PgBouncer;
beforeAll(async () => {
  server = await PostgresServer.start();
  pooler = await PgBouncer.start(server.port);
});

describe('wake-ups', () => {
  test('a waiter is woken by a notification, with no query of its own', async () => {
    const { backend, untilListening } = stage(server);
    const proxy = await Proxy.start(server.port);
    const [a, b] = [await backend(), await backend(proxy.port)];
    await untilListening(2, a, b);
    const [first, second] = [await a.hold('key'), b.ask('key')];
    await second.hears('busy');
    proxy.hold('requests');
    await first.ticket.release();
    await second.hears('held');
    expect(second.heard).toEqual(['busy', 'held']);
  });

  test('a waiter whose listener was silently dropped still gets its turn, and the listener is replaced unasked', async () => {
    const { start, untilListening } = stage(server);
    const proxy = await Proxy.start(server.port);
    const [a, b] = [await start(LONG), await start(LONG, proxy.port)];
    await untilListening(2, a, b);
    const lock = await a.locks.acquire('key');
    const waiter = b.locks.acquire('key');
    await a.untilWaiting('key', 1);
    const listeners = () => proxy.connections.filter(({ listens }) => listens).length;
    expect(proxy.dropListeners()).toBe(1);
    await lock.release();
    await waiter;
    expect(listeners()).toBe(0);
    await until(() => listeners() === 1);
    expect(b.warnings).toEqual([]);
  });

  test('behind a pooler it warns once, polls, keeps the order, and leaves no session lock there', async () => {
    const { start } = stage(server);
    const apps = [await start(LONG, pooler.port), await start(LONG, pooler.port)];
    const lock = await apps[0]!.locks.acquire('key');
    const ran: number[] = [];
    const calls = [];
    for (let index = 0; index < 6; index++) {
      calls.push(apps[index % 2]!.locks.withLock('key', () => ran.push(index)));
      await apps[0]!.untilWaiting('key', index + 1);
    }
    await until(() => apps.every(({ warnings }) => warnings.length > 0));
    await lock.release();
    await Promise.all(calls);
    expect(ran).toEqual([0, 1, 2, 3, 4, 5]);
    expect(apps[0]!.warnings).toEqual([expect.stringMatching(/don't arrive.*Set listen/)]);
    await until(async () => (await server.query(`SELECT FROM pg_locks WHERE locktype = 'advisory'`)).length === 0);
  });

  test('with listen, they arrive though the steps go through a pooler', async () => {
    const { schema, untilListening } = stage(server);
    const app = await start({ url: pooler.url, listen: server.url, schema });
    await untilListening(1, app);
    expect(app.warnings).toEqual([]);
  });
});

describe('no false refusal', () => {
  test('calls that try once get a free key while the server keeps ending idle sessions', async () => {
    const { schema } = stage(server);
    const options = '-c idle_session_timeout=60';
    const { locks } = await start({ url: server.url, schema, options });
    for (let round = 0; round < 12; round++) {
      const lease = await locks.lease('key', { ttl: '1h' });
      // The end of the session is either read before the next call, or lies unread.
      if (round % 2) await sleep(55 + round);
      else block(80);
      expect(await locks.endLease(lease)).toBe(true);
    }
    expect(server.program.output).toContain('idle-session timeout');
  });

  test('a call that tries once outlasts a connection that is cut as it asks', async () => {
    const proxy = await Proxy.start(server.port);
    const { locks } = await stage(server).start({}, proxy.port);
    for (let round = 0; round < 5; round++) {
      const call = locks.withLock('key', () => round, { onBusy: 'skip' });
      proxy.reset();
      expect(await call).toBe(round);
    }
  });

  test('endLease and forget outlast a connection that is cut as they ask', async () => {
    const proxy = await Proxy.start(server.port);
    const { locks } = await stage(server).start({}, proxy.port);
    const lease = await locks.lease('seat', { ttl: '1h' });
    await locks.once('payment', () => 'first', { keep: '1h' });

    for (const ask of [() => locks.endLease(lease), () => locks.forget('payment')]) {
      proxy.drop('requests');
      const call = ask();
      await sleep(20);
      proxy.reset();
      proxy.heal();
      expect(await call).toBe(true);
    }
    expect(await locks.withLock('seat', () => 'free', { wait: 0 })).toBe('free');
    expect(await locks.once('payment', () => 'second', { keep: '1h' })).toBe('second');
  });

  test('a pause of our own, longer than any time limit, costs neither the grant nor a connection', async () => {
    const { schema } = stage(server);
    const { locks } = await start({ url: server.url, schema, application_name: 'paused' });
    const sessions = () =>
      server.query(`SELECT pid FROM pg_stat_activity WHERE application_name = 'paused' ORDER BY 1`);
    const before = await sessions();
    const call = locks.withLock('job', () => 'ran', { onBusy: 'skip', holdAtLeast: '1 min' });
    setImmediate(() => block(2200));
    expect(await call).toBe('ran');
    expect(await sessions()).toEqual(before);
  });

  test('a waiter hears of an outage, and that it is over', async () => {
    const { backend } = stage(server);
    const proxy = await Proxy.start(server.port);
    const [a, b] = [await backend(), await backend(proxy.port)];
    const [first, second] = [await a.hold('key'), b.ask('key')];
    await second.hears('busy');
    proxy.targetPort = pooler.port;
    await pooler.kill();
    proxy.reset();
    await second.hears('failed');
    await pooler.boot();
    await until(() => second.heard.length === 3);
    await first.ticket.release();
    await second.hears('held');
    expect(second.heard).toEqual(['busy', 'failed', 'busy', 'held']);
  });
});

test('an outage that ends while nothing is asked is not held against the next request', async () => {
  const proxy = await Proxy.start(server.port);
  const { backend, hold } = await stage(server).backend(proxy.port);
  proxy.targetPort = await freePort();
  proxy.reset();
  await expect(backend.ping()).rejects.toMatchObject({ code: 'BACKEND_UNAVAILABLE' });
  // The listener stays out, since its return would be a request of its own.
  (backend as PostgresBackend).listener.close();
  proxy.targetPort = server.port;
  await until(() => !(backend as PostgresBackend).steps.outage, 4000);
  expect((await hold('key')).heard).toEqual(['held']);
});

describe('dead waiters', () => {
  test('those of a killed process are not counted, and delay nobody', async () => {
    const { start, spec, untilListening } = stage(server);
    const app = await start(LONG);
    const lock = await app.locks.acquire('key');
    const child = await Child.start('app', { strategy: spec, snowflake: false, lock: { ttl: '10 min', wait: '1h' } });
    await untilListening(2, app, { locks: { inspect: (key) => child.call('inspect', key) } });
    times(300, () => child.call('enter', 'key'));
    await app.untilWaiting('key', 300);
    const waiter = app.locks.acquire('key');
    await app.untilWaiting('key', 301);
    await child.kill();
    await app.untilWaiting('key', 1);
    await lock.release();
    expect((await waiter).held).toBe(true);
  });

  test('those of a silent process go after their own ttl while the key is held, and queue again if it returns', async () => {
    const { schema, backend, count } = stage(server);
    const proxy = await Proxy.start(server.port);
    const [a, b] = [await backend(), await backend(proxy.port)];
    const holder = await a.hold('key');
    const [hasty, patient] = [b.ask('key', { ttl: 1000 }), b.ask('key')];
    await patient.hears('busy');
    proxy.hold();
    await server.query(`UPDATE ${schema}.lock_processes SET seen_at = seen_at - interval '10 seconds';
      SELECT setval('${schema}.lock_swept_at', 1)`);
    await until(
      async () => (await server.query(`SELECT ${schema}.lock_v2_sweep()`), (await count('lock_waiters')) === 1),
    );
    proxy.heal();
    await until(async () => (await count('lock_waiters')) === 2);
    await holder.ticket.release();
    await patient.hears('held');
    expect(hasty.heard).not.toContain('held');
    await patient.ticket.release();
    await hasty.hears('held');
  });

  test('a reader gets in once the writer ahead of it has died, with no release to move the queue', async () => {
    const { backend, untilListening } = stage(server);
    const [a, b] = [await backend(), await backend()];
    await untilListening(2, a, b);
    await a.hold('key', { kind: 'shared' });
    await b.ask('key').hears('busy');
    const reader = a.ask('key', { kind: 'shared' });
    await reader.hears('busy');
    await b.backend.close();
    await reader.hears('held');
    expect((await a.backend.inspect('key')).holders).toHaveLength(2);
  });
});

test('no poll is planned for the end of a long lease once its last waiter has left', async () => {
  const { backend, untilListening } = stage(server);
  const proxy = await Proxy.start(server.port);
  const a = await backend(proxy.port, { grace: 0 });
  await untilListening(1, a);
  // Node fires a timer of over 24 days at once, and prints a warning.
  await a.backend.leases!.make((await a.hold('key')).ticket, 'ab'.repeat(32), 400 * 86_400_000);
  const waiter = a.ask('key');
  await waiter.hears('busy');
  const socket = proxy.connections.find(({ listens }) => !listens)!.sockets[0]!;
  let polls = 0;
  await new Promise((left) =>
    socket.on('data', (chunk) => chunk.includes('"news"') && ++polls === 1 && left(waiter.ticket.release())),
  );
  await sleep(100);
  expect(polls).toBe(1);
});
