import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Ticket } from '../core/strategy.js';
import { assertEndsIn, eventually, ifOffered, LONG, LONGEST, type App } from './contract-stage.js';

const SECRET = '5ec2e7'.padEnd(64, 'ab');

const make = (app: App, holder: Ticket, ms: number): Promise<boolean> => app.backend.leases!.make(holder, SECRET, ms);

const change = (app: App, key: string, token: number, ms: number): Promise<boolean> =>
  app.backend.leases!.change(key, token, SECRET, ms);

async function lease(app: App, key: string, ms: number, ttl?: number): Promise<number> {
  const { ticket, token } = await app.grant(key, ttl);
  assert.equal(await make(app, ticket, ms), true);
  await ticket.release();
  return token;
}

/** The cases for leases. */
export const LEASE_CASES = ifOffered('lease', {
  async 'lease: one application takes it, and another extends and ends its JSON'(_, a, b) {
    const taken = await a.lease('key', { ttl: LONG });
    await assert.rejects(b.lease('key', { ttl: LONG }), { code: 'LOCK_TIMEOUT' });
    const longer = await b.extendLease(JSON.parse(JSON.stringify(taken)), 2 * LONG);
    assert.equal(await b.endLease(longer), true);
    await assert.rejects(a.extendLease(taken, LONG), { code: 'LOCK_LOST' });
    assert.ok((await b.lease('key', { ttl: 1000, wait: '5s' })).fencingToken > taken.fencingToken);
  },

  async 'lease: it outlasts its ttl, its release and its application'(stage, a, b) {
    const { ticket, token } = await a.grant('key', 500);
    assert.equal(await make(a, ticket, LONG), true);
    assert.equal(await make(a, ticket, LONG), true, 'it is safe to repeat');
    ticket.renew();
    await a.inspect('key');
    await ticket.release();
    await a.runtime.close();
    await sleep(600);
    assert.equal(await b.tryAcquire('key'), null);
    if (await stage.offers(b, 'shared')) assert.equal(await b.tryAcquire('key', { shared: true }), null);
    if (await stage.offers(b, 'limit')) assert.equal(await b.tryAcquire('key', { limit: 2 }), null);
    const { holders } = await b.inspect('key');
    assert.deepEqual(
      holders.map(({ kind, fencingToken, pid }) => ({ kind, fencingToken, pid })),
      [{ kind: 'lease', fencingToken: token, pid: undefined }],
    );
    assertEndsIn(holders[0]!.expiresAt, LONG);
    assert.equal(await change(b, 'key', token, 0), true);
    assert.ok((await b.acquire('key')).fencingToken > token);
  },

  async 'lease: only its secret extends or ends it, and nothing shows that secret'(stage, a, b) {
    const token = await lease(a, 'key', LONG);
    for (const guess of [undefined, '0'.repeat(64), `${SECRET.slice(0, -1)}c`])
      for (const ms of [0, 2 * LONG]) assert.equal(await b.backend.leases!.change('key', token, guess, ms), false);
    assertEndsIn((await b.inspect('key')).holders[0]?.expiresAt, LONG);
    assert.equal(await change(b, 'key', token, 2 * LONG), true);
    assert.equal(await b.backend.leases!.change('key', token, undefined, 0), false, 'extending it dropped the secret');
    const listed = stage.strategy.offers.includes('list') && (await b.backend.operating!.list('', 10));
    assert.ok(!JSON.stringify([await b.backend.inspect('key'), listed]).includes(SECRET.slice(0, 12)));
    assert.equal(await change(a, 'key', token, 0), true);
  },

  async 'lease: it can last 400 days'(_, a, b) {
    const token = await lease(a, 'key', LONGEST);
    for (const ms of [LONGEST, LONGEST / 2]) {
      await assert.rejects(b.acquire('key', { wait: 100 }), { code: 'LOCK_TIMEOUT' });
      assertEndsIn((await b.inspect('key')).holders[0]?.expiresAt, ms);
      assert.equal(await change(b, 'key', token, LONGEST / 2), true);
    }
    const { granted } = await b.queue('key', 0, { wait: '5s' });
    assert.equal(await change(a, 'key', token, 0), true);
    await granted;
  },

  async 'lease: one that is shorter than the ttl ends by itself, also for an earlier waiter'(_, a, b) {
    const { ticket, token } = await a.grant('key', 30_000);
    const { granted } = await b.queue('key', 0, { wait: '5s' });
    const start = performance.now();
    await make(a, ticket, 300);
    await ticket.release();
    const lock = await granted;
    assert.ok(performance.now() - start >= 290, 'it ended early');
    assert.ok(lock.fencingToken > token);
  },

  async 'lease: ending or shortening it lets a waiter in'(stage, a, b) {
    const third = await stage.app();
    for (const ms of [0, 200]) {
      const token = await lease(a, 'key', LONG);
      const { granted } = await b.queue('key', 0, { wait: '5s' });
      const start = performance.now();
      assert.equal(await change(third, 'key', token, ms), true);
      const lock = await granted;
      assert.ok(performance.now() - start >= ms - 10, 'it ended early');
      await lock.release();
    }
  },

  async 'lease: extending it keeps a waiter out past its first end'(_, a, b) {
    const token = await lease(a, 'key', 1000);
    const waiter = assert.rejects(b.acquire('key', { wait: 1300 }), { code: 'LOCK_TIMEOUT' });
    assert.equal(await change(b, 'key', token, LONG), true);
    await waiter;
    assert.equal(await change(a, 'key', token, 0), true);
    assert.equal(await change(a, 'key', token, 0), false);
  },

  async 'lease: one that has ended is not retaken, and its token touches nobody else'(_, a, b) {
    const ended = await lease(a, 'key', 100);
    await eventually('the lease ends', async () => (await b.inspect('key')).holders.length === 0);
    assert.equal(await change(a, 'key', ended, LONG), false);
    assert.equal(await change(a, 'never', ended, LONG), false);

    const lock = await b.acquire('key', { wait: '5s' });
    for (const token of [ended, lock.fencingToken])
      for (const ms of [0, LONG]) assert.equal(await change(a, 'key', token, ms), false);
    assert.equal(await a.tryAcquire('key'), null);
    await lock.release();

    const later = await lease(b, 'key', LONG);
    for (const token of [ended, later + 1]) assert.equal(await change(a, 'key', token, 0), false);
    assert.equal(await a.tryAcquire('key'), null);
    assert.equal(await change(a, 'key', later, 0), true);
  },

  async 'lease: a key that holdAtLeast keeps is no lease'(stage, a, b) {
    if (!(await stage.offers(a, 'holdAtLeast'))) return;
    const token = await a.withLock('key', ({ fencingToken }) => fencingToken, { holdAtLeast: 5000 });
    assert.equal(await change(b, 'key', token, 0), false);
    assert.equal(await b.tryAcquire('key'), null);
  },

  async 'lease: a grant that is gone does not become one'(_, a, b) {
    const { ticket } = await a.grant('key');
    await ticket.release();
    assert.equal(await make(a, ticket, LONG), false);
    const lock = await b.acquire('key', { wait: '5s' });
    assert.equal(await make(a, ticket, LONG), false);
    await lock.release();
    assert.ok(await b.acquire('key', { wait: '5s' }));
  },
});
