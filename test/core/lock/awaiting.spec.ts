import { AsyncResource } from 'node:async_hooks';
import { describe, expect, test } from '@jest/globals';
import { Injectable } from '@nestjs/common';
import { memory, WithLock, type LockService } from 'nestjs-distributed';
import { defer, firstValueFrom, from, lastValueFrom, mergeMap, timer } from 'rxjs';
import { currentFrame, patiently } from '../../../lib/core/lock/call-chain.js';
import { whenAwaited } from '../../../lib/core/lock/nesting.js';
import { startApp } from '../../support/app.js';
import { gate, sleep, until } from '../../support/time.js';

type Call = () => Promise<unknown>;
const ignore = () => {};

/** Another library's decorator, which follows the call with a `then` of its own. */
const Timed = (): MethodDecorator => (_target, _name, descriptor: PropertyDescriptor) => {
  const method = descriptor.value;
  descriptor.value = function (...args: unknown[]) {
    const call = method.apply(this, args);
    call.then(ignore, ignore);
    return call;
  };
};

@Injectable()
class Orders {
  total = 0;

  @WithLock('order')
  async add(meanwhile: (add: Call) => unknown = ignore) {
    const { total } = this;
    await meanwhile(() => this.add());
    await sleep(3);
    this.total = total + 1;
  }

  @WithLock('order')
  async around(work: () => unknown) {
    return await work();
  }

  @WithLock('order', { wait: 0 })
  async inner() {
    return 'inside';
  }

  @Timed()
  @WithLock('order', { wait: 0 })
  async timed() {
    return 'inside';
  }
}

async function shop(options = {}) {
  const started = await startApp(options, { providers: [Orders] });
  return { ...started, orders: started.app.get(Orders) };
}

const waiting = (locks: LockService, key: string) => until(async () => (await locks.inspect(key)).waiting > 0);

describe('a nested call that nobody awaits', () => {
  test.each<[string, (add: Call, locks: LockService) => unknown]>([
    ['bare', (add) => void add()],
    ['with catch', (add) => void add().catch(ignore)],
    ['with finally', (add) => void add().finally(ignore)],
    ['with both', (add) => void add().catch(ignore).finally(ignore)],
    ['with only an error handler', (add) => void add().then(undefined, ignore)],
    ['from a timer', (add) => void setTimeout(add, 1)],
    ['from setImmediate', (add) => void setImmediate(add)],
    ['from nextTick', (add) => process.nextTick(add)],
    ['from forEach', (add) => [1].forEach(() => add())],
    ['behind a lock on another key', (add, locks) => void locks.withLock('other', add)],
    ['inside once', (add, locks) => void locks.once(`${Math.random()}`, add, { keep: 1000 })],
    ['inside an awaited nested call', (add, locks) => locks.withLock('order', () => void add())],
  ])('loses no update: %s', async (_, start) => {
    const { orders, locks, app, logs } = await shop({ shutdownTimeout: '10s' });
    for (let request = 0; request < 10; request++) await orders.add((add) => start(add, locks));
    await app.close();
    expect([orders.total, logs.filter((line) => line.includes('detach'))]).toEqual([20, []]);
  });

  test('has a token of its own, and so does acquire', async () => {
    const { locks } = await shop();
    const [outer, ...calls] = await locks.withLock('key', (lock) => [
      lock.fencingToken,
      locks.withLock('key', ({ fencingToken }) => fencingToken),
      locks.acquire('key').catch(ignore),
    ]);
    const [second, third] = (await Promise.all(calls)) as any[];
    expect([second > outer!, third.fencingToken > second]).toEqual([true, true]);
  });

  test("begins its own wait only when its caller's handler has ended", async () => {
    const { locks } = await shop();
    let ran = false;
    await locks.withLock('key', () => (void locks.withLock('key', () => (ran = true), { wait: 20 }), sleep(60)));
    await until(() => ran);
    expect(ran).toBe(true);
  });

  test("outlasts the module's wait, but not its own", async () => {
    const { locks } = await shop({ lock: { wait: 0, onOutage: 'throw' } });
    const rival = await locks.acquire('other');
    const outcomes: string[] = [];
    await locks.withLock('key', () => {
      locks.withLock('other', () => outcomes.push('ran')).catch(ignore);
      locks.withLock('other', ignore, { wait: 30 }).catch(({ code }) => outcomes.push(code));
    });
    await until(() => outcomes.length === 1);
    await rival.release();
    await until(() => outcomes.length === 2);
    expect(outcomes).toEqual(['LOCK_TIMEOUT', 'ran']);
  });

  test('has its usual wait from the moment that it is awaited after all', async () => {
    const { locks } = await shop({ lock: { wait: 20 } });
    await locks.acquire('other');
    const call = locks.withLock('key', async () => {
      const nested = locks.withLock('other', ignore);
      await waiting(locks, 'other');
      await nested;
    });
    await expect(call).rejects.toMatchObject({ code: 'LOCK_TIMEOUT', keys: ['other'] });
  });

  test('starts at once on a key that its caller does not hold', async () => {
    const { locks } = await shop();
    const ran = gate<string>();
    expect(await locks.withLock('key', () => (void locks.withLock('other', () => ran.open('ran')), ran.opened))).toBe(
      'ran',
    );
  });

  test('can be cancelled by its signal meanwhile', async () => {
    const { locks } = await shop();
    const [cancel, failed] = [new AbortController(), gate<unknown>()];
    const reason = await locks.withLock('key', async () => {
      locks.withLock('key', ignore, { signal: cancel.signal }).catch(failed.open);
      await sleep(5);
      cancel.abort('left');
      return failed.opened;
    });
    expect(reason).toBe('left');
  });

  test('is served during a shutdown, which turns other waiters away', async () => {
    const strategy = memory();
    const [{ locks, app }, other] = [await shop({ strategy, shutdownTimeout: '30s' }), await shop({ strategy })];
    const rival = await other.locks.acquire('other');
    let ran = false;
    await locks.withLock('key', () => void locks.withLock('other', () => (ran = true)));
    await waiting(locks, 'other');
    const closed = app.close();
    await sleep(30);
    await rival.release();
    await closed;
    expect(ran).toBe(true);
  });
});

