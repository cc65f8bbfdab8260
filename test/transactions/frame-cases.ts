import { AsyncResource } from 'node:async_hooks';
import { describe, expect, jest, test } from '@jest/globals';
import type { ValueProvider } from '@nestjs/common';
import { memory, type DistributedOptions, type Strategy } from 'nestjs-distributed';
import { Repository, type DataSource } from 'typeorm';
import { startApp } from '../support/app.js';
import { Child } from '../support/child.js';
import { onCleanup } from '../support/cleanup.js';
import { gate, sleep, until } from '../support/time.js';
import { openBank, outcomeOf, rollBack, type Library, type OpenBank } from './bank.js';
import { newCounter, rowsAt, transactionAt, type Connection } from './databases.js';
import { dataSourceAt, knexAt, typeOrm } from './libraries.js';

async function open(library: Library | Promise<Library>, options: DistributedOptions = {}) {
  const bank = await openBank(await library, { strategy: memory(), ...options });
  onCleanup(bank.close);
  return bank;
}

export function frameCases(urls: Record<string, string>) {
  const counter = () => newCounter(urls.postgres!);

  test('later calls re-enter a kept lock, and a lock with a limit or transaction: false is released at once', async () => {
    const { bank, locks, isFree } = await open(typeOrm(urls.postgres!));
    await bank.transaction(async () => {
      const token = () => locks.withLock('kept', (lock) => lock.fencingToken, { wait: 0 });
      expect(await token()).toBe(await token());
      await locks.withLock('limited', () => {}, { limit: 2 });
      await locks.withLock('brief', () => {}, { transaction: false });
      expect(await Promise.all(['kept', 'limited', 'brief'].map(isFree))).toEqual([false, true, true]);
    });
    expect(await isFree('kept')).toBe(true);
  });

  test("a custom repository's manager is seen, and so are one that is made later and a query runner's", async () => {
    const source = await dataSourceAt(urls.postgres!);
    onCleanup(() => source.destroy());
    const repository = new Repository('counters', source.createEntityManager());
    const providers = Object.entries({ source, repository }).map(([provide, useValue]) => ({ provide, useValue }));
    const { locks } = await startApp({ strategy: memory(), snowflake: false }, { providers });
    const runner = source.createQueryRunner();
    onCleanup(() => runner.release());
    for (const manager of [repository.manager, source.createEntityManager(), runner.manager]) {
      const { holders } = await manager.transaction(() => locks.withLock('k', () => {}).then(() => locks.inspect('k')));
      expect(holders).toHaveLength(1);
    }
  });

  test('a lock from acquire that is released by hand is kept to the end, and one that is not outlasts it', async () => {
    const { bank, locks, isFree } = await open(typeOrm(urls.postgres!));
    const held = await bank.transaction(async () => {
      await (await locks.acquire('released')).release();
      expect(await isFree('released')).toBe(false);
      return locks.acquire('held');
    });
    expect([await isFree('released'), held.held]).toEqual([true, true]);
    await held.release();
    await until(() => isFree('held'));
  });

  test('a transaction that never ends loses its lock at maxHold, and could then not commit', async () => {
    const [{ bank, locks, pay }, { name, payments }] = [await open(typeOrm(urls.postgres!)), await counter()];
    const [paid, woken] = [gate(), gate()];
    const stuck = bank.transaction(async () => {
      await locks.withLock(name, () => pay(name), { ttl: 500, maxHold: 500 });
      paid.open();
      await woken.opened;
    });
    await paid.opened;
    await locks.withLock(name, () => {});
    woken.open();
    await expect(stuck).rejects.toMatchObject({ code: 'LOCK_LOST', keys: [name] });
    expect(await payments()).toBe(0);
  });

  test('x then y against y then x ends in a timeout that names what is held', async () => {
    const { bank, locks } = await open(typeOrm(urls.postgres!));
    const [x, y] = [gate(), gate()];
    const cross = (first: string, second: string, mine: typeof x, theirs: typeof x, wait: number) =>
      bank.transaction(async () => {
        await locks.withLock(first, () => mine.open());
        await theirs.opened;
        return locks.withLock(second, () => 'done', { wait });
      });
    const outcomes = [cross('x', 'y', x, y, 50).catch((error) => error.message), cross('y', 'x', y, x, 10_000)];
    expect(await Promise.all(outcomes)).toEqual([expect.stringMatching(/["']y["'].*["']x["']/), 'done']);
  });

  test('transactions that run side by side under one lock take turns until their commits', async () => {
    const [{ bank, locks }, { name, total }] = [await open(typeOrm(urls.postgres!)), await counter()];
    const add = () => bank.transaction(() => bank.add(name).then(() => sleep(5)));
    await locks.withLock(name, () => Promise.all([add(), add(), add()]));
    expect(await total()).toBe(3);
  });

  test('a call in a turn keeps the key until its commit, and each call passes the fence', async () => {
    const [{ bank, locks }, { name, total }] = [await open(typeOrm(urls.postgres!)), await counter()];
    const add = () => locks.withLock(name, () => locks.fence().then(() => bank.add(name)), { callsPerTurn: 16 });
    const unfenced = () => locks.withLock(name, () => bank.add(name), { callsPerTurn: 16 });
    for (const work of [add, unfenced])
      await Promise.all([1, 2, 3, 4, 5, 6].map(() => bank.transaction(() => work().then(() => sleep(3)))));
    expect(await total()).toBe(12);
  });

  test('a loss that only the release shows is reported, and the error says that the transaction has committed', async () => {
    // A server that finds, at each release, that the lock is no longer there.
    const real = memory();
    const connect: Strategy['connect'] = async (...args) => {
      const backend = await real.connect(...args);
      const request = backend.request.bind(backend);
      backend.request = (...given) => {
        const ticket = request(...given);
        const release = ticket.release.bind(ticket);
        return Object.assign(ticket, { release: () => release().then(() => 'gone' as const) });
      };
      return backend;
    };
    const { bank, pay, locks } = await open(typeOrm(urls.postgres!), { strategy: { ...real, connect } });
    const { name, payments } = await counter();
    const robbed = bank.transaction(() => locks.withLock(name, () => pay(name)));
    await expect(robbed).rejects.toMatchObject({
      code: 'LOCK_LOST',
      message: expect.stringMatching(/has been committed/),
    });
    expect(await payments()).toBe(1);
  });

  test('transactions: false leaves the libraries alone', async () => {
    const { bank, locks, isFree } = await open(typeOrm(urls.postgres!), { transactions: false });
    expect(await bank.transaction(() => locks.withLock('key', () => {}).then(() => isFree('key')))).toBe(true);
  });

  test('once with transaction: false is stored at once, whatever the transaction does', async () => {
    const { bank, locks } = await open(typeOrm(urls.postgres!));
    const send = (result: number) => locks.once('mail', () => result, { keep: '1h', transaction: false });
    await expect(bank.transaction(() => send(1).then(() => Promise.reject(new Error('No.'))))).rejects.toThrow('No.');
    expect(await send(2)).toBe(1);
  });

  test('mocks, and providers that throw when they are read, are left alone', async () => {
    const anything: any = new Proxy(jest.fn(), {
      get: (_, name) => (name === 'then' || typeof name === 'symbol' ? undefined : anything),
    });
    const defined = jest.fn((_target: object, _name: string | symbol) => true);
    const mock = new Proxy(
      {},
      {
        get: (_, name) => (/^(then|on[A-Z]|before)/.test(String(name)) ? undefined : anything[name]),
        defineProperty: defined,
      },
    );
    const values = [
      mock,
      new Proxy(
        {},
        { get: (_, name) => (/ransaction|Provider|options/.test(String(name)) ? JSON.parse('') : undefined) },
      ),
    ];
    await startApp(
      { strategy: memory() },
      { providers: values.map((useValue, index) => ({ provide: `${index}`, useValue })) },
    );
    expect(defined.mock.calls.filter(([, name]) => /transaction|fork/i.test(String(name)))).toEqual([]);
  });

  test.each(['typeorm-transactional', '@nestjs-cls/transactional'])(
    'a tick whose transaction of %s rolls back is not done, in either order of the decorators',
    async (library) => {
      const job = await Child.start('transactional-job', { url: urls.postgres });
      for (const outermost of ['@Transactional', '@OncePerTick'])
        expect(await job.call('bill', library, outermost)).toEqual({ runs: [0, 0, 0, 1], billed: [0, 1] });
    },
  );

  describe("a TypeORM subscriber's locked call", () => {
    async function openWith(hook: string, call: (bank: OpenBank) => unknown) {
      const library = await typeOrm(urls.postgres!);
      const opened = await open(library);
      const [{ useValue: source }] = library.metadata.providers as [ValueProvider<DataSource>];
      source.subscribers.push({ [hook]: () => call(opened) });
      return opened;
    }

    test.each(['beforeTransactionCommit', 'afterTransactionCommit'])('re-enters if %s awaits it', async (hook) => {
      const tokens: number[] = [];
      const note = ({ locks }: OpenBank) =>
        locks.withLock('key', (lock) => tokens.push(lock.fencingToken), { wait: 0 });
      const opened = await openWith(hook, note);
      await opened.bank.transaction(() => note(opened));
      expect([tokens, await opened.isFree('key')]).toEqual([[tokens[0], tokens[0]], true]);
    });

    test.each([
      ['beforeTransactionCommit', 'committed', 2],
      ['afterTransactionRollback', rollBack.message, 1],
    ])('runs after the transaction if %s leaves it bare', async (hook, outcome, expected) => {
      const { name, total } = await counter();
      const { bank } = await openWith(hook, (opened) => void opened.bank.add(name));
      const work = () => bank.add(name).then(() => outcome === 'committed' || Promise.reject(rollBack));
      expect(await outcomeOf(bank.transaction(work))).toBe(outcome);
      await until(async () => (await total()) === expected);
    });
  });

  describe('with two data sources', () => {
    async function openTwo() {
      const [first, second] = [await open(typeOrm(urls.postgres!)), await open(typeOrm(urls.mysql!))];
      return { ...first, other: second.bank };
    }

    test('a lock in the inner transaction is kept until the outer one has ended', async () => {
      const [{ bank, other }, { name, total }] = [await openTwo(), await counter()];
      const add = () => bank.transaction(() => other.transaction(() => bank.add(name)).then(() => sleep(5)));
      await Promise.all([add(), add(), add()]);
      expect(await total()).toBe(3);
    });

    test('inner transactions that run side by side take turns until their commits', async () => {
      const [{ bank, other }, { name, total }] = [await openTwo(), await newCounter(urls.mysql!)];
      const add = () => other.transaction(() => other.add(name).then(() => sleep(5)));
      await bank.transaction(() => Promise.all([add(), add(), add()]));
      expect(await total()).toBe(3);
    });

    test('an inner transaction that outlasts the outer one keeps its lock', async () => {
      const { bank, other, locks, isFree } = await openTwo();
      const [locked, done] = [gate(), gate()];
      let inner!: Promise<unknown>;
      await bank.transaction(async () => {
        inner = other.transaction(() => locks.withLock('key', () => {}).then(() => (locked.open(), done.opened)));
        await locked.opened;
      });
      const freeMeanwhile = await isFree('key');
      done.open();
      await inner;
      expect([freeMeanwhile, await isFree('key')]).toEqual([false, true]);
    });
  });

  describe('with Knex', () => {
    test('a callback that commits by hand still does so, unless its lock is lost', async () => {
      const [library, { name, payments }] = [await knexAt(urls.postgres!), await counter()];
      const { locks } = await open(library);
      const pay = (then: () => unknown) =>
        library.database.transaction((trx) => {
          trx('payments')
            .insert({ id: name })
            .then(then)
            .then(() => trx.commit('paid'));
        });
      const lose = () => locks.detach(() => locks.revoke(name));
      await expect(locks.withLock(name, () => pay(lose))).rejects.toMatchObject({ code: 'LOCK_LOST' });
      expect(await payments()).toBe(0);
      expect(await locks.withLock(name, () => pay(() => {}))).toBe('paid');
      expect(await payments()).toBe(1);
    });

    test('once is not refused after the commit, in a hook or in the callback itself', async () => {
      const library = await knexAt(urls.postgres!);
      const { locks } = await open(library);
      const mail = (key: string) => locks.once(key, () => 'sent', { keep: '1h' }).catch((error) => error.code);
      const mails: Promise<unknown>[] = [];
      await library.database.transaction(async (trx) => void mails.push(trx.executionPromise.then(() => mail('hook'))));
      await library.database.transaction((trx) => void mails.push(trx.commit().then(() => mail('by hand'))));
      expect(await Promise.all(mails)).toEqual(['sent', 'sent']);
    });

    test('a transaction still has its events, runs a returned builder once, and works without a callback', async () => {
      const [library, { name, payments }] = [await knexAt(urls.postgres!), await counter()];
      await open(library);
      const sent: string[] = [];
      const transaction: any = library.database.transaction((trx) => trx('payments').insert({ id: name }));
      await transaction.on('query', ({ sql }: any) => sent.push(sql.slice(0, 5)));
      expect([sent, await payments()]).toEqual([['BEGIN', 'inser', 'COMMI'], 1]);
      const manual = await library.database.transaction();
      await manual.rollback();
      expect(manual.isCompleted()).toBe(true);
    });
  });

  describe('locks.transaction', () => {
    const begin = <T>(run: (tx: Connection) => Promise<T>) => transactionAt(urls.postgres!, run);
    const newLocks = async () => (await startApp({ strategy: memory(), snowflake: false })).locks;

    test('keeps locks and checks the commit, also if the client loses the async context', async () => {
      const [locks, { name, total, payments }] = [await newLocks(), await counter()];
      const forgetful = AsyncResource.bind(begin);
      const add = (tx: Connection) =>
        locks.withLock(name, async () => {
          const [row] = await tx.rows(`SELECT total FROM counters WHERE name = '${name}'`);
          await tx.run(`UPDATE counters SET total = ${row.total + 1} WHERE name = '${name}'`);
        });
      await Promise.all(
        [1, 2, 3].map(() => locks.transaction(forgetful, (tx: Connection) => add(tx).then(() => sleep(5)))),
      );
      const pay = (tx: Connection) =>
        tx.run(`INSERT INTO payments VALUES ('${name}')`).then(() => locks.detach(() => locks.revoke(name)));
      await expect(locks.withLock(name, () => locks.transaction(forgetful, pay))).rejects.toMatchObject({
        code: 'LOCK_LOST',
      });
      expect([await total(), await payments()]).toEqual([3, 0]);
    });

    test("gives the work's result from a client that tries again and returns nothing", async () => {
      const locks = await newLocks();
      let attempts = 0;
      const work = () =>
        locks.withLock('key', () => (++attempts === 1 ? Promise.reject(new Error('Conflict.')) : attempts), {
          wait: 0,
        });
      expect(await locks.transaction(async (run) => void (await begin(run).catch(() => begin(run))), work)).toBe(2);
    });

    test('names the remedy for a missing query, a client that returns early, and wrong arguments', async () => {
      const locks = await newLocks();
      await expect(locks.withLock('key', () => locks.transaction(begin, () => locks.fence()))).rejects.toThrow(
        'its option query',
      );
      await expect(
        locks.transaction(
          async (run) => void run(0),
          () => sleep(5),
        ),
      ).rejects.toThrow('returned before the work');
      for (const args of [[], [begin], [begin, () => {}, { query: 'a' }], [begin, () => {}, { qeury: 1 }]])
        await expect((locks as any).transaction(...args)).rejects.toMatchObject({ code: 'OPTIONS_INVALID' });
    });
  });

  test("on MariaDB, the fence refuses exactly the transactions that read before the last holder's commit", async () => {
    const [{ bank, locks, query }, { name, total }] = [await open(typeOrm(urls.mysql!)), await newCounter(urls.mysql!)];
    const add = (before: () => unknown) =>
      bank.transaction(async () => {
        await before();
        await locks.withLock(name, () => locks.fence().then(() => bank.add(name)));
      });
    const read = () => query('SELECT * FROM counters');
    const addElsewhere = AsyncResource.bind(() => add(() => {}));
    // The first time, the key's row is missing from the snapshot. The second time it is old.
    for (const expected of [1, 2]) {
      await expect(add(() => read().then(addElsewhere))).rejects.toThrow(/snapshot.*READ COMMITTED/);
      expect(await total()).toBe(expected);
    }
    await add(read);
    await Promise.all([1, 2, 3, 4, 5].map(() => add(() => {})));
    expect(await total()).toBe(8);
  });

  test('on MariaDB, a fence inside exactly once refuses nobody, and new keys do not block each other', async () => {
    const [{ bank, locks }, { name, total }] = [await open(typeOrm(urls.mysql!)), await newCounter(urls.mysql!)];
    const add = () => locks.withLock(name, () => locks.fence().then(() => bank.add(name)));
    const keys = [1, 2, 3, 4, 5, 6].map((number) => `${name} ${number}`);
    await Promise.all(
      keys.map((key) => bank.transaction(() => locks.once(key, add, { keep: '1h', transaction: true }))),
    );
    expect(await total()).toBe(6);

    await rowsAt(urls.mysql!, 'TRUNCATE distributed_fence');
    let fenced = 0;
    const fence = () => locks.fence().then(() => (fenced++, until(() => fenced === 6, 10_000)));
    await Promise.all(keys.map((key) => locks.withLock(key, () => bank.transaction(fence))));
  });
}
