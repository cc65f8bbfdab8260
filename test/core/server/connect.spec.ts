import { describe, expect, jest, test } from '@jest/globals';
import { BackendUnavailableError, DistributedHealthIndicator, memory, WhileLeader } from 'nestjs-distributed';
import { createDistributed, LockService, SnowflakeService, type Strategy } from 'nestjs-distributed/core';
import { Runtime } from '../../../lib/core/runtime.js';
import { recordingLogger, startApp } from '../../support/app.js';
import { onCleanup } from '../../support/cleanup.js';
import { gate, until } from '../../support/time.js';

/** `memory()`, which refuses to connect until `open` is called. */
function refusing() {
  const server = memory();
  const state = { isOpen: false, attempts: 0 };
  const connect: Strategy['connect'] = async (context) => {
    state.attempts++;
    if (state.isOpen) return server.connect(context);
    throw new BackendUnavailableError('The password is wrong.');
  };
  return { strategy: { ...server, connect }, state };
}

const hanging: Strategy = { name: 'hanging', offers: [], connect: () => new Promise(() => {}) };

describe("connect: 'background'", () => {
  test('starts without its server, behaves as in an outage, and works once the server answers', async () => {
    const { strategy, state } = refusing();
    const leading = jest.fn();
    class Leader {
      @WhileLeader('leader')
      async lead() {
        leading();
      }
    }
    const { app, locks, ids, logs } = await startApp({ strategy, connect: 'background' }, { providers: [Leader] });
    const health = async () => (await app.get(DistributedHealthIndicator).isHealthy()).distributed.status;
    await expect(locks.acquire('key', { wait: 0 })).rejects.toMatchObject({
      code: 'BACKEND_UNAVAILABLE',
      message: expect.stringMatching(/'key'.*The password is wrong/),
    });
    expect(() => ids.nextId()).toThrow(expect.objectContaining({ code: 'WORKER_ID_UNAVAILABLE' }));
    const patient = [1, 2, 3].map((number) => locks.withLock('key', (lock) => [lock.fencingToken, number]));
    await until(() => state.attempts >= 3);
    expect([await health(), leading.mock.calls.length]).toEqual(['down', 0]);
    expect(logs.filter((line) => line.includes('The password is wrong'))).toHaveLength(1);

    state.isOpen = true;
    const served = await Promise.all(patient);
    expect(served.toSorted((a, b) => a[0]! - b[0]!).map(([, number]) => number)).toEqual([1, 2, 3]);
    await until(async () => (await health()) === 'up' && leading.mock.calls.length === 1);
    expect(ids.nextId()).toMatch(/^\d+$/);
  });

  test('closes, and turns its waiters away, while an attempt hangs', async () => {
    const { locks, close } = await createDistributed({
      strategy: hanging,
      connect: 'background',
      connectTimeout: '1h',
    });
    const waiter = locks.acquire('key', { wait: Infinity }).catch(({ code }) => code);
    await close();
    expect(await waiter).toBe('SHUTTING_DOWN');
  });
});

test('a strategy that hangs fails the start-up at connectTimeout, and is closed if it connects after all', async () => {
  const [connected, close] = [gate<any>(), jest.fn()];
  const strategy = { ...hanging, connect: () => connected.opened };
  await expect(createDistributed({ strategy, connectTimeout: 100 })).rejects.toThrow('did not connect within 100 ms');
  connected.open({ close });
  await until(() => close.mock.calls.length === 1);
});

test('no signal gets the listeners of a dozen strategies, which Node would warn of', async () => {
  const signals: AbortSignal[] = [];
  const noting = (): Strategy => ({
    ...memory(),
    connect: (context) => (signals.push(context.signal), memory().connect(context)),
  });
  const strategies = Object.fromEntries(Array.from({ length: 12 }, (_, index) => [`extra-${index}`, noting()]));
  await startApp({ strategy: noting(), strategies });
  expect(new Set(signals).size).toBe(13);
});

describe('while a second attempt at a boot is connecting', () => {
  async function reopening() {
    const [server, reachable] = [memory(), gate()];
    const seen = { attempts: 0, closes: 0 };
    const connect: Strategy['connect'] = async (context) => {
      if (++seen.attempts > 1) await reachable.opened;
      const backend = await server.connect({ ...context, signal: new AbortController().signal });
      const close = backend.close.bind(backend);
      return Object.assign(backend, { close: () => (seen.closes++, close()) });
    };
    const runtime = await Runtime.start({ strategy: { ...server, connect }, connectTimeout: 1000 }, recordingLogger());
    onCleanup(() => runtime.close());
    await runtime.close();
    const outcome = runtime.reopen().catch(({ code }) => code);
    await until(() => seen.attempts === 2);
    return { runtime, reachable, seen, outcome };
  }

  test('a close ends that boot, and leaves no connection open', async () => {
    const { runtime, reachable, seen, outcome } = await reopening();
    const closed = runtime.close();
    setTimeout(reachable.open, 20);
    await closed;
    expect([await outcome, seen.closes]).toEqual(['SHUTTING_DOWN', 2]);
  });

  test('a request that has timed out is not sent once the server is reached', async () => {
    const { runtime, reachable, outcome } = await reopening();
    const send = jest.fn(async () => {});
    const { strategy } = runtime.locker.settings({});
    await expect(strategy.ask('new', 'key', send, 20)).rejects.toThrow('no answer in time');
    reachable.open();
    expect([await outcome, send.mock.calls]).toEqual([undefined, []]);
  });
});

describe('createDistributed', () => {
  test("gives Nest's own services, which share locks and worker slots with a Nest app until it is disposed of", async () => {
    const strategy = memory();
    const nest = await startApp({ strategy });
    const plain = await createDistributed({ strategy, shutdownTimeout: 0, logger: recordingLogger() });
    onCleanup(plain.close);
    expect([plain.locks, plain.ids]).toEqual([expect.any(LockService), expect.any(SnowflakeService)]);
    expect([plain.ids.datacenterId, plain.ids.workerId]).not.toEqual([nest.ids.datacenterId, nest.ids.workerId]);
    await plain.locks.acquire('key');
    expect(await nest.locks.tryAcquire('key')).toBeNull();
    await plain[Symbol.asyncDispose]();
    expect(await nest.locks.tryAcquire('key')).not.toBeNull();
    await expect(plain.locks.acquire('other')).rejects.toMatchObject({ code: 'SHUTTING_DOWN' });
  });

  test('needs a strategy, and a logger that can log', async () => {
    await expect(createDistributed({} as any)).rejects.toThrow('strategy must be');
    await expect(createDistributed({ strategy: memory(), logger: {} as any })).rejects.toThrow('log and warn');
  });
});
