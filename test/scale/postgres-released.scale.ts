// A rolling deploy from the last release, which is built from git history, and a rollback to it.
import { resolve } from 'node:path';
import { beforeAll, expect, test } from '@jest/globals';
import type { createDistributed } from 'nestjs-distributed/core';
import { buildRelease } from '../chaos/builds.js';
import { stage, times } from '../strategies/postgres/support.js';
import { onCleanup } from '../support/cleanup.js';
import { PgBouncer } from '../support/pgbouncer.js';
import { PostgresServer } from '../support/postgres-server.js';
import { sleep } from '../support/time.js';

let server: PostgresServer;
beforeAll(async () => void (server = await PostgresServer.start()));

async function startReleased(schema: string, url = server.url) {
  const load = (name: string) => import(resolve(buildRelease(), `dist/esm/${name}.js`));
  const [core, { postgres }] = [await load('core'), await load('postgres')];
  const app = await (core.createDistributed as typeof createDistributed)({
    strategy: postgres({ url, schema }),
    logger: { log() {}, warn() {}, error() {} },
    lock: { wait: '30s' },
    shutdownTimeout: 0,
  });
  onCleanup(() => app.close());
  return app;
}

test("the upgrade keeps the release's live locks, waiters, results, leases and worker slots", async () => {
  const { schema, start } = stage(server);
  const old = await startReleased(schema);
  const held = await old.locks.acquire('held', { ttl: '1s' });
  const oldWaiter = (await startReleased(schema)).locks.acquire('held');
  const lease = await old.locks.lease('seat', { ttl: '1h' });
  await old.locks.once('paid', () => ({ by: 'the release' }), { keep: '1h' });

  const { locks, ids, untilWaiting } = await start({ snowflake: {} });
  expect([ids.datacenterId, ids.workerId]).not.toEqual([old.ids.datacenterId, old.ids.workerId]);
  const newWaiter = locks.acquire('held');
  await untilWaiting('held', 2);
  await sleep(1500);
  expect(held.held).toBe(true);
  await held.release();
  await (await oldWaiter).release();
  expect((await newWaiter).fencingToken).toBeGreaterThan((await oldWaiter).fencingToken);

  expect(await locks.once('paid', () => ({ by: 'today' }), { keep: '1h' })).toEqual({ by: 'the release' });
  await locks.once('new', () => 'today', { keep: '1h' });
  expect(await old.locks.once('new', () => 'the release', { keep: '1h' })).toBe('today');
  expect(await locks.tryAcquire('seat')).toBeNull();
  expect(await locks.endLease(await locks.extendLease(lease, '2h'))).toBe(true);
  expect(await old.locks.endLease(await locks.lease('seat', { ttl: '1h' }))).toBe(true);
});

test('the release, listening or polling, takes turns with today on one key, and its boot undoes nothing', async () => {
  const { schema, start } = stage(server);
  const pooler = await PgBouncer.start(server.port);
  const today = [await start(), await start({}, pooler.port)];
  const functions = () =>
    server.query(
      `SELECT proname, xmin::text FROM pg_proc WHERE pronamespace = '${schema}'::regnamespace AND proname ~ '_v2_' ORDER BY 1`,
    );
  const before = await functions();
  // It finds its own functions missing, and runs all of its SQL.
  const released = [await startReleased(schema), await startReleased(schema, pooler.url)];
  expect([before.length > 0, await functions()]).toEqual([true, before]);

  let [count, runs] = [0, 0];
  const add = async () => {
    const read = count;
    await sleep(1);
    count = read + 1;
  };
  await Promise.all(
    [...today, ...released].flatMap(({ locks }) =>
      times(50, (index) =>
        Promise.all([locks.withLock('count', add), locks.once(`${index}`, () => ++runs, { keep: '1h' })]),
      ),
    ),
  );
  expect([count, runs]).toEqual([200, 50]);
});
