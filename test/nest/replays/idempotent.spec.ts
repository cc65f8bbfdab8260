import { AsyncLocalStorage } from 'node:async_hooks';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { connect } from 'node:http2';
import { Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { beforeAll, beforeEach, describe, expect, jest, test } from '@jest/globals';
import {
  Body,
  Catch,
  ClassSerializerInterceptor,
  Controller,
  Header,
  HttpException,
  Post,
  Put,
  Redirect,
  RequestTimeoutException,
  Res,
  Sse,
  StreamableFile,
  UseFilters,
  UseGuards,
  UseInterceptors,
  ValidationPipe,
  type ArgumentsHost,
  type NestInterceptor,
} from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { FileInterceptor } from '@nestjs/platform-express';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { Exclude } from 'class-transformer';
import { IsInt } from 'class-validator';
import { Idempotent, LockService, memory, type Lock, type Strategy } from 'nestjs-distributed';
import { defer, finalize, map, mergeMap, NEVER, race, retry, Subject, throwError } from 'rxjs';
import { recordingLogger, rootModule, startApp } from '../../support/app.js';
import { onCleanup } from '../../support/cleanup.js';
import { scratchFolder } from '../../support/program.js';
import { gate, until } from '../../support/time.js';
import { listen } from '../transports/support.js';
import { createApp, send, type Answer, type Platform, type Sent } from './support.js';

class Order {
  @IsInt() amount!: number;
}

class Payment {
  id = randomUUID();
  @Exclude() card = '4242';
}

class Declined extends Error {}

@Catch(Declined)
class DeclinedFilter {
  catch(_: Declined, host: ArgumentsHost) {
    host.switchToHttp().getResponse().status(402).header('decline-code', 'funds').send({ declined: randomUUID() });
  }
}

/** Each test says what the handlers do. */
let work: (response?: any) => unknown;
let runs = 0;
let inPipe: () => unknown;
let interceptorsEnded = 0;
const run = (response?: unknown) => (runs++, work(response));
const timeIsUp = new Subject<void>();
const tenant = new AsyncLocalStorage<string>();

const options = { keep: '30d', scope: (request: any) => request.headers.user };
const interceptor = (intercept: NestInterceptor['intercept']) => UseInterceptors({ intercept });

@Controller()
@UseFilters(DeclinedFilter)
class Routes {
  @Post('pay')
  @Idempotent(options)
  @Header('api-version', '7')
  @UseGuards({ canActivate: (context) => !context.switchToHttp().getRequest().headers.banned })
  @UseInterceptors(ClassSerializerInterceptor)
  pay(@Res({ passthrough: true }) response: unknown) {
    return run(response);
  }

  @Idempotent(options)
  @Put('pay')
  put() {
    return run();
  }

  @Post('validated')
  @Idempotent(options)
  validated(
    @Body(new ValidationPipe(), { transform: async (order) => (await inPipe(), order) })
    _order: Order,
  ) {
    return run();
  }

  @Post('manual')
  @Idempotent(options)
  manual(@Res() response: unknown) {
    return run(response);
  }

  @Post('redirect')
  @Redirect('/default', 303)
  @Idempotent(options)
  redirect() {
    return run();
  }

  @Post('text')
  @Header('content-type', 'text/plain')
  @Idempotent(options)
  text() {
    return run();
  }

  @Post('lenient')
  @Idempotent({ keep: '1h', scope: false, optional: true, wait: 0 })
  lenient() {
    return run();
  }

  @Post('wrapped')
  @Idempotent(options)
  @interceptor((_, next) =>
    tenant
      .run('acme', () => next.handle())
      .pipe(
        retry(1),
        map((payment) => ({ data: { id: payment.id } })),
        finalize(() => interceptorsEnded++),
      ),
  )
  wrapped() {
    return run();
  }

  @Post('limited')
  @Idempotent(options)
  @interceptor((_, next) =>
    race(next.handle(), timeIsUp.pipe(mergeMap(() => throwError(() => new RequestTimeoutException())))),
  )
  limited() {
    return run();
  }
}

/** `memory()`, with a step of the test's own before each result is stored. */
let beforeStore: () => unknown;
function watchedMemory(): Strategy {
  const strategy = memory();
  return {
    ...strategy,
    async connect(context) {
      const backend = await strategy.connect(context);
      const store = backend.results!.store.bind(backend.results);
      backend.results!.store = async (...args) => (await beforeStore(), store(...args));
      return backend;
    },
  };
}

let key: string;
beforeEach(() => {
  [key, runs, interceptorsEnded] = [randomUUID(), 0, 0];
  work = () => new Payment();
  beforeStore = inPipe = () => {};
});

const code = ({ status, text }: Answer) => [status, JSON.parse(text).code];

describe.each<Platform>(['Express', 'Fastify'])('on %s', (platform) => {
  let url: string;
  let locks: LockService;
  let open = 0;
  const logger = recordingLogger();
  beforeAll(async () => {
    const module = rootModule({ strategy: watchedMemory(), shutdownTimeout: 0 }, { controllers: [Routes] });
    const app = await createApp(platform, module, { logger });
    app.use((_: unknown, response: any, next: () => void) => (response.setHeader('request-id', randomUUID()), next()));
    app.getHttpServer().on('connection', (socket: any) => (open++, socket.on('close', () => open--)));
    url = await listen(app);
    locks = app.get(LockService);
  });
  beforeEach(() => void (logger.lines.length = 0));

  const post = (path: string, sent?: Sent) => send(`${url}/${path}`, { key, ...sent });

  const revoked = (lock: Lock) =>
    Promise.all([once(lock.signal, 'abort'), void locks.detach(() => locks.revoke(lock.keys[0]!))]);

  /** Sends a request twice, and returns the first answer. */
  async function expectReplay(path: string, sent?: Sent) {
    const [first, again] = [await post(path, sent), await post(path, sent)];
    const comparable = ({ status, text, headers }: Answer) => {
      const own = /^(date|request-id|set-cookie|idempotent-replayed|content-length|transfer-encoding)$/;
      return {
        status,
        text,
        headers: Object.entries(headers)
          .filter(([name]) => !own.test(name))
          .toSorted(),
      };
    };
    expect(comparable(again)).toEqual(comparable(first));
    expect([first.replayed, again.replayed, again.headers['set-cookie'], runs]).toEqual([false, true, undefined, 1]);
    expect(again.headers['request-id']).not.toBe(first.headers['request-id']);
    expect(logger.lines).toEqual([]);
    return first;
  }

  /** Hangs up once the handler has begun, and lets it go on once the server has noticed. */
  async function hangUp(path: string, rest: typeof work, sent?: Sent) {
    const [gone, controller] = [gate(), new AbortController()];
    work = async (response) => (controller.abort(), await gone.opened, rest(response));
    await expect(post(path, { ...sent, signal: controller.signal })).rejects.toThrow('aborted');
    await until(() => open === 0);
    gone.open();
  }

  test("a retry gets the status, the handler's headers and the serialized entity, but no cookie", async () => {
    work = (response) => (response.status(202).header('location', '/p/1').header('set-cookie', 'a=1'), new Payment());
    const { status, headers, text } = await expectReplay('pay');
    expect([status, Object.keys(JSON.parse(text))]).toEqual([202, ['id']]);
    expect(headers).toMatchObject({ location: '/p/1', 'api-version': '7', 'set-cookie': ['a=1'] });
  });

  const raw = (response: any) => response.raw ?? response;
  test.each<[string, string, typeof work, number, string]>([
    ['a 4xx', 'pay', () => Promise.reject(new HttpException('No funds', 402)), 402, 'No funds'],
    ["a filter's answer", 'pay', () => Promise.reject(new Declined()), 402, 'declined'],
    ['no content', 'pay', (response) => void response.status(204), 204, ''],
    ['an Observable', 'pay', () => defer(async () => new Payment()), 201, 'id'],
    ['a file', 'pay', () => new StreamableFile(Readable.from([Buffer.of(0, 255), Buffer.of(128)])), 201, '\0\xff\x80'],
    ['text that could be JSON', 'text', () => '4711', 201, '4711'],
    ['a redirect', 'redirect', () => ({ url: `/${randomUUID()}` }), 303, ''],
    ['a redirect by @Res()', 'manual', (response) => response.status(302).redirect(`/${randomUUID()}`), 302, ''],
    ['@Res()', 'manual', (response) => response.status(202).send(new Payment()), 202, 'id'],
    ['@Res() after the return', 'manual', (response) => void setTimeout(() => response.send('late'), 20), 201, 'late'],
    ['a handler that awaits its own stream', 'manual', (response) => pipeline(['a', 'b'], raw(response)), 201, 'ab'],
    [
      "Node's own methods",
      'manual',
      async (response) => {
        raw(response).writeHead(200, ['link', '</a>', 'link', '</b>']).flushHeaders();
        await new Promise((resolve) => raw(response).write('6869', 'hex', resolve));
        await new Promise((resolve) => raw(response).end(resolve));
      },
      200,
      'hi',
    ],
  ])('%s is replayed', async (_, path, handler, status, text) => {
    work = handler;
    expect(await expectReplay(path)).toMatchObject({ status, text: expect.stringContaining(text) });
  });

  test('interceptors keep their async context, may retry the handler, and come to their end on a replay', async () => {
    work = () => ((work = () => ({ id: tenant.getStore() })), runs--, Promise.reject(new Error('deadlock')));
    expect((await expectReplay('wrapped')).text).toBe('{"data":{"id":"acme"}}');
    expect(interceptorsEnded).toBe(2);
  });

  test('a retry may accept another encoding', async () => {
    work = () => ({ filler: randomUUID().repeat(100) });
    const accepting = (encoding: string) => post('pay', { headers: { 'accept-encoding': encoding } });
    const first = await accepting('gzip');
    expect(first.headers['content-encoding']).toBe('gzip');
    const retries = [await accepting('gzip'), await post('pay'), await accepting('gzip;q=0'), await accepting('br')];
    expect(retries.map(({ text, replayed }) => replayed && text)).toEqual(Array(4).fill(first.text));
    const encodings = retries.map(({ headers }) => headers['content-encoding']);
    expect(encodings).toEqual(['gzip', undefined, undefined, platform === 'Express' ? 'br' : undefined]);
  });

  test.each([undefined, '', '""', '" "', '"open', 'k'.repeat(256), ['a', 'b']].map((key) => ({ key })))(
    'the key $key is a 400',
    async (sent) => {
      expect([...code(await post('pay', sent)), runs]).toEqual([400, 'IDEMPOTENCY_KEY_INVALID', 0]);
    },
  );

  test('a key is the same with quotes, and belongs to its scope; guards come first', async () => {
    const longest = `a"${key}`.padEnd(255, 'k');
    const { text } = await post('pay', { key: longest });
    expect(await post('pay', { key: JSON.stringify(longest) })).toMatchObject({ text, replayed: true });
    expect((await post('pay', { key: longest, headers: { user: 'bob' } })).text).not.toBe(text);
    expect((await post('pay', { key: longest, headers: { banned: 'yes' } })).status).toBe(403);
    expect((await post('pay', { headers: { user: '' } })).status).toBe(500);
    expect([runs, logger.lines.join()]).toEqual([2, expect.stringContaining('The scope in @Idempotent on Routes.pay')]);
  });

  test('optional lets a request without a key run, and with scope: false callers share their keys', async () => {
    for (let round = 0; round < 2; round++) expect((await post('lenient', { key: undefined })).replayed).toBe(false);
    expect((await post('lenient', { key: '' })).status).toBe(400);
    const { text } = await post('lenient');
    expect([(await post('lenient', { headers: { user: 'bob' } })).text, runs]).toEqual([text, 3]);
  });

  test('the same key with another method, URL or body is a 422', async () => {
    const body = { a: [1, '2'], b: null };
    await post('pay', { body });
    const others = [
      { a: [1, 2], b: null },
      { a: ['2', 1], b: null },
      { a: [1, '2'] },
      `${'['.repeat(20_000)}${']'.repeat(20_000)}`,
    ];
    for (const answer of await Promise.all([
      post('pay', { body, method: 'PUT' }),
      post('pay?dry=1', { body }),
      post('manual', { body }),
      ...others.map((body) => post('pay', { body })),
    ]))
      expect(code(answer)).toEqual([422, 'KEY_REUSED']);
    expect([(await post('pay', { body: '{ "b": null, "a": [1, "2"] }' })).replayed, runs]).toEqual([true, 1]);
  });

  test('copies that arrive meanwhile wait for the answer, and after wait they get a 409', async () => {
    const done = gate();
    work = () => done.opened.then(() => new Payment());
    const copies = Array.from({ length: 5 }, () => post('pay'));
    const impatient = post('lenient');
    await until(() => runs === 2);
    expect(code(await post('lenient'))).toEqual([409, 'LOCK_TIMEOUT']);
    done.open();
    const answers = await Promise.all(copies);
    expect(new Set(answers.map(({ text }) => text)).size).toBe(1);
    expect([answers.filter(({ replayed }) => replayed).length, (await impatient).status, runs]).toEqual([4, 201, 2]);
  });

  test("a 5xx is not stored, and neither is a pipe's answer; a retry doesn't pass the pipes", async () => {
    expect((await post('validated', { body: { amount: 'x' } })).status).toBe(400);
    const body = { amount: 5 };
    work = () => Promise.reject(new Error('down'));
    expect((await post('validated', { body })).status).toBe(500);
    work = () => new Payment();
    const { text } = await post('validated', { body });
    inPipe = () => Promise.reject(new Declined());
    expect(await post('validated', { body })).toMatchObject({ status: 201, text, replayed: true });
    work = (response) => response.status(502).send();
    for (let round = 0; round < 2; round++) expect((await post('manual', { key: `${key}2` })).status).toBe(502);
    expect(runs).toBe(4);
  });

  test('a handler does not begin if the lock was lost during the pipes', async () => {
    inPipe = () => revoked(locks.current()!);
    expect([...code(await post('validated', { body: { amount: 5 } })), runs]).toEqual([503, 'LOCK_LOST', 0]);
  });

  test('the 409 for a busy lock inside the handler is not stored', async () => {
    const lock = await locks.acquire('account');
    work = () => locks.withLock('account', () => new Payment(), { wait: 0 });
    expect(code(await post('pay'))).toEqual([409, 'LOCK_TIMEOUT']);
    await lock.release();
    runs = logger.lines.length = 0;
    expect((await expectReplay('pay')).status).toBe(201);
  });

  test('the first caller gets nothing before its answer is stored', async () => {
    let response: any;
    let sentEarly: number | undefined;
    work = (given) => ((response = raw(given)), response.flushHeaders(), response.write('a'), void response.end('b'));
    beforeStore = async () =>
      (sentEarly = await new Promise((resolve) => setImmediate(() => resolve(response.socket.bytesWritten))));
    expect([(await post('manual')).text, sentEarly]).toEqual(['ab', 0]);
  });

  test('an answer that could not be stored still reaches its caller, and that is logged', async () => {
    work = async () => (await revoked(locks.current()!), new Payment());
    expect((await post('pay')).status).toBe(201);
    expect(logger.lines.join()).toContain('did not store its answer');
  });

  const chunk = Buffer.alloc(100_000, 'x');
  test.each<[string, typeof work, string]>([
    ['in one piece', () => 'x'.repeat(3_000_000), 'identity'],
    ['as a stream', () => new StreamableFile(Readable.from(Array(30).fill(chunk))), 'identity'],
    [
      'as a compressed stream',
      () => new StreamableFile(Readable.from(Array(30).fill(chunk)), { type: 'text/plain' }),
      'gzip',
    ],
  ])('an answer that is too large reaches its first caller %s, and never runs again', async (_, handler, encoding) => {
    work = handler;
    expect((await post('pay', { headers: { 'accept-encoding': encoding } })).text).toHaveLength(3_000_000);
    const again = await post('pay');
    // Fastify has compressed it to a size that fits.
    if (platform === 'Fastify' && encoding === 'gzip') expect(again.text).toHaveLength(3_000_000);
    else expect(code(again)).toEqual([410, 'RESULT_NOT_STORED']);
    expect(runs).toBe(1);
  });

  test.each<[string, string, typeof work, number]>([
    ['a result', 'pay', () => ({ id: 'x'.repeat(5000) }), 201],
    ['an Observable', 'pay', () => defer(async () => new Payment()), 201],
    ['a 4xx', 'pay', () => Promise.reject(new HttpException({ id: 1 }, 402)), 402],
    ['@Res()', 'manual', (response) => response.send(new Payment()), 201],
  ])('a caller who hangs up gets %s on its retry', async (_, path, rest, status) => {
    const sent = { headers: { 'accept-encoding': 'gzip' } };
    await hangUp(path, rest, sent);
    expect(await post(path, sent)).toMatchObject({ status, replayed: true, text: expect.stringContaining('"id"') });
    expect(runs).toBe(1);
  });

  test('a stream that was dropped, since its caller hung up, frees the key and never runs again', async () => {
    const { setTimeout: real } = globalThis;
    const shorten = (ring: () => void, ms: number, ...args: []) => real(ring, ms === 5000 ? 50 : ms, ...args);
    const timers = jest.spyOn(globalThis, 'setTimeout').mockImplementation(shorten as never);
    onCleanup(() => timers.mockRestore());
    await hangUp('pay', () => new StreamableFile(new Readable({ read() {} })));
    expect([...code(await post('pay')), runs]).toEqual([410, 'RESULT_NOT_STORED', 1]);
  });

  test('a body that is shorter than its length says is not replayed as if it were whole', async () => {
    work = (response) => void raw(response).writeHead(200, { 'content-length': 9 }).end('half');
    await expect(post('manual')).rejects.toThrow('aborted');
    expect([...code(await post('manual')), runs]).toEqual([410, 'RESULT_NOT_STORED', 1]);
  });

  test.each([
    ['succeeds', () => new Payment(), 410, 1],
    ['fails', () => Promise.reject(new Error('down')), 201, 2],
  ])("a timeout's 408 is not stored, and a retry waits for the handler, which %s", async (_, end, status, total) => {
    const done = gate();
    work = () => (timeIsUp.next(), done.opened.then(end));
    expect((await post('limited')).status).toBe(408);
    work = () => new Payment();
    expect(await locks.list({ prefix: 'idempotency:' })).toHaveLength(1);
    const again = post('limited');
    done.open();
    expect([(await again).status, runs]).toEqual([status, total]);
  });
});

test('over HTTP/2 too, the head waits until the answer is stored, and is replayed', async () => {
  const module = rootModule({ strategy: watchedMemory() }, { controllers: [Routes] });
  const app = await NestFactory.create(module, new FastifyAdapter({ http2: true }), { logger: false });
  onCleanup(() => app.close());
  const session = connect(await (await app.listen(0, '127.0.0.1'), app.getUrl()));
  onCleanup(() => session.destroy());
  let response: any;
  let sentEarly: boolean | undefined;
  work = (given) => ((response = given.raw), new Payment());
  beforeStore = () => (sentEarly = response.stream.headersSent);
  const post = async () => {
    const stream = session.request({ ':method': 'POST', ':path': '/pay', user: 'ada', 'idempotency-key': key }).end();
    const [headers] = await once(stream, 'response');
    return [headers[':status'], await text(stream), headers['idempotent-replayed']];
  };
  const [status, body] = await post();
  expect([await post(), sentEarly, status]).toEqual([[201, body, 'true'], false, 201]);
});

test.each(['memory', 'disk'])(
  'an upload to %s is compared by its content, in any order of decorators',
  async (where) => {
    @Controller()
    class Uploads {
      @Post()
      @UseInterceptors(FileInterceptor('file', where === 'disk' ? { dest: scratchFolder() } : {}))
      @Idempotent({ keep: '1h', scope: false })
      upload() {
        return run();
      }
    }
    const url = await listen(
      await createApp('Express', rootModule({ strategy: memory() }, { controllers: [Uploads] }), { logger: false }),
    );
    const upload = async (content: string) => {
      const body = `--b\r\ncontent-disposition: form-data; name="file"; filename="a"\r\n\r\n${content}\r\n--b--\r\n`;
      return (await send(url, { key, body, headers: { 'content-type': 'multipart/form-data; boundary=b' } })).status;
    };
    expect([await upload('one'), await upload('one'), await upload('two'), runs]).toEqual([201, 201, 422, 1]);
  },
);

test('called by hand, the method simply runs', () => {
  expect(new Routes().put()).toBeInstanceOf(Payment);
});

test.each<[string, object]>([
  ['scope: (request) => request.user.id', { keep: '1h' }],
  ['keep in @Idempotent on Bad.run', { scope: false }],
  ["Unknown option 'transaction'", { keep: '1h', scope: false, transaction: true }],
])('bad options are refused when the class loads: %s', (message, given) => {
  class Bad {
    run() {}
  }
  const descriptor = Object.getOwnPropertyDescriptor(Bad.prototype, 'run')!;
  expect(() => Idempotent(given as never)(Bad.prototype, 'run', descriptor)).toThrow(message);
});

test('a method that is no route, or whose answer never ends, is refused at start-up', async () => {
  class Service {
    @Idempotent(options)
    pay() {}
  }
  @Controller()
  class Events {
    @Sse()
    @Idempotent(options)
    events() {
      return NEVER;
    }
  }
  await expect(startApp({ strategy: memory() }, { providers: [Service] })).rejects.toThrow(
    'Service.pay needs an HTTP route',
  );
  await expect(startApp({ strategy: memory() }, { controllers: [Events] })).rejects.toThrow(
    'Events.events needs an HTTP route',
  );
});

test('a decorator that would silently switch it off is refused at start-up', async () => {
  const Replace: MethodDecorator = (_, __, descriptor: PropertyDescriptor) => void (descriptor.value = () => {});
  @Controller()
  class Replaced {
    @Post()
    @Replace
    @Idempotent(options)
    pay() {}
  }
  await expect(startApp({ strategy: memory() }, { controllers: [Replaced] })).rejects.toThrow('Put @Idempotent above');
});
