import { once } from 'node:events';
import { afterEach, describe, expect, jest, test } from '@jest/globals';
import { Controller, Inject, Injectable, Module, Scope, type ModuleMetadata } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Test } from '@nestjs/testing';
import { LockInterceptor, LockService, memory, WhileLeader, WithLock, type Lock } from 'nestjs-distributed';
import { DistributedTestingModule, DistributedTestKit } from 'nestjs-distributed/testing';
import { recordingLogger, startApp } from '../../support/app.js';
import { onCleanup } from '../../support/cleanup.js';
import { gate, sleep, until } from '../../support/time.js';

/** Leads until its signal aborts, and then until `mayEnd` resolves. */
@Injectable()
class Relay {
  readonly terms: Lock[] = [];
  mayEnd: Promise<void> | undefined;

  @WhileLeader('relay')
  async run(lock: Lock) {
    this.terms.push(lock);
    await once(lock.signal, 'abort');
    await this.mayEnd;
  }
}

/** A provider whose leader method is `work`. */
function leaderThat(work: (lock: Lock) => Promise<unknown>) {
  class Job {
    @WhileLeader('job')
    run(lock: Lock) {
      return work(lock);
    }
  }
  return Job;
}

describe('between two applications', () => {
  test('at shutdown the signal aborts at once, and the other takes over only when the method has settled', async () => {
    const strategy = memory();
    const first = await startApp({ strategy, shutdownTimeout: '30s' }, { providers: [Relay] });
    const [leader, mayEnd] = [first.app.get(Relay), gate()];
    leader.mayEnd = mayEnd.opened;
    const lock = await until(() => leader.terms[0]);
    const second = await startApp({ strategy }, { providers: [Relay] });
    await until(async () => (await second.locks.inspect('relay')).waiting === 1);

    const closed = first.app.close();
    await until(() => lock.signal.aborted);
    expect(lock.signal.reason).toMatchObject({ code: 'SHUTTING_DOWN' });
    await sleep(50);
    expect([lock.held, second.app.get(Relay).terms]).toEqual([true, []]);
    mayEnd.open();
    await closed;
    expect((await until(() => second.app.get(Relay).terms[0])).fencingToken).toBeGreaterThan(lock.fencingToken);
    expect(second.logs.join()).not.toMatch(/failed|lost/);
  });

  test('of three instances whose method starts a consumer and returns, one at a time runs it', async () => {
    const [strategy, steps] = [memory(), [] as string[]];
    const Job = leaderThat(async ({ signal }) => {
      steps.push('start');
      signal.addEventListener('abort', () => steps.push('stop'));
    });
    const start = () => startApp({ strategy, shutdownTimeout: '50s' }, { providers: [Job] });
    const apps = [await start(), await start(), await start()];
    for (const [closed, { app, locks }] of apps.entries()) {
      await until(async () => (await locks.inspect('job')).waiting === 2 - closed && steps.length > 2 * closed, 5000);
      await app.close();
    }
    expect(steps).toEqual(['start', 'stop', 'start', 'stop', 'start', 'stop']);
  });

  test('an instance that closes while it stands leaves the queue, and never leads', async () => {
    const strategy = memory();
    const first = await startApp({ strategy }, { providers: [Relay] });
    const second = await startApp({ strategy }, { providers: [Relay] });
    const standby = second.app.get(Relay);
    await until(async () => (await first.locks.inspect('relay')).waiting === 1);
    await second.app.close();
    expect([(await first.locks.inspect('relay')).waiting, standby.terms]).toEqual([0, []]);
    expect(second.logs.join()).not.toContain('failed');
  });
});

test("it starts after every module's start-up hooks, and is told to stop before any of their closing hooks", async () => {
  const steps: string[] = [];
  const hooks = (name: string) => ({
    provide: name,
    useValue: {
      onApplicationBootstrap: async () => steps.push(await sleep(5, `${name} up`)),
      onModuleDestroy: () => steps.push(`${name} down`),
    },
  });
  @Module({ providers: [hooks('global')] })
  class Shared {}
  const Job = leaderThat(async ({ signal }) => {
    steps.push('leading');
    signal.addEventListener('abort', () => steps.push('aborted'));
    await once(signal, 'abort');
  });
  const { app } = await startApp({}, { imports: [{ module: Shared, global: true }], providers: [Job, hooks('root')] });
  await until(() => steps.includes('leading'));
  await app.close();
  expect(steps).toEqual(['global up', 'root up', 'leading', 'aborted', 'root down', 'global down']);
});

