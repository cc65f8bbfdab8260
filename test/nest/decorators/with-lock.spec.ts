import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, test } from '@jest/globals';
import { Global, Injectable, Module, Scope, SetMetadata } from '@nestjs/common';
import { LazyModuleLoader, NestFactory } from '@nestjs/core';
import { Test } from '@nestjs/testing';
import {
  DistributedModule,
  LockInterceptor,
  LockService,
  memory,
  SnowflakeService,
  WithLock,
} from 'nestjs-distributed';
import { startApp } from '../../support/app.js';
import { gate } from '../../support/time.js';

@Injectable()
class Counter {
  runs = 0;

  @WithLock('key', { wait: 0 })
  async run(work: unknown = 'ran') {
    this.runs++;
    return work;
  }
}

async function expectLocked(counter: Counter, locks: LockService) {
  const lock = await locks.acquire('key');
  await expect(counter.run()).rejects.toMatchObject({ code: 'LOCK_TIMEOUT' });
  await lock.release();
  expect([await counter.run(), counter.runs]).toEqual(['ran', 1]);
}

describe('a method is locked', () => {
  @Injectable()
  class Heir extends Counter {}

  test.each<[string, any]>([
    ['on a class provider', { useClass: Counter }],
    ['when it is inherited', { useClass: Heir }],
    ['in request scope', { useClass: Counter, scope: Scope.REQUEST }],
    ['in transient scope', { useClass: Counter, scope: Scope.TRANSIENT }],
    ['on a value', { useValue: new Counter() }],
    ['on what a factory makes', { useFactory: () => new Counter() }],
    ['on what a factory makes later', { useFactory: async () => new Counter(), inject: [LockService] }],
    ['on what a factory makes for each request', { useFactory: () => new Counter(), scope: Scope.REQUEST }],
  ])('%s', async (_, provider) => {
    const { app, locks } = await startApp({}, { providers: [{ provide: 'counter', ...provider }] });
    await expectLocked(await app.resolve('counter'), locks);
  });

  test("in a factory's product, by the time that the earliest module's hooks run", async () => {
    class Early extends Counter {
      constructor(private readonly locks: LockService) {
        super();
      }

      onModuleInit() {
        return expectLocked(this, this.locks);
      }
    }
    @Global()
    @Module({
      providers: [{ provide: Early, inject: [LockService], useFactory: (locks) => sleep(20, new Early(locks)) }],
    })
    class FirstModule {}
    const app = await Test.createTestingModule({ imports: [FirstModule, DistributedModule.forRoot()] }).compile();
    await app.init().finally(() => app.close().catch(() => {}));
    expect(app.get(Early).runs).toBe(1);
  });

  test('in a lazy module', async () => {
    @Module({ providers: [Counter] })
    class LazyModule {}
    const { app, locks } = await startApp();
    await expectLocked((await app.get(LazyModuleLoader).load(() => LazyModule)).get(Counter), locks);
  });

  test('by its own application, when two run in one process', async () => {
    const [a, b] = [await startApp({}, { providers: [Counter] }), await startApp({}, { providers: [Counter] })];
    await expectLocked(a.app.get(Counter), a.locks);
    await a.locks.acquire('key');
    await expectLocked(b.app.get(Counter), b.locks);
  });

  test('on a value that a closed application had before', async () => {
    const providers = [{ provide: Counter, useValue: new Counter() }];
    await (await startApp({}, { providers })).app.close();
    const { app, locks } = await startApp({}, { providers });
    await expectLocked(app.get(Counter), locks);
  });

  test('against the same key in another class and application', async () => {
    const strategy = memory();
    const [a, b] = [
      await startApp({ strategy }, { providers: [Counter] }),
      await startApp({ strategy }, { providers: [Heir] }),
    ];
    const finish = gate();
    const first = a.app.get(Counter).run(finish.opened);
    await expect(b.app.get(Heir).run()).rejects.toMatchObject({ code: 'LOCK_TIMEOUT' });
    finish.open();
    await first;
  });

  test('from the constructor and onModuleInit on, as are ids', async () => {
    @Injectable()
    class Eager {
      results: unknown[] = [];
      constructor(
        private readonly locks: LockService,
        ids: SnowflakeService,
      ) {
        this.results.push(typeof ids.nextId(), this.keys());
      }
      async onModuleInit() {
        this.results.push(await this.keys());
      }
      @WithLock('key')
      async keys() {
        return this.locks.current()?.keys;
      }
    }
    const { app } = await startApp({}, { providers: [Eager] });
    expect(await Promise.all(app.get(Eager).results)).toEqual(['string', ['key'], ['key']]);
  });
});

describe('a method never runs unlocked', () => {
  async function expectNotBound(counter: Counter) {
    await expect(counter.run()).rejects.toMatchObject({
      code: 'NOT_BOUND',
      message: expect.stringMatching(/Counter\.run.*DistributedTestingModule.*bindLocks/),
    });
    expect(counter.runs).toBe(0);
  }

  test('on an object made with new, though an application is running', async () => {
    await startApp({}, { providers: [Counter] });
    await expectNotBound(new Counter());
  });

  test('with a mock for the interceptor', async () => {
    const mock = Object.assign(Object.create(LockInterceptor.prototype), { call: async () => 'mocked' });
    const module = await Test.createTestingModule({ providers: [Counter] })
      .useMocker(() => mock)
      .compile();
    await expectNotBound(module.get(Counter));
  });

  test('without the module: start-up fails and names the fix', async () => {
    @Module({ providers: [Counter] })
    class AppModule {}
    const start = NestFactory.createApplicationContext(AppModule, { logger: false, abortOnError: false });
    await expect(start).rejects.toThrow('add DistributedModule.forRoot() to the imports');
  });
});

test("a method's result and its error pass through unchanged, and a synchronous throw rejects", async () => {
  const own = new Error('own');
  class Thrower extends Counter {
    @WithLock('key')
    fail(): Promise<void> {
      throw own;
    }
  }
  const { app, locks } = await startApp({}, { providers: [Thrower] });
  expect(await app.get(Thrower).run(own)).toBe(own);
  await expect(app.get(Thrower).fail()).rejects.toBe(own);
  expect(await locks.tryAcquire('key')).not.toBeNull();
});

test('a method keeps its name, length and metadata, whatever the order of decorators', () => {
  class Decorated {
    @SetMetadata('above', 1)
    @WithLock('key')
    @SetMetadata('below', 2)
    async transfer(_from: string, _to: string) {}
  }
  const { transfer } = Decorated.prototype;
  expect([
    transfer.name,
    transfer.length,
    Reflect.getMetadata('above', transfer),
    Reflect.getMetadata('below', transfer),
  ]).toEqual(['transfer', 2, 1, 2]);
});

test('a decorator above it may leave a getter that binds the method', async () => {
  const Bound: MethodDecorator = (_target, _name, { value }: PropertyDescriptor): PropertyDescriptor => ({
    configurable: true,
    get() {
      return value.bind(this);
    },
  });
  class Orders {
    @Bound
    @WithLock('key')
    async self() {
      return this;
    }
  }
  const orders = (await startApp({}, { providers: [Orders] })).app.get(Orders);
  const { self } = orders;
  expect(await self()).toBe(orders);
});

test('a static method is refused when the class loads', () => {
  expect(() => {
    class Static {
      @WithLock('key')
      static async run() {}
    }
    return Static;
  }).toThrow('goes on instance methods');
});
