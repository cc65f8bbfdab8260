import assert from 'node:assert/strict';
import { hostname } from 'node:os';
import type { Lock } from '../core/lock/lock.js';
import { ifOffered, type App } from './contract-stage.js';

const keysOf = async (app: App, prefix?: string): Promise<string[]> =>
  (await app.list({ prefix })).map(({ key }) => key);

const LIST_CASES = ifOffered('list', {
  async 'list shows who holds each key and how many wait, the most contended first'(_, a, b) {
    assert.deepEqual(await b.list(), []);
    await (await a.acquire('released')).release();
    await a.acquire('alone');
    const { fencingToken } = await a.acquire('wanted');
    await b.queue('wanted', 0);
    const listed = await b.list();
    assert.deepEqual(
      listed.map(({ key, holders, waiting }) => [key, holders.length, waiting]),
      [
        ['wanted', 1, 1],
        ['alone', 1, 0],
      ],
    );
    const holder = listed[0]!.holders[0];
    assert.deepEqual(holder, { ...holder, kind: 'exclusive', host: hostname(), pid: process.pid, fencingToken });
  },

  async 'list takes its prefix as plain text, and gives keys back as they were'(_, a, b) {
    const wildcards = ['a*b', 'a?b', 'a[x]', 'a%b', 'a_b', 'a\\b'];
    const keys = [...wildcards, 'a{b}', 'a/b', 'ax', 'aX', 'aé', 'a\n\0', 'a🔒', 'a\ud800'];
    await Promise.all([...keys, 'ba'].map((key) => a.acquire(key)));
    assert.deepEqual(await keysOf(b, 'a'), keys.toSorted());
    for (const key of keys) assert.deepEqual(await keysOf(b, [...key].slice(0, 2).join('')), [key]);
    assert.deepEqual(await keysOf(b, 'axe'), []);
  },

  async 'list stops at its limit, and keeps to its namespace'(stage, a, b) {
    await Promise.all(Array.from({ length: 30 }, (_, index) => a.acquire(`key:${index}`)));
    assert.equal(new Set((await b.list({ limit: 7 })).map(({ key }) => key)).size, 7);
    assert.equal((await b.list({ limit: 31 })).length, 30);
    assert.deepEqual(await (await stage.app({ namespace: 'contract-elsewhere' })).list(), []);
  },

  async 'list gives the most contended keys under a limit, wherever they are stored'(_, a, b) {
    await Promise.all(Array.from({ length: 40 }, (_, index) => a.acquire(`key:${index}`)));
    for (const ahead of [0, 1]) await b.queue('key:39', ahead);
    await b.queue('key:17', 0);
    for (const ahead of [0, 1, 2]) await a.queue('key:28', ahead);
    const listed = await b.backend.operating!.list('key:', 3);
    assert.deepEqual(listed.map(({ key, waiting }) => `${key} ${waiting}`).toSorted(), [
      'key:17 1',
      'key:28 3',
      'key:39 2',
    ]);
    const [most] = await b.backend.operating!.list('', 1);
    assert.equal(most?.key, 'key:28');
  },

  async 'list names no process for a key that is only kept taken'(stage, a, b) {
    if (!(await stage.offers(a, 'holdAtLeast'))) return;
    await a.withLock('key', () => {}, { holdAtLeast: '20s' });
    const holders = (await b.list()).flatMap((lock) => lock.holders);
    assert.deepEqual(
      holders.map(({ kind, pid }) => [kind, pid]),
      [['holdAtLeast', undefined]],
    );
    assert.ok(holders[0]!.expiresAt! > new Date());
  },

  async 'check gives findings that can be printed, and a remedy for each problem'(_, a) {
    for (const { check, status, message, remedy } of await a.backend.operating!.check()) {
      assert.ok(check && message && ['ok', 'warning', 'problem', 'unknown'].includes(status), `${check}: ${message}`);
      assert.ok(status !== 'problem' || remedy, `${check} has no remedy`);
    }
  },
});

const REVOKE_CASES = ifOffered('revoke', {
  async 'a revoked holder is told before the next one gets in'(stage, a, b) {
    const order: string[] = [];
    const first = await a.acquire('key');
    first.signal.addEventListener('abort', () => order.push('told'));
    const { granted } = await b.queue('key', 0);
    const next = granted.then((lock): Lock => (order.push('next'), lock));
    assert.equal(await (await stage.app()).revoke('key'), 1);
    assert.equal(first.held, false);
    assert.ok((await next).fencingToken > first.fencingToken && (await next).held);
    assert.deepEqual(order, ['told', 'next']);
    assert.equal(first.signal.reason.code, 'LOCK_LOST');
  },

  async 'revoke leaves alone a free key, other keys and a holder with another token'(_, a, b) {
    assert.equal(await b.revoke('key'), 0);
    const earlier = await a.acquire('key');
    await earlier.release();
    const [lock, other] = [await a.acquire('key'), await a.acquire('key2')];
    assert.equal(await b.revoke('key', { fencingToken: earlier.fencingToken }), 0);
    assert.deepEqual([lock.held, await b.tryAcquire('key')], [true, null]);
    assert.equal(await b.revoke('key', { fencingToken: lock.fencingToken }), 1);
    assert.deepEqual([lock.held, other.held], [false, true]);
  },

  async 'revoke takes a shared key from one holder, or from all'(stage, a, b) {
    const shared = { shared: true };
    if (!(await stage.offers(a, 'shared'))) return;
    const locks = [await a.acquire('key', shared), await b.acquire('key', shared), await a.acquire('key', shared)];
    const held = (): boolean[] => locks.map((lock) => lock.held);
    assert.equal(await b.revoke('key', { fencingToken: locks[0]!.fencingToken }), 1);
    assert.deepEqual(held(), [false, true, true]);
    assert.equal(await b.revoke('key'), 2);
    assert.deepEqual(held(), [false, false, false]);
  },

  async 'revoke frees a key that is only kept taken, and wakes its waiter'(stage, a, b) {
    if (!(await stage.offers(a, 'holdAtLeast'))) return;
    await a.withLock('key', () => {}, { holdAtLeast: '50s' });
    const { granted } = await b.queue('key', 0);
    assert.equal(await a.revoke('key'), 1);
    assert.ok((await granted).held);
  },

  async 'revoke ends the call of a holder, and its holdAtLeast with it'(stage, a, b) {
    if (!(await stage.offers(a, 'holdAtLeast'))) return;
    let revoked: Promise<number> | undefined;
    const call = a.withLock('key', () => (revoked = b.revoke('key')), { holdAtLeast: '50s' });
    await assert.rejects(call, { code: 'LOCK_LOST' });
    assert.equal(await revoked, 1);
    assert.ok(await b.acquire('key'));
  },
});

/** The cases for what an operator asks of a server. */
export const OPERATING_CASES = { ...LIST_CASES, ...REVOKE_CASES };