describe('over time', () => {
  afterEach(() => void jest.useRealTimers());

  async function start(metadata: ModuleMetadata, options = {}, before = (_kit: DistributedTestKit) => {}) {
    jest.useFakeTimers({ doNotFake: ['nextTick', 'setImmediate'] });
    const logger = recordingLogger();
    const module = await Test.createTestingModule({ ...metadata, imports: [DistributedTestingModule.forRoot(options)] })
      .setLogger(logger)
      .compile();
    onCleanup(() => module.close());
    const kit = module.get(DistributedTestKit);
    before(kit);
    await module.init();
    await jest.advanceTimersByTimeAsync(0);
    return { module, kit, trouble: () => logger.lines.filter((line) => /failed|lost/.test(line)) };
  }

  test('after a loss it stands again once the method has settled, and the loss is logged once', async () => {
    const { module, kit, trouble } = await start({ providers: [Relay] });
    const [relay, mayEnd] = [module.get(Relay), gate()];
    relay.mayEnd = mayEnd.opened;
    kit.loseLock('relay');
    expect(relay.terms[0]!.signal.reason).toMatchObject({ code: 'LOCK_LOST' });
    await jest.advanceTimersByTimeAsync(60_000);
    expect(relay.terms).toHaveLength(1);
    mayEnd.open();
    await jest.advanceTimersByTimeAsync(250);
    expect(relay.terms.map(({ held }) => held)).toEqual([false, true]);
    expect(trouble()).toEqual([expect.stringContaining("The lock 'relay' was lost")]);
  });

  test('after each error it is logged and pauses twice as long, up to 30 s, until a term has lasted', async () => {
    const starts: number[] = [];
    const Job = leaderThat(async () => {
      if (starts.push(performance.now()) === 10) await new Promise((resolve) => setTimeout(resolve, 40_000));
      throw new Error('the database is down');
    });
    const random = jest.spyOn(Math, 'random').mockReturnValue(1); // Nothing is taken off a pause.
    const { trouble } = await start({ providers: [Job] });
    await jest.advanceTimersByTimeAsync(132_000);
    random.mockRestore();
    expect(starts.slice(1).map((at, index) => at - starts[index]!)).toEqual([
      250, 500, 1000, 2000, 4000, 8000, 16_000, 30_000, 30_000, 40_250,
    ]);
    expect(trouble()[0]).toContain('@WhileLeader on Job.run failed: Error: the database is down');
  });

  test.each([
    ["the signal's reason", ({ signal }: Lock) => once(signal, 'abort').then(() => signal.throwIfAborted())],
    ["Node's AbortError", ({ signal }: Lock) => once(new EventTarget(), 'never', { signal })],
  ])('ending with %s is not logged as a failure, after a loss or at shutdown', async (_, work) => {
    const { module, kit, trouble } = await start({ providers: [leaderThat(work)] }, { shutdownTimeout: '5s' });
    kit.loseLock('job');
    await jest.advanceTimersByTimeAsync(250);
    expect((await kit.locks.inspect('job')).holders).toHaveLength(1);
    await module.close();
    expect(trouble()).toEqual([expect.stringContaining('was lost')]);
  });

  test.each([
    ['while its method runs', (lock: Lock) => lock.release().then(() => lock.signal.throwIfAborted())],
    ['after its method has returned', async (lock: Lock) => void setTimeout(() => lock[Symbol.asyncDispose](), 5000)],
  ])('a release %s aborts the signal while the lock is still held, and resigns for good', async (_, resign) => {
    const seen: unknown[] = [];
    const Job = leaderThat((lock) => {
      lock.signal.addEventListener('abort', () => seen.push([lock.held, lock.signal.reason.message]));
      return resign(lock);
    });
    const { kit, trouble } = await start({ providers: [Job] });
    await jest.advanceTimersByTimeAsync(120_000);
    expect([seen, trouble()]).toEqual([[[true, expect.stringContaining('resigned')]], []]);
    expect(await kit.locks.inspect('job')).toEqual({ holders: [], waiting: 0 });
  });

  test('a method that has returned is called again after a loss, and an error aborts its signal too', async () => {
    const terms: Lock[] = [];
    const Job = leaderThat(async (lock) => {
      if (terms.push(lock) === 2) throw new Error('the broker is down');
    });
    const { kit } = await start({ providers: [Job] });
    await jest.advanceTimersByTimeAsync(120_000);
    expect(terms.map(({ held }) => held)).toEqual([true]);
    kit.loseLock('job');
    await jest.advanceTimersByTimeAsync(1000);
    expect(terms.map(({ signal }) => signal.reason?.code)).toEqual(['LOCK_LOST', 'LOCK_LOST', undefined]);
    expect(terms[1]!.signal.reason.cause.message).toBe('the broker is down');
  });

  test('closing during a pause leaves no timer', async () => {
    const { module } = await start({ providers: [leaderThat(() => Promise.reject(new Error('no')))] });
    expect(jest.getTimerCount()).toBe(1);
    await module.close();
    expect(jest.getTimerCount()).toBe(0);
  });

  test.each([
    ['a rival', (kit: DistributedTestKit) => kit.makeBusy('relay')],
    ['an outage', (kit: DistributedTestKit) => kit.makeUnavailable()],
  ])("it outwaits %s and then stays, whatever the module's wait and maxHold", async (_, hinder) => {
    let end!: () => void;
    const lock = { wait: '1s', maxHold: '2s' };
    const { module, trouble } = await start({ providers: [Relay] }, { lock }, (kit) => (end = hinder(kit)));
    await jest.advanceTimersByTimeAsync(100_000);
    expect(module.get(Relay).terms).toEqual([]);
    end();
    await jest.advanceTimersByTimeAsync(100_000);
    expect([module.get(Relay).terms.map(({ held }) => held), trouble()]).toEqual([[true], []]);
  });
});

