import { AsyncLocalStorage } from 'node:async_hooks';
import { describe, expect, jest, test } from '@jest/globals';
import { Injectable, Module, Scope, type Provider } from '@nestjs/common';
import { LazyModuleLoader } from '@nestjs/core';
import {
  CommandBus,
  CommandHandler,
  CqrsModule,
  EventBus,
  EventsHandler,
  ofType,
  QueryBus,
  QueryHandler,
  Saga,
} from '@nestjs/cqrs';
import { EventEmitter2, EventEmitterModule, OnEvent } from '@nestjs/event-emitter';
import { memory, Once, WithLock, type LockService } from 'nestjs-distributed';
import { map, type Observable } from 'rxjs';
import { startApp } from '../../support/app.js';
import { sleep, until } from '../../support/time.js';

/** It loses an update whenever two of its calls run side by side. */
@Injectable()
class Orders {
  total = 0;
  /** Each call is named as it ends. */
  readonly ended: string[] = [];

  @WithLock('order')
  async add(name: string, meanwhile?: () => unknown) {
    const { total } = this;
    await meanwhile?.();
    await sleep(5);
    this.total = total + 1;
    this.ended.push(name);
  }
}

@Injectable()
class Listeners {
  constructor(private readonly orders: Orders) {}

  @OnEvent('plain')
  @OnEvent('async', { async: true })
  @OnEvent('nextTick', { nextTick: true })
  @OnEvent('prepended', { async: true, prependListener: true })
  @OnEvent('promisified', { async: true, promisify: true })
  async callService() {
    await this.orders.add('listener');
  }

  @OnEvent('decorated')
  @WithLock('order')
  async decorated() {
    await this.orders.add('listener');
  }

  @OnEvent('hasty')
  @WithLock('order', { wait: 20 })
  async hasty() {}
}

@Injectable({ scope: Scope.REQUEST })
class ScopedListener {
  constructor(private readonly orders: Orders) {}

  @OnEvent('scoped', { async: true })
  async listen() {
    await this.orders.add('listener');
  }
}

class Placed {}
class Shipped {}
class Add {}
class Count {}

@EventsHandler(Placed)
@CommandHandler(Add)
@QueryHandler(Count)
class Handler {
  constructor(private readonly orders: Orders) {}

  handle = () => this.execute();

  async execute() {
    await this.orders.add('listener');
  }

  @Saga()
  afterShipping = (events: Observable<object>) =>
    events.pipe(
      ofType(Shipped),
      map(() => new Add()),
    );
}

async function start(providers: Provider[] = []) {
  const started = await startApp(
    { strategy: memory(), lock: { wait: 50 } },
    {
      imports: [EventEmitterModule.forRoot(), CqrsModule.forRoot()],
      providers: [Orders, Listeners, ScopedListener, Handler, ...providers],
    },
  );
  const { app } = started;
  const buses = { events: app.get(EventBus), commands: app.get(CommandBus), queries: app.get(QueryBus) };
  return { ...started, ...buses, orders: app.get(Orders), emitter: app.get(EventEmitter2) };
}

type Send = (parts: Awaited<ReturnType<typeof start>>) => unknown;
const each = (names: string[], way: string, send: (name: string) => Send) =>
  names.map((name): [string, Send] => [`${way} of '${name}'`, send(name)]);

const AWAITABLE = ['plain', 'decorated', 'promisified', 'scoped'];
const NEVER_AWAITED = ['async', 'nextTick', 'prepended'];
const ALL = [...AWAITABLE, ...NEVER_AWAITED];

const OWN_TASKS: [string, Send][] = [
  ...each(ALL, 'emit', (name) => (app) => app.emitter.emit(name)),
  ...each(ALL, 'a bare emitAsync', (name) => (app) => void app.emitter.emitAsync(name)),
  ...each(NEVER_AWAITED, 'an awaited emitAsync', (name) => (app) => app.emitter.emitAsync(name)),
  ['an event handler', ({ events }) => events.publish(new Placed())],
  ['an event handler, by publishAll', ({ events }) => events.publishAll([new Placed()])],
  ['a saga', ({ events }) => events.publish(new Shipped())],
];

