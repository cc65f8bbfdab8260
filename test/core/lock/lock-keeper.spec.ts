import { expect, jest, test } from '@jest/globals';
import { memory } from 'nestjs-distributed';
import { asEvent } from '../../../lib/core/lock/call-chain.js';
import { startApp } from '../../support/app.js';
import { onCleanup } from '../../support/cleanup.js';
import { gate, sleep, until } from '../../support/time.js';

const ignore = () => {};

/** Transactions with no database. `commits` gets a transaction's name once `committing` has settled. */
async function start(options = {}) {
  const started = await startApp({ strategy: memory(), ...options });
  const commits: string[] = [];
  const transaction = <T>(name: string, work: () => T, committing?: () => unknown) =>
    started.locks.transaction(async (run) => (await run({}), await committing?.(), commits.push(name)), work);
  return { ...started, transaction, commits };
}

test('calls that still wait when their transaction rolls back never run, awaited or not', async () => {
  const { locks, transaction, logs } = await start();
  const rival = await locks.acquire('credit');
  const ran: string[] = [];
  const credit = () => locks.withLock('credit', () => ran.push('credit'));
  const failed = transaction('transfer', () => {
    void credit();
    return Promise.all([credit(), sleep(5).then(() => Promise.reject(new Error('no money')))]);
  });
  await expect(failed).rejects.toThrow('no money');
  await rival.release();
  await locks.withLock('credit', () => sleep(5));
  expect([ran, logs.filter((line) => line.includes('rolled back')).length]).toEqual([[], 1]);
});

test("a transaction doesn't commit under a lost lock whose handler has returned on its signal", async () => {
  const { locks, transaction, commits } = await start();
  const finish = gate();
  let work!: Promise<unknown>;
  const holder = locks.withLock('key', ({ signal }) => {
    work = transaction('deposed', () => finish.opened);
    return until(() => signal.aborted);
  });
  await Promise.allSettled([locks.revoke('key'), holder]);
  finish.open();
  await expect(work).rejects.toMatchObject({ code: 'LOCK_LOST', keys: ['key'] });
  expect(commits).toEqual([]);
});

test('a lock that is lost during the commit is reported, with the commit', async () => {
  const { locks, transaction } = await start();
  const call = transaction(
    'slow',
    () => locks.withLock('key', ignore),
    () => locks.revoke('key'),
  );
  await expect(call).rejects.toMatchObject({
    code: 'LOCK_LOST',
    message: expect.stringContaining('has been committed'),
  });
});

test('an event that holds one key has the usual wait for another, so two events cannot block each other for ever', async () => {
  const { locks, transaction } = await start({ lock: { wait: 30 } });
  await locks.acquire('taken');
  const both = () => Promise.all(['free', 'taken'].map((key) => locks.withLock(key, ignore)));
  const timesOut = { code: 'LOCK_TIMEOUT', keys: ['taken'] };
  await expect(asEvent(() => transaction('listener', both))).rejects.toMatchObject(timesOut);
  await expect(asEvent(() => locks.acquire('free').then(() => locks.withLock('taken', ignore)))).rejects.toMatchObject(
    timesOut,
  );
});

test("an event's listener waits for the commit, also when another listener's transaction has emitted it", async () => {
  const { locks, transaction, commits } = await start();
  const seen = gate<string[]>();
  const second = () => locks.withLock('second', () => seen.open([...commits]));
  const first = () => transaction('listener', () => (void asEvent(second), sleep(10)));
  await transaction('emitter', () => void asEvent(() => sleep(5).then(first)));
  expect(await seen.opened).toEqual(['emitter', 'listener']);
});

test('events that wait for long inside transactions are logged once, with the remedy, and still run', async () => {
  jest.useFakeTimers();
  onCleanup(() => jest.useRealTimers());
  const { locks, transaction, logs, commits } = await start();
  const rival = await locks.acquire('key');
  const listen = (name: string) => asEvent(() => transaction(name, () => locks.withLock('key', ignore)));
  const listeners = ['first', 'second'].map(listen);
  const warnings = () => logs.filter((line) => line.includes('@WithLock above @Transactional'));
  await jest.advanceTimersByTimeAsync(9000);
  expect(warnings()).toEqual([]);
  await jest.advanceTimersByTimeAsync(2000);
  await rival.release();
  await Promise.all(listeners);
  expect([warnings(), commits]).toEqual([[expect.stringContaining("'key'")], ['first', 'second']]);
});

test('a call that waits behind its own transaction asks for itself when the first call gives up', async () => {
  const { locks, transaction } = await start();
  const rival = await locks.acquire('key');
  const outcomes = transaction('outer', () =>
    Promise.all([
      transaction('hasty', () =>
        locks.withLock('key', ignore, { wait: 10 }).catch(() => rival.release().then(() => second.opened)),
      ),
      transaction('patient', () => locks.withLock('key', () => (second.open(), 'ran'))),
    ]),
  );
  const second = gate();
  expect(await outcomes).toEqual([undefined, 'ran']);
});
