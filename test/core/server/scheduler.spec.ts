import { expect, test } from '@jest/globals';
import { createDistributed, memory, type Strategy } from 'nestjs-distributed/core';
import { onCleanup } from '../../support/cleanup.js';
import { gate, sleep, until } from '../../support/time.js';

/** An application whose server may owe two answers of each kind, and gives them only while it isn't stalled. */
async function narrow() {
  const sent: string[] = [];
  let stall: Promise<void> | undefined;
  const late =
    (name: string, method: (...args: any[]) => Promise<unknown>) =>
    (...args: any[]) => {
      sent.push(name);
      return stall ? stall.then(() => method(...args)) : method(...args);
    };
  const connect: Strategy['connect'] = async (context) => {
    const backend = await memory().connect(context);
    const { results, leases } = backend;
    const request = backend.request.bind(backend);
    return Object.assign(backend, {
      maxUnanswered: 2,
      // A key that begins with 'silent' never gets an answer.
      request: (asked: any, observer: any) => (
        sent.push(asked.key),
        asked.key.startsWith('silent') ? { release: async () => {} } : request(asked, observer)
      ),
      results: {
        request: results!.request.bind(results),
        store: late('store', results!.store.bind(results)),
        forget: late('forget', results!.forget.bind(results)),
      },
      leases: { make: leases!.make.bind(leases), change: late('change', leases!.change.bind(leases)) },
    });
  };
  const app = await createDistributed({ strategy: { ...memory(), connect }, snowflake: false, shutdownTimeout: 0 });
  onCleanup(app.close);
  const flood = () => {
    for (let call = 0; call < 1000; call++) app.locks.withLock(`silent ${call}`, () => {}).catch(() => {});
  };
  const stalled = () => {
    const end = gate();
    stall = end.opened;
    return () => ((stall = undefined), end.open());
  };
  return { ...app, sent, flood, stalled };
}

test('beside a flood of new calls, a result is stored, a lease is extended and ended, and a nested call is served', async () => {
  const { locks, flood, sent } = await narrow();
  const lease = await locks.lease('seat', { ttl: '1 min' });
  const flooded = gate();
  const once = locks.once('payment', () => flooded.opened.then(() => 'paid'), { keep: '1 min' });
  const outer = locks.withLock('outer', () => flooded.opened.then(() => locks.withLock('inner', () => 'nested')));
  await sleep(1);
  flood();
  flooded.open();
  expect([await once, await locks.endLease(await locks.extendLease(lease, '1 min'))]).toEqual(['paid', true]);
  expect(await outer).toBe('nested');
  expect(sent.filter((key) => key.startsWith('silent')).length).toBeLessThan(10);
});

test("no new call is sent while holders' requests wait for their turn", async () => {
  const { locks, sent, stalled } = await narrow();
  const lease = await locks.lease('seat', { ttl: '1 min' });
  const resume = stalled();
  sent.length = 0;
  const calls = [...[1, 2, 3].map(() => locks.extendLease(lease, '1 min')), locks.withLock('new', () => {})];
  await until(() => sent.length >= 2);
  resume();
  await Promise.all(calls);
  expect(sent).toEqual(['change', 'change', 'change', 'new']);
});

test('closing settles every request, and each error says whether it was sent', async () => {
  const { locks, close, stalled } = await narrow();
  stalled();
  const calls = Array.from({ length: 3000 }, (_, index) => locks.forget(`key ${index}`).catch((error) => error));
  await close();
  const errors = await Promise.all(calls);
  expect(new Set(errors.map(({ code }) => code))).toEqual(new Set(['SHUTTING_DOWN']));
  expect(errors.map(({ message }) => /was not sent/.test(message))).toEqual(errors.map((_, index) => index >= 2));
});
