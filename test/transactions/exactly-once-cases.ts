import { describe, expect, test } from '@jest/globals';
import { memory, onceSchema, type LockService, type OnceOptions } from 'nestjs-distributed';
import { redis } from 'nestjs-distributed/redis';
import { startApp } from '../support/app.js';
import { Child } from '../support/child.js';
import { onCleanup } from '../support/cleanup.js';
import { RedisServer } from '../support/redis-server.js';
import { gate, sleep, until } from '../support/time.js';
import { connect, dialectAt, newCounter, rowsAt, transactionAt, type Connection } from './databases.js';

const ISOLATIONS = ['READ COMMITTED', 'REPEATABLE READ'];
const newLocks = async (options = {}) => (await startApp({ strategy: memory(), snowflake: false, ...options })).locks;

/** One call of `once` in a transaction of its own, which runs `after` before it commits. */
function onceAt(
  url: string,
  locks: LockService,
  key: string,
  handler: (tx: Connection) => unknown,
  { isolation, after, ...options }: Partial<OnceOptions> & { isolation?: string; after?: () => unknown } = {},
) {
  const work = async (tx: Connection) => {
    const all = { keep: '1h', transaction: true, dialect: dialectAt(url), ...options };
    const result = await locks.once(key, () => handler(tx), all);
    await after?.();
    return result;
  };
  return locks.transaction((run) => transactionAt(url, run, isolation), work, { query: (tx, sql) => tx.run(sql) });
}

const paying = (id: string, result: unknown) => (tx: Connection) =>
  tx.run(`INSERT INTO payments VALUES ('${id}')`).then(() => result);

const BLOCKED = {
  postgres: 'SELECT 1 FROM pg_locks WHERE NOT granted',
  mysql: "SELECT 1 FROM information_schema.processlist WHERE info LIKE 'INSERT INTO%'",
};
const untilBlocked = (url: string) => until(async () => (await rowsAt(url, BLOCKED[dialectAt(url)])).length);

