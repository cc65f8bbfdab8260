// Nest 10, 11 and 12 each call modules' hooks in another order.
import { strict as assert } from 'node:assert';
import { setTimeout as sleep } from 'node:timers/promises';
import { Global, Module, type INestApplicationContext, type ModuleMetadata } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Test } from '@nestjs/testing';
import { LockService, SnowflakeService, WhileLeader, type Lock } from 'nestjs-distributed';
import { create, distributed, Orders, rootOf, until, withApp, type Checks } from './support.js';

const START_UP = ['onModuleInit', 'onApplicationBootstrap'];
const SHUTDOWN = ['onModuleDestroy', 'beforeApplicationShutdown', 'onApplicationShutdown'];

class Relay {
  signal?: AbortSignal;
  ended = false;

  get state() {
    return this.signal ? (this.signal.reason?.code ?? 'leading') : 'waiting';
  }

  @WhileLeader('relay')
  async lead({ signal }: Lock) {
    this.signal = signal;
    await until(() => signal.aborted);
    await sleep(50);
    this.ended = true;
  }
}

async function checkOrder(make: (metadata: ModuleMetadata) => Promise<INestApplicationContext>) {
  const relay = new Relay();
  const [expected, seen]: [string[], string[]] = [[], []];
  const hooksIn = (place: string) => {
    expected.push(...START_UP.map((name) => `${place} ${name}: ${place}, waiting`));
    expected.push(...SHUTDOWN.map((name) => `${place} ${name}: ${place}, SHUTTING_DOWN`));
    const useFactory = async (locks: LockService, ids: SnowflakeService) => {
      const orders = await sleep(20, new Orders(locks, ids));
      const hook = (name: string) => async () => {
        const { state } = relay;
        if (SHUTDOWN.includes(name) && !relay.ended) seen.push(`${place} ${name} ran before the leader had ended`);
        const outcome = await orders.place(place).then(() => place, String);
        // A leader that had started too early would have its lock by the end of this hook's round trips.
        seen.push(`${place} ${name}: ${outcome}, ${START_UP.includes(name) ? relay.state : state}`);
      };
      return Object.assign(orders, Object.fromEntries([...START_UP, ...SHUTDOWN].map((name) => [name, hook(name)])));
    };
    return [{ provide: place, inject: [LockService, SnowflakeService], useFactory }];
  };
  @Global()
  @Module({ providers: hooksIn('first global') })
  class FirstGlobal {}
  @Global()
  @Module({ providers: hooksIn('last global') })
  class LastGlobal {}
  @Module({ providers: hooksIn('deepest') })
  class Deepest {}
  @Module({ imports: [Deepest], providers: hooksIn('nested') })
  class Nested {}
  @Module({ providers: hooksIn('before') })
  class Before {}
  @Module({ imports: [Nested], providers: hooksIn('after') })
  class After {}

  const app = await make({
    imports: [FirstGlobal, Before, distributed(), After, LastGlobal],
    providers: [...hooksIn('root'), { provide: Relay, useValue: relay }],
  });
  const locks = app.get(LockService);
  try {
    await app.init();
    await until(() => relay.signal);
  } finally {
    await app.close();
  }
  assert.deepEqual(seen.sort(), expected.sort());
  assert.ok(relay.ended);
  await assert.rejects(locks.acquire('late'), { code: 'SHUTTING_DOWN' });
}

export const lifecycleChecks: Checks = {
  "every module's hooks get locks and ids, and a leader runs only between start-up and shutdown": () =>
    checkOrder(create),

  'the same holds in a standalone application': () =>
    checkOrder((metadata) =>
      NestFactory.createApplicationContext(rootOf(metadata), { logger: false, abortOnError: false }),
    ),

  'the same holds in a testing module': () => checkOrder((metadata) => Test.createTestingModule(metadata).compile()),

  'a second instance leads only once the first has closed': () =>
    withApp({ providers: [Relay] }, async (first) => {
      const leader = first.get(Relay);
      await until(() => leader.signal);
      await withApp({ providers: [Relay] }, async (second) => {
        await until(async () => (await second.get(LockService).inspect('relay')).waiting === 1);
        assert.equal(second.get(Relay).state, 'waiting');
        const closing = first.close();
        await until(() => second.get(Relay).signal);
        assert.ok(leader.ended);
        await closing;
      });
    }),
};
