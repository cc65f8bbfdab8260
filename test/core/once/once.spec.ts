import { AsyncLocalStorage } from 'node:async_hooks';
import { expect, jest, test } from '@jest/globals';
import { BackendUnavailableError, memory, type Lock, type LockService } from 'nestjs-distributed/core';
import { block, gate, sleep, until } from '../../support/time.js';
import { instance, outage } from './support.js';

const keep = '1h';
const never = (): never => {
  throw new Error('This handler must not run.');
};
const times = <T>(count: number, make: (index: number) => T) =>
  Array.from({ length: count }, (_, index) => make(index));
const untilWaiting = (locks: LockService, count: number) =>
  until(async () => (await locks.inspect('key')).waiting === count);

/** Starts a call whose handler goes on until it is told what to return. */
async function runner(locks: LockService, options: object = {}) {
  const [begun, ended] = [gate(), gate<unknown>()];
  const call = locks.once('key', () => (begun.open(), ended.opened), { keep, ...options });
  call.catch(() => {});
  await begun.opened;
  return { call, finish: ended.open };
}

/** Has the server's `found` arrive only when `delivered` resolves. */
const delayFound = (delivered: Promise<unknown>) => (real: (observer: any) => unknown, observer: any) =>
  real({ ...observer, found: (stored: string) => void delivered.then(() => observer.found(stored)) });

test('a crowd in one process shares its requests, and each caller gets a copy of its own', async () => {
  const { locks, sent } = await instance();
  const handler = jest.fn(() => sleep(5, { at: new Date(7), total: 1n }));
  const results = await Promise.all(times(1000, () => locks.once('key', handler, { keep })));
  expect(handler).toHaveBeenCalledTimes(1);
  expect(new Set(results).size).toBe(1000);
  expect(results).toEqual(times(1000, () => ({ at: new Date(7), total: 1n })));
  expect(sent.splice(0)).toEqual(['resultOrLock', 'store']);

  await Promise.all(times(1000, () => locks.once('key', never, { keep, wait: 0 })));
  expect(sent).toEqual(['resultOrLock']);
});

test('waiters in other processes are answered together: a slow one holds up nobody', async () => {
  const server = memory();
  const [first, slow, quick] = [await instance(server), await instance(server), await instance(server)];
  const { finish } = await runner(first.locks);
  const slowCall = slow.locks.once('key', never, { keep });
  await untilWaiting(first.locks, 1);
  const quickCalls = Promise.all(times(100, () => quick.locks.once('key', never, { keep })));
  await untilWaiting(first.locks, 2);
  const answer = gate();
  slow.around.resultOrLock = delayFound(answer.opened);
  finish('done');
  expect(await quickCalls).toEqual(times(100, () => 'done'));
  expect(quick.sent).toEqual(['resultOrLock', 'shared', 'resultOrLock']);
  answer.open();
  expect(await slowCall).toBe('done');
});

test('each waiter keeps its own wait and signal, and one that leaves cancels nobody', async () => {
  const server = memory();
  const [there, { locks }] = [await instance(server), await instance(server)];
  const { finish } = await runner(there.locks);
  const cancel = new AbortController();
  const leaving = [{ signal: cancel.signal }, { wait: 30 }, { wait: 0 }, { signal: AbortSignal.abort('gone') }].map(
    (options) => locks.once('key', never, { keep, ...options }).catch((error) => error.code ?? error),
  );
  const staying = locks.once('key', never, { keep });
  await untilWaiting(locks, 1);
  cancel.abort('left');
  expect(await Promise.all(leaving)).toEqual(['left', 'LOCK_TIMEOUT', 'LOCK_TIMEOUT', 'gone']);
  finish('done');
  expect(await staying).toBe('done');
});

test('when the last waiter leaves, so does the request that they shared', async () => {
  const { locks } = await instance();
  await locks.acquire('key');
  await expect(locks.once('key', never, { keep, wait: 20 })).rejects.toMatchObject({ keys: ['key'], nested: false });
  await untilWaiting(locks, 0);
});

