import { afterEach, describe, expect, jest, test } from '@jest/globals';
import { Inject, Injectable, Logger, Module } from '@nestjs/common';
import { Test } from '@nestjs/testing';
import {
  DistributedHealthIndicator,
  DistributedModule,
  LockService,
  memory,
  snowflakePresets,
  SnowflakeService,
  WhileLeader,
  WithLock,
  type Strategy,
} from 'nestjs-distributed';
import { bindLocks, DistributedTestingModule, DistributedTestKit } from 'nestjs-distributed/testing';
import { onCleanup } from '../support/cleanup.js';
import { gate } from '../support/time.js';

Logger.overrideLogger(false);
afterEach(() => void jest.useRealTimers());

class Repository {
  async save(_sku: string): Promise<unknown> {
    return undefined;
  }
}

@Injectable()
class Orders {
  constructor(
    @Inject(Repository) readonly repository: Repository,
    @Inject(SnowflakeService) private readonly ids: SnowflakeService,
    @Inject(LockService) private readonly locks: LockService,
  ) {}

  @WithLock('stock:{0}', { wait: '1h' })
  async place(sku: string) {
    await this.repository.save(sku);
    return this.ids.nextId();
  }

  @WithLock('stock:{0}', { strategy: 'zookeeper', shared: true })
  async count(sku: string) {
    await this.repository.save(sku);
    return this.locks.current()!.keys;
  }

  @WithLock('report', { onBusy: 'skip', holdAtLeast: '1 min' })
  async report(): Promise<string | undefined> {
    return 'sent';
  }
}

async function compile(imports: any[], providers: any[] = [Orders, Repository], mocker?: (token: unknown) => unknown) {
  const builder = Test.createTestingModule({ imports, providers });
  const module = await (mocker ? builder.useMocker(mocker) : builder).compile();
  onCleanup(() => module.close());
  return module;
}

const SETUPS = {
  async DistributedTestingModule() {
    const module = await compile([DistributedTestingModule]);
    return { orders: module.get(Orders), kit: module.get(DistributedTestKit) };
  },
  async 'DistributedTestingModule with useMocker'() {
    const module = await compile([DistributedTestingModule], [Orders], () => ({ save: jest.fn() }));
    return { orders: module.get(Orders), kit: module.get(DistributedTestKit) };
  },
  async bindLocks() {
    const kit = new DistributedTestKit();
    onCleanup(() => kit.close());
    return { orders: bindLocks(new Orders(new Repository(), kit.ids, kit.locks), kit), kit };
  },
};