describe('from inside a lock', () => {
  test.each<[string, Send]>([
    ...OWN_TASKS,
    ['a bare command', ({ commands }) => void commands.execute(new Add()).catch(() => {})],
    ['a bare query', ({ queries }) => void queries.execute(new Count())],
  ])('%s queues behind its sender, and no update is lost', async (_, send) => {
    const app = await start();
    await app.orders.add('sender', () => send(app));
    await until(() => app.orders.ended.length === 2, 5000);
    expect([app.orders.ended, app.orders.total]).toEqual([['sender', 'listener'], 2]);
  });

  test.each<[string, Send]>([
    ...each(AWAITABLE, 'an awaited emitAsync', (name) => (app) => app.emitter.emitAsync(name)),
    ['an awaited command', ({ commands }) => commands.execute(new Add())],
    ['an awaited query', ({ queries }) => queries.execute(new Count())],
  ])('%s re-enters', async (_, send) => {
    const app = await start();
    await app.orders.add('sender', () => send(app));
    expect(app.orders.ended).toEqual(['listener', 'sender']);
  });
});

test("behind a holder, every event outlasts the module's wait, while a command and a listener's own wait do not", async () => {
  const app = await start();
  const lock = await app.locks.acquire('order');
  for (const [, send] of OWN_TASKS) send(app);
  app.emitter.emit('hasty');
  await until(async () => (await app.locks.inspect('order')).waiting >= OWN_TASKS.length, 5000);
  await expect(app.commands.execute(new Add())).rejects.toMatchObject({ code: 'LOCK_TIMEOUT' });
  await sleep(100);
  await lock.release();
  await until(() => app.orders.total === OWN_TASKS.length, 5000);
  expect(app.logs.filter((line) => line.includes('was still taken'))).toEqual([expect.stringContaining('after 20 ms')]);
});

test('a bare command is dropped with its transaction, and leaves no rejection unhandled', async () => {
  const { locks, commands, orders, logs } = await start();
  const failed = locks.transaction(
    (run) => run({}),
    async () => {
      void commands.execute(new Add());
      throw new Error('No money.');
    },
  );
  await expect(failed).rejects.toThrow('No money.');
  await until(() => logs.some((line) => line.includes('was rolled back')));
  await orders.add('later');
  expect(orders.ended).toEqual(['later']);
});

test('the emitter works as before: its results, its errors, and taking a listener off', async () => {
  const { emitter, commands } = await start();
  const listener = jest.fn(() => 1);
  emitter.on('x', listener).on('x', listener, { async: true });
  expect([emitter.emit('nobody'), (await emitter.emitAsync('x'))[0]]).toEqual([false, 1]);
  await until(() => listener.mock.calls.length === 2);
  expect(emitter.off('x', listener).off('x', listener).listenerCount('x')).toBe(0);
  expect(() => emitter.emit('error', new Error('unheard'))).toThrow('unheard');
  expect(() => commands.execute(new Placed())).toThrow('No handler found');
  expect(Object.keys(emitter)).not.toContain('emit');
});

test("a lazy module's emitter is covered too", async () => {
  @Module({ providers: [{ provide: 'emitter', useFactory: () => new EventEmitter2() }] })
  class Lazy {}
  const { app, orders } = await start();
  const emitter = (await app.get(LazyModuleLoader).load(() => Lazy)).get<EventEmitter2>('emitter');
  emitter.on('x', async () => await orders.add('listener'));
  await orders.add('sender', () => emitter.emit('x'));
  await until(() => orders.ended.length === 2, 5000);
  expect(orders.total).toBe(2);
});

