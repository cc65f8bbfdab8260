import { randomUUID } from 'node:crypto';
import { createRequire } from 'node:module';
import { resolve } from 'node:path';
import { Injectable } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Redis } from 'ioredis';
import { LockService, memory, WithLock, type LockOptions } from 'nestjs-distributed';
import { rootModule } from '../test/support/app.js';
import { strategyOf, type StrategySpec } from '../test/support/strategy-spec.js';
import { sleep } from '../test/support/time.js';

/** Runs `work` under the lock `key`, and rejects if it gave up waiting. */
export type Locked = (key: string, work: () => Promise<unknown>) => Promise<unknown>;

export const OURS = 'nestjs-distributed';
export const OURS_UNAWAITED = 'with `awaitRelease: false`';
export const OURS_IN_TURNS = 'with `callsPerTurn: 16`';

type Options = Pick<LockOptions, 'awaitRelease' | 'callsPerTurn'>;

export const OUR_OPTIONS: Record<string, Options> = {
  [OURS]: {},
  [OURS_UNAWAITED]: { awaitRelease: false },
  [OURS_IN_TURNS]: { callsPerTurn: 16 },
};

export const DEFAULT_PEERS = ['redis-semaphore', 'redlock', 'bare SET NX'];
/** What a library that retries can do at best, at the price of flooding the server. */
export const EAGER_PEER = 'bare SET NX, 1 ms retry';

const peer = createRequire(resolve('bench/package.json'));

/** A Nest app with one locked method. With no `spec` it runs on `memory()`. */
export async function ourApp(spec: StrategySpec | undefined, options: Options = {}) {
  @Injectable()
  class Service {
    @WithLock('{0}', options)
    async run(_key: string, work: () => Promise<unknown>) {
      await work();
    }
  }
  const module = rootModule({ strategy: spec ? await strategyOf(spec) : memory() }, { providers: [Service] });
  const app = await NestFactory.createApplicationContext(module, { logger: ['warn', 'error'] });
  const service = app.get(Service);
  const locked: Locked = (key, work) => service.run(key, work);
  return { locked, locks: app.get(LockService) };
}

async function bareSet(client: Redis, retryDelay: number): Promise<Locked> {
  const release = "return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1])";
  const sha = (await client.script('LOAD', release)) as string;
  return async (key, work) => {
    const owner = randomUUID();
    while (!(await client.set(key, owner, 'PX', 30_000, 'NX'))) await sleep(retryDelay);
    await work();
    await client.evalsha(sha, 1, key, owner);
  };
}

/** The peers on Redis. */
export const PEERS: Record<string, (client: Redis) => Locked | Promise<Locked>> = {
  'redis-semaphore'(client) {
    const { Mutex } = peer('redis-semaphore');
    return async (key, work) => {
      const mutex = new Mutex(client, key);
      await mutex.acquire();
      await work();
      await mutex.release();
    };
  },

  redlock(client) {
    const redlock = new (peer('redlock').default)([client]);
    return async (key, work) => {
      const lock = await redlock.acquire([key], 30_000);
      await work();
      await lock.release();
    };
  },

  'bare SET NX': (client) => bareSet(client, 50),
  [EAGER_PEER]: (client) => bareSet(client, 1),
};

export const clientOf = (spec: StrategySpec) => new Redis(spec.options.url);
