import { beforeAll, describe, expect, test } from '@jest/globals';
import { Controller, Module, UseGuards } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import {
  ClientProxyFactory,
  ClientsModule,
  EventPattern,
  KafkaContext,
  MessagePattern,
  MqttContext,
  Payload,
  RpcException,
  Server,
  Transport,
  type ClientProxy,
} from '@nestjs/microservices';
import { WithLock } from 'nestjs-distributed';
import { DistributedTestingModule } from 'nestjs-distributed/testing';
import { from, lastValueFrom, mergeAll, mergeMap, Subject, type Observable } from 'rxjs';
import { recordingLogger, startApp } from '../../support/app.js';
import { onCleanup } from '../../support/cleanup.js';
import { freePort } from '../../support/ports.js';
import { RedisServer } from '../../support/redis-server.js';
import { gate, until } from '../../support/time.js';
import { BUSY, LockingGuard, LOST, PARTLY_DONE, partsOf, UNAVAILABLE, Work } from './support.js';

type Message = { id: string };

/** New classes for each application, since one that has started leaves metadata on its controllers. */
function appModule() {
  @Controller()
  class Locked {
    constructor(private readonly work: Work) {}

    @MessagePattern('handler')
    @WithLock('secret:{0.id}')
    async handler(@Payload() { id }: Message) {
      return this.work.run(id);
    }

    @WithLock('secret:{0.id}')
    @EventPattern('event')
    async event(@Payload() { id }: Message) {
      await this.work.run(id);
    }

    @EventPattern('hasty')
    @WithLock('secret:{0.id}', { wait: '1s' })
    async hasty(@Payload() { id }: Message) {
      await this.work.run(id);
    }

    @MessagePattern('stream')
    @WithLock('secret:{0.id}')
    async stream(@Payload() { id }: Message) {
      return (await this.work.run(id)) as Observable<number>;
    }
  }

  @Controller()
  class Plain {
    constructor(private readonly work: Work) {}

    @MessagePattern('service')
    service(@Payload() { id }: Message) {
      return this.work.runLocked(id);
    }

    @EventPattern('guarded event')
    @UseGuards(LockingGuard)
    event(@Payload() { id }: Message) {
      return this.work.runLocked(id);
    }

    @MessagePattern('guard')
    @UseGuards(LockingGuard)
    guard() {
      return 'passed';
    }
  }

  const imports = [DistributedTestingModule.forRoot({ lock: { wait: '50s' }, shutdownTimeout: '50s' })];
  @Module({ imports, controllers: [Locked, Plain], providers: [Work] })
  class AppModule {}
  return AppModule;
}

let broker: RedisServer;
beforeAll(async () => void (broker = await RedisServer.start()));

