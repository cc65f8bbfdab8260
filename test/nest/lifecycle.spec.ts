import { randomUUID } from 'node:crypto';
import { readdirSync, readFileSync } from 'node:fs';
import { beforeAll, expect, test } from '@jest/globals';
import { Injectable, Module, Scope } from '@nestjs/common';
import { LazyModuleLoader, NestFactory } from '@nestjs/core';
import { Test } from '@nestjs/testing';
import { DistributedModule, LockService, memory, SnowflakeService, WhileLeader, WithLock } from 'nestjs-distributed';
import { redis } from 'nestjs-distributed/redis';
import { DistributedTestingModule } from 'nestjs-distributed/testing';
import { rootModule, startApp } from '../support/app.js';
import { Child } from '../support/child.js';
import { onCleanup } from '../support/cleanup.js';
import { RedisServer } from '../support/redis-server.js';
import { gate, until } from '../support/time.js';

let url: string;
beforeAll(async () => void ({ url } = await RedisServer.start()));

test('closed applications do not stay in memory', async () => {
  const child = await Child.start('many-boots', {}, ['--expose-gc']);
  // Nest and V8 themselves may keep the latest.
  expect(await child.call('survivors', 30)).toBeLessThan(3);
});

test('after a boot that fails in another module, in any phase, the process exits by itself', async () => {
  const phases = [
    'while we connect',
    'after we have connected',
    'in a controller',
    'onModuleInit',
    'onApplicationBootstrap',
  ];
  await Promise.all(
    phases.map(async (phase) => {
      const child = await Child.start('failed-boot');
      await expect(child.call('boot', url, phase)).rejects.toThrow(
        /Another module failed|can't resolve dependencies of the Broken/,
      );
      expect([phase, await child.exited]).toEqual([phase, 0]);
    }),
  );
});

test.each([
  ['onModuleInit', 'await'],
  ['onApplicationBootstrap', 'await'],
  ['onModuleInit', 'background'],
] as const)('a second init() after a failed %s gives a working application (connect: %s)', async (hook, connect) => {
  const seen: unknown[] = [];
  @Injectable()
  class Flaky {
    failures = 2;
    leading = false;

    constructor(private readonly locks: LockService) {}

    async [hook]() {
      seen.push((await this.locks.acquire('singleton')).held);
      if (this.failures-- > 0) throw new Error('Not yet.');
    }

    @WhileLeader('leader')
    async lead() {
      this.leading = true;
    }
  }
  const options = { strategy: redis({ url }), namespace: randomUUID(), snowflake: { workerId: 1 }, connect };
  const app = await NestFactory.create(rootModule({ ...options, shutdownTimeout: 0 }, { providers: [Flaky] }), {
    logger: false,
  });
  onCleanup(() => app.close());
  const ids = app.get(SnowflakeService);
  const first = await until(() => ids.nextBigInt());
  for (let attempt = 0; attempt < 2; attempt++) await expect(app.init()).rejects.toThrow('Not yet.');
  await app.init();
  expect(await until(() => ids.nextBigInt())).toBeGreaterThan(first);
  expect([seen, await app.get(LockService).withLock('key', () => 'ran')]).toEqual([[true, true, true], 'ran']);
  await until(() => app.get(Flaky).leading);
  expect(Object.getOwnPropertyNames(app.get(Flaky))).not.toContain(hook);
});

test.each(['onModuleInit', 'onApplicationBootstrap'])('a close during %s is not undone by the boot', async (hook) => {
  const [began, closed] = [gate(), gate()];
  const slow = { provide: 'slow', useValue: { [hook]: () => (began.open(), closed.opened) } };
  const module = rootModule({ strategy: redis({ url }), namespace: randomUUID() }, { providers: [slow] });
  const app = await NestFactory.create(module, { logger: false });
  const booted = app.init();
  await began.opened;
  await app.close();
  closed.open();
  await booted;
  await expect(app.get(LockService).withLock('key', () => 'ran')).rejects.toMatchObject({ code: 'SHUTTING_DOWN' });
});

