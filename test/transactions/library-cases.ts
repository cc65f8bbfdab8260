import { beforeEach, expect, test } from '@jest/globals';
import type { Child } from '../support/child.js';
import { dialectAt, newCounter } from './databases.js';

/** What must hold for every library. `setUp` gives two processes that serve banks, and the library's database. */
export function libraryCases(library: string, setUp: () => { processes: Child[]; url: string }) {
  let counter: Awaited<ReturnType<typeof newCounter>>;
  beforeEach(async () => void (counter = await newCounter(setUp().url)));
  const run = (script: string, index = 0, variant?: string) =>
    setUp().processes[index]!.call('run', library, script, counter.name, dialectAt(setUp().url), variant);

  test('increments over two processes are exact, with the lock inside or around the transaction', async () => {
    await Promise.all([run('increments', 0), run('increments', 1)]);
    expect(await counter.total()).toBe(24);
  });

  test('a rollback leaves nothing marked as done, and copies then book once', async () => {
    expect(await run('bookAndRollBack')).toBe('Rolled back on purpose.');
    expect(await counter.payments()).toBe(0);
    const receipts = await Promise.all([0, 1, 0, 1].map((index) => run('book', index)));
    expect(await counter.payments()).toBe(1);
    expect(receipts[0].id).toBe(counter.name);
    expect(new Set(receipts.map(({ at }) => at.getTime())).size).toBe(1);
  });

  // typeorm-transactional leaves its transaction before we hear of an error that isn't a booking's.
  test.each(['a booking', 'SQL', ...(library === 'typeorm-transactional' ? [] : ['other work'])])(
    'if %s fails in a Promise.all, a booking that is under way still takes effect once',
    async (failing) => {
      for (const index of [0, 1]) {
        counter = await newCounter(setUp().url);
        expect(await run('bookInFailingBatch', index, failing)).toMatch(failing === 'SQL' ? /missing/ : /on purpose/);
        expect(await counter.payments()).toBe(1);
      }
    },
  );

  test('a lock that is lost, inside or around the transaction, commits nothing', async () => {
    expect([await run('loseLockInside'), await run('loseLockAround')]).toEqual(['LOCK_LOST', 'LOCK_LOST']);
    expect([await counter.total(), await counter.payments()]).toEqual([0, 0]);
  });

  test('fence() runs in the transaction, and fails on the pool or without its table', async () => {
    expect(await run('fence')).toEqual({ outcome: 'Rolled back on purpose.', inside: 1, after: 0 });
    await expect(run('fenceOnPool')).rejects.toThrow('outside a transaction');
    await expect(run('fenceWithoutTable')).rejects.toThrow(`fenceSchema('${dialectAt(setUp().url)}', 'missing')`);
  });

  test("a transaction that the fence has refused doesn't commit, even if that error is caught", async () => {
    expect(await run('fenceOvertaken')).toBe('LOCK_LOST');
  });

  test("a savepoint's lock belongs to its root, and a new transaction's lock to itself", async () => {
    expect(await run('nest')).toEqual({
      during: { savepoint: false, new: true },
      after: { savepoint: true, new: true },
    });
  });

  test('@Once is refused above the transaction decorator, and below it without the option', async () => {
    await expect(run('bookInWrongOrder')).rejects.toThrow('Put @Transactional above @Once');
    await expect(run('bookWithoutOption')).rejects.toThrow(/transaction: true.*transaction: false/);
    expect(await counter.payments()).toBe(0);
  });

  if (/nestjs-cls|MikroORM/.test(library)) {
    test('a lock that would take its work out of a joined transaction is refused, and the remedy works', async () => {
      const refusal = expect.stringContaining('Put @WithLock above that @Transactional');
      expect([await run('addAfterJoining'), await counter.total()]).toEqual([[refusal, 'committed'], 1]);
    });
  }

  if (/MikroORM/.test(library)) {
    test('under a lock, findOne sees what was committed since an earlier read, and keeps unflushed changes', async () => {
      await run('addAfterLoading');
      expect(await counter.total()).toBe(3);
    });

    test("@CreateRequestContext leaves its caller's transaction, so once needs one of its own", async () => {
      await expect(run('bookInNewContext')).rejects.toThrow('outside any transaction');
      expect(await counter.payments()).toBe(0);
      await run('bookInNewContextsTransaction');
      expect(await counter.payments()).toBe(1);
    });
  }

  if (/Prisma/.test(library)) {
    test('a conflict in our SQL has the code that retry loops look for', async () => {
      expect([await run('bookAfterSnapshot'), await counter.payments()]).toEqual(['P2034', 1]);
    });
  }

  if (/transactional|MikroORM/.test(library)) {
    test('a locked call that steps out of a transaction keeps the tenant that its caller has set', async () => {
      expect([await run('payAsAnotherTenant', 0), await run('payAsAnotherTenant', 1)]).toEqual(
        Array(2).fill(['Rolled back on purpose.', 'payee']),
      );
      expect(await counter.payments()).toBe(2);
    });

    test('under NotSupported there is no transaction to store a result in', async () => {
      await expect(run('bookSuspended')).rejects.toThrow('outside any transaction');
      expect(await counter.payments()).toBe(0);
    });
  }
}