test("an error goes to the caller that ran, and exactly one other takes over, in its own caller's context", async () => {
  const server = memory();
  const apps = await Promise.all(times(3, () => instance(server)));
  const context = new AsyncLocalStorage<number>();
  const ran: number[] = [];
  const outcomes = await Promise.allSettled(
    times(30, (index) =>
      context.run(index, () =>
        apps[index % 3]!.locks.once(
          'key',
          async () => {
            expect(context.getStore()).toBe(index);
            await sleep(2);
            if (ran.push(index) <= 5) throw new Error(`failed in ${index}`);
            return index;
          },
          { keep },
        ),
      ),
    ),
  );
  expect(ran).toHaveLength(6);
  expect(outcomes).toMatchObject(
    times(30, (index) =>
      ran.slice(0, 5).includes(index) ? { reason: { message: `failed in ${index}` } } : { value: ran[5] },
    ),
  );
});

test('a holder that has lost its lock stores nothing, and is told with its result', async () => {
  const { locks } = await instance();
  const stale = locks.once('key', () => (block(550), 'stale'), { keep, ttl: 500 }).catch((error) => error);
  expect(await locks.once('key', () => 'fresh', { keep })).toBe('fresh');
  expect(await stale).toMatchObject({ code: 'LOCK_LOST', result: 'stale', keys: ['key'] });
  expect(await locks.once('key', never, { keep })).toBe('fresh');
});

test('a runner that hangs after it has lost its lock keeps nobody in its process from the key', async () => {
  const { locks } = await instance();
  await runner(locks);
  const follower = locks.once('key', () => 'next', { keep });
  await locks.revoke('key');
  expect(await follower).toBe('next');
});

test('a result that the server turns down is given to no waiter', async () => {
  const { locks, around } = await instance();
  around.store = async () => (delete around.store, 'lost');
  const outcomes = await Promise.allSettled(
    ['stale', 'fresh'].map((value) => locks.once('key', () => value, { keep })),
  );
  expect(outcomes).toMatchObject([{ reason: { code: 'LOCK_LOST' } }, { value: 'fresh' }]);
});

test('a caller that queues for the lock finds the result of the holder before it', async () => {
  const server = { ...memory(), offers: ['once'] } as const;
  const [there, { locks, sent }] = [await instance(server), await instance(server)];
  const { finish } = await runner(there.locks);
  const call = locks.once('key', never, { keep });
  await untilWaiting(locks, 1);
  finish('theirs');
  expect([await call, sent]).toEqual(['theirs', ['resultOrLock', 'exclusive', 'read']]);
});

test('a grant that is lost before the handler begins is taken again, and not for ever', async () => {
  const { locks, around } = await instance();
  let losses = 2;
  around.resultOrLock = (real, observer) =>
    real(losses-- > 0 ? { ...observer, held: () => observer.lost() } : observer);
  expect(await locks.once('key', () => 'done', { keep, wait: 0 })).toBe('done');
  losses = Infinity;
  await expect(locks.once('other', never, { keep, wait: 0 })).rejects.toMatchObject({ code: 'BACKEND_UNAVAILABLE' });
});

test('the runner stops holding before the step that stores its result and hands the key on', async () => {
  const { locks, around } = await instance();
  let lock!: Lock;
  const seen: unknown[] = [];
  around.store = (real, _ticket, _text, _ms, release) => (
    seen.push(release),
    Promise.resolve().then(() => (seen.push(lock.held), real()))
  );
  await locks.once('key', (given) => void (lock = given), { keep });
  await locks.withLock('held', () => locks.once('held', (given) => void (lock = given), { keep }));
  expect(seen).toEqual([true, false, false, true]);
});

test('a caller is not given an answer from before it came', async () => {
  const { locks, around, sent } = await instance();
  await locks.once('key', () => 'old', { keep });
  const delivered = gate();
  around.resultOrLock = delayFound(delivered.opened);
  const early = locks.once('key', never, { keep });
  await until(() => sent.length === 3);
  await locks.forget('key');
  const late = locks.once('key', () => 'new', { keep });
  delivered.open();
  expect([await early, await late]).toEqual(['old', 'new']);
});

