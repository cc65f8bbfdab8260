import { beforeAll, describe, expect, test } from '@jest/globals';
import { PostgresServer } from '../../support/postgres-server.js';
import { Proxy } from '../../support/proxy.js';
import { SteppedClock } from '../../support/stepped-clock.js';
import { until } from '../../support/time.js';
import { stage, start } from './support.js';

let server: PostgresServer;
// What is not committed durably stays in the server's memory for ten seconds, so a crash loses it.
const FORGETFUL = { synchronous_commit: 'off', wal_writer_delay: 10_000, autovacuum: 'off', bgwriter_lru_maxpages: 0 };
beforeAll(async () => void (server = await PostgresServer.start(FORGETFUL, await SteppedClock.build())));

const crash = () => server.crash().then(() => server.boot());

test.each(['read\\ committed', 'repeatable\\ read', 'serializable'])(
  'of two who ask while the key is being locked, one gets it, with the default isolation %s',
  async (level) => {
    const { schema } = stage(server);
    const options = { url: server.url, schema, options: `-c default_transaction_isolation=${level}` };
    const [a, b, blocker] = [await start(options), await start(options), await server.connect()];
    // Both transactions begin, and take their first snapshot, before either can write.
    await blocker.query(`SELECT pg_advisory_lock(hashtextextended(encode('/key', 'hex'), 0))`);
    const calls = [a, b].map(({ locks }) => locks.acquire('key', { wait: '30s' }).catch(() => {}));
    await until(async () => (await server.query('SELECT FROM pg_locks WHERE NOT granted')).length === 2);
    await blocker.query('SELECT pg_advisory_unlock_all()');
    await Promise.race(calls);
    await b.locks.inspect('key');
    expect(await a.locks.inspect('key')).toMatchObject({ holders: [{}], waiting: 1 });
    expect(server.program.output).not.toMatch(/could not serialize/);
  },
);

describe('a crash with synchronous_commit off', () => {
  type Process = Awaited<ReturnType<ReturnType<typeof stage>['backend']>>;
  const DURABLE: Record<string, (a: Process, b: Process) => Promise<unknown>> = {
    'a grant': (a) => a.hold('key'),
    async 'a grant to a waiter'(a, b) {
      const [first, second] = [await a.hold('key'), b.ask('key')];
      await second.hears('busy');
      await first.ticket.release();
      await second.hears('held');
    },
    async 'a renewal'(a) {
      const { ticket, grants } = await a.hold('key');
      ticket.renew();
      await until(() => grants.length === 2);
    },
    // Holds, leases and slots are written by the same function.
    'a result': (a) => a.store('key', 'done', 60_000),
  };

  test.each(Object.keys(DURABLE))('does not undo %s', async (name) => {
    const { schema, backend, untilListening } = stage(server);
    const [a, b] = [await backend(), await backend()];
    await untilListening(2, a, b);
    await DURABLE[name]!(a, b);
    await Promise.all([a.backend.close(), b.backend.close()]);
    const stored = () =>
      server.query(
        `SELECT token, held_until, result FROM ${schema}.lock_holders LEFT JOIN ${schema}.once_results USING (key)`,
      );
    const before = await stored();
    await crash();
    expect(before).toHaveLength(1);
    expect(await stored()).toEqual(before);
  });

  test('undoes a release and a place in a queue, and both are repeated', async () => {
    const { backend, count, untilListening } = stage(server);
    const proxy = await Proxy.start(server.port);
    const a = await backend(proxy.port);
    await untilListening(1, a);
    const [released, held] = [await a.hold('released'), await a.hold('held')];
    const waiter = a.ask('held');
    await waiter.hears('busy');
    await released.ticket.release();
    proxy.hold();
    await crash();
    expect([await count('lock_holders'), await count('lock_waiters')]).toEqual([2, 0]);
    proxy.heal();
    await until(async () => (await count('lock_holders')) === 1 && (await count('lock_waiters')) === 1);
    await held.ticket.release();
    await waiter.hears('held');
  });
});

