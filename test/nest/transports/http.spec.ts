import { once } from 'node:events';
import { connect } from 'node:http2';
import { describe, expect, test } from '@jest/globals';
import {
  applyDecorators,
  Body,
  Controller,
  Get,
  HttpCode,
  Module,
  NotFoundException,
  Param,
  ParseIntPipe,
  Post,
  Query,
  Sse,
  UseGuards,
  UseInterceptors,
  type ModuleMetadata,
} from '@nestjs/common';
import { NestFactory, type AbstractHttpAdapter } from '@nestjs/core';
import { ExpressAdapter } from '@nestjs/platform-express';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { ApiOperation, ApiProperty, ApiResponse, DocumentBuilder, SwaggerModule } from '@nestjs/swagger';
import { HealthCheck, HealthCheckService, TerminusModule } from '@nestjs/terminus';
import { DistributedHealthIndicator, LockService, WithLock } from 'nestjs-distributed';
import { redis } from 'nestjs-distributed/redis';
import { DistributedTestingModule } from 'nestjs-distributed/testing';
import { endWith, NEVER, startWith, Subject, takeUntil } from 'rxjs';
import { recordingLogger, rootModule } from '../../support/app.js';
import { onCleanup } from '../../support/cleanup.js';
import { RedisServer } from '../../support/redis-server.js';
import { gate, until } from '../../support/time.js';
import { ask, BUSY, listen, LockingGuard, LOST, partsOf, UNAVAILABLE, Work } from './support.js';

/** Stands in for the timer of a timeout interceptor. */
const giveUp = new Subject<void>();

@Controller()
class Routes {
  constructor(
    private readonly work: Work,
    private readonly locks: LockService,
  ) {}

  @Post('route')
  @WithLock('secret:{0.id}')
  async route(@Body() { id }: { id: string }) {
    return this.work.run(id);
  }

  @Post('service')
  service(@Body('id') id: string) {
    return this.work.runLocked(id);
  }

  @Post('guard')
  @UseGuards(LockingGuard)
  guard(@Body('id') id: string) {
    return this.work.run(id);
  }

  @WithLock('secret:{0}')
  @UseGuards({ canActivate: () => false })
  @Get('forbidden/:id')
  async forbidden(@Param('id') id: string) {
    return this.work.run(id);
  }

  @Get('number/:id')
  @WithLock('secret:{0}')
  async number(@Param('id', ParseIntPipe) _id: number) {
    return this.locks.current()!.keys;
  }

  /** Takes its lock once `step` is done. */
  @Post('late')
  async late(@Body('id') id: string) {
    await this.work.run('before');
    return this.cancellable(id).catch((error) => this.work.run(error.code));
  }

  @Post('cancellable')
  cancellable(@Body('id') id: string) {
    return this.locks.withLock(`secret:${id}`, () => this.work.run(id), { cancelOnHangUp: true });
  }

  @Post('saved')
  async saved(@Body('id') id: string) {
    await this.work.run('saved');
    return this.work.runLocked(id);
  }

  @Post('two-steps')
  async twoSteps(@Body('id') id: string) {
    await this.work.runLocked('first');
    return this.cancellable(id);
  }

  @Post('for-ever')
  forEver(@Body('id') id: string) {
    return this.locks.withLock(`secret:${id}`, () => this.work.run(id), { wait: Infinity });
  }

  @Post('own-for-ever')
  @WithLock('secret:{0}', { wait: Infinity })
  async ownForEver(@Body('id') id: string) {
    return this.work.run(id);
  }

  @Post('stubborn')
  @WithLock('secret:{0}', { cancelOnHangUp: false })
  async stubborn(@Body('id') id: string) {
    return this.work.run(id);
  }

  @Post('background')
  background(@Body('id') id: string) {
    void this.work.runLocked(id);
  }

  @Post('detached')
  detached(@Body('id') id: string) {
    return this.locks.detach(() => this.work.runLocked(id));
  }