describe.each(
  ['TCP', 'REDIS'].flatMap((name) => ['standalone', 'hybrid', 'inheriting hybrid'].map((kind) => [name, kind])),
)('over %s, %s', (name, kind) => {
  async function start() {
    const port = name === 'TCP' ? await freePort() : broker.port;
    const options: any = { transport: Transport[name], options: { host: '127.0.0.1', port, gracefulShutdown: true } };
    const logger = recordingLogger();
    let app;
    if (kind === 'standalone') {
      app = await NestFactory.createMicroservice(appModule(), { ...options, logger });
      await app.listen();
    } else {
      app = await NestFactory.create(appModule(), { logger });
      app.connectMicroservice(options, { inheritAppConfig: kind !== 'hybrid' });
      await (await app.startAllMicroservices()).init();
    }
    onCleanup(() => app.close());
    const client = ClientProxyFactory.create(options);
    onCleanup(() => client.close());
    const send = (pattern: string, message: object = { id: 'a' }) =>
      lastValueFrom(client.send(pattern, message)).catch((error) => ({ error }));
    logger.lines.length = 0;
    return { ...partsOf(app), app, client, send, logs: logger.lines };
  }

  test('messages and events for one key take turns, beside those for another', async () => {
    const { client, send, work, untilQueue } = await start();
    const mayEnd = gate();
    work.step = (id) => (id === 'a' ? mayEnd.opened.then(() => id) : id);
    client.emit('event', { id: 'a' });
    const replies = Promise.all([send('handler'), send('service')]);
    client.emit('event', { id: 'a' });
    await untilQueue(1, 3);
    expect([await send('handler', { id: 'b' }), work.begun]).toEqual(['b', ['a', 'b']]);
    mayEnd.open();
    expect(await replies).toEqual(['a', 'a']);
    await untilQueue(0, 0);
    expect(work.begun).toEqual(['a', 'b', 'a', 'a', 'a']);
  });

  test('a caller gets the code and a plain message, wherever the lock is taken', async () => {
    const { send, kit, work } = await start();
    for (const pattern of ['handler', 'service', 'guard']) {
      const free = kit.makeBusy('secret:a');
      expect(await send(pattern)).toEqual({ error: BUSY });
      free();
      const restore = kit.makeUnavailable();
      expect(await send(pattern)).toEqual({ error: UNAVAILABLE });
      restore();
    }
    expect(work.begun).toEqual([]);
  });

  test('a caller whose nested lock is refused is told that the work may be partly done', async () => {
    const { send, kit, work } = await start();
    kit.makeBusy('secret:b');
    work.step = () => work.runLocked('b');
    expect(await send('handler')).toEqual({ error: PARTLY_DONE });
  });

  test("a loss, a bad key and the handler's own error each reach the caller as what they are", async () => {
    const { send, kit, work, logs } = await start();
    work.step = () => (kit.loseLock('secret:a'), 'private');
    expect(await send('handler')).toEqual({ error: LOST });
    work.step = () => Promise.reject(new RpcException({ code: 'SOLD_OUT' }));
    expect(await send('handler')).toEqual({ error: { code: 'SOLD_OUT' } });
    expect(await send('handler', {})).toEqual({ error: { status: 'error', message: 'Internal server error' } });
    expect(logs.join()).toContain("'secret:{0.id}'");
  });

  test('an event whose own wait runs out is logged with its key, once', async () => {
    const { client, send, kit, work, logs } = await start();
    kit.makeBusy('secret:a');
    client.emit('hasty', { id: 'a' });
    await until(() => logs.join().includes('failed on an event'));
    await send('handler');
    expect(logs.filter((line) => line.includes('was still taken'))).toEqual([
      expect.stringContaining("Locked.hasty failed on an event. The lock 'secret:a' was still taken"),
    ]);
    expect(work.begun).toEqual([]);
  });

  test('an event waits as long as it takes, in its handler, its guard and the services that it calls', async () => {
    const { client, send, kit, work } = await start();
    const frees = [kit.makeBusy('secret:a'), kit.makeBusy('secret:b')];
    client.emit('event', { id: 'a' });
    client.emit('guarded event', { id: 'b' });
    expect(await send('handler')).toEqual({ error: BUSY });
    frees[0]!();
    await until(() => work.begun.length === 1, 5000);
    expect(await send('handler', { id: 'b' })).toEqual({ error: BUSY });
    frees[1]!();
    await until(() => work.begun.length === 2, 5000);
    expect(work.begun).toEqual(['a', 'b']);
  });

  test('a stream of replies holds its lock to its end, and a loss fails it', async () => {
    const { client, kit, locks, work, untilQueue } = await start();
    for (const [end, last] of [
      [(source: Subject<number>) => source.complete(), 'complete'],
      [() => kit.loseLock('secret:a'), LOST],
    ] as const) {
      const [source, seen] = [new Subject<number>(), [] as unknown[]];
      const see = (what: unknown = 'complete') => void seen.push(what);
      work.step = () => source;
      client.send('stream', { id: 'a' }).subscribe({ next: see, error: see, complete: see });
      await until(() => source.observed);
      source.next(1);
      await until(() => seen.length === 1);
      expect(await locks.tryAcquire('secret:a')).toBeNull();
      end(source);
      await until(() => seen.length === 2);
      expect(seen).toEqual([1, last]);
      await untilQueue(0, 0);
    }
  });

  test('with gracefulShutdown, closing answers the message that runs and the one that waits', async () => {
    const { app, send, work, untilQueue } = await start();
    const mayEnd = gate();
    work.step = (id) => mayEnd.opened.then(() => id);
    const replies = Promise.all([send('handler'), send('handler')]);
    await untilQueue(1, 1);
    const closed = app.close();
    setTimeout(mayEnd.open, 50);
    expect(await replies).toEqual(['a', 'a']);
    await closed;
  });
});

test("an event with Kafka's context keeps its finite wait, since Kafka delivers it again", async () => {
  /** Hands events to their handlers with the context of any transport, with no broker. */
  class Direct extends Server {
    listen = (ready: () => void) => ready();
    close() {}
    on() {}
    unwrap = <T>() => undefined as T;
    deliver = (context: object) =>
      lastValueFrom(from(this.getHandlerByPattern('event')!({ id: 'a' }, context)).pipe(mergeAll()), {
        defaultValue: undefined,
      });
  }
  const strategy = new Direct();
  const app = await NestFactory.createMicroservice(appModule(), { strategy, logger: false });
  onCleanup(() => app.close());
  await app.listen();
  const { kit, work } = partsOf(app);
  const free = kit.makeBusy('secret:a');
  const patient = strategy.deliver(new MqttContext(['event', {}]));
  await expect(strategy.deliver(new KafkaContext([] as any))).rejects.toEqual(BUSY);
  free();
  await patient;
  expect(work.begun).toEqual(['a']);
});

test.each(['TCP', 'REDIS'])("over %s, a reply is inside its subscriber's locks, and nobody else's", async (name) => {
  const port = name === 'TCP' ? await freePort() : broker.port;
  const options: any = { transport: Transport[name], options: { host: '127.0.0.1', port } };
  const server = await NestFactory.createMicroservice(appModule(), { ...options, logger: false });
  onCleanup(() => server.close());
  await server.listen();
  const { app, locks } = await startApp({}, { imports: [ClientsModule.register([{ name: 'client', ...options }])] });
  const client = app.get<ClientProxy>('client');
  const lockOnReply = (key: string) =>
    lastValueFrom(
      client
        .send('service', { id: 'a' })
        .pipe(mergeMap(() => locks.withLock(key, () => 'entered', { wait: 0 }).catch((error) => error.code))),
    );

  // This handler opens the connection, whose callbacks have its async context from then on.
  const [replied, mayEnd] = [gate<string>(), gate()];
  const first = locks.withLock('first', () =>
    lockOnReply('first')
      .then(replied.open)
      .then(() => mayEnd.opened),
  );
  expect(await replied.opened).toBe('entered');
  expect([await lockOnReply('first'), await locks.withLock('second', () => lockOnReply('second'))]).toEqual([
    'LOCK_TIMEOUT',
    'entered',
  ]);
  mayEnd.open();
  await first;
});