describe.each(Object.keys(SETUPS).flatMap((name) => ['real', 'fake'].map((timers) => [name, timers])))(
  '%s, on %s timers that nobody advances',
  (name, timers) => {
    async function start() {
      if (timers === 'fake') jest.useFakeTimers();
      const { orders, kit } = await SETUPS[name]();
      return { orders: orders as Orders, kit: kit as DistributedTestKit, save: jest.spyOn(orders.repository, 'save') };
    }

    test('calls on one key take turns, and get the same ids on every run', async () => {
      const { orders, save } = await start();
      const [entered, mayEnd] = [gate(), gate()];
      save.mockImplementationOnce(() => (entered.open(), mayEnd.opened));
      const calls = Promise.all([orders.place('a'), orders.place('a')]);
      await entered.opened;
      const other = await orders.place('b');
      expect(save.mock.calls).toEqual([['a'], ['b']]);
      mayEnd.open();
      expect([other, ...(await calls)]).toEqual(['794112609484800000', '794112609484800001', '794112609484800002']);
    });

    test('a busy key fails calls at once on every strategy, until it is freed', async () => {
      const { orders, kit, save } = await start();
      const free = kit.makeBusy('stock:a');
      kit.makeBusy('report');
      await expect(orders.place('a')).rejects.toMatchObject({ code: 'LOCK_TIMEOUT' });
      await expect(orders.count('a')).rejects.toMatchObject({ code: 'LOCK_TIMEOUT' });
      await expect(kit.locks.acquire(['b', 'stock:a'])).rejects.toMatchObject({ code: 'LOCK_TIMEOUT' });
      expect([await orders.report(), await kit.locks.tryAcquire('stock:a')]).toEqual([undefined, null]);
      expect(save).not.toHaveBeenCalled();
      expect(await orders.count('b')).toEqual(['stock:b']);
      free();
      await orders.place('a');
      expect(await orders.count('a')).toEqual(['stock:a']);
    });

    test('a lock that is lost aborts its signal and fails its call, and can be taken again', async () => {
      const { orders, kit, save } = await start();
      const aborted: boolean[] = [];
      for (const call of [() => orders.place('a'), () => orders.count('a')]) {
        save.mockImplementationOnce(async () => {
          const { signal } = kit.locks.current()!;
          kit.loseLock('stock:a');
          aborted.push(signal.aborted);
        });
        await expect(call()).rejects.toMatchObject({ code: 'LOCK_LOST' });
        await call();
      }
      expect(aborted).toEqual([true, true]);
      expect(() => kit.loseLock('stock:a')).toThrow("Nobody holds 'stock:a'");
    });

    test('an outage fails calls at once, even those that would skip, until it ends', async () => {
      const { orders, kit, save } = await start();
      const restore = kit.makeUnavailable();
      for (const call of [
        () => orders.place('a'),
        () => orders.count('a'),
        () => orders.report(),
        () => kit.locks.inspect('a'),
      ])
        await expect(call()).rejects.toMatchObject({ code: 'BACKEND_UNAVAILABLE' });
      expect(save).not.toHaveBeenCalled();
      restore();
      expect(await kit.locks.inspect('stock:a')).toEqual({ holders: [], waiting: 0 });
      expect(await orders.report()).toBe('sent');
    });

    test('waiters from before and during an outage get nothing until it ends, and then keep their order', async () => {
      const { kit } = await start();
      const ran: string[] = [];
      const call = (label: string) => kit.locks.withLock('key', () => ran.push(label), { wait: Infinity });
      const holder = await kit.locks.acquire('key');
      const calls = [call('first'), call('second')];
      const restore = kit.makeUnavailable();
      calls.push(call('during'));
      await holder.release();
      await expect(kit.locks.inspect('key')).rejects.toThrow('The test made the backend unavailable.');
      expect(() => kit.loseLock('key')).toThrow("Nobody holds 'key'");
      expect(ran).toEqual([]);
      restore();
      await Promise.all([...calls, call('after')]);
      expect(ran).toEqual(['first', 'second', 'during', 'after']);
    });

    test.each([1, 2])('a key that is made busy in an outage goes to no waiter (callsPerTurn: %i)', async (size) => {
      const { kit } = await start();
      const ran: number[] = [];
      const restore = kit.makeUnavailable();
      const options = { callsPerTurn: size, wait: Infinity };
      const calls = [1, 2].map((n) => kit.locks.withLock('key', () => ran.push(n), options));
      const free = kit.makeBusy('key');
      restore();
      await expect(kit.locks.acquire('key')).rejects.toMatchObject({ code: 'LOCK_TIMEOUT' });
      expect(ran).toEqual([]);
      free();
      await Promise.all(calls);
      expect(ran).toEqual([1, 2]);
    });

    test('a call that waits for its turn is not served during an outage', async () => {
      const { kit } = await start();
      const ran: number[] = [];
      const [entered, mayEnd] = [gate(), gate()];
      const options = { callsPerTurn: 2, wait: Infinity };
      const first = kit.locks.withLock('key', () => (entered.open(), mayEnd.opened), { ...options, ttl: '40s' });
      // Its ttl differs, so it needs a grant of its own.
      const second = kit.locks.withLock('key', () => ran.push(2), options);
      await entered.opened;
      const restore = kit.makeUnavailable();
      mayEnd.open();
      await first;
      await expect(kit.locks.inspect('key')).rejects.toMatchObject({ code: 'BACKEND_UNAVAILABLE' });
      expect(ran).toEqual([]);
      restore();
      await second;
      expect(ran).toEqual([2]);
    });

    test('a stored result is not given during an outage, and a call that waits gets it afterwards', async () => {
      const { kit } = await start();
      const once = (result: string, wait?: number) => kit.locks.once('key', () => result, { keep: '1h', wait });
      await once('first');
      const restore = kit.makeUnavailable();
      const patient = once('second', Infinity);
      await expect(once('third')).rejects.toMatchObject({ code: 'BACKEND_UNAVAILABLE' });
      await expect(kit.locks.forget('key')).rejects.toMatchObject({ code: 'BACKEND_UNAVAILABLE' });
      restore();
      expect(await patient).toBe('first');
    });

    test('closing ends a lock that the test left held', async () => {
      const { kit } = await start();
      const lock = await kit.locks.acquire('key');
      await kit.close();
      expect(lock.held).toBe(false);
    });
  },
);

describe('as fake time passes', () => {
  function start() {
    jest.useFakeTimers();
    return new DistributedTestKit();
  }

  test('a holder keeps its lock for many ttls, a waiter times out at its wait, and no timer is left', async () => {
    const { locks } = start();
    const lock = await locks.acquire('key');
    const failed = jest.fn();
    locks.acquire('key', { wait: '20s' }).catch(failed);
    await jest.advanceTimersByTimeAsync(19_999);
    expect(failed).not.toHaveBeenCalled();
    await jest.advanceTimersByTimeAsync(1);
    expect(failed).toHaveBeenCalledWith(expect.objectContaining({ code: 'LOCK_TIMEOUT' }));
    jest.advanceTimersByTime(3_600_000);
    expect(lock.held).toBe(true);
    await lock.release();
    expect(jest.getTimerCount()).toBe(0);
  });

  test('holdAtLeast and maxHold run out', async () => {
    const kit = start();
    const orders = bindLocks(new Orders(new Repository(), kit.ids, kit.locks), kit);
    const lock = await kit.locks.acquire('key', { maxHold: '1 min' });
    expect([await orders.report(), await orders.report()]).toEqual(['sent', undefined]);
    await jest.advanceTimersByTimeAsync(60_000);
    expect([await orders.report(), lock.held]).toEqual(['sent', false]);
  });

  test('in an outage a holder loses its lock at its expiry, and a waiter is neither served nor told it was busy', async () => {
    const kit = start();
    const lock = await kit.locks.acquire('key');
    const waiting = kit.locks.acquire('key', { wait: '1 min' }).catch((error) => error.code);
    kit.makeUnavailable();
    await jest.advanceTimersByTimeAsync(25_000);
    expect(lock.held).toBe(true);
    await jest.advanceTimersByTimeAsync(35_000);
    expect([lock.held, await waiting, jest.getTimerCount()]).toEqual([false, 'BACKEND_UNAVAILABLE', 0]);
  });
});