test.each<[string, (inner: Call, orders: Orders) => unknown]>([
  ['await', async (inner) => await inner()],
  ['return', (inner) => inner()],
  ['a then chain', (inner) => sleep(1).then(inner).then(String)],
  ['catch and finally', (inner) => inner().catch(ignore).finally(ignore)],
  ['Promise.all', async (inner) => (await Promise.all([inner()]))[0]],
  ['Promise.race', (inner) => Promise.race([inner(), sleep(5000, undefined, { ref: false })])],
  ['Promise.allSettled', async (inner) => ((await Promise.allSettled([inner()]))[0] as any).value],
  ['a later await', (inner) => ((call) => sleep(10).then(() => call))(inner())],
  ['a promise around a timer', (inner) => new Promise((resolve) => setTimeout(() => resolve(inner()), 1))],
  ['from', (inner) => firstValueFrom(from(inner()))],
  ['defer', (inner) => lastValueFrom(defer(inner))],
  ['mergeMap after a timer', (inner) => lastValueFrom(timer(1).pipe(mergeMap(inner)))],
  ["a queue's callback", (inner) => sleep(1).then(AsyncResource.bind(inner))],
  ["another library's decorator", (_, orders) => orders.timed()],
  [
    'for await',
    async (inner) => {
      for await (const value of [inner()]) return value;
    },
  ],
])('a nested call gets in at once through %s', async (_, shape) => {
  const { orders } = await shop();
  expect(await orders.around(() => shape(() => orders.inner(), orders))).toBe('inside');
});

test('a loop of events that each start the next, inside a lock, keeps the chain short', async () => {
  const { locks } = await shop();
  const depths = gate<number>();
  const round = (left: number): void =>
    void patiently(() =>
      whenAwaited(async () => {
        await Promise.resolve();
        if (left > 0) return round(left - 1);
        let depth = 0;
        for (let frame = currentFrame(); frame; frame = frame.outer) depth++;
        depths.open(depth);
      }),
    );
  expect(await locks.withLock('key', () => (round(200), depths.opened))).toBeLessThan(10);
});

test('a helper that nobody awaits keeps the key until it ends, and its method is reported once', async () => {
  const { orders, locks, logs } = await shop();
  for (let round = 0; round < 2; round++) {
    const [began, finish] = [gate(), gate()];
    const helper = async () => await locks.withLock('order', () => (began.open(), finish.opened));
    let helping!: Promise<unknown>;
    await orders.around(() => ((helping = helper()), began.opened));
    expect(await locks.tryAcquire('order')).toBeNull();
    finish.open();
    await helping;
  }
  expect(logs.filter((line) => line.includes('detach'))).toEqual([expect.stringContaining('Orders.around')]);
});