test.each(['this process', 'another'])(
  'a run that %s forgets stores nothing, and its waiters run again',
  async (who) => {
    const server = memory();
    const [{ locks }, other] = [await instance(server), await instance(server)];
    const { call, finish } = await runner(locks);
    const waiter = locks.once('key', () => 'new price', { keep });
    expect(await (who === 'another' ? other.locks : locks).forget('key')).toBe(false);
    finish('old price');
    expect([await call, await waiter, await other.locks.once('key', never, { keep })]).toEqual([
      'old price',
      'new price',
      'new price',
    ]);
  },
);

test('a holder of the key can forget its result and store another', async () => {
  const { locks } = await instance();
  await locks.withLock('key', async () => {
    await locks.once('key', () => 'old', { keep });
    await locks.forget('key');
    await locks.once('key', () => 'new', { keep });
  });
  expect(await locks.once('key', never, { keep })).toBe('new');
});

test('a stored result reaches the waiters even if the key stays taken, as when its runner dies before the release', async () => {
  const server = memory();
  const [there, { locks }] = [await instance(server), await instance(server)];
  const { finish } = await runner(there.locks);
  const waiter = locks.once('key', never, { keep });
  await untilWaiting(locks, 1);
  const stored = gate();
  there.around.store = (real, ticket, text, ms) =>
    real(ticket, text, ms, false).then(() => new Promise(() => stored.open()));
  finish('done');
  await stored.opened;
  expect(await waiter).toBe('done');
  expect((await locks.inspect('key')).holders).toHaveLength(1);
});

test("a caller that won't wait gets a stored result, although others in its process still wait for it", async () => {
  const server = memory();
  const [there, { locks }] = [await instance(server), await instance(server)];
  const { call, finish } = await runner(there.locks);
  void there.locks.acquire('key');
  const waiter = locks.once('key', never, { keep });
  await untilWaiting(locks, 2);
  finish('done');
  await call;
  expect([await locks.once('key', never, { keep, wait: 0 }), await waiter]).toEqual(['done', 'done']);
});

test('a result lasts for keep, or until it is forgotten', async () => {
  const { locks } = await instance();
  let runs = 0;
  const call = (time: string) => locks.once('key', () => ++runs, { keep: time });
  expect(await call(' 50 MS')).toBe(1);
  await sleep(60);
  expect([await call(keep), await call(keep)]).toEqual([2, 2]);
  expect([await locks.forget('key'), await locks.forget('key'), await call(keep)]).toEqual([true, false, 3]);
});

test('another fingerprint is refused, at the same time or later, and is stored only as a hash', async () => {
  const { locks, around } = await instance();
  const call = (fingerprint?: string) =>
    locks.once('key', () => 'done', { keep, fingerprint }).catch(({ code }) => code);
  const prints = ['card 4242', 'card 4243', undefined, '', 'card 4242'];
  const expected = ['done', 'KEY_REUSED', 'KEY_REUSED', 'KEY_REUSED', 'done'];
  expect(await Promise.all(prints.map(call))).toEqual(expected);
  let stored = '';
  around.resultOrLock = (real, observer) =>
    real({ ...observer, found: (text: string) => observer.found((stored = text)) });
  expect(await Promise.all(prints.map(call))).toEqual(expected);
  expect(JSON.parse(stored).fingerprint).toMatch(/^[0-9a-f]{64}$/);
});

test("a result that can't be stored counts as done, frees the key, and reaches only the first caller", async () => {
  const { locks } = await instance();
  const url = new URL('redis://localhost');
  const [first, second] = await Promise.all(times(2, () => locks.once('key', () => url, { keep }).catch((e) => e)));
  expect([first.code, first.result]).toEqual(['RESULT_NOT_STORED', url]);
  expect([second.code, second.result]).toEqual(['RESULT_NOT_STORED', undefined]);
  await expect(locks.once('key', never, { keep })).rejects.toThrow('URL');
  expect(await locks.tryAcquire('key')).not.toBeNull();
});

test('once inside once on the same key is an error; on another key, or around withLock, it works', async () => {
  const { locks } = await instance();
  const inner = (key: string) => locks.withLock(['key', 'more'], () => locks.once(key, () => 'inner', { keep }));
  await expect(locks.once('key', () => inner('key'), { keep })).rejects.toThrow('wait for its own result');
  expect(await locks.once('key', () => inner('other'), { keep })).toBe('inner');
});