test('one testing module can serve one application after another, also after a boot that failed', async () => {
  let boots = 0;
  const onModuleInit = async () => boots++ === 0 && Promise.reject(new Error('Not yet.'));
  const flaky = { provide: 'flaky', useValue: { onModuleInit } };
  const root = rootModule({ strategy: redis({ url }), namespace: randomUUID() }, { providers: [flaky] });
  const module = await Test.createTestingModule({ imports: [root] }).compile();
  const run = () => module.get(LockService).withLock('key', () => 'ran');
  const failed = module.createNestApplication();
  await expect(failed.init()).rejects.toThrow('Not yet.');
  await failed.close();
  for (let round = 0; round < 2; round++) {
    const app = await module.createNestApplication().init();
    expect(await run()).toBe('ran');
    await app.close();
    await expect(run()).rejects.toMatchObject({ code: 'SHUTTING_DOWN' });
  }
});

test('a scoped provider or a lazy module that fails later leaves the locks open', async () => {
  const fail = () => Promise.reject(new Error('No.'));
  const scoped = [Scope.REQUEST, Scope.TRANSIENT].map((scope) => ({ provide: `${scope}`, scope, useFactory: fail }));
  @Module({ providers: [{ provide: 'broken', useFactory: fail }] })
  class Broken {}
  // Tests often use a module without calling `init()`.
  const module = await Test.createTestingModule({ imports: [DistributedTestingModule], providers: scoped }).compile();
  onCleanup(() => module.close());
  for (const { provide } of scoped) await expect(module.resolve(provide)).rejects.toThrow('No.');
  await expect(module.get(LazyModuleLoader).load(() => Broken)).rejects.toThrow('No.');
  expect(await module.get(LockService).withLock('key', () => 'ran')).toBe('ran');
});

test('a second forRoot is refused with the names of both modules, also in a lazy module, but not beside the testing module', async () => {
  @Module({ imports: [DistributedModule.forRoot({ strategy: memory() })] })
  class BillingModule {}
  const refusal = { code: 'OPTIONS_INVALID', message: expect.stringContaining('in AppModule and BillingModule') };
  await expect(startApp({ strategy: memory() }, { imports: [BillingModule] })).rejects.toMatchObject(refusal);

  const { app, locks } = await startApp({ strategy: memory() });
  await expect(app.get(LazyModuleLoader).load(() => BillingModule)).rejects.toMatchObject(refusal);
  expect(await locks.withLock('key', () => 'ran')).toBe('ran');
  await startApp({ strategy: memory() }, { imports: [BillingModule, DistributedTestingModule] });
});

test("importing the package and running an application change none of Nest's classes", async () => {
  const child = await Child.start('nest-prototypes');
  const { watched, changed } = await child.call('run');
  expect(watched).toEqual(expect.arrayContaining(['InstanceLoader', 'GuardsConsumer', 'NestApplicationContext']));
  expect(changed).toEqual([]);
});

test("the package imports only Nest's public entry points", () => {
  const sources = readdirSync('lib', { recursive: true, encoding: 'utf8' }).filter((name) => name.endsWith('.ts'));
  const imports = sources.flatMap(
    (name) => readFileSync(`lib/${name}`, 'utf8').match(/(?<=from '|import\(')@nestjs[^']*/g) ?? [],
  );
  expect(imports).toContain('@nestjs/core');
  expect(imports.filter((name) => name.split('/').length > 2)).toEqual([]);
});

test('factory and value providers of a lazy module run under their locks, also while it loads, and its leaders start', async () => {
  class Reports {
    @WithLock('report')
    async make(locks: LockService) {
      return locks.current()?.keys;
    }
  }
  const providers = [
    { provide: 'value', useValue: new Reports() },
    { provide: 'factory', useFactory: () => new Reports() },
    { provide: 'async factory', useFactory: async () => new Reports() },
  ];
  class Relay {
    leading = false;

    @WhileLeader('relay')
    async lead() {
      this.leading = true;
    }
  }
  const early = {
    provide: 'early',
    inject: ['factory', LockService],
    useFactory: (reports, locks) => reports.make(locks),
  };
  @Module({ providers: [...providers, early, Relay] })
  class ReportsModule {}
  const { app, locks } = await startApp({ strategy: memory() });
  const lazy = await app.get(LazyModuleLoader).load(() => ReportsModule);
  for (const { provide } of providers) expect(await lazy.get(provide).make(locks)).toEqual(['report']);
  expect(lazy.get('early')).toEqual(['report']);
  await until(() => lazy.get(Relay).leading);
});