describe("beside an application's own DistributedModule", () => {
  const connect = jest.fn<Strategy['connect']>();
  const led = jest.fn(async () => {});
  class Job {
    @WhileLeader('job')
    run() {
      return led();
    }
  }
  @Module({
    imports: [DistributedModule.forRootAsync({ useFactory: () => ({ strategy: { ...memory(), connect } }) })],
    providers: [Orders, Repository, Job],
  })
  class AppModule {}

  test.each([
    ['after', [AppModule, DistributedTestingModule]],
    ['before', [DistributedTestingModule, AppModule]],
  ])('imported %s it, the kit takes its place and nothing connects', async (_, imports) => {
    led.mockClear();
    const module = await (await compile(imports, [])).init();
    const kit = module.get(DistributedTestKit);
    kit.makeBusy('stock:a');
    await expect(module.get(Orders).place('a')).rejects.toMatchObject({ code: 'LOCK_TIMEOUT' });
    expect(await module.get(Orders).count('b')).toEqual(['stock:b']);
    expect((await kit.locks.inspect('job')).holders).toHaveLength(1);
    expect(led).toHaveBeenCalledTimes(1);
    kit.makeUnavailable();
    expect((await module.get(DistributedHealthIndicator).isHealthy()).distributed.status).toBe('down');
    expect(connect).not.toHaveBeenCalled();
  });
});

test('its locks and ids work after a boot that failed once', async () => {
  const onModuleInit = jest.fn<() => Promise<void>>().mockRejectedValueOnce(new Error('Not yet.'));
  const module = await compile([DistributedTestingModule], [{ provide: 'flaky', useValue: { onModuleInit } }]);
  const app = module.createNestApplication();
  await expect(app.init()).rejects.toThrow('Not yet.');
  await app.init();
  expect(app.get(SnowflakeService).nextId()).toBe('794112609484800000');
  expect(await app.get(LockService).withLock('key', () => 'ran', { wait: 0 })).toBe('ran');
});

test('useMocker does not take the place of a real DistributedModule', async () => {
  const module = await compile([DistributedModule.forRoot()], [Orders], () => ({ save: jest.fn() }));
  expect(await module.get(Orders).report()).toBe('sent');
});

test('without the kit a method does not run, and the error names both ways to bind it', async () => {
  const mocked = await compile([], [Orders], () => ({ save: jest.fn() }));
  const { ids, locks } = new DistributedTestKit();
  for (const orders of [mocked.get(Orders), new Orders(new Repository(), ids, locks)]) {
    const save = jest.spyOn(orders.repository, 'save');
    await expect(orders.place('a')).rejects.toThrow(/DistributedTestingModule.*bindLocks/);
    expect(save).not.toHaveBeenCalled();
  }
});

test('each module and each bindLocks has locks of its own', async () => {
  const [one, other] = [await SETUPS.DistributedTestingModule(), await SETUPS.DistributedTestingModule()];
  const bound = () => bindLocks(new Orders(new Repository(), one.kit.ids, one.kit.locks));
  for (const orders of [one.orders, other.orders, bound(), bound()]) expect(await orders.report()).toBe('sent');
});

test('one key on two strategies is two locks', async () => {
  const { locks } = new DistributedTestKit();
  const inner = () => locks.withLock('key', () => 'entered', { strategy: 'other', wait: 0 });
  expect(await locks.withLock('key', () => locks.detach(inner))).toBe('entered');
});

test('forRoot sets the defaults of locks and the layout of ids', async () => {
  const options = { lock: { wait: 0 }, snowflake: snowflakePresets.safeInteger };
  const module = await compile([DistributedTestingModule.forRoot(options)]);
  expect(Number.isSafeInteger(module.get(SnowflakeService).nextNumber())).toBe(true);
  await module.get(LockService).acquire('key');
  await expect(module.get(LockService).acquire('key')).rejects.toThrow('after 0 ms');
});

test('mistakes in its use are named', () => {
  expect(() => bindLocks(Orders)).toThrow('must be an object, such as new OrdersService(), but is a function');
  expect(() => bindLocks({}, { lock: {} } as any)).toThrow('must be a DistributedTestKit');
  expect(() => new DistributedTestKit({ strategy: memory() } as any)).toThrow("Unknown option 'strategy'");
  expect(() => new DistributedTestKit().makeBusy(undefined as any)).toThrow('A lock key must be a string');
});
