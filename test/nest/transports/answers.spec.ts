import { describe, expect, jest, test } from '@jest/globals';
import {
  Catch,
  Controller,
  Get,
  HttpException,
  Injectable,
  Module,
  Scope,
  UseFilters,
  UseGuards,
  UseInterceptors,
  type ArgumentsHost,
  type ExecutionContext,
  type MiddlewareConsumer,
  type Provider,
} from '@nestjs/common';
import { APP_FILTER, BaseExceptionFilter, NestFactory } from '@nestjs/core';
import { ExpressAdapter } from '@nestjs/platform-express';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { Test } from '@nestjs/testing';
import { LockService, LockTimeoutError, WithLock, WorkerIdUnavailableError } from 'nestjs-distributed';
import { DistributedTestingModule } from 'nestjs-distributed/testing';
import { catchError, defer, of } from 'rxjs';
import { recordingLogger } from '../../support/app.js';
import { onCleanup } from '../../support/cleanup.js';
import { BUSY, listen, LockingGuard, LOST, PARTLY_DONE, partsOf, UNAVAILABLE, Work } from './support.js';

@Injectable()
class LockingMiddleware {
  constructor(private readonly locks: LockService) {}

  async use(_request: unknown, _response: unknown, next: () => void) {
    await this.locks.withLock('secret:a', () => {});
    next();
  }
}

@Injectable({ scope: Scope.REQUEST })
class ScopedGuard extends LockingGuard {}

/** Set by each test, for the guards that are made with `new`. */
let locks: LockService;
const takeLock = () => locks.withLock('secret:a', () => true);

@Catch(HttpException)
class OwnFilter extends BaseExceptionFilter {
  override catch(error: HttpException, host: ArgumentsHost) {
    super.catch(new HttpException({ filtered: (error.cause as any).code }, 429), host);
  }
}

@Controller('filtered')
@UseFilters(OwnFilter)
class FilteredRoutes {
  @Get('class')
  @UseGuards(LockingGuard)
  class() {}

  @Get('scoped')
  @UseGuards(ScopedGuard)
  scoped() {}

  @Get('object')
  @UseGuards({ canActivate: () => defer(takeLock) })
  object() {}

  @Get('global')
  global() {}

  @Get('sync')
  @UseGuards({
    canActivate() {
      throw new WorkerIdUnavailableError('No slot.');
    },
  })
  sync() {}
}

@Controller()
class Routes {
  constructor(private readonly work: Work) {}

  @Get('service')
  service() {
    return this.work.runLocked('a');
  }

  @Get('guard')
  @UseGuards(LockingGuard)
  guard() {}

  @Get('middleware')
  middleware() {}

  @Get('passed-on')
  passedOn() {}

  @Get('fallback')
  @UseInterceptors({ intercept: (_, next) => next.handle().pipe(catchError(() => of({ cached: true }))) })
  @WithLock('secret:a')
  async fallback() {}

  @Get('after-guard')
  @UseGuards(LockingGuard)
  afterGuard() {
    return this.work.runLocked('b');
  }

  @Get('nested')
  nested() {
    this.work.step = () => this.work.runLocked('a');
    return this.work.runLocked('outer');
  }

  @Get('two-steps')
  async twoSteps() {
    await this.work.runLocked('first');
    return this.work.runLocked('a');
  }
}

