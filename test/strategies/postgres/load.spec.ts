import { hostname } from 'node:os';
import { beforeAll, expect, test } from '@jest/globals';
import { PostgresServer } from '../../support/postgres-server.js';
import { Proxy } from '../../support/proxy.js';
import { until } from '../../support/time.js';
import { loadCases } from './load-cases.js';
import { stage, times } from './support.js';

let server: PostgresServer;
// Few connections make the server's table of locks small.
beforeAll(async () => void (server = await PostgresServer.start({ max_connections: 20 })));

loadCases(() => server, { keys: 5000, leases: 40_000, locks: 2000, waiters: 2000 });

test('100 free keys are taken in one round trip, and released in one', async () => {
  const { start, untilListening } = stage(server);
  const proxy = await Proxy.start(server.port);
  const app = await start({}, proxy.port);
  await untilListening(1, app);
  let sent = '';
  proxy.connections.find(({ listens }) => !listens)!.sockets[0]!.on('data', (chunk) => (sent += chunk));
  await app.locks.withLock(
    times(100, (index) => `key:${index}`),
    () => {},
  );
  // Each round trip names the host once.
  const queries = sent
    .split(Buffer.from(hostname()).toString('hex'))
    .map((query) => query.match(/"(ask|release)"/g) ?? []);
  expect(queries.filter((steps) => steps.length > 0)).toEqual([Array(100).fill('"ask"'), Array(100).fill('"release"')]);
});

test("one caller's locks and replays take one small statement each, and no batch", async () => {
  const { start, untilListening } = stage(server);
  const proxy = await Proxy.start(server.port);
  const app = await start({}, proxy.port, { grace: 0 });
  await untilListening(1, app);
  const replay = () => app.locks.once('once', () => 'result', { keep: '1m' });
  for (let round = 0; round < 40; round++) await replay();
  let sent = '';
  proxy.connections.find(({ listens }) => !listens)!.sockets[0]!.on('data', (chunk) => (sent += chunk));
  for (let round = 0; round < 5; round++) expect(await app.locks.withLock('key', () => round)).toBe(round);
  expect(await replay()).toBe('result');
  expect(sent).not.toMatch(/"(ask|release|ask unless result)"/);
});

test('a request that goes alone does not pass a waiter whose holder has been swept away', async () => {
  const { schema, backend, untilListening } = stage(server);
  const proxy = await Proxy.start(server.port);
  const [a, b] = [await backend(), await backend(proxy.port)];
  await untilListening(2, a, b);
  await a.hold('key');
  await b.ask('key').hears('busy');
  proxy.hold();
  await server.query(`DELETE FROM ${schema}.lock_holders`);
  const { heard } = a.ask('key', { queue: false });
  expect(await until(() => heard[0])).toBe('busy');
});

test('a renewal and a release go ahead of thousands of requests that were made before them', async () => {
  const { ask, hold } = await stage(server).backend();
  const [renewed, released] = [await hold('renewed'), await hold('released')];
  const crowd = times(5000, (index) => ask(`key:${index}`));
  renewed.ticket.renew();
  await released.ticket.release();
  expect(renewed.grants).toHaveLength(2);
  expect(crowd.filter(({ heard }) => heard.length > 0).length).toBeLessThanOrEqual(256);
  await until(() => crowd.every(({ heard }) => `${heard}` === 'held'));
});

test('a request that has given up before its turn is never sent', async () => {
  const { backend, ask } = await stage(server).backend();
  const asked = ask('key');
  await asked.ticket.release();
  expect([(await backend.inspect('key')).holders, asked.heard]).toEqual([[], []]);
});

test("a burst of distinct keys from four processes stays within the server's table of locks", async () => {
  const { start } = stage(server);
  const apps = await Promise.all(times(4, () => start()));
  const calls = apps.flatMap(({ locks }, app) => times(2000, (index) => locks.withLock(`${app}:${index}`, () => 1)));
  expect(await Promise.all(calls)).toHaveLength(8000);
  expect(server.program.output).not.toMatch(/ERROR|WARNING/);
});

test('many large results that are asked for together all arrive, a few in each round trip', async () => {
  const proxy = await Proxy.start(server.port);
  const { backend, store } = await stage(server).backend(proxy.port);
  const result = 'x'.repeat(600_000);
  await store('large', result, 60_000);
  let sent = '';
  proxy.connections.find(({ listens }) => !listens)!.sockets[0]!.on('data', (chunk) => (sent += chunk));
  const request = { key: 'large', kind: 'exclusive', limit: 1, ttl: 1000, queue: false } as const;
  const ask = () =>
    new Promise((found, failed) =>
      backend.results!.request(request, { found, failed, held: failed, busy: failed, lost: failed }),
    );
  expect((await Promise.all(times(6, ask))).map((found) => found === result)).toEqual(times(6, () => true));
  expect(sent.match(/"resultsTimeout"/g)).toHaveLength(3);
});

test('a process that stops reading a large answer blocks no key', async () => {
  const { backend, count } = stage(server);
  const proxy = await Proxy.start(server.port);
  const [a, b] = [await backend(proxy.port), await backend()];
  const reader = (await a.hold('large')).ticket;
  await a.backend.results!.store(reader, 'x'.repeat(8_000_000), 60_000, false);
  const { ticket } = await a.hold('key');
  proxy.connections.find(({ listens }) => !listens)!.sockets[1]!.pause();
  void Promise.allSettled([a.backend.results!.read(reader), ticket.release()]);
  await until(async () => (await server.query(`SELECT FROM pg_stat_activity WHERE wait_event = 'ClientWrite'`))[0]);
  expect(await count('lock_holders')).toBe(1);
  await b.hold('key');
});
