import { randomUUID } from 'node:crypto';
import { createRequire } from 'node:module';
import { resolve } from 'node:path';
import { Injectable } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Redis } from 'ioredis';
import { LockService, memory, WithLock, type LockDefaults, type LockKey } from 'nestjs-distributed';
import { rootModule } from '../test/support/app.js';
import { strategyOf, type StrategySpec } from '../test/support/strategy-spec.js';
import { sleep } from '../test/support/time.js';

/** Runs `work` under the lock `key`, and rejects if it gave up waiting. */
export type Locked = (key: LockKey, work: () => Promise<unknown>) => Promise<unknown>;

export const OURS = 'nestjs-distributed';
export const OURS_UNAWAITED = `${OURS}, awaitRelease: false`;

const peer = createRequire(resolve('bench/package.json'));

@Injectable()
class Service {
  @WithLock('{0}')
  async one(_key: string, work: () => Promise<unknown>) {
    await work();
  }

  @WithLock((keys: readonly string[]) => keys)
  async several(_keys: readonly string[], work: () => Promise<unknown>) {
    await work();
  }
}

/** A Nest app with the default options, unless `lock` has others. With no `spec` it runs on `memory()`. */
export async function ourApp(spec: StrategySpec | undefined, lock?: LockDefaults) {
  const module = rootModule({ strategy: spec ? await strategyOf(spec) : memory(), lock }, { providers: [Service] });
  const app = await NestFactory.createApplicationContext(module, { logger: ['warn', 'error'] });
  const service = app.get(Service);
  const locked: Locked = (key, work) => (typeof key === 'string' ? service.one(key, work) : service.several(key, work));
  return { locked, locks: app.get(LockService) };
}

/** The peers on Redis. With `fast` each tries again after a millisecond, and never gives up. */
export const PEERS: Record<string, (client: Redis, fast: boolean) => Locked | Promise<Locked>> = {
  'redis-semaphore'(client, fast) {
    const { Mutex } = peer('redis-semaphore');
    const options = fast ? { retryInterval: 1, acquireTimeout: Infinity } : {};
    return async (key, work) => {
      const mutex = new Mutex(client, key, options);
      await mutex.acquire();
      await work();
      await mutex.release();
    };
  },

  redlock(client, fast) {
    const redlock = new (peer('redlock').default)(
      [client],
      fast ? { retryDelay: 1, retryJitter: 0, retryCount: -1 } : {},
    );
    return async (key, work) => {
      const lock = await redlock.acquire(typeof key === 'string' ? [key] : key, 30_000);
      await work();
      await lock.release();
    };
  },

  async 'bare SET NX'(client, fast) {
    const sha = (await client.script(
      'LOAD',
      "return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1])",
    )) as string;
    return async (key, work) => {
      const owner = randomUUID();
      while (!(await client.set(key, owner, 'PX', 30_000, 'NX'))) await sleep(fast ? 1 : 50);
      await work();
      await client.evalsha(sha, 1, key, owner);
    };
  },
};

export const clientOf = (spec: StrategySpec) => new Redis(spec.options.url);
