import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { hostname } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Lock } from '../core/lock/lock.js';
import type { LockOptions } from '../core/lock/lock.options.js';
import { ifOffered, type App, type Case } from './contract-stage.js';

const NOBODY = { holders: [], waiting: 0 };

/** The cases for locks and worker slots. */
export const CASES: Record<string, Case> = {
  async 'a held key is taken for everyone, and free once released'(_, a, b) {
    const lock = await a.acquire('key');
    assert.equal(await a.tryAcquire('key'), null);
    assert.equal(await b.tryAcquire('key'), null);
    assert.ok(await b.tryAcquire('other'));
    await lock.release();
    await lock.release();
    assert.ok(await b.acquire('key'));
  },

  async 'holders never overlap, and each has a higher token'(_, a, b) {
    await assertOneAtATime(a, b);
  },

  async 'concurrent calls all succeed, in the order that they asked'({ fair }, a) {
    const asked = Array.from({ length: 20 }, (_, index) => index);
    const ran: number[] = [];
    await Promise.all(asked.map((index) => a.withLock('key', () => sleep(2).then(() => ran.push(index)))));
    assert.deepEqual(fair ? ran : ran.toSorted((x, y) => x - y), asked);
  },

  async 'waiters of different applications are served first come, first served'({ fair }, a, b) {
    const first = await a.acquire('key');
    const ran: number[] = [];
    const calls = [];
    for (const [index, app] of [b, a, b, b, a].entries()) {
      calls.push(app.withLock('key', () => ran.push(index)));
      if (fair) await app.untilWaiting('key', index + 1);
    }
    await first.release();
    await Promise.all(calls);
    assert.deepEqual(fair ? ran : ran.toSorted(), [0, 1, 2, 3, 4]);
  },

  async 'a waiter that times out or cancels leaves nothing behind'(_, a, b) {
    const lock = await a.acquire('key');
    await assert.rejects(b.acquire('key', { wait: 100 }), { code: 'LOCK_TIMEOUT' });
    await b.untilWaiting('key', 0);
    const cancel = new AbortController();
    const { granted } = await b.queue('key', 0, { signal: cancel.signal });
    cancel.abort(new Error('cancelled'));
    await assert.rejects(granted, { message: 'cancelled' });
    await b.untilWaiting('key', 0);
    await lock.release();
    await (await a.acquire('key')).release();
    assert.deepEqual(await a.inspect('key'), NOBODY);
  },

  async 'a release does not say that a grant was gone when it was not'(_, a) {
    const { ticket } = await a.grant('key');
    assert.equal(await ticket.release(), undefined);
    assert.equal(await ticket.release(), undefined, 'the repeat');
  },

  async 'a grant that was on its way to a caller who left blocks nobody'(_, a, b) {
    for (let round = 0; round < 10; round++) {
      const lock = await a.acquire('key');
      const cancel = new AbortController();
      const waiter = b.withLock('key', () => {}, { signal: cancel.signal }).catch(() => {});
      if (round % 2) await b.untilWaiting('key', 1);
      void lock.release();
      await sleep(round % 3);
      cancel.abort();
      await waiter;
    }
    assert.ok(await a.acquire('key'));
  },

  async 'the watchdog keeps a lock past its ttl'(stage, _, b) {
    const short = await stage.app({ lock: { ttl: '2s' } });
    await short.withLock('key', async (lock) => {
      await assert.rejects(b.acquire('key', { wait: '3s' }), { code: 'LOCK_TIMEOUT' });
      lock.assertHeld();
    });
  },

  async 'a lock that is held past maxHold passes on, and its holder was told first'(_, a, b) {
    const call = a.withLock(
      'key',
      async (lock) => {
        const { signal } = lock;
        const next = await b.detach(() => b.acquire('key'));
        return signal.aborted && !lock.held && next.fencingToken > lock.fencingToken;
      },
      { maxHold: 200 },
    );
    await assert.rejects(
      call,
      (error: { code: string; result: unknown }) => error.code === 'LOCK_LOST' && error.result === true,
    );
    assert.equal(await a.tryAcquire('key'), null);
  },

  async 'different keys never share a lock'(_, a, b) {
    const lookAlikes = ['a', 'A', 'a/b', 'a%2Fb', 'a:b', ' ', 'a b', 'a\nb', 'é', 'e\u0301'];
    const hashTags = ['{a}', '%7Ba%7D', '{a', 'a}', '{}'];
    const specialToServers = ['*', '.', '..', '/', '\0', "']] .. x", 'lock-1', 'zookeeper'];
    const surrogates = ['🔒', '\ud800', '\udc00', '\ufffd', '%uD800', '🔒'.repeat(512)];
    const keys = [...lookAlikes, ...hashTags, ...specialToServers, ...surrogates];
    for (const key of keys) assert.ok(await a.tryAcquire(key), `${JSON.stringify(key)} was taken`);
    for (const key of keys) assert.equal(await b.tryAcquire(key), null, `${JSON.stringify(key)} was free`);
  },

  async 'a waiter is woken whatever its key'(_, a, b) {
    const key = '1 {a}\n%/🔒\ud800 ';
    const lock = await a.acquire(key);
    const { granted } = await b.queue(key, 0, { wait: '8s' });
    await lock.release();
    assert.ok(await granted);
  },

  async 'namespaces keep locks and slots apart'(stage, a) {
    const other = await stage.app({ namespace: `other-${randomUUID()}` });
    await a.acquire('key');
    await a.backend.updateSlot(1, () => 'mine');
    assert.ok(await other.tryAcquire('key'));
    assert.equal(await readSlot(other, 1), undefined);
  },

  async 'several keys are taken all or none, in any order, without deadlock'(_, a, b) {
    await Promise.all(
      Array.from({ length: 10 }, (_, n) => (n % 2 ? a : b).withLock(n % 3 ? ['x', 'y'] : ['y', 'x'], () => sleep(1))),
    );
    await a.acquire('y');
    assert.equal(await b.tryAcquire(['x', 'y']), null);
    assert.ok(await a.acquire('x'));
  },

  async 'inspect tells who holds a key and how many wait'(_, a, b) {
    assert.deepEqual(await b.inspect('key'), NOBODY);
    const { fencingToken } = await a.acquire('key');
    await b.queue('key', 0);
    const { holders } = await b.inspect('key');
    assert.equal(holders.length, 1);
    // A strategy may leave out `kind` and `expiresAt`.
    const { since, kind = 'exclusive', expiresAt, ...holder } = holders[0]!;
    assert.deepEqual({ kind, ...holder }, { kind: 'exclusive', host: hostname(), pid: process.pid, fencingToken });
    assert.ok(Math.abs(since!.getTime() - Date.now()) < 60_000);
    assert.ok(expiresAt === undefined || expiresAt > since!);
  },

  async 'readers run together, and none overtakes a waiting writer'(stage, a, b) {
    if (!(await stage.offers(a, 'shared'))) return;
    const readers = [await a.acquire('key', { shared: true }), await b.acquire('key', { shared: true })];
    assert.ok(readers[1]!.fencingToken > readers[0]!.fencingToken);
    const writer = await a.queue('key', 0);
    assert.equal(await b.tryAcquire('key', { shared: true }), null);
    const late = [await b.queue('key', 1, { shared: true }), await a.queue('key', 2, { shared: true })];
    await readers[1]!.release();
    assert.equal((await a.inspect('key')).waiting, 3);
    await readers[0]!.release();
    const writing = await writer.granted;
    assert.equal((await a.inspect('key')).waiting, 2);
    await writing.release();
    await Promise.all(late.map(({ granted }) => granted));
  },

  async 'readers behind a writer who gives up get in'(stage, a, b) {
    if (!(await stage.offers(a, 'shared'))) return;
    await a.acquire('key', { shared: true });
    const cancel = new AbortController();
    await b.queue('key', 0, { signal: cancel.signal });
    const reader = await a.queue('key', 1, { shared: true, wait: '8s' });
    cancel.abort();
    assert.ok(await reader.granted);
  },

  async 'a limit admits that many and no more, and no other kind'(stage, a, b) {
    if (!(await stage.offers(a, 'limit'))) return;
    const holders = await Promise.all([a, b, a].map((app) => app.acquire('key', { limit: 3 })));
    assert.equal(new Set(holders.map((lock) => lock.fencingToken)).size, 3);
    assert.equal(await b.tryAcquire('key'), null);
    await b.untilWaiting('key', 0);
    const [fourth] = [await b.queue('key', 0, { limit: 3 }), await a.queue('key', 1, { limit: 3 })];
    await holders[1]!.release();
    await fourth.granted;
    const state = await a.inspect('key');
    assert.deepEqual([state.holders.length, state.waiting], [3, 1]);
    await a.acquire('exclusive');
    assert.equal(await b.tryAcquire('exclusive', { limit: 3 }), null);
  },

  async 'holdAtLeast keeps the key through a release and a shutdown, without delaying the caller'(stage, a, b) {
    if (!(await stage.offers(a, 'holdAtLeast'))) return;
    await a.withLock('long', () => {}, { holdAtLeast: '50s' });
    const askedAt = performance.now();
    await a.withLock('key', () => {}, { holdAtLeast: '1s' });
    await a.runtime.close();
    assert.equal(await b.tryAcquire('long'), null);
    await b.acquire('key', { wait: '8s' });
    assert.ok(performance.now() - askedAt >= 990);
  },

  async 'closing an application frees what it held and awaited'(_, a, b) {
    await a.acquire('held');
    await b.acquire('awaited');
    const { granted } = await a.queue('awaited', 0);
    await a.runtime.close();
    await assert.rejects(granted, { code: 'SHUTTING_DOWN' });
    assert.ok(await b.acquire('held', { wait: '8s' }));
    await b.untilWaiting('awaited', 0);
  },

  async 'a slot changes atomically, and tells the time'(_, a, b) {
    assert.equal(await readSlot(a, 7), undefined);
    const increment = (app: App): Promise<void> =>
      app.backend.updateSlot(7, (stored, now) => {
        assert.ok(Math.abs(now - Date.now()) < 60_000);
        return `${Number(stored ?? 0) + 1}`;
      });
    for (let round = 0; round < 10; round++) await Promise.all([increment(a), increment(b)]);
    assert.equal(await readSlot(b, 7), '20');
    assert.equal(await readSlot(b, 8), undefined);
    // The list of id layouts is kept in this slot.
    await a.backend.updateSlot(-1, () => 'layouts');
    assert.deepEqual([await readSlot(b, -1), await readSlot(b, 1)], ['layouts', undefined]);
  },

  async 'applications get different worker slots, and distinct ids'(stage) {
    const snowflake = { bits: { timestamp: 41, datacenter: 0, worker: 2, sequence: 12 } };
    const apps = await Promise.all([1, 2, 3, 4].map(() => stage.app({ snowflake })));
    const services = apps.map(({ runtime }) => runtime.ids.service);
    assert.deepEqual(services.map(({ workerId }) => workerId).toSorted(), [0, 1, 2, 3]);
    assert.equal(new Set(services.map((ids) => ids.nextId())).size, 4);
  },
};

