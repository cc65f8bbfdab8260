// Transactions that Nest's request pipeline begins, and answers that depend on their commit.
import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { promisify } from 'node:util';
import { expect, test } from '@jest/globals';
import { Controller, Post, Res, UseInterceptors, type NestInterceptor } from '@nestjs/common';
import { APP_INTERCEPTOR, NestFactory } from '@nestjs/core';
import { Idempotent, LockService, memory, WithLock } from 'nestjs-distributed';
import { defer, lastValueFrom, mergeMap, race, Subject, throwError } from 'rxjs';
import { send } from '../nest/replays/support.js';
import { listen } from '../nest/transports/support.js';
import { rootModule } from '../support/app.js';
import { onCleanup } from '../support/cleanup.js';
import { gate, sleep, until } from '../support/time.js';
import { outcomeOf, rollBack } from './bank.js';
import { newCounter } from './databases.js';
import { typeOrm } from './libraries.js';

const REPLAYED = { keep: '1h', scope: false } as const;

export function routeCases(urls: Record<string, string>) {
  /** `work` is what the routes do once they have added 1 to the counter. */
  async function start(begunBy?: 'a global interceptor' | 'middleware' | 'the test', work: () => unknown = () => {}) {
    const [library, counter] = [await typeOrm(urls.postgres!), await newCounter(urls.postgres!)];
    const { Transactional, query } = library;
    onCleanup(library.close!);
    const timeIsUp = new Subject<void>();
    const timeLimit: NestInterceptor = {
      intercept: (_, next) => race(next.handle(), timeIsUp.pipe(mergeMap(() => throwError(() => new Error('Late.'))))),
    };
    let failCommit = false;

    async function increment() {
      const [{ total }] = await query(`SELECT total FROM counters WHERE name = '${counter.name}'`);
      await query(`UPDATE counters SET total = ${total + 1} WHERE name = '${counter.name}'`);
      if (failCommit) {
        failCommit = false;
        await query('CREATE TEMPORARY TABLE doomed (id INT UNIQUE DEFERRABLE INITIALLY DEFERRED)');
        await query('INSERT INTO doomed VALUES (1), (1)');
      }
      await work();
    }

    class Unit {
      @Transactional('join')
      async run(inside: () => Promise<unknown>) {
        return inside().finally(() => sleep(5));
      }
    }
    const transaction: NestInterceptor = {
      intercept: (_, next) => defer(() => new Unit().run(() => lastValueFrom(next.handle()))),
    };

    @Controller()
    class Routes {
      @Post('add')
      @WithLock('counter')
      async add() {
        await increment();
      }

      @Post('plain')
      @Idempotent({ ...REPLAYED, wait: '2s' })
      async plain() {
        await increment();
      }

      @Post('hasty')
      @Idempotent({ ...REPLAYED, wait: 0 })
      async hasty() {
        await increment();
      }

      @Post('intercepted')
      @UseInterceptors(transaction)
      @Idempotent(REPLAYED)
      async intercepted() {
        await increment();
      }

      @Post('limited')
      @UseInterceptors(timeLimit)
      @Transactional('join')
      @Idempotent(REPLAYED)
      async limited() {
        await increment();
      }

      @Post('manual')
      @Idempotent(REPLAYED)
      @Transactional('join')
      async manual(@Res() response: any) {
        await increment();
        response.status(201).json('paid');
      }
    }

    const global = begunBy === 'a global interceptor' ? [{ provide: APP_INTERCEPTOR, useValue: transaction }] : [];
    const providers = [...library.metadata.providers!, ...global];
    const module = rootModule({ strategy: memory(), snowflake: false }, { controllers: [Routes], providers });
    const app = await NestFactory.create(module, { logger: false, abortOnError: false });
    if (begunBy === 'middleware')
      app.use((_: unknown, response: any, next: () => void) =>
        new Unit().run(() => new Promise((resolve) => (response.on('finish', resolve), next()))),
      );
    await app.init();
    const [listening, testOver] = [gate<string>(), gate<'commit' | 'rollback'>()];
    const serve = async () => {
      listening.open(await listen(app));
      if ((await testOver.opened) === 'rollback') throw rollBack;
    };
    const served = outcomeOf(begunBy === 'the test' ? new Unit().run(serve) : serve());
    const url = await listening.opened;
    const endTest = (how: 'commit' | 'rollback') => (testOver.open(how), served);
    onCleanup(() => endTest('rollback'));
    const postTo = (url: string) => async (path: string, body?: object) =>
      (await send(`${url}/${path}`, { key: 'k', body })).status;
    /** A second server for the same application, whose requests are in no transaction. */
    async function outsider() {
      const server = createServer(app.getHttpAdapter().getInstance());
      onCleanup(() => promisify(server.close).call(server));
      await once(server.listen(0, '127.0.0.1'), 'listening');
      return postTo(`http://127.0.0.1:${(server.address() as AddressInfo).port}`);
    }
    return {
      post: postTo(url),
      outsider,
      locks: app.get(LockService),
      total: counter.total,
      timeIsUp,
      endTest,
      failNextCommit: () => (failCommit = true),
    };
  }

  test.each(['a global interceptor', 'middleware'] as const)('a transaction of %s keeps the lock', async (begunBy) => {
    const { post, locks, total } = await start(begunBy);
    expect(await Promise.all(Array.from({ length: 8 }, () => post('add')))).toEqual(Array(8).fill(201));
    await until(async () => (await locks.inspect('counter')).holders.length === 0);
    expect(await total()).toBe(8);
  });

  test("a transaction around @Idempotent doesn't commit once the route's lock is lost", async () => {
    let revoke = true;
    const { post, locks, total } = await start(undefined, async () => {
      if (revoke) await locks.detach(() => locks.revoke('idempotency:all:k'));
      revoke = false;
    });
    expect([await post('intercepted'), await total()]).toEqual([503, 0]);
    expect([await post('intercepted'), await total()]).toEqual([201, 1]);
  });

  test('a request that timed out, and whose commit then failed, runs again', async () => {
    const [began, answered] = [gate(), gate()];
    const { post, total, timeIsUp, failNextCommit } = await start(undefined, () => (began.open(), answered.opened));
    failNextCommit();
    const first = post('limited');
    await began.opened;
    timeIsUp.next();
    await sleep(20);
    answered.open();
    expect([await first, await post('limited'), await total()]).toEqual([500, 201, 1]);
  });

  test.each([
    ['commit', 1, true],
    ['rollback', 0, false],
  ] as const)(
    'in a transaction around a whole test, a retry gets the answer, which follows its %s',
    async (how, expected, stored) => {
      let runs = 0;
      const { post, locks, total, endTest } = await start('the test', () => runs++);
      expect(await Promise.all([post('plain'), post('plain')])).toEqual([201, 201]);
      expect([await post('plain'), await post('plain', { other: true }), runs]).toEqual([201, 422, 1]);
      await endTest(how);
      expect([await total(), await locks.forget('idempotency:all:k')]).toEqual([expected, stored]);
    },
  );

  test('there, a retry that comes after the answer gets it too, and one after a 500 runs again', async () => {
    let runs = 0;
    const { post } = await start('the test', () => ++runs === 1 && Promise.reject(new Error('Not yet.')));
    expect([await post('plain'), await post('plain'), await post('plain'), runs]).toEqual([500, 201, 201, 2]);
  });

  test('a caller outside that transaction is never given its answer before the commit', async () => {
    const { post, outsider, total, endTest } = await start('the test');
    const postOutside = await outsider();
    expect([await post('hasty'), await post('hasty'), await postOutside('hasty')]).toEqual([201, 201, 409]);
    await endTest('rollback');
    expect([await postOutside('hasty'), await total()]).toEqual([201, 1]);
  });

  test('an answer that is sent before a commit is stored only if that succeeds', async () => {
    const { post, total, failNextCommit } = await start();
    failNextCommit();
    expect([await post('manual'), await post('manual'), await post('manual')]).toEqual([201, 201, 201]);
    expect(await total()).toBe(1);
  });
}
