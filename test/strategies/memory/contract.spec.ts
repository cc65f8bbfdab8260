import { describe, expect, jest, test } from '@jest/globals';
import { memory, type Strategy, type StrategyContext } from 'nestjs-distributed';
import { strategyContract } from 'nestjs-distributed/testing';
import { startApp } from '../../support/app.js';
import { expectSoundMix } from '../mixed-calls.js';

for (const { name, run } of strategyContract(memory)) test(name, () => run());

test('a key that is kept keeps the process alive only while a call waits for it', async () => {
  const { locks } = await startApp({ snowflake: false });
  const timers = () => process.getActiveResourcesInfo().filter((name) => name === 'Timeout').length;
  const idle = timers();
  await locks.withLock('key', () => {}, { holdAtLeast: '10 min' });
  expect(timers()).toBe(idle);
  const cancel = new AbortController();
  const waiter = locks.acquire('key', { wait: Infinity, signal: cancel.signal }).catch(() => {});
  expect(timers()).toBe(idle + 1);
  cancel.abort();
  await waiter;
  expect(timers()).toBe(idle);
});

test('a key stays exclusive when a turn gives its grant back, and asks again, while it is being granted', async () => {
  const { locks } = await startApp({ snowflake: false });
  const holder = await locks.acquire('key');
  const leave = new AbortController();
  const first = locks.acquire('key', { callsPerTurn: 2, signal: leave.signal }).catch(() => {});
  // Its ttl differs, so it can't use the grant that was asked for the first call.
  const second = locks.acquire('key', { callsPerTurn: 2, ttl: '40s' });
  leave.abort();
  await first;
  await holder.release();
  expect((await second).held).toBe(true);
  expect(await locks.tryAcquire('key')).toBeNull();
});

test('calls with all sorts of options, whose callers leave at odd moments, never overlap and are all served', async () => {
  const strategy = memory();
  const apps = [await startApp({ strategy, snowflake: false }), await startApp({ strategy, snowflake: false })];
  const locks = apps.map((app) => app.locks);
  await expectSoundMix(strategy, locks, '2026', 400);
});

describe('a strategy that offers only locks', () => {
  const onlyLocks = (): Strategy => {
    const whole = memory();
    return {
      name: 'only locks',
      offers: [],
      async connect(context) {
        const backend = await whole.connect(context);
        return {
          request: (request, observer) => backend.request(request, observer),
          inspect: (key) => backend.inspect(key),
          ping: () => backend.ping(),
          updateSlot: (slot, change) => backend.updateSlot(slot, change),
          close: () => backend.close(),
        };
      },
    };
  };

  test('passes the contract', async () => {
    await Promise.all(strategyContract(onlyLocks).map(({ run }) => run()));
  });
});

test("a result and a lease of 400 days end then, and not at the end of a timer's range", async () => {
  jest.useFakeTimers({ doNotFake: ['nextTick', 'queueMicrotask'] });
  try {
    const backend = await memory().connect({} as StrategyContext);
    const days = (count: number) => count * 86_400_000;
    const take = (held: () => void) =>
      backend.request(
        { key: 'key', kind: 'exclusive', limit: 1, ttl: 1000, queue: true },
        { held, busy() {}, lost() {}, failed() {} },
      );
    const holder = take(() => {});
    await backend.results!.store(holder, 'done', days(400), false);
    await backend.leases!.make(holder, 'a'.repeat(64), days(400));
    const next = jest.fn();
    take(next);
    jest.advanceTimersByTime(days(400) - 1);
    expect([next.mock.calls.length, await backend.results!.expiry('key')]).toEqual([0, new Date(Date.now() + 1)]);
    jest.advanceTimersByTime(1);
    expect([next.mock.calls.length, await backend.results!.expiry('key')]).toEqual([1, undefined]);
    expect(jest.getTimerCount()).toBe(0);
  } finally {
    jest.useRealTimers();
  }
});
