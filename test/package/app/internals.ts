// What rests on Nest's insides, which any of its versions may change.
import { strict as assert } from 'node:assert';
import {
  Catch,
  Controller,
  HttpException,
  Injectable,
  Module,
  Post,
  Scope,
  UseFilters,
  UseGuards,
} from '@nestjs/common';
import type { ArgumentsHost, MiddlewareConsumer } from '@nestjs/common';
import { APP_FILTER, BaseExceptionFilter, LazyModuleLoader } from '@nestjs/core';
import { DistributedModule, LockService, LockTimeoutError, memory, Once, WithLock } from 'nestjs-distributed';
import { DistributedTestingModule } from 'nestjs-distributed/testing';
import { Counter, create, distributed, Orders, post, until, withApp, type Checks } from './support.js';

@Injectable()
class Gate {
  @WithLock('gate', { wait: 0 })
  async canActivate() {
    return true;
  }

  async use(_request: unknown, _response: unknown, next: () => void) {
    await this.canActivate();
    next();
  }
}

export const internalsChecks: Checks = {
  async "the application's filter sees an HttpException from a guard and from middleware"() {
    const causes: unknown[] = [];
    @Catch(HttpException)
    class Filter extends BaseExceptionFilter {
      catch(error: HttpException, host: ArgumentsHost) {
        causes.push(error.cause instanceof LockTimeoutError);
        super.catch(error, host);
      }
    }
    @Controller()
    class Routes {
      @Post('guard')
      @UseGuards(Gate)
      guard() {}

      @Post('middleware')
      middleware() {}
    }
    @Module({ controllers: [Routes], providers: [{ provide: APP_FILTER, useClass: Filter }] })
    class Gated {
      configure(consumer: MiddlewareConsumer) {
        consumer.apply(Gate).forRoutes('middleware');
      }
    }
    await withApp({ imports: [distributed(), Gated] }, async (app) => {
      const lock = await app.get(LockService).acquire('gate');
      for (const path of ['/guard', '/middleware']) assert.equal((await post(app, path)).status, 409);
      await lock.release();
    });
    assert.deepEqual(causes, [true, true]);
  },

  'factory and value providers of a lazy module are locked': () =>
    withApp({}, async (app) => {
      const providers = [
        { provide: 'value', useValue: new Counter() },
        { provide: 'factory', useFactory: () => new Counter() },
      ];
      @Module({ providers })
      class Lazy {}
      const lazy = await app.get(LazyModuleLoader).load(() => Lazy);
      Counter.value = 0;
      await Promise.all(providers.map(({ provide }) => lazy.get<Counter>(provide).add()));
      assert.equal(Counter.value, 2);
    }),

  async "a controller's filter sees an HttpException from a request-scoped guard"() {
    @Injectable({ scope: Scope.REQUEST })
    class ScopedGate extends Gate {}
    @Catch(HttpException)
    class Filter extends BaseExceptionFilter {
      catch(error: HttpException, host: ArgumentsHost) {
        super.catch(new HttpException({ was: error.getStatus() }, 429), host);
      }
    }
    @Controller()
    @UseFilters(Filter)
    class Routes {
      @Post()
      @UseGuards(ScopedGate)
      guarded() {}
    }
    await withApp({ controllers: [Routes] }, async (app) => {
      const lock = await app.get(LockService).acquire('gate');
      assert.deepEqual(await post(app, '/'), { status: 429, was: 409 });
      await lock.release();
    });
  },

  async 'a boot that fails in another module closes ours'() {
    const fail = () => Promise.reject(new Error('Another module failed.'));
    @Controller()
    class Broken {
      constructor() {
        throw new Error('Another module failed.');
      }
    }
    for (const place of ['factory', 'controller', 'hook']) {
      let locks!: LockService;
      const useFactory = (service: LockService) => {
        locks = service;
        return place === 'factory' ? fail() : { onModuleInit: fail };
      };
      const providers = [{ provide: 'other', inject: [LockService], useFactory }];
      await assert.rejects(
        create({ imports: [distributed()], providers, controllers: place === 'controller' ? [Broken] : [] }).then(
          (app) => app.init(),
        ),
        /Another module failed/,
      );
      await until(() =>
        locks.acquire('key').then(
          (lock) => lock.release(),
          ({ code }) => code === 'SHUTTING_DOWN',
        ),
      );
    }
  },

  async 'a second init() after a failed one gives locks and ids'() {
    let failures = 1;
    const useValue = { onModuleInit: () => assert.ok(failures-- <= 0, 'Not yet.') };
    const app = await create({ imports: [distributed()], providers: [Orders, { provide: 'flaky', useValue }] });
    await assert.rejects(app.init(), /Not yet/);
    try {
      await app.init();
      assert.deepEqual((await app.get(Orders).place('a')).keys, ['stock:a']);
    } finally {
      await app.close();
    }
  },

  'a second forRoot is refused': () =>
    assert.rejects(
      create({ imports: [distributed(), DistributedModule.forRoot({ strategy: memory(), namespace: 'second' })] }),
      /configured more than once/,
    ),

  async '@Once runs once, and an async generator runs under its lock'() {
    @Injectable()
    class Jobs {
      runs = 0;

      constructor(private readonly locks: LockService) {}

      @Once('job:{0}', { keep: '1 min' })
      async run(_id: string) {
        return ++this.runs;
      }

      @WithLock('pages')
      async *pages() {
        yield this.locks.current()?.held;
      }
    }
    await withApp({ imports: [DistributedTestingModule], providers: [Jobs] }, async (app) => {
      const jobs = app.get(Jobs);
      assert.deepEqual([await jobs.run('a'), await jobs.run('a')], [1, 1]);
      const pages: unknown[] = [];
      for await (const page of await jobs.pages()) pages.push(page);
      assert.deepEqual(pages, [true]);
    });
  },
};
