// One file, so that all the cases share their servers.
import { beforeAll, describe, expect, test } from '@jest/globals';
import { Child } from '../support/child.js';
import { startMariaDb } from '../support/mariadb-server.js';
import { PostgresServer } from '../support/postgres-server.js';
import { RedisServer } from '../support/redis-server.js';
import { createTables, newCounter } from './databases.js';
import { exactlyOnceCases } from './exactly-once-cases.js';
import { frameCases } from './frame-cases.js';
import { libraryCases } from './library-cases.js';
import { routeCases } from './route-cases.js';

const urls: Record<string, string> = {};

beforeAll(async () => {
  const [postgres, mysql, redis] = await Promise.all([
    PostgresServer.start({ max_connections: 200 }),
    startMariaDb(),
    RedisServer.start(),
  ]);
  Object.assign(urls, { postgres: postgres.url, mysql, redis: redis.url });
  await Promise.all([postgres.url, mysql].map(createTables));
}, 120_000);

describe('libraries', () => {
  let processes: Child[];
  beforeAll(
    async () =>
      void (processes = await Promise.all(
        ['CLS_HOOKED', 'ASYNC_LOCAL_STORAGE'].map((storage) => Child.start('banks', { urls, storage })),
      )),
  );

  describe.each([
    'TypeORM',
    'TypeORM on MariaDB',
    'typeorm-transactional',
    '@nestjs-cls/transactional',
    'Knex',
    'Knex on MariaDB',
  ])('%s', (name) => {
    libraryCases(name, () => ({ processes, url: name.includes('MariaDB') ? urls.mysql! : urls.postgres! }));
  });

  describe.each([
    ['@nestjs-cls/transactional', 0],
    ['typeorm-transactional', 0],
    ['typeorm-transactional', 1],
  ])('ambient transactions of %s, in process %i', (library, index) => {
    async function play(scene: string) {
      const { name, total, payments } = await newCounter(urls.postgres!);
      const outcome = await processes[index]!.call('play', library, scene, name);
      return { outcome, total: await total(), payments: await payments() };
    }

    test("a listener's lock waits for the emitter's rollback, and its work stays", async () => {
      expect(await play('listenerAdds')).toEqual({ outcome: 'committed', total: 1, payments: 0 });
    });

    test("a listener's new transaction books exactly once, though the emitter's rolls back", async () => {
      expect(await play('listenerBooks')).toEqual({ outcome: 'committed', total: 0, payments: 1 });
    });

    test("@Transactional above a listener's @WithLock begins a transaction of its own", async () => {
      const outcome = ['Rolled back on purpose.', 'committed'];
      expect(await play('listenerJoins')).toEqual({ outcome, total: 0, payments: 1 });
    });

    test('the listeners of several events each have a transaction of their own', async () => {
      expect((await play('listenersSideBySide')).outcome).toEqual({ together: [true, true, true], transactions: 3 });
    });

    test('a detached call, whose lock the transaction does not keep, does not write to it', async () => {
      expect(await play('detachedAdds')).toMatchObject({ outcome: 'Rolled back on purpose.', total: 1 });
    });

    // typeorm-transactional doesn't show that a method joins a transaction.
    if (library === '@nestjs-cls/transactional') {
      test("a lock inside a listener that has joined the emitter's transaction is refused", async () => {
        const outcome = ['OPTIONS_INVALID', 'OPTIONS_INVALID', 'committed', 'committed'];
        expect(await play('listenerLocksInside')).toMatchObject({ outcome, total: 2 });
      });

      test("so is one inside a command that has joined its sender's, unless that awaits it", async () => {
        const outcome = expect.stringContaining('Put @WithLock above that @Transactional');
        expect(await play('commandLocksInside')).toMatchObject({ outcome, total: 1 });
      });
    }

    test("a command's transaction doesn't commit once its sender's lock is lost", async () => {
      expect(await play('commandLosesLock')).toEqual({ outcome: 'LOCK_LOST', total: 0, payments: 0 });
    });

    test('a lock in a transaction that is begun past the decorators is kept for the ambient one', async () => {
      expect(await play('addsPastTheDecorators')).toMatchObject({ total: 3 });
    });

    test('a method that goes back to the outer of two data sources stores its result there, or is refused', async () => {
      expect(await play('backToOuter')).toMatchObject(
        library === 'typeorm-transactional'
          ? { outcome: 'OPTIONS_INVALID', payments: 0 }
          : { outcome: 'committed', payments: 1 },
      );
    });
  });
});

describe('frames', () => {
  frameCases(urls);
});
describe('routes', () => {
  routeCases(urls);
});
describe('exactly once', () => {
  exactlyOnceCases(urls);
});