describe('where it is declared', () => {
  test.each<[string, (Job: any) => ModuleMetadata]>([
    ['a value', (Job) => ({ providers: [{ provide: 'job', useValue: new Job() }] })],
    ['a factory', (Job) => ({ providers: [{ provide: 'job', useFactory: async () => new Job() }] })],
    ['a provider with an alias', (Job) => ({ providers: [Job, { provide: 'alias', useExisting: Job }] })],
    ['a subclass', (Job) => ({ providers: [class extends Job {}] })],
    ['a controller', (Job) => (Controller()(Job), { controllers: [Job] })],
  ])('on %s it runs once', async (_, declare) => {
    const work = jest.fn((lock: Lock) => lock.release());
    const { locks } = await startApp({}, declare(leaderThat(work)));
    await locks.withLock('job', () => {});
    expect(work).toHaveBeenCalledTimes(1);
  });

  test('the key may come from the instance, the strategy by name, and locked calls inside it re-enter', async () => {
    const seen = gate<unknown>();
    class Regional {
      readonly region = 'eu';
      constructor(@Inject(LockService) private readonly locks: LockService) {}

      @WhileLeader(
        function () {
          return `relay:${this.region}`;
        },
        { strategy: 'other', ttl: '5s' },
      )
      async run(lock: Lock) {
        seen.open([lock.keys, this.locks.current() === lock, (await this.step()) === lock.fencingToken]);
      }

      @WithLock('relay:eu', { strategy: 'other', wait: 0 })
      async step() {
        return this.locks.current()!.fencingToken;
      }
    }
    await startApp({ strategies: { other: memory() } }, { providers: [Regional] });
    expect(await seen.opened).toEqual([['relay:eu'], true, true]);
  });

  test('without the module, start-up fails and names the fix', async () => {
    @Module({ providers: [Relay] })
    class Bare {}
    await expect(NestFactory.createApplicationContext(Bare, { logger: false, abortOnError: false })).rejects.toThrow(
      'add DistributedModule.forRoot()',
    );
  });

  async function expectRefusal(providers: any[], message: RegExp) {
    const module = await Test.createTestingModule({ imports: [DistributedTestingModule], providers }).compile();
    await expect(module.init()).rejects.toThrow(message);
    await module.close();
  }

  test('a provider that is not a singleton fails start-up', async () => {
    await expectRefusal([{ provide: 'a', useClass: Relay, scope: Scope.REQUEST }], /one Relay .* request-scoped/);
    await expectRefusal([{ provide: 'a', useClass: Relay, scope: Scope.TRANSIENT }], /one Relay .* transient/);
    class Dependent extends Relay {
      @Inject('user') user: unknown;
    }
    const user = { provide: 'user', useFactory: () => ({}), scope: Scope.REQUEST };
    await expectRefusal([Dependent, user], /one Dependent .* injects something that is/);
  });

  test('two methods with one key fail start-up, since only one would ever run', async () => {
    class Feed {
      @WhileLeader(['feed', 'relay'])
      async read() {}
    }
    await expectRefusal([Relay, Feed], /Feed.read has the same key as @WhileLeader on Relay.run.* a key of its own/);
    class Other extends Relay {}
    await expectRefusal([Relay, Other], /has the same key as/);
  });

  test('a class that is provided twice, and a key on another strategy, are not refused', async () => {
    class Feed {
      @WhileLeader('relay', { strategy: 'other' })
      async read() {}
    }
    const providers = [Relay, { provide: 'again', useClass: Relay }, Feed];
    const { app } = await startApp({ strategies: { other: memory() } }, { providers });
    expect((await until(() => app.get(Relay).terms[0])).held).toBe(true);
  });

  test('a key with a placeholder fails start-up, since the method has no such argument', async () => {
    class Job {
      @WhileLeader('job:{0}')
      async run() {}
    }
    await expectRefusal([Job], /\{0\} in the lock key 'job:\{0\}' is undefined/);
  });

  test('a mocked interceptor fails start-up, rather than leave the method out', async () => {
    const module = await Test.createTestingModule({ imports: [DistributedTestingModule], providers: [Relay] })
      .overrideProvider(LockInterceptor)
      .useValue({ intercept() {} })
      .compile();
    await expect(module.init()).rejects.toMatchObject({ code: 'NOT_BOUND' });
  });

  test('a bad key, option or target fails when the class loads', () => {
    const decorate = (key: any, options?: any, target: any = Relay.prototype) =>
      WhileLeader(key, options)(target, 'run', { value: async () => {} });
    expect(() => decorate('')).toThrow("isn't empty");
    expect(() => decorate('key', { wait: 0 })).toThrow("Unknown option 'wait' in @WhileLeader on Relay.run");
    expect(() => decorate('key', { ttl: 5 })).toThrow('at least 500 ms');
    expect(() => decorate('key', {}, Relay)).toThrow('goes on instance methods');
  });
});