describe.each([
  ['Express', () => new ExpressAdapter()],
  ['Fastify', () => new FastifyAdapter()],
])('on %s', (_, adapter) => {
  async function start(providers: Provider[] = [], globalFilter?: any) {
    @Module({
      imports: [DistributedTestingModule.forRoot()],
      controllers: [Routes, FilteredRoutes],
      providers: [Work, ...providers],
    })
    class AppModule {
      configure(consumer: MiddlewareConsumer) {
        consumer.apply(LockingMiddleware).forRoutes('middleware');
        consumer.apply((_request, _response, next) => void takeLock().then(() => next(), next)).forRoutes('passed-on');
      }
    }
    const logger = recordingLogger();
    const app = await NestFactory.create(AppModule, adapter(), { logger, abortOnError: false });
    if (globalFilter) app.useGlobalFilters(new globalFilter(app.getHttpAdapter()));
    locks = app.get(LockService);
    app.useGlobalGuards({ canActivate: (context) => context.getHandler().name !== 'global' || takeLock() });
    const url = await listen(app);
    const get = async (path: string) => {
      const response = await fetch(`${url}/${path}`);
      return [await response.json(), response.headers.get('retry-after')];
    };
    logger.lines.length = 0;
    return { ...partsOf(app), app, get, logs: logger.lines };
  }

  test.each([
    ['a global @Catch()', [], false],
    ['a global @Catch(HttpException)', [HttpException], false],
    ['an APP_FILTER', [HttpException], true],
  ])('%s sees an HttpException with our error as its cause, wherever the lock is taken', async (_, types, provided) => {
    const seen: any[] = [];
    @Catch(...types)
    class Filter extends BaseExceptionFilter {
      override catch(error: unknown, host: ArgumentsHost) {
        seen.push(error);
        super.catch(error, host);
      }
    }
    const { get, kit } = await (provided ? start([{ provide: APP_FILTER, useClass: Filter }]) : start([], Filter));
    kit.makeBusy('secret:a');
    for (const path of ['service', 'guard', 'middleware', 'passed-on']) {
      expect(await get(path)).toEqual([BUSY, '1']);
      expect(seen.splice(0).map((error) => [error.constructor, error.cause.constructor])).toEqual([
        [HttpException, LockTimeoutError],
      ]);
    }
  });

  test("a controller's own filter sees it too, from every kind of guard", async () => {
    const { get, kit } = await start();
    kit.makeBusy('secret:a');
    for (const path of ['class', 'scoped', 'object', 'global'])
      expect([path, await get(`filtered/${path}`)]).toEqual([path, [{ filtered: 'LOCK_TIMEOUT' }, '1']]);
    expect(await get('filtered/sync')).toEqual([{ filtered: 'WORKER_ID_UNAVAILABLE' }, '1']);
  });

  test('Retry-After is sent only while no locked work has begun', async () => {
    const { get, kit, work } = await start();
    const restore = kit.makeUnavailable();
    expect(await get('service')).toEqual([UNAVAILABLE, '1']);
    restore();
    work.step = () => kit.loseLock('secret:a');
    expect(await get('service')).toEqual([LOST, null]);
    work.step = () => {};
    kit.makeBusy('secret:b');
    expect(await get('after-guard')).toEqual([PARTLY_DONE, null]);
    kit.makeBusy('secret:a');
    expect(await get('fallback')).toEqual([{ cached: true }, null]);
    expect(await get('two-steps')).toEqual([PARTLY_DONE, null]);
    expect(await get('nested')).toEqual([PARTLY_DONE, null]);
  });

  test('the cause of a 503 is logged once, and those that follow are counted', async () => {
    const { app, get, kit, logs } = await start();
    kit.makeUnavailable();
    for (let count = 0; count < 20; count++) await get('service');
    expect(logs).toEqual([expect.stringMatching(/BACKEND_UNAVAILABLE.*'secret:a'.*made the backend unavailable/)]);
    app.getHttpServer().closeAllConnections();
    await app.close();
    expect(logs.slice(1)).toEqual([expect.stringContaining('19 more request(s) failed with BACKEND_UNAVAILABLE')]);
  });
});

test("a guard's answer keeps its kind for whoever calls it, and a mock guard stays a mock", async () => {
  const mock = { canActivate: jest.fn(() => false) };
  const module = await Test.createTestingModule({
    imports: [DistributedTestingModule],
    controllers: [Routes],
    providers: [Work],
  })
    .overrideGuard(LockingGuard)
    .useValue(mock)
    .compile();
  const app = await module.createNestApplication({ logger: false }).init();
  onCleanup(() => app.close());
  const context = { getType: () => 'http', getArgs: () => [], getHandler() {} } as unknown as ExecutionContext;
  expect(app.get(LockingGuard).canActivate.apply(mock, [context] as never)).toBe(false);
  expect(mock.canActivate).toHaveBeenCalledWith(context);
});