  @Post('impatient')
  @UseInterceptors({ intercept: (_, next) => next.handle().pipe(takeUntil(giveUp), endWith('too slow')) })
  @WithLock('secret:{0}', { ttl: '1h' })
  async impatient(@Body('id') id: string) {
    return this.work.run(id);
  }

  @Sse('stream/:id')
  @WithLock('secret:{0}')
  async stream(@Param('id') id: string) {
    return NEVER.pipe(startWith({ data: id }));
  }
}

async function create(adapter: AbstractHttpAdapter, metadata: ModuleMetadata = { controllers: [Routes] }) {
  @Module({ imports: [DistributedTestingModule.forRoot({ lock: { wait: '50s' } })], providers: [Work], ...metadata })
  class AppModule {}
  const logger = recordingLogger();
  return { app: await NestFactory.create(AppModule, adapter, { logger, abortOnError: false }), logs: logger.lines };
}

describe.each([
  ['Express', () => new ExpressAdapter()],
  ['Fastify', () => new FastifyAdapter()],
])('on %s', (_, adapter) => {
  async function start() {
    const { app, logs } = await create(adapter());
    const url = await listen(app);
    const post = (path: string, signal?: AbortSignal) => ask(`${url}/${path}`, { body: { id: 'a' }, signal });
    const connections = () => new Promise((resolve) => app.getHttpServer().getConnections((_, n) => resolve(n)));

    /** Sends a request, and returns a function that hangs up and waits until the server has noticed. */
    function call(path: string) {
      const caller = new AbortController();
      const answer = post(path, caller.signal).catch((error) => error.name);
      return async () => {
        caller.abort();
        expect(await answer).toBe('AbortError');
        await until(async () => (await connections()) === 0);
      };
    }
    logs.length = 0;
    return { ...partsOf(app), app, url, logs, post, call };
  }

  test.each(['route', 'service', 'guard'])('a %s that is refused its lock answers 409 or 503', async (path) => {
    const { post, kit, work, logs } = await start();
    const free = kit.makeBusy('secret:a');
    expect(await post(path)).toEqual({ status: 409, body: BUSY });
    free();
    const restore = kit.makeUnavailable();
    expect(await post(path)).toEqual({ status: 503, body: UNAVAILABLE });
    restore();
    expect([work.begun, logs]).toEqual([
      [],
      [
        expect.stringContaining("timing out on the lock 'secret:a'"),
        expect.stringMatching(/BACKEND_UNAVAILABLE.*'secret:a'/),
      ],
    ]);
    expect(await post(path)).toEqual({ status: 201, body: 'a' });
  });

  test("a lost lock answers 503 without the handler's result, and the handler's own 404 stays a 404", async () => {
    const { post, kit, work } = await start();
    work.step = () => (kit.loseLock('secret:a'), 'private');
    expect(await post('route')).toEqual({ status: 503, body: LOST });
    work.step = () => Promise.reject(new NotFoundException('No such order'));
    expect(await post('route')).toMatchObject({ status: 404, body: { message: 'No such order' } });
  });

  test("a key that can't be made is a 500, whose cause goes to the log alone", async () => {
    const { url, work, logs } = await start();
    const { status, body } = await ask(`${url}/route`, { body: { id: { nested: 1 } } });
    expect([status, body, work.begun]).toEqual([500, { statusCode: 500, message: 'Internal server error' }, []]);
    expect(logs.join()).toContain("'secret:{0.id}'");
  });

  test('guards and pipes run before the lock, whatever the order of decorators', async () => {
    const { url, kit } = await start();
    kit.makeBusy('secret:a');
    expect((await ask(`${url}/forbidden/a`)).status).toBe(403);
    expect((await ask(`${url}/number/a`)).status).toBe(400);
    expect((await ask(`${url}/number/007`)).body).toEqual(['secret:7']);
  });

  test.each(['route', 'cancellable', 'own-for-ever'])(
    'a caller that hangs up while %s waits leaves the queue',
    async (path) => {
      const { call, post, locks, work, logs, untilQueue } = await start();
      const lock = await locks.acquire('secret:a');
      const hangUp = call(path);
      await untilQueue(1, 1);
      await hangUp();
      await untilQueue(1, 0);
      const patient = post(path);
      await untilQueue(1, 1);
      await lock.release();
      expect([(await patient).status, work.begun, logs]).toEqual([201, ['a'], []]);
    },
  );

  test.each(['service', 'saved', 'two-steps', 'for-ever', 'stubborn'])(
    'a hang-up does not cancel the wait of %s',
    async (path) => {
      const { call, locks, work, untilQueue } = await start();
      const lock = await locks.acquire('secret:a');
      const hangUp = call(path);
      await untilQueue(1, 1);
      await hangUp();
      await lock.release();
      await untilQueue(0, 0);
      expect(work.begun.at(-1)).toBe('a');
    },
  );

  test('a caller that hung up before the lock was asked for does not wait for it', async () => {
    const { call, locks, work } = await start();
    await locks.acquire('secret:a');
    const goOn = gate();
    work.step = () => goOn.opened;
    const hangUp = call('late');
    await until(() => work.begun.length > 0);
    await hangUp();
    goOn.open();
    expect(await until(() => work.begun[1], 10_000)).toBe('LOCK_TIMEOUT');
  });

  test('a handler that has begun keeps its lock when its caller hangs up, and its nested calls still wait', async () => {
    const { call, locks, work, untilQueue } = await start();
    const other = await locks.acquire('secret:b');
    const state = gate<unknown>();
    work.step = async () => {
      const lock = locks.current()!;
      await locks.withLock('secret:b', () => state.open([lock.held, lock.signal.aborted])).catch(state.open);
    };
    const hangUp = call('route');
    await untilQueue(1, 1, 'secret:b');
    await hangUp();
    expect(await locks.tryAcquire('secret:a')).toBeNull();
    await other.release();
    expect(await state.opened).toEqual([true, false]);
    await untilQueue(0, 0);
  });

  test('work that outlives its answer, or is detached, goes on waiting when the connection closes', async () => {
    const { call, post, locks, work, untilQueue } = await start();
    const lock = await locks.acquire('secret:a');
    await post('background');
    const hangUp = call('detached');
    await untilQueue(1, 2);
    await hangUp();
    await lock.release();
    await untilQueue(0, 0);
    expect(work.begun).toEqual(['a', 'a']);
  });

  test('an Observable that its route returns after Nest has stopped listening does not keep the lock', async () => {
    const { post, work, untilQueue } = await start();
    const mayEnd = gate();
    work.step = () => mayEnd.opened.then(() => NEVER);
    const cutOff = post('impatient');
    await untilQueue(1, 0);
    giveUp.next();
    expect((await cutOff).body).toBe('too slow');
    mayEnd.open();
    await untilQueue(0, 0);
  });

  test('nor does one whose caller has hung up meanwhile', async () => {
    const { call, work, untilQueue } = await start();
    const mayEnd = gate();
    work.step = () => mayEnd.opened.then(() => NEVER);
    const hangUp = call('impatient');
    await untilQueue(1, 0);
    await hangUp();
    mayEnd.open();
    await untilQueue(0, 0);
    expect(work.begun).toEqual(['a']);
  });

  test('an event stream holds its lock until its caller hangs up, and a loss ends it with a plain message', async () => {
    const { url, kit, untilQueue } = await start();
    const caller = new AbortController();
    ask(`${url}/stream/a`, { signal: caller.signal }).catch(() => {});
    await untilQueue(1, 0);
    const next = ask(`${url}/stream/a`);
    await untilQueue(1, 1);
    caller.abort();
    await untilQueue(1, 0);
    kit.loseLock('secret:a');
    const { body } = await next;
    expect(body).toMatch(new RegExp(`data: a\n[^]*event: error\n[^]*data: ${LOST.message}`));
    expect(body).not.toContain('secret');
  });
});