export function exactlyOnceCases(urls: Record<string, string>) {
  test('after kill -9 at each step, in each database and isolation level, a retry leaves one row', async () => {
    const payer = await Child.start('stopping-payer', { url: urls.redis });
    const stopped = [];
    for (const url of [urls.postgres!, urls.mysql!]) {
      for (const isolation of ISOLATIONS) {
        for (let step = 1, committed = false; !committed; step++) {
          const counter = await newCounter(url);
          committed = await payer.call('pay', url, isolation, counter.name, step);
          stopped.push({ url, isolation, committed, ...counter });
        }
      }
    }
    await payer.kill('SIGKILL');
    const locks = await newLocks({ strategy: redis({ url: urls.redis }) });
    expect(stopped).toHaveLength(2 * (6 + 8));
    await Promise.all(
      stopped.map(async ({ url, isolation, committed, name, payments }) => {
        const result = await onceAt(url, locks, name, paying(name, 'retry'), { isolation });
        expect([result, await payments()]).toEqual([committed ? 'first' : 'retry', 1]);
      }),
    );
  });

  describe.each(['postgres', 'mysql'] as const)('on %s', (dialect) => {
    const once = (...args: Parameters<typeof onceAt> extends [string, ...infer Rest] ? Rest : never) =>
      onceAt(urls[dialect]!, ...args);

    test.each(ISOLATIONS)('under %s, one of the waiters books after a rollback', async (isolation) => {
      const [locks, { name, payments }] = [await newLocks(), await newCounter(urls[dialect]!)];
      const [booked, queued] = [gate(), gate()];
      const after = () => (booked.open(), queued.opened.then(() => Promise.reject(new Error('No.'))));
      const first = once(locks, name, paying(name, 0), { isolation, after }).catch((error) => error.message);
      await booked.opened;
      const waiters = [1, 2, 3, 4].map((number) => once(locks, name, paying(name, number), { isolation }));
      await until(async () => (await locks.inspect(name)).waiting === 4);
      queued.open();
      const results = await Promise.all(waiters);
      expect([await first, new Set(results).size, await payments()]).toEqual(['No.', 1, 1]);
      expect(results[0]).not.toBe(0);
    });

    test.each(ISOLATIONS)('under %s, a flush of the lock server repeats nothing', async (isolation) => {
      const server = await RedisServer.start();
      const [{ name, payments }, start] = [
        await newCounter(urls[dialect]!),
        () => newLocks({ strategy: redis({ url: server.url }) }),
      ];
      const [one, two] = [await start(), await start()];
      expect(await once(one, name, paying(name, 'first'), { isolation })).toBe('first');
      await server.admin.flushall();
      expect(await once(two, name, paying(name, 'second'), { isolation })).toBe('first');
      expect(await payments()).toBe(1);
    });

    test.each(ISOLATIONS)('under %s, two callers who both have the lock book once', async (isolation) => {
      const [one, two, { name, payments }] = [await newLocks(), await newLocks(), await newCounter(urls[dialect]!)];
      const booked = gate();
      const after = () => (booked.open(), untilBlocked(urls[dialect]!));
      const first = once(one, name, paying(name, 'first'), { isolation, after });
      await booked.opened;
      const second = () => once(two, name, paying(name, 'second'), { isolation });
      const outcome = await second().catch((error) => error.code);
      expect(outcome).toBe(dialect === 'postgres' && isolation === 'REPEATABLE READ' ? '40001' : 'first');
      expect([await first, await second(), await payments()]).toEqual(['first', 'first', 1]);
    });

    test('a forget during a run waits for its commit, and removes its result', async () => {
      const [locks, url, ran] = [await newLocks(), urls[dialect]!, gate()];
      const first = once(locks, 'price', () => 'old', { after: () => (ran.open(), untilBlocked(url)) });
      await ran.opened;
      const forgotten = await locks.forget('price', { transaction: (sql) => rowsAt(url, sql), dialect });
      expect([await first, forgotten, await once(locks, 'price', () => 'new')]).toEqual(['old', true, 'new']);
    });

    describe("a forget inside the key's own run", () => {
      const onAnotherConnection = () => ({ transaction: (sql: string) => rowsAt(urls[dialect]!, sql), dialect });
      /** The call's error or result, unless it is still waiting after five seconds. */
      const promptly = (call: Promise<unknown>) =>
        Promise.race([call.catch((error) => error.message), sleep(5000, 'still waiting', { ref: false })]);

      test('is refused at once on another connection, until the transaction has ended', async () => {
        const locks = await newLocks();
        const outcomes: unknown[] = [];
        const forget = async () => outcomes.push(await promptly(locks.forget('own', onAnotherConnection())));
        expect(await once(locks, 'own', () => forget().then(() => 'first'), { after: forget })).toBe('first');
        const refusal = expect.stringMatching(/^forget for 'own' did not run.*another connection/);
        expect(outcomes).toEqual([refusal, refusal]);
        expect(await once(locks, 'own', () => 'second')).toBe('first');
        expect(await locks.forget('own', onAnotherConnection())).toBe(true);
      });

      test('is refused in a transaction that we do not see too, and works for another key', async () => {
        const locks = await newLocks();
        const handler = () =>
          Promise.all(['unseen', 'other'].map((key) => promptly(locks.forget(key, onAnotherConnection()))));
        const outcomes = await transactionAt(urls[dialect]!, ({ run }) =>
          locks.once('unseen', handler, { keep: '1h', transaction: run, dialect }),
        );
        expect(outcomes).toEqual([expect.stringContaining('another connection'), false]);
      });

      test("works on the run's own connection, and the run then stores nothing", async () => {
        const locks = await newLocks();
        const forgetting = (transaction: (tx: Connection) => true | Connection['run']) => (tx: Connection) =>
          locks.forget('same', { transaction: transaction(tx), dialect });
        for (const handler of [forgetting(() => true), forgetting((tx) => (sql) => tx.run(sql))])
          expect(await once(locks, 'same', handler)).toBe(false);
        expect(await once(locks, 'same', () => 'ran')).toBe('ran');
      });

      test('waits for the commit if nothing awaits it', async () => {
        const locks = await newLocks();
        let forgotten!: Promise<boolean>;
        const handler = () => void (forgotten = locks.forget('later', onAnotherConnection()));
        await once(locks, 'later', handler, { after: () => untilBlocked(urls[dialect]!) });
        expect([await forgotten, await once(locks, 'later', () => 'ran')]).toEqual([true, 'ran']);
      });
    });

    test("keys and results are stored whole, and users' text never becomes SQL", async () => {
      const locks = await newLocks();
      const text = `'); DROP TABLE payments; -- ? :name $1 \\ \0 \ud800 é😀`;
      const result = { text, at: new Date(5), large: 'é'.repeat(100_000) };
      for (const handler of [() => result, () => 'again'])
        expect(await once(locks, text, handler, { fingerprint: text })).toEqual(result);
      await expect(once(locks, text, () => 1, { fingerprint: 'other' })).rejects.toMatchObject({ code: 'KEY_REUSED' });
      for (const key of ['case', 'CASE', 'case ']) expect(await once(locks, key, () => key)).toBe(key);
      for (const handler of [() => undefined, () => 1]) expect(await once(locks, 'nothing', handler)).toBeUndefined();
    });

    test('each namespace and each table has results of its own', async () => {
      const [shop, bank] = [await newLocks({ namespace: 'shop' }), await newLocks({ namespace: 'bank' })];
      const elsewhere = () => once(shop, 'apart', () => 3, { table: ' Order ' });
      await expect(elsewhere()).rejects.toThrow(`onceSchema('${dialect}', 'Order')`);
      await rowsAt(urls[dialect]!, onceSchema(dialect, 'Order'));
      expect([await once(shop, 'apart', () => 1), await once(bank, 'apart', () => 2), await elsewhere()]).toEqual([
        1, 2, 3,
      ]);
    });

    test("an expired result is ignored, and the manual's statement prunes only such rows", async () => {
      const [locks, url, table] = [await newLocks(), urls[dialect]!, 'pruned'];
      await rowsAt(url, onceSchema(dialect, table));
      for (const key of ['reused', 'left']) await once(locks, key, () => 'old', { keep: 1, table });
      await sleep(5);
      for (const result of ['new', 'newer'])
        expect(await once(locks, 'reused', () => result, { keep: '400d', table })).toBe('new');
      await rowsAt(url, `DELETE FROM pruned WHERE expires_at < ${dialect === 'mysql' ? 'UTC_TIMESTAMP(3)' : 'now()'}`);
      const kept = await rowsAt(url, 'SELECT expires_at FROM pruned');
      expect(kept.map((row) => Math.round((row.expires_at - Date.now()) / 86_400_000) >= 399)).toEqual([true]);
    });

    test('a function runs the SQL in a transaction that we do not see, but never outside one', async () => {
      const [locks, url] = [await newLocks(), urls[dialect]!];
      const call = (result: number, transaction: Connection['run']) =>
        locks.once('by hand', () => result, { keep: '1h', transaction, dialect });
      const idle = await connect(url);
      onCleanup(idle.end);
      await expect(call(1, idle.run)).rejects.toThrow('outside a transaction');
      await expect(call(2, async () => {})).rejects.toThrow('gave back no rows');
      for (const result of [3, 4]) expect(await transactionAt(url, (tx) => call(result, tx.run))).toBe(3);

      const forget = () => locks.forget('by hand', { transaction: idle.run, dialect });
      expect([await forget(), await forget()]).toEqual([true, false]);
      expect(await transactionAt(url, (tx) => call(5, tx.run))).toBe(5);
    });

    test('an error is not stored, and a result that cannot be stored rolls the work back', async () => {
      const [locks, { name, payments }] = [await newLocks(), await newCounter(urls[dialect]!)];
      await transactionAt(urls[dialect]!, async ({ run }) => {
        const failing = locks.once(name, () => Promise.reject(new Error('No.')), {
          keep: '1h',
          transaction: run,
          dialect,
        });
        await expect(failing).rejects.toThrow('No.');
      });
      await expect(once(locks, name, paying(name, new (class Entity {})()))).rejects.toThrow(
        /Entity.*only if its transaction/,
      );
      expect([await once(locks, name, paying(name, 1)), await payments()]).toEqual([1, 1]);
    });

    test('calls and fences for different keys run side by side in one transaction', async () => {
      const [locks, keys] = [await newLocks(), ['a', 'b', 'c'].map((key) => `side by side ${key}`)];
      const results = await transactionAt(urls[dialect]!, ({ run }) => {
        const handler = (key: string) => () => locks.fence(run, { dialect }).then(() => key);
        return Promise.all(keys.map((key) => locks.once(key, handler(key), { keep: '1h', transaction: run, dialect })));
      });
      expect(results).toEqual(keys);
    });

    test('calls for one key in one transaction run once, and a call inside its own handler is refused', async () => {
      const [locks, url] = [await newLocks(), urls[dialect]!];
      const call = (key: string, handler: () => unknown) =>
        locks.once(key, handler, { keep: '1h', transaction: true, dialect });
      const work = async () => {
        await expect(call('inside', () => call('inside', () => 1))).rejects.toThrow(
          'inside the handler of that same key',
        );
        return Promise.all([1, 2, 3].map((number) => call('thrice', () => sleep(2, number))));
      };
      const query = (tx: Connection, sql: string) => tx.run(sql);
      expect(await locks.transaction((run) => transactionAt(url, run), work, { query })).toEqual([1, 1, 1]);
    });
  });

  test('a call for the same key that the handler does not await gets the result afterwards', async () => {
    const [locks, url] = [await newLocks(), urls.postgres!];
    const own = await connect(url);
    onCleanup(own.end);
    await own.run('BEGIN');
    let second!: Promise<unknown>;
    await onceAt(url, locks, 'unawaited', () => {
      second = locks.once('unawaited', () => 2, { keep: '1h', transaction: own.run }).catch((error) => error);
      return 1;
    });
    expect(await second).toBe(1);
  });

  test('a transaction waits for a running handler before its commit, and for one that hangs only a while', async () => {
    const { locks, logs } = await startApp({ strategy: memory(), snowflake: false });
    const [url, { name, payments }] = [urls.postgres!, await newCounter(urls.postgres!)];
    /** The transaction's own work ends as soon as the handler has begun. */
    async function leave(key: string, meanwhile: () => unknown) {
      const begun = gate();
      let call!: Promise<unknown>;
      const work = (tx: Connection) => {
        const handler = async () => (begun.open(), await meanwhile(), paying(name, 'first')(tx));
        call = locks.once(key, handler, { keep: '1h', transaction: true });
        return Promise.race([call, begun.opened]);
      };
      await locks.transaction((run) => transactionAt(url, run), work, { query: (tx, sql) => tx.run(sql) });
      return { call };
    }
    await leave(name, () => sleep(20));
    expect([await onceAt(url, locks, name, paying(name, 'second')), await payments()]).toEqual(['first', 1]);

    const woken = gate();
    const { call } = await leave('hangs', () => woken.opened);
    woken.open();
    await expect(call).rejects.toThrow(/closed/);
    expect(logs.filter((line) => line.includes('still running'))).toEqual([expect.stringContaining("'hangs'")]);
  });

  test("PostgreSQL gets the lock's ttl as the limit on a transaction that sits idle on our row", async () => {
    const show = (tx: Connection) =>
      tx.rows('SHOW idle_in_transaction_session_timeout').then(([row]) => Object.values(row));
    expect(await onceAt(urls.postgres!, await newLocks(), 'idle', show, { ttl: '40s' })).toEqual(['40s']);
  });

  test.each([{ transaction: {} }, { transaction: 'yes' }, { table: 'a' }, { transaction: true, table: 'a; b' }])(
    'the options %j are refused',
    async (options) => {
      const call = (await newLocks()).once('key', () => 1, { keep: '1h', ...(options as object) });
      await expect(call).rejects.toThrow(/(transaction|table) in once's options/);
    },
  );
}