describe('a broken connection', () => {
  test('a request whose answer was lost gets the same grant, and not a place behind itself', async () => {
    const { schema, backend, count } = stage(server);
    const proxy = await Proxy.start(server.port);
    const a = await backend(proxy.port);
    proxy.dropRepliesFrom(Buffer.from('/key').toString('hex'));
    const asked = a.ask('key', { queue: false });
    const [{ token }] = await until(async () => {
      const rows = await server.query(`SELECT token FROM ${schema}.lock_holders`);
      return rows.length > 0 ? rows : undefined;
    });
    proxy.heal();
    await until(() => asked.heard.length > 0);
    expect([asked.heard, asked.grants[0]!.token, await count('lock_holders')]).toEqual([['held'], Number(token), 1]);
  });

  test.each([
    ['alone', ['key']],
    ['in a batch', ['key', 'other']],
  ])('a request that arrives after its own release takes nothing: %s', async (_, keys) => {
    const { backend, count, untilListening } = stage(server);
    const [slow, door] = [await Proxy.start(server.port), await Proxy.start(server.port)];
    door.targetPort = slow.port;
    // The proxy records only the start of a connection, which creating the schema would fill.
    const creator = await backend();
    const a = await backend(door.port);
    await untilListening(2, creator, a);
    slow.hold('requests');
    const asked = keys.map((key) => a.ask(key));
    await until(() => slow.connections.some(({ opening }) => opening.includes(Buffer.from('/key').toString('hex'))));
    door.targetPort = server.port;
    door.reset();
    await Promise.all(asked.map(({ ticket }) => ticket.release()));
    const { localPort } = slow.connections.find(({ listens }) => !listens)!.sockets[1]!;
    slow.heal();
    await until(
      async () => !(await server.query('SELECT FROM pg_stat_activity WHERE client_port = $1', [localPort]))[0],
    );
    expect(await count('lock_holders')).toBe(0);
  });

  test('a revocation whose answer was lost is not repeated, since it would hit the next holder', async () => {
    const { backend, count } = stage(server);
    const proxy = await Proxy.start(server.port);
    const [operator, a] = [await backend(proxy.port), await backend()];
    const [first, second] = [await a.hold('key'), a.ask('key')];
    proxy.dropRepliesFrom('revoke');
    const revoked = operator.backend.operating!.revoke('key', undefined);
    await first.hears('lost');
    await first.ticket.release();
    await second.hears('held');
    proxy.heal();
    await expect(revoked).rejects.toMatchObject({ code: 'BACKEND_UNAVAILABLE' });
    expect(await count('lock_holders WHERE revoked')).toBe(0);
  });
});

describe('a release', () => {
  test('ends the call in LOCK_LOST if its row was deleted, alone or beside other releases', async () => {
    const { schema, start } = stage(server);
    const { locks } = await start();
    const rob = () => server.query(`DELETE FROM ${schema}.lock_holders WHERE key = '/robbed'`);
    await expect(locks.withLock('robbed', rob)).rejects.toMatchObject({ code: 'LOCK_LOST' });
    const { hold } = await stage(server).backend(server.port, { schema });
    const holders = [await hold('z'), await hold('robbed'), await hold('a')];
    await rob();
    expect(await Promise.all(holders.map(({ ticket }) => ticket.release()))).toEqual([undefined, 'gone', undefined]);
  });

  test('does not say that the grant was gone if its own first attempt removed it', async () => {
    const { count, backend } = stage(server);
    const proxy = await Proxy.start(server.port);
    const { ticket } = await (await backend(proxy.port)).hold('key');
    proxy.dropRepliesFrom('release');
    const released = ticket.release();
    await until(async () => (await count('lock_holders')) === 0);
    proxy.reset();
    proxy.heal();
    expect(await released).toBeUndefined();
  });
});

describe('time', () => {
  test('a grant that is read late counts from before it was made', async () => {
    const { backend, untilListening } = stage(server);
    const proxy = await Proxy.start(server.port);
    const [a, b] = [await backend(), await backend(proxy.port)];
    await untilListening(2, a, b);
    const [first, second] = [await a.hold('key'), b.ask('key')];
    await second.hears('busy');
    proxy.hold('replies');
    await first.ticket.release();
    const grantedBy = performance.now();
    await until(() => performance.now() > grantedBy + 300);
    proxy.heal();
    await second.hears('held');
    expect(second.grants[0]!.since).toBeLessThan(grantedBy);
  });

  test("when the server's clock steps back, tokens still grow and a replaced holder stays out", async () => {
    const a = await stage(server).backend();
    const first = await a.hold('key', { ttl: 100 });
    const second = await a.hold('key');
    await server.stepClock(-60_000);
    try {
      first.ticket.renew();
      await until(() => first.heard.length === 2);
      expect(first.heard).toEqual(['held', 'lost']);
      await second.ticket.release();
      expect((await a.hold('key')).grants[0]!.token).toBeGreaterThan(second.grants[0]!.token);
    } finally {
      await server.stepClock(60_000);
    }
  });

  test('a holder whose ttl has run out is not renewed, though nobody took the key', async () => {
    const a = await stage(server).backend();
    const { ticket, heard } = await a.hold('key', { ttl: 50 });
    await until(async () => (await a.backend.inspect('key')).holders.length === 0);
    ticket.renew();
    await until(() => heard.length === 2);
    expect(heard).toEqual(['held', 'lost']);
  });

  test('a revoked holder that is not told keeps the key, is refused its renewal, and stores nothing', async () => {
    const { backend } = stage(server);
    const [a, operator] = [await backend(), await backend()];
    const { ticket, grants } = await a.hold('key');
    const [before] = (await operator.backend.inspect('key')).holders;
    await operator.backend.operating!.revoke('key', undefined);
    ticket.renew();
    expect(await a.backend.results!.store(ticket, 'late', 1000, false)).toBe('lost');
    expect(await a.backend.leases!.make(ticket, 'ab'.repeat(32), 1000)).toBe(false);
    expect([grants.length, (await operator.backend.inspect('key')).holders]).toEqual([1, [before]]);
  });
});