test('over HTTP/2, a caller that cancels its request leaves the queue, and others on its connection stay', async () => {
  const { app } = await create(new FastifyAdapter({ http2: true }));
  onCleanup(() => app.close());
  await app.listen(0, '127.0.0.1');
  const { locks, work, untilQueue } = partsOf(app);
  const session = connect(await app.getUrl());
  onCleanup(() => session.destroy());
  const post = () =>
    session.request({ ':method': 'POST', ':path': '/route', 'content-type': 'application/json' }).end('{"id":"a"}');
  const lock = await locks.acquire('secret:a');
  const [hasty, patient] = [post(), post()];
  await untilQueue(1, 2);
  hasty.close(8);
  await untilQueue(1, 1);
  const answer = once(patient, 'response');
  await lock.release();
  expect([(await answer)[0][':status'], work.begun]).toEqual([201, ['a']]);
});

test("Swagger's output is the same with and without the decorator, wherever it stands", async () => {
  class NewOrder {
    @ApiProperty() sku!: string;
  }
  async function documentWith(above: any = applyDecorators(), between: any = above, below: any = above) {
    @Controller('orders')
    class Orders {
      @above
      @Post(':shop')
      @ApiOperation({ summary: 'Places an order' })
      @between
      @HttpCode(202)
      @ApiResponse({ status: 202, type: NewOrder })
      @below
      async place(@Param('shop') _shop: string, @Body() _order: NewOrder, @Query('count') _count: number) {}
    }
    const { app } = await create(new ExpressAdapter(), { controllers: [Orders] });
    onCleanup(() => app.close());
    return SwaggerModule.createDocument(app, new DocumentBuilder().build());
  }
  const [lock, none] = [WithLock('shop:{0}'), applyDecorators()];
  const plain = await documentWith();
  expect(plain.paths['/orders/{shop}']!.post).toMatchObject({
    operationId: 'Orders_place',
    summary: 'Places an order',
    parameters: [{ name: 'shop' }, { name: 'count', schema: { type: 'number' } }],
    requestBody: { required: true },
    responses: { 202: {} },
  });
  expect(await documentWith(lock, none, none)).toEqual(plain);
  expect(await documentWith(none, lock, none)).toEqual(plain);
  expect(await documentWith(none, none, lock)).toEqual(plain);
});

