import { beforeAll, expect, it } from '@jest/globals';
import { until } from '../../support/time.js';
import { ZooKeeperServer } from '../../support/zookeeper-server.js';
import { connect, connectByProxy, hold, newKey, operator, Request, spyOn, wait } from './support.js';

let server: ZooKeeperServer;
let admin: Awaited<ReturnType<typeof operator>>;
const open = (namespace?: string, sessionTimeout?: number) =>
  connect({ connect: server.connect, sessionTimeout }, { namespace });

beforeAll(async () => {
  server = await ZooKeeperServer.start();
  admin = await operator({ connect: server.connect });
});

it.each(['the same process', 'another process'])('keeps out a waiter of %s that queued earlier', async (where) => {
  const [a, b, key] = [await open(), await open(), newKey()];
  const holder = await hold(a, key);
  const waiter = await wait(where === 'the same process' ? a : b, key);
  const start = performance.now();
  void holder.ticket.keep(600); // The release waits for it.
  await holder.release();
  expect((await waiter.hears('held')).grantedAt - start).toBeGreaterThanOrEqual(600);
});

it('keeps out the head of a queue that is too long to list for each grant', async () => {
  const [a, { backend: b, proxy }, key] = [await open(), await connectByProxy(server), newKey()];
  const holder = await hold(a, key);
  const waiters = Array.from({ length: 200 }, () => new Request(b, key));
  await waiters.at(-1)!.hears('busy');
  // After a disconnect the queue is listed, now at its full length.
  let listed = 0;
  spyOn('list', (original, path, reply) =>
    original(path, (code, names, stat) => ((listed = names?.length), reply(code, names, stat))),
  );
  proxy.reset();
  await until(() => listed === 201);

  const start = performance.now();
  await holder.ticket.keep(600);
  await holder.release();
  expect((await waiters[0]!.hears('held')).grantedAt - start).toBeGreaterThanOrEqual(600);
});

it('outlasts the close of its holder, shows in inspect, and yields to a request once it is over', async () => {
  const [a, b, key] = [await open(), await open(), newKey()];
  const holder = await hold(a, key);
  const start = performance.now();
  await holder.ticket.keep(1500);
  const state = { holders: [{ fencingToken: holder.token }], waiting: 0 };
  expect(await b.inspect(key)).toMatchObject(state);
  await a.close();
  expect(await b.inspect(key)).toMatchObject(state);
  await (await wait(b, key, { queue: false })).release();

  await until(async () => (await b.inspect(key)).holders.length === 0);
  expect(performance.now() - start).toBeGreaterThanOrEqual(1500);
  expect(await admin.list(`/locks/${key}`)).toEqual([expect.stringMatching(/^_c_.{36}-until\d{13}-lock-0{10}$/)]);
  expect((await hold(b, key, { queue: false })).heard).toEqual(['held']);
});

it('ends for a waiter, though the process that made it is gone', async () => {
  const [a, b, key] = [await open(), await open(), newKey()];
  const holder = await hold(a, key);
  const readers = [await wait(b, key, { kind: 'shared' }), await wait(b, key, { kind: 'shared' })];
  const start = performance.now();
  await holder.ticket.keep(300);
  await holder.ticket.keep(700);
  await a.close();
  for (const reader of readers) expect((await reader.hears('held')).grantedAt - start).toBeGreaterThanOrEqual(700);
});

it('ends for a waiter that has been through an outage meanwhile', async () => {
  const [a, { backend: b, proxy }, key] = [await open(), await connectByProxy(server), newKey()];
  const holder = await hold(a, key);
  const start = performance.now();
  await holder.ticket.keep(4000);
  await a.close();
  const waiter = await wait(b, key);
  proxy.drop();
  await waiter.hears('failed');
  proxy.heal();
  expect((await waiter.hears('held')).grantedAt - start).toBeGreaterThanOrEqual(4000);
});

it('is removed by the process that made it', async () => {
  const holder = await hold(await open('own'), 'job');
  await holder.ticket.keep(100);
  await holder.release();
  await until(async () => (await admin.list('/own/locks')).length === 0);
  expect(await admin.list('/own/nestjs-distributed/holds')).toEqual([]);
});

it('is swept up by another process when nobody asks for its key again, but not before it is over', async () => {
  const [a, b] = [await open('swept'), await open('swept', 1000)];
  await (await hold(a, 'long')).ticket.keep(60_000);
  await (await hold(a, 'short')).ticket.keep(500);
  await a.close();
  await until(async () => (await admin.list('/swept/locks')).length === 1);
  expect(await admin.list('/swept/locks')).toEqual(['long']);
  expect(await admin.list('/swept/nestjs-distributed/holds')).toHaveLength(1);
  expect(b.logs).toContainEqual(expect.stringMatching(/Removed \/swept\/locks\/short\/.*outlived its process/));
});

it('keeps nothing for a grant that goes while the hold is being made', async () => {
  const [backend, key] = [await open('late'), newKey()];
  const holder = await hold(backend, key);
  const node = `/late/locks/${key}/${(await admin.list(`/late/locks/${key}`))[0]}`;
  spyOn('create', function (original, path, ...rest) {
    if (path.includes('-until')) this.delete(node);
    original(path, ...rest);
  });
  await holder.ticket.keep(60_000);
  expect(holder.heard).toEqual(['held', 'lost']);
  expect(await admin.list(`/late/locks/${key}`)).toEqual([]);
  expect(await admin.list('/late/nestjs-distributed/holds')).toEqual([]);
});

it('is made once when the connection is lost on the way', async () => {
  const [{ backend, proxy }, key] = [await connectByProxy(server), newKey()];
  const holder = await hold(backend, key);
  let lose = true;
  spyOn('create', (original, path, ...rest) => {
    if (path.includes('-until') && lose) proxy.drop('replies');
    original(path, ...rest);
  });
  const kept = holder.ticket.keep(60_000);
  await until(async () => (await admin.list(`/locks/${key}`)).length === 2);
  lose = false;
  proxy.heal();
  await kept;
  await holder.release();
  expect(await admin.list(`/locks/${key}`)).toEqual([expect.stringContaining('-until')]);
});