/** The cases for `callsPerTurn`. */
export const TURN_CASES = ifOffered('turns', {
  async 'turns: the calls of two applications never overlap, and each has a higher token'(_, a, b) {
    await assertOneAtATime(a, b, { callsPerTurn: 4 });
  },

  async 'turns: reserved tokens lie between those of the grant and the next, however many they are'(_, a, b) {
    const { ticket, token } = await a.grant('key');
    const next = b.grant('key');
    await b.untilWaiting('key', 1);
    assert.equal((await b.inspect('key')).holders[0]?.turn, undefined);
    const first = await a.backend.turns!.reserve(ticket, 999);
    assert.ok(first! > token);
    ticket.renew();
    assert.equal((await b.inspect('key')).holders[0]?.turn, true);
    assert.deepEqual(await b.tokensOf('key'), [token]);
    await ticket.release();
    assert.ok((await next).token >= first! + 999);
    assert.equal((await b.inspect('key')).holders[0]?.turn, undefined);
    assert.equal(await a.backend.turns!.reserve(ticket, 1), undefined, 'the grant is gone');
  },

  async 'turns: revoke takes a reserved token for that of the grant'(stage, a, b) {
    if (!stage.strategy.offers.includes('revoke')) return;
    const { ticket, token } = await a.grant('key');
    const first = (await a.backend.turns!.reserve(ticket, 3))!;
    for (const other of [token - 1, first + 3]) assert.deepEqual(await b.backend.operating!.revoke('key', other), []);
    assert.deepEqual(await b.backend.operating!.revoke('key', first + 2), [token]);
  },
});

async function assertOneAtATime(a: App, b: App, options?: LockOptions): Promise<void> {
  let inside = 0;
  let last = 0;
  const handler = async ({ fencingToken }: Lock): Promise<void> => {
    assert.equal(++inside, 1);
    assert.ok(Number.isSafeInteger(fencingToken) && fencingToken > last, `token ${fencingToken} after ${last}`);
    last = fencingToken;
    await sleep(1);
    inside--;
  };
  await Promise.all(Array.from({ length: 40 }, (_, index) => (index % 2 ? a : b).withLock('key', handler, options)));
}

async function readSlot(app: App, slot: number): Promise<string | undefined> {
  let record: string | undefined;
  await app.backend.updateSlot(slot, (stored) => void (record = stored));
  return record;
}