test('a holder of the key runs once under its own lock, ahead of the callers who wait for that lock', async () => {
  const { locks } = await instance();
  let outsider!: Promise<unknown>;
  const results = await locks.withLock('key', async () => {
    outsider = locks.detach(() => locks.once('key', never, { keep }));
    await untilWaiting(locks, 1);
    return Promise.all(times(2, (index) => locks.once('key', () => sleep(2, index), { keep })));
  });
  expect([...results, await outsider]).toEqual([0, 0, 0]);
});

test('a caller queues behind shared holders of the key, without asking again and again', async () => {
  const { locks, sent } = await instance();
  const reader = await locks.acquire('key', { shared: true });
  const call = locks.once('key', () => 'done', { keep });
  await untilWaiting(locks, 1);
  await reader.release();
  expect(await call).toBe('done');
  expect(sent.length).toBeLessThan(20);
});

test('in an outage no handler runs and nobody is told that the key is busy; a patient caller outlasts it', async () => {
  const { locks, around } = await instance();
  const retries: (() => void)[] = [];
  around.resultOrLock = (_real, observer) => {
    retries.push(() => observer.lost());
    observer.failed(new BackendUnavailableError('The server is down.'));
    return { release: async () => {} };
  };
  const patient = locks.once('key', () => 'done', { keep, wait: '20s' });
  for (const options of [{ wait: 0 }, { wait: 50 }, { wait: '1h', onOutage: 'throw' } as const]) {
    const call = locks.once('key', never, { keep, ...options });
    await expect(call).rejects.toMatchObject({ code: 'BACKEND_UNAVAILABLE', keys: ['key'] });
  }
  delete around.resultOrLock;
  retries[0]!();
  expect(await patient).toBe('done');
});

test('storing is repeated through a short outage, and a long one is reported with the result', async () => {
  const { locks, around } = await instance();
  around.store = () => (delete around.store, outage());
  expect(await locks.once('short', () => 1, { keep })).toBe(1);
  expect(await locks.once('short', never, { keep })).toBe(1);
  around.store = outage;
  await expect(locks.once('long', () => 2, { keep, ttl: 500 })).rejects.toMatchObject({ code: 'LOCK_LOST', result: 2 });
});

test("a handler's own BackendUnavailableError goes to its caller, and the handler is not run again", async () => {
  const { locks } = await instance();
  const handler = jest.fn(outage);
  await expect(locks.once('key', handler, { keep })).rejects.toThrow('The server is down.');
  expect(handler).toHaveBeenCalledTimes(1);
});

test('a shutdown turns the waiters away, and lets the runner store its result', async () => {
  const server = memory();
  const { locks, close } = await instance(server, { shutdownTimeout: '20s' });
  const { call, finish } = await runner(locks);
  const waiter = locks.once('key', never, { keep });
  const closing = close();
  await expect(waiter).rejects.toMatchObject({ code: 'SHUTTING_DOWN' });
  finish('done');
  await Promise.all([call, closing]);
  await expect(locks.forget('key')).rejects.toMatchObject({ code: 'SHUTTING_DOWN' });
  expect(await (await instance(server)).locks.once('key', never, { keep })).toBe('done');
});

test('a strategy without results refuses at once, and a named one serves', async () => {
  const { locks, sent } = await instance({ ...memory(), offers: [] }, { strategies: { results: memory() } });
  await expect(locks.once('key', never, { keep })).rejects.toThrow(/doesn't offer once.*strategies/);
  await expect(locks.forget('key')).rejects.toThrow(/doesn't offer once/);
  expect(sent).toEqual([]);
  expect(await locks.once('key', () => 1, { keep, strategy: 'results' })).toBe(1);
  expect(await locks.forget('key', { strategy: 'results' })).toBe(true);
});

test.each<[string, unknown, unknown]>([
  ['keep in', 'key', undefined],
  ['keep in', 'key', { keep: 0 }],
  ['at most 400 days', 'key', { keep: Infinity }],
  ["Unknown option 'shared'", 'key', { keep, shared: true }],
  ['fingerprint in', 'key', { keep, fingerprint: {} }],
  ['must be a string', ['a', 'b'], { keep }],
])('bad input is refused with "%s"', async (message, key, options) => {
  const { locks } = await instance();
  await expect(locks.once(key as any, never, options as any)).rejects.toThrow(message);
});
