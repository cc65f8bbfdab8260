import { expect, test } from '@jest/globals';
import type { PostgresServer } from '../../support/postgres-server.js';
import { until } from '../../support/time.js';
import { stage, times } from './support.js';

/** Runs `work` for each number below `count`, with a thousand at once. */
async function inBulk(count: number, work: (index: number) => Promise<unknown>) {
  let next = 0;
  await Promise.all(
    times(1000, async () => {
      while (next < count) await work(next++);
    }),
  );
}

/** The suite runs these at a small size, and `npm run test:scale` at the full one. */
export function loadCases(
  server: () => PostgresServer,
  size: { keys: number; leases: number; locks: number; waiters: number },
) {
  /** An application with a lock whose short ttl shows whether renewals get through. */
  async function withBystander() {
    const own = stage(server());
    const app = await own.start({ lock: { ttl: '30 min', wait: '5 min' } });
    // Plans are made now, for tables that the server knows to be empty.
    await server().query('VACUUM ANALYZE');
    await Promise.all(times(3, () => app.locks.withLock('warm', () => app.locks.list())));
    return { ...own, app, bystander: await app.locks.acquire('bystander', { ttl: '5s' }) };
  }

  test(`after ${size.keys} distinct keys, some left by a dead process, the tables are empty again`, async () => {
    const { schema, app, bystander, backend, count } = await withBystander();
    const dead = await backend();
    await inBulk(size.keys / 10, (index) => dead.store(`dead:${index}`, 'result', 1, { ttl: 2000 }));
    await dead.ask('bystander', { ttl: 1000 }).hears('busy');
    await dead.backend.close();
    await server().query(`UPDATE ${schema}.lock_processes SET seen_at = seen_at - interval '1 minute'`);
    await inBulk(size.keys * 0.9, (index) => app.locks.withLock(`key:${index}`, () => {}));
    const rows = () => Promise.all(['lock_holders', 'lock_waiters', 'once_results', 'lock_processes'].map(count));
    await until(async () => `${await rows()}` === '1,0,0,1');
    expect(bystander.held).toBe(true);
  });

  test(`a sweep reads only a page of ${size.leases} live leases, and in time removes all that is dead among them`, async () => {
    const { schema, backend, count } = stage(server());
    const a = await backend();
    const { ticket, grants } = await a.hold('ended');
    await a.backend.leases!.make(ticket, 'ab'.repeat(32), 1);
    await a.backend.leases!.make((await a.hold('running')).ticket, 'ab'.repeat(32), 3_600_000);
    await a.backend.close();
    const client = await server().connect();
    await client.query(`SET search_path = ${schema};
      UPDATE lock_holders SET kept_until = kept_until - interval '1 minute' WHERE token = ${grants[0]!.token};
      UPDATE lock_details SET check_at = now();
      INSERT INTO lock_processes SELECT n, 0, NULL, now() - interval '1 hour', n, '' FROM generate_series(1, 2) n;
      INSERT INTO lock_holders (key, process, request, token, kind, granted_at, held_until)
        VALUES ('/a long ttl', 1, 0, 0, 'exclusive', now(), now() + interval '1 hour');
      INSERT INTO lock_holders (key, process, request, token, kind, granted_at, kept_until)
        SELECT ('/seat:' || n)::bytea, 2, n, n, 'lease', now(), now() + interval '1 hour' * (n % 100)
        FROM generate_series(1, ${size.leases}) n`);

    // A new session's counts are its own.
    const sweep = async () => {
      const [{ rows }] = await server().query(`SELECT setval('${schema}.lock_swept_at', 1);
        SELECT ${schema}.lock_v2_batch(3, 0, NULL, 3, '', NULL, '{"others":[{"action":"sweep"}],"lockTimeout":200}');
        SELECT seq_tup_read + idx_tup_fetch AS rows FROM pg_stat_xact_user_tables WHERE relid = '${schema}.lock_holders'::regclass`);
      return Number(rows);
    };
    const rowsRead = [];
    do rowsRead.push(await sweep());
    while ((await count('lock_sweep_progress')) > 0);
    expect(Math.max(...rowsRead)).toBeLessThan(16_000);
    expect(rowsRead.reduce((sum, rows) => sum + rows)).toBeGreaterThan(size.leases);
    expect([await count('lock_holders'), await count('lock_details')]).toEqual([size.leases * 0.99 + 2, 1]);
    // The silent process that still holds a key keeps its row, so that inspect can name it.
    expect((await client.query('SELECT pid FROM lock_processes WHERE process < 3')).rows).toEqual([{ pid: 1 }]);
  });

  test(`list reads ${size.locks} locks in pages, and no holder suffers`, async () => {
    const { app, bystander } = await withBystander();
    await inBulk(size.locks, (index) => app.locks.acquire(`key:${index}`));
    expect(await app.locks.list({ prefix: 'key:' })).toHaveLength(1000);
    expect(await app.locks.list({ prefix: `key:${size.locks - 1}` })).toHaveLength(1);
    const all = await app.locks.list({ prefix: 'key:', limit: size.locks });
    expect(new Set(all.map(({ key }) => key)).size).toBe(size.locks);
    expect(bystander.held).toBe(true);
  });

  test(`${size.waiters} waiters on one key that give up together cost nobody a lock or a turn`, async () => {
    const { schema, app, bystander, start } = await withBystander();
    const [lock, other, cancel] = [await app.locks.acquire('key'), await start(), new AbortController()];
    const crowd = Promise.allSettled(times(size.waiters, () => app.locks.acquire('key', { signal: cancel.signal })));
    await until(async () => (await other.locks.inspect('key')).waiting === size.waiters, 200_000);
    const last = other.locks.acquire('key', { wait: '5 min' });
    await other.untilWaiting('key', size.waiters + 1);
    cancel.abort();
    await crowd;
    await lock.release();
    expect([(await last).held, bystander.held]).toEqual([true, true]);

    // No statement has read the table from end to end.
    await Promise.all([app.close(), other.close()]);
    const statistics = `SELECT seq_tup_read, n_tup_del FROM pg_stat_user_tables WHERE relid = '${schema}.lock_waiters'::regclass`;
    await until(async () => (await server().query(statistics))[0].n_tup_del > size.waiters);
    expect((await server().query(statistics))[0].seq_tup_read).toBe('0');
  });

  test(`${size.waiters / 2} readers behind a writer all get in`, async () => {
    const { app, bystander, start } = await withBystander();
    const writer = await (await start()).locks.acquire('key');
    const readers = Promise.all(times(size.waiters / 2, () => app.locks.acquire('key', { shared: true })));
    await until(async () => (await app.locks.inspect('key')).waiting === size.waiters / 2, 200_000);
    await writer.release();
    expect((await readers).every(({ held }) => held) && bystander.held).toBe(true);
  });
}
