import { strict as assert } from 'node:assert';
import { setTimeout as sleep } from 'node:timers/promises';
import { Controller, Param, Post, Scope, UseGuards } from '@nestjs/common';
import {
  DistributedModule,
  LockService,
  LockTimeoutError,
  ParseSnowflakePipe,
  SnowflakeService,
  WithLock,
} from 'nestjs-distributed';
import { Counter, create, Orders, post, withApp, type Checks } from './support.js';

export const lockChecks: Checks = {
  'a locked method runs under its key, and gets an id': () =>
    withApp({ providers: [Orders] }, async (app) => {
      const { id, keys } = await app.get(Orders).place('a');
      assert.deepEqual(keys, ['stock:a']);
      assert.ok(Math.abs(app.get(SnowflakeService).parse(id).timestamp - Date.now()) < 60_000);
      const lock = await app.get(LockService).acquire('stock:a');
      await assert.rejects(app.get(Orders).place('a'), LockTimeoutError);
      await lock.release();
    }),

  async 'a busy lock is a 409 from a route, a service and a guard, and a bad id a 400'() {
    class Guard {
      @WithLock('stock:a', { wait: 0 })
      async canActivate() {
        return true;
      }
    }
    @Controller()
    class Routes {
      constructor(private readonly orders: Orders) {}

      @WithLock('stock:{0}', { wait: 0 })
      @Post('route/:sku')
      async route(@Param('sku') _sku: string) {
        return {};
      }

      @Post('service/:sku')
      service(@Param('sku') sku: string) {
        return this.orders.place(sku);
      }

      @Post('guard/:sku')
      @UseGuards(Guard)
      guarded() {
        return {};
      }

      @Post('orders/:id')
      order(@Param('id', ParseSnowflakePipe) id: string) {
        return { id };
      }
    }
    await withApp({ controllers: [Routes], providers: [Orders] }, async (app) => {
      const busy = {
        status: 409,
        statusCode: 409,
        code: 'LOCK_TIMEOUT',
        message: 'The resource is busy. Try again later.',
      };
      for (const path of ['/route/a', '/service/a', '/guard/a']) {
        const lock = await app.get(LockService).acquire('stock:a');
        assert.deepEqual(await post(app, path), busy);
        await lock.release();
        assert.equal((await post(app, path)).status, 201);
      }
      assert.deepEqual(await post(app, '/orders/12'), { status: 201, id: '12' });
      assert.equal((await post(app, '/orders/twelve')).status, 400);
    });
  },

  async 'providers of every kind and scope take turns'() {
    const providers = [
      { provide: 'class', useClass: Counter },
      { provide: 'value', useValue: new Counter() },
      { provide: 'factory', useFactory: () => new Counter() },
      { provide: 'late factory', inject: [LockService], useFactory: () => sleep(20, new Counter()) },
      { provide: 'request', useClass: Counter, scope: Scope.REQUEST },
      { provide: 'request factory', useFactory: () => new Counter(), scope: Scope.REQUEST },
      { provide: 'transient', useClass: Counter, scope: Scope.TRANSIENT },
    ];
    Counter.value = 0;
    await withApp({ providers }, async (app) => {
      const counters = await Promise.all(providers.map(({ provide }) => app.resolve<Counter>(provide)));
      await Promise.all(counters.flatMap((counter) => [counter.add(), counter.add()]));
    });
    assert.equal(Counter.value, 2 * providers.length);
  },

  async 'a request-scoped controller is locked'() {
    @Controller({ scope: Scope.REQUEST })
    class Routes extends Counter {
      @Post()
      route() {
        return this.add().then(() => ({}));
      }
    }
    Counter.value = 0;
    await withApp({ controllers: [Routes] }, (app) => Promise.all([1, 2, 3, 4, 5].map(() => post(app, '/'))));
    assert.equal(Counter.value, 5);
  },

  'without the module, start-up fails and names the fix': () =>
    assert.rejects(create({ providers: [Counter] }), /add DistributedModule\.forRoot\(\) to the imports/),

  async 'a service listed in providers fails start-up, and names the fix'() {
    for (const service of [LockService, SnowflakeService])
      await assert.rejects(create({ providers: [service] }), /add DistributedModule\.forRoot\(\) to the imports/);
  },

  'without forRoot, start-up fails and names the fix': () =>
    assert.rejects(create({ imports: [DistributedModule] }), /import DistributedModule\.forRoot\(\)/),
};
