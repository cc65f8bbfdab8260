import { describe, expect, jest, test } from '@jest/globals';
import { Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { DistributedModule, LockService, memory, WithLock, type Strategy } from 'nestjs-distributed';
import { startApp } from '../support/app.js';
import { Child } from '../support/child.js';
import { onCleanup } from '../support/cleanup.js';

const refusal = (text: string) => ({ code: 'OPTIONS_INVALID', message: expect.stringContaining(text) });

function underEnv(env: NodeJS.ProcessEnv) {
  const replaced = jest.replaceProperty(process, 'env', env);
  onCleanup(() => replaced.restore());
}

describe('with no strategy', () => {
  test.each([
    [{ NODE_ENV: 'production' }, "where NODE_ENV is 'production'"],
    [{ NODE_ENV: 'staging' }, "where NODE_ENV is 'staging'"],
    [{ NODE_ENV: 'prod' }, "where NODE_ENV is 'prod'"],
    [{ KUBERNETES_SERVICE_HOST: '127.0.0.1' }, 'under Kubernetes'],
    [{ NODE_ENV: ' ', pm_id: '0' }, 'under PM2'],
    [{ DYNO: 'web.1' }, 'under Heroku'],
    [{ SYSTEMD_EXEC_PID: `${process.pid}` }, 'in a systemd service'],
  ])('start-up fails under %j, unless memory() is meant', async (env, reason) => {
    underEnv(env);
    await expect(startApp()).rejects.toMatchObject(refusal(`needs a strategy ${reason}`));
    expect((await startApp({ strategy: memory() })).logs.join()).not.toContain('no strategy');
  });

  test.each([
    [{}, 1],
    [{ SYSTEMD_EXEC_PID: '2', PM2_HOME: '/home/me/.pm2' }, 1],
    [{ NODE_ENV: ' Development ', KUBERNETES_SERVICE_HOST: '127.0.0.1' }, 1],
    [{ NODE_ENV: 'test', KUBERNETES_SERVICE_HOST: '127.0.0.1' }, 0],
  ])('under %j it starts, with %i warnings', async (env, count) => {
    underEnv(env);
    expect((await startApp()).logs.filter((line) => line.includes('has no strategy'))).toHaveLength(count);
  });

  test('start-up fails in a worker of node:cluster, even in a test', async () => {
    expect(await (await Child.start('cluster-worker')).call('boot')).toContain('in a worker of node:cluster');
  });
});

test.each<[any, string]>([
  [{ strategy: undefined }, 'strategy must be the result of calling'],
  [{ strategy: memory }, 'but is a function'],
  [{ strategy: 'redis://:hunter2@host' }, 'an address (not shown)'],
  [{ strategies: { zk: undefined } }, "'zk' in strategies"],
  [{ strategies: { default: memory() } }, "'default' is the name"],
  [{ namespce: 'shop' }, "Unknown option 'namespce'"],
  [{ namespace: '' }, 'namespace must be'],
  [{ namespace: 'a/b' }, "but is 'a/b'"],
  [{ namespace: 'shop:lock' }, 'reserved'],
  [{ lock: { ttl: 30 } }, "for seconds write '30s'"],
  [{ lock: { wait: NaN } }, "wait in the module's lock options must be"],
  [{ lock: { onBusy: 'skip' } }, "Unknown option 'onBusy'"],
  [{ connectTimeout: 'soon' }, "connectTimeout must be milliseconds or a duration such as '30s', but is 'soon'"],
  [{ shutdownTimeout: -1 }, 'shutdownTimeout must be'],
])('start-up fails on %p', async (options, text) => {
  await expect(startApp(options)).rejects.toMatchObject(refusal(text));
});

test.each<[any, string]>([
  [{ tll: '5s' }, "Unknown option 'tll'"],
  [{ ttl: 499 }, 'at least 500 ms'],
  [{ limit: 0 }, 'limit in'],
  [{ signal: {} }, 'an AbortSignal'],
  [{ onBusy: 'wait' }, "'throw' or 'skip'"],
  [{ shared: true, limit: 2 }, 'choose one'],
  [{ shared: true, holdAtLeast: '1s' }, 'needs an exclusive lock'],
  [{ onBusy: 'skip', wait: '1s' }, 'tries once'],
  ['5s', 'must be an object'],
])('the lock options %p fail a call, and a class when it loads', async (options, text) => {
  const handler = jest.fn();
  await expect((await startApp()).locks.withLock('key', handler, options)).rejects.toMatchObject(refusal(text));
  expect(handler).not.toHaveBeenCalled();
  expect(() => {
    class Orders {
      @WithLock('key', options)
      async place() {}
    }
    return Orders;
  }).toThrow(text);
});

test("what a strategy doesn't offer is refused, never ignored", async () => {
  const plain: Strategy = { ...memory(), name: 'plain', offers: [], maxTtl: 40_000 };
  const { locks } = await startApp({ strategies: { plain } });
  for (const option of [{ shared: true }, { limit: 2 }, { holdAtLeast: 1 }]) {
    await expect(locks.acquire('key', { strategy: 'plain', ...option })).rejects.toMatchObject(
      refusal(`doesn't offer ${Object.keys(option)}`),
    );
  }
  await expect(locks.acquire('key', { strategy: 'plain', ttl: '41s' })).rejects.toMatchObject(
    refusal('maxTtl of 40000'),
  );
  await expect(locks.acquire('key', { strategy: 'plane' })).rejects.toMatchObject(
    refusal("No strategy is named 'plane'"),
  );
  await expect(startApp({ strategy: plain, lock: { ttl: '41s' } })).rejects.toMatchObject(refusal('maxTtl of 40000'));
});

test('when one strategy fails to connect, the others are closed', async () => {
  const close = jest.fn(async () => {});
  const good = { ...memory(), connect: async () => ({ close }) } as unknown as Strategy;
  const bad = { ...memory(), connect: () => Promise.reject(new Error('refused')) };
  await expect(startApp({ strategy: good, strategies: { bad } })).rejects.toThrow('refused');
  expect(close).toHaveBeenCalledTimes(1);
});

test('forRootAsync takes its options from other providers', async () => {
  const strategy = memory();
  @Module({ providers: [{ provide: 'namespace', useValue: ' shop ' }], exports: ['namespace'] })
  class ConfigModule {}
  const useFactory = async (namespace: string) => ({ strategy, namespace, shutdownTimeout: '0' });
  @Module({ imports: [DistributedModule.forRootAsync({ imports: [ConfigModule], inject: ['namespace'], useFactory })] })
  class AppModule {}
  const app = await NestFactory.createApplicationContext(AppModule, { logger: false, abortOnError: false });
  onCleanup(() => app.close());
  await app.get(LockService).acquire('key');
  expect(await (await startApp({ strategy, namespace: 'shop' })).locks.tryAcquire('key')).toBeNull();
});