describe("a decorator above a listener's lock", () => {
  /** A listener class with `@Transactional`, or with a decorator that only sets a context, above `locked`. */
  function listenerWith(locked: unknown, { scope = Scope.DEFAULT, transactional = true } = {}) {
    const open = new AsyncLocalStorage<string>();
    let locks: LockService;
    let seen: string[];
    const inTransaction = async (name: string, work: () => unknown): Promise<unknown> => {
      if (open.getStore()) return work();
      seen.push(`begin ${name}`);
      await locks.transaction((run) => open.run(name, () => run(name)), work);
      seen.push(`commit ${name}`);
    };
    const Above: MethodDecorator = (_target, _name, descriptor: PropertyDescriptor) => {
      const method = descriptor.value;
      descriptor.value = async function () {
        const work = () => method.call(this);
        await (transactional ? inTransaction('listener', work) : open.run('listener', work));
        seen.push('done');
      };
    };
    @Injectable({ scope })
    class Listener {
      @OnEvent('paid')
      @Above
      @(locked as MethodDecorator)
      async listen() {
        seen.push(`write in ${open.getStore()}`);
      }
    }
    const boot = (provider: Provider = Listener) =>
      startApp({ strategy: memory() }, { imports: [EventEmitterModule.forRoot()], providers: [provider] });
    /** Emits in a transaction of a new application, and gives the listener's steps. */
    async function steps(provider?: Provider) {
      const started = await boot(provider);
      [locks, seen] = [started.locks, []];
      await inTransaction('emitter', () => (started.app.get(EventEmitter2).emit('paid', {}), sleep(20)));
      await until(() => seen.includes('done'), 5000);
      return seen.filter((step) => !/emitter|done/.test(step));
    }
    return { Listener, boot, steps };
  }
  const OWN_TRANSACTION = ['begin listener', 'write in listener', 'commit listener'];

  test.each([
    ['@WithLock', WithLock('order'), Scope.DEFAULT],
    ['@WithLock', WithLock('order'), Scope.REQUEST],
    ['@Once', Once('order', { keep: '1h', transaction: false }), Scope.DEFAULT],
  ])("@Transactional above %s doesn't join the emitter's transaction (case %#)", async (_, locked, scope) => {
    expect(await listenerWith(locked, { scope }).steps()).toEqual(OWN_TRANSACTION);
  });

  test('the context that it sets reaches the method', async () => {
    expect(await listenerWith(WithLock('order'), { transactional: false }).steps()).toEqual(['write in listener']);
  });

  test('it is wrapped once for all applications and subclasses, and again after a spy has been restored', async () => {
    const { Listener, boot, steps } = listenerWith(WithLock('order'));
    const spy = jest.spyOn(Listener.prototype, 'listen');
    await boot();
    spy.mockRestore();
    expect(await steps()).toEqual(OWN_TRANSACTION);
    const { listen } = Listener.prototype;
    expect(await steps(class extends Listener {})).toEqual(OWN_TRANSACTION);
    expect(Listener.prototype.listen).toBe(listen);
  });
});

test('providers that throw when they are read, frozen ones and automatic mocks are left alone', async () => {
  // As a strict proxy of nestjs-cls does outside a request.
  const strict = new Proxy(
    {},
    {
      get(_, name) {
        if (name in {}) return Reflect.get({}, name);
        if (!/^(then|on[A-Z]|before)/.test(String(name))) throw new Error('Not resolved.');
      },
    },
  );
  const method = jest.fn();
  const target = {};
  const automatic = new Proxy(target, { get: (_, name) => (name === 'then' ? undefined : method) });
  const frozen = Object.freeze({ onModuleInit: jest.fn() });
  await startApp(
    {},
    {
      providers: [strict, automatic, frozen].map((useValue, at) => ({ provide: `${at}`, useValue })),
    },
  );
  expect(frozen.onModuleInit).toHaveBeenCalledTimes(1);
  expect(['emit', 'execute', 'onModuleInit'].filter((name) => Object.hasOwn(target, name))).toEqual([]);
});