test('when Redis dies, a terminus route and a locked route answer 503 with no address, login or key', async () => {
  @Controller()
  class Health {
    constructor(
      private readonly health: HealthCheckService,
      private readonly indicator: DistributedHealthIndicator,
    ) {}

    @Get('health')
    @HealthCheck()
    check() {
      return this.health.check([() => this.indicator.isHealthy('locks')]);
    }
  }
  const server = await RedisServer.start('--requirepass', 'hunter2');
  const strategy = redis({ url: `redis://:hunter2@127.0.0.1:${server.port}` });
  const module = rootModule(
    { strategy, lock: { wait: 0 }, snowflake: { workerId: 7, lease: '1 min' }, shutdownTimeout: 0 },
    { imports: [TerminusModule], controllers: [Health, Routes], providers: [Work] },
  );
  const url = await listen(await NestFactory.create(module, { logger: false, abortOnError: false }));
  const report = (status: string) => ({
    locks: { status, strategies: { default: status }, workerSlot: { status: 'up', datacenterId: 0, workerId: 7 } },
  });
  const healthy = () => until(() => ask(`${url}/health`).then(({ status, body }) => status === 200 && body));
  expect(await healthy()).toEqual({ status: 'ok', info: report('up'), error: {}, details: report('up') });

  await server.kill();
  expect(await ask(`${url}/health`)).toEqual({
    status: 503,
    body: { status: 'error', info: {}, error: report('down'), details: report('down') },
  });
  expect(await ask(`${url}/route`, { body: { id: 'a' } })).toEqual({ status: 503, body: UNAVAILABLE });
  await server.boot();
  await healthy();
});
