import { AsyncLocalStorage } from 'node:async_hooks';
import { beforeEach, expect, test } from '@jest/globals';
import { memory, type LockService } from 'nestjs-distributed';
import { startApp } from '../../support/app.js';
import { gate, sleep } from '../../support/time.js';

let locks: LockService;
beforeEach(async () => void ({ locks } = await startApp()));

const isFree = async (key: string) => (await locks.inspect(key)).holders.length === 0;
const timesOut = { code: 'LOCK_TIMEOUT' };

test('a nested call enters at once, ahead of waiters, and keeps the token', async () => {
  await locks.withLock('key', async (outer) => {
    void locks.detach(() => locks.withLock('key', () => {}));
    const inner = await locks.withLock('other', () => locks.withLock('key', (lock) => lock, { wait: 0 }));
    expect([inner.fencingToken, inner.held, outer.held]).toEqual([outer.fencingToken, false, true]);
  });
});

test('nested calls that run side by side take turns, at every depth', async () => {
  let inside = 0;
  const overlaps: number[] = [];
  const leaf = async () => {
    overlaps.push(++inside);
    await sleep(1);
    inside--;
  };
  const branch = (depth: number): Promise<unknown> =>
    locks.withLock('key', () => (depth === 0 ? leaf() : Promise.all([1, 2, 3].map(() => branch(depth - 1)))));
  await branch(2);
  expect(overlaps).toEqual(Array(9).fill(1));
});

test('a query builder that a handler returns, and that runs only when awaited, is part of the call', async () => {
  const query: PromiseLike<unknown> = {
    // oxlint-disable-next-line unicorn/no-thenable
    then: (...callbacks) => locks.withLock('key', () => 'nested', { wait: 0 }).then(...callbacks),
  };
  expect(await locks.withLock('key', () => query)).toBe('nested');
});

test('a turn that is given up passes to the next', async () => {
  await locks.withLock('key', async () => {
    const first = gate();
    const calls = [
      locks.withLock('key', () => first.opened),
      locks.withLock('key', () => 'second', { wait: 10 }),
      locks.withLock('key', () => 'third'),
    ].map(async (call) => await call);
    await expect(calls[1]).rejects.toMatchObject(timesOut);
    first.open();
    expect(await calls[2]).toBe('third');
  });
});

test('work that starts after the release queues like a stranger', async () => {
  const later = gate();
  let work!: Promise<unknown>;
  await locks.withLock('key', () => {
    work = later.opened.then(async () => [locks.current(), await locks.tryAcquire('key')]);
  });
  await locks.acquire('key');
  later.open();
  expect(await work).toEqual([undefined, null]);
});

test('so does a call with reentrant: false, or inside detach', async () => {
  await locks.withLock('key', async () => {
    await expect(locks.withLock('key', () => {}, { reentrant: false, wait: 0 })).rejects.toMatchObject(timesOut);
    await expect(locks.detach(() => locks.withLock('key', () => {}, { wait: 0 }))).rejects.toMatchObject(timesOut);
    expect(locks.detach(() => locks.current())).toBeUndefined();
  });
});

test("nothing re-enters an acquired lock, and current() doesn't see it", async () => {
  await locks.acquire('key');
  expect(locks.current()).toBeUndefined();
  await expect(locks.withLock('key', () => {}, { wait: 0 })).rejects.toMatchObject(timesOut);
});

test('current() is the innermost lock', async () => {
  await locks.withLock('outer', async (outer) => {
    await locks.withLock(['b', 'a', 'b'], async (inner) => {
      await sleep(1);
      expect(locks.current()).toBe(inner);
      expect([inner.keys, inner.fencingToken]).toEqual([['b', 'a'], inner.fencingTokenOf('b')]);
      expect(() => inner.fencingTokenOf('outer')).toThrow("not one of this lock's keys");
    });
    expect(locks.current()).toBe(outer);
  });
});

test("a nested release ends only that call's share", async () => {
  await locks.withLock('key', async (outer) => {
    await locks.withLock('key', (inner) => inner.release());
    expect([outer.held, await isFree('key')]).toEqual([true, false]);
  });
});

test('a nested call on a lost lock fails without running', async () => {
  let ran = false;
  const call = locks.withLock('key', () => sleep(30).then(() => locks.withLock('key', () => (ran = true))), {
    maxHold: 5,
  });
  await expect(call).rejects.toMatchObject({ code: 'LOCK_LOST', cause: { code: 'LOCK_LOST' } });
  expect(ran).toBe(false);
});

test('an exclusive lock inside a shared or limited one is an error, not a deadlock', async () => {
  for (const options of [{ shared: true }, { limit: 2 }]) {
    const upgrade = locks.withLock('key', () => locks.withLock('key', () => {}), options);
    await expect(upgrade).rejects.toMatchObject({
      code: 'OPTIONS_INVALID',
      message: expect.stringContaining('wait for itself'),
    });
    expect(await locks.withLock('key', () => locks.withLock('key', () => 'inside', options))).toBe('inside');
  }
});

test('a call re-enters only its own application, on the same strategy', async () => {
  const strategy = memory();
  const [a, b] = [await startApp({ strategy, strategies: { other: memory() } }), await startApp({ strategy })];
  await a.locks.acquire('key', { strategy: 'other' });
  await a.locks.withLock('key', async () => {
    expect([await b.locks.tryAcquire('key'), b.locks.current()]).toEqual([null, undefined]);
    expect(await a.locks.tryAcquire('key', { strategy: 'other' })).toBeNull();
  });
});

test("a signal's listener doesn't inherit the lock of whoever set the timer", async () => {
  const tried = gate<unknown>();
  const finish = gate();
  const holder = locks.withLock('key', async () => {
    let lock;
    // After a pause the lock may be over already, and its signal would never fire.
    do lock = await locks.acquire('short', { maxHold: 5 });
    while (lock.signal.aborted);
    lock.signal.addEventListener('abort', () => tried.open(locks.tryAcquire('key')));
    await finish.opened;
  });
  expect(await tried.opened).toBeNull();
  finish.open();
  await holder;
});

test("a handler runs in its own caller's async context, not in that of the holder before it", async () => {
  const user = new AsyncLocalStorage<string>();
  const call = (name: string) =>
    user.run(name, () => locks.withLock('key', () => sleep(1).then(() => user.getStore())));
  expect(await Promise.all(['ann', 'bob'].map(call))).toEqual(['ann', 'bob']);
});
