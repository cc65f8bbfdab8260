import { readFileSync } from 'node:fs';
import { beforeEach, describe, expect, jest, test } from '@jest/globals';
import { BackendUnavailableError, createDistributed, memory, type Lock, type Strategy } from 'nestjs-distributed/core';
import type { Locker } from '../../../lib/core/lock/locker.js';
import { Job, MAX_CATCH_UP, type CatchUp } from '../../../lib/core/ticks/job.js';
import { every, type Schedule } from '../../../lib/core/ticks/schedule.js';
import { decodeTickRecord, encodeTickRecord } from '../../../lib/core/ticks/tick-record.js';
import { onCleanup } from '../../support/cleanup.js';
import { gate } from '../../support/time.js';

const MINUTE = 60_000;
const START = Date.parse('2027-01-01T00:00Z');
const MODES = ['latest', 'all', false] as const;

/** The server. Times in these tests are minutes after `START` on its clock, and a job ticks each minute. */
let server: { locks: Strategy; records: Map<string, string>; ahead: number; requests: number };
/** The ticks that have been begun, by any instance. */
let begun: number[];

beforeEach(() => {
  jest.useFakeTimers({ now: START + MINUTE / 2 });
  onCleanup(() => jest.useRealTimers());
  server = { locks: memory(), records: new Map(), ahead: 0, requests: 0 };
  begun = [];
});

const minutes = (moment: number) => (moment - START) / MINUTE;
const goTo = (minute: number) => jest.advanceTimersByTimeAsync(START + minute * MINUTE - server.ahead - Date.now());
const pause = (ms: number) => new Promise((resolve) => setTimeout(resolve, ms));
const range = (from: number, to: number) => Array.from({ length: to - from + 1 }, (_, index) => from + index);

interface Options {
  catchUp?: CatchUp;
  schedule?: Schedule;
  work?(tick: number, lock: Lock): unknown;
  /** While it is `'down'`, requests for the record fail. With `'deaf'` they are applied, and their answers are lost. `'full'` allows only reading. */
  link?: 'up' | 'down' | 'deaf' | 'full';
  latency?: number;
}

async function start(options: Options = {}) {
  const self = { catchUp: 'latest' as CatchUp, schedule: every(MINUTE) as Schedule | undefined, ...options };
  const logs: string[] = [];
  const level = (name: string) => (message: string) => void logs.push(`${name}: ${message}`);
  const logger = { log: level('log'), warn: level('warn'), error: level('error') };
  const update = async (key: string, change: (stored: string | undefined, now: number) => string | undefined) => {
    server.requests++;
    if (self.latency) await pause(self.latency);
    const record = self.link === 'down' ? undefined : change(server.records.get(key), Date.now() + server.ahead);
    if (self.link === 'full' && record === undefined) return;
    if (record !== undefined && self.link !== 'full') server.records.set(key, record);
    if ((self.link ?? 'up') !== 'up') throw new BackendUnavailableError('No answer.');
  };
  let noticeLoss!: () => Promise<void>;
  const connect: Strategy['connect'] = async (context) => {
    noticeLoss = context.restoreRecords!;
    return Object.assign(await server.locks.connect(context), { ticks: { update } });
  };
  const strategy = { ...server.locks, connect };
  const lock = { maxHold: 1000, wait: 0 };
  const { locks, close } = await createDistributed({ strategy, snowflake: false, shutdownTimeout: 0, lock, logger });
  const { locker } = locks as unknown as { locker: Locker };
  const run = ({ due }: { due: Date }, held: Lock) => (begun.push(minutes(+due)), self.work?.(minutes(+due), held));
  const { catchUp } = self;
  const job = new Job(
    locker,
    { key: 'job', settings: locker.settings({}), catchUp, schedule: () => self.schedule, run },
    logger,
  );
  const stop = () => (job.stop(), Promise.all([close(), jest.advanceTimersByTimeAsync(1)]));
  onCleanup(stop);
  job.wake();
  await jest.advanceTimersByTimeAsync(0);
  return Object.assign(self, { job, locks, logs, stop, noticeLoss });
}

const startThree = async (options?: Options) =>
  [await start(options), await start(options), await start(options)] as const;
/** Work that hangs in its first run, as a process that has died seems to. */
const hangsOnce = () => jest.fn(async () => {}).mockImplementationOnce(() => new Promise(() => {}));

describe.each(MODES)('with catchUp %s', (catchUp) => {
  test('three instances run each tick once, none from before the first start, and send nothing between ticks', async () => {
    const instances = await startThree({ catchUp, work: () => pause(2000) });
    await goTo(3.1);
    const { requests } = server;
    for (const { job } of instances) job.wake();
    await goTo(3.999);
    expect([begun, server.requests]).toEqual([[1, 2, 3], requests]);
    expect(instances.flatMap(({ logs }) => logs)).toEqual([]);
  });

  test('a wake-up that comes a little early, or twice, runs no tick early or twice', async () => {
    const { job } = await start({ catchUp });
    for (const [minute, ticks] of [
      [0.9999, []],
      [1.0001, [1]],
      [1.0002, [1]],
    ] as const) {
      await goTo(minute);
      job.wake();
      await jest.advanceTimersByTimeAsync(1);
      expect(begun).toEqual(ticks);
    }
  });

  test('another instance repeats the tick of a runner that loses its lock, at once', async () => {
    const [{ locks }] = await startThree({ catchUp, work: hangsOnce() });
    await goTo(1.5);
    void locks.revoke('job');
    await goTo(1.51);
    expect(begun).toEqual([1, 1]);
    await goTo(2.5);
    expect(begun).toEqual([1, 1, 2]);
  });

  test('a run that returns after its lock was lost does not count', async () => {
    const work = jest.fn(async (_: number, lock: Lock) => void (begun.length === 1 && (await pause(2000), lock.held)));
    const { locks, logs } = await start({ catchUp, work });
    await goTo(1.01);
    void locks.revoke('job');
    await goTo(1.5);
    expect(begun).toEqual([1, 1]);
    expect(logs.at(-1)).toBe(
      "warn: The job 'job' repeats the tick of 2027-01-01T00:01:00.000Z, whose last run did not end.",
    );
  });

  test('a run that was cut short is repeated first by the next instance to start', async () => {
    const first = await start({ catchUp, work: (_, lock) => new Promise((end) => (lock.signal.onabort = end)) });
    await goTo(1.5);
    await first.stop();
    await goTo(3.5);
    await start({ catchUp });
    await goTo(3.6);
    expect(begun).toEqual({ latest: [1, 1, 3], all: [1, 1, 2, 3], false: [1, 1] }[`${catchUp}`]);
  });

  const afterMissing2To4 = { latest: [1, 4, 5], all: [1, 2, 3, 4, 5], false: [1, 5] }[`${catchUp}` as const];

  test('ticks that fall in a deploy', async () => {
    const old = await start({ catchUp });
    await goTo(1.5);
    await old.stop();
    await goTo(4.01);
    await start({ catchUp });
    await goTo(4.02);
    expect(begun).toEqual(afterMissing2To4.slice(0, -1));
    await goTo(5.5);
    expect(begun).toEqual(afterMissing2To4);
  });

  test('ticks that fall in an outage, which is logged once', async () => {
    const instances = await startThree({ catchUp });
    await goTo(1.5);
    for (const instance of instances) instance.link = 'down';
    await goTo(4.5);
    for (const instance of instances) instance.link = 'up';
    await goTo(5.5);
    expect(begun).toEqual(afterMissing2To4);
    expect(instances[1].logs.filter((line) => line.startsWith('error'))).toEqual([
      "error: The job 'job' can't run for now, and keeps trying. No answer.",
    ]);
  });

  test("ticks that fall in a long run, which the module's maxHold doesn't end", async () => {
    await startThree({ catchUp, work: (tick) => tick === 1 && pause(3 * MINUTE + 1000) });
    await goTo(4.01);
    expect(begun).toEqual([1]);
    await goTo(5.5);
    expect(begun).toEqual(afterMissing2To4);
  });

  test('a run that throws is logged, and only with all is it tried again, at the next tick', async () => {
    const work = () => (begun.length <= 2 ? Promise.reject(new Error('No database.')) : undefined);
    const instances = await startThree({ catchUp, work });
    await goTo(1.9);
    expect(begun).toEqual([1]);
    expect(instances.flatMap(({ logs }) => logs)).toEqual([
      expect.stringMatching(/^error: The job 'job' failed for the tick of 2027-01-01T00:01:00.000Z\..* No database/),
    ]);
    await goTo(3.5);
    expect(begun).toEqual(catchUp === 'all' ? [1, 1, 1, 2, 3] : [1, 2, 3]);
  });

  test('a run that throws during a shutdown is repeated by another instance, and one that succeeds is not', async () => {
    const work = async () => (await pause(2000), begun.length === 1 && Promise.reject(new Error('Closed.')));
    const instances = await startThree({ catchUp, work });
    await goTo(1.01);
    instances[0].job.stop();
    await goTo(1.05);
    instances[1].job.stop();
    await goTo(2.5);
    expect(begun).toEqual([1, 1, 2]);
  });

  test('a tick is not repeated because the answers about its end are late or lost', async () => {
    const runner = await start({ catchUp, work: () => void (runner.link = 'down') });
    await start({ catchUp, latency: 5 });
    await goTo(1.2);
    Object.assign(runner, { link: 'deaf', work: undefined });
    await goTo(1.4);
    runner.link = 'up';
    await goTo(2.5);
    expect(begun).toEqual([1, 2]);
  });

  test('a method that releases its lock still runs alone', async () => {
    await startThree({ catchUp, work: (_, lock) => lock.release().then(() => pause(1000)) });
    await goTo(2.5);
    expect(begun).toEqual([1, 2]);
  });

  test('a tick waits for a key that something else holds', async () => {
    const { locks } = await start({ catchUp });
    const lock = await locks.acquire('job', { maxHold: Infinity });
    await goTo(1.5);
    expect(begun).toEqual([]);
    await lock.release();
    await goTo(1.6);
    expect(begun).toEqual([1]);
  });

  test('a schedule with more ticks has missed none from before the change', async () => {
    const old = await start({ catchUp, schedule: every(10 * MINUTE) });
    await goTo(15.5);
    await old.stop();
    await start({ catchUp });
    await goTo(17.5);
    expect(begun).toEqual([10, 16, 17]);
  });

  test('while two schedules overlap in a deploy, each of their ticks runs once', async () => {
    await start({ catchUp, schedule: every(2 * MINUTE) });
    await start({ catchUp, schedule: every(3 * MINUTE) });
    await goTo(9.5);
    expect(begun).toEqual([2, 3, 4, 6, 8, 9]);
  });

  test.each([-5, 5])("the server's clock decides when ours is %d minutes off", async (off) => {
    jest.setSystemTime(Date.now() + off * MINUTE);
    server.ahead = -off * MINUTE;
    const { job, logs } = await start({ catchUp });
    await goTo(0.99);
    job.wake();
    await goTo(0.999);
    expect(begun).toEqual([]);
    await goTo(2.001);
    expect(begun).toEqual([1, 2]);
    expect(logs).toEqual([
      expect.stringContaining(`clock is 5 minutes ${off < 0 ? 'ahead of' : 'behind'} this machine's`),
    ]);
  });

  test.each(['gone', 'older', 'unreadable'])(
    'a record that is %s is put back, and no tick is repeated',
    async (how) => {
      const instances = await startThree({ catchUp });
      await goTo(1.5);
      const older = server.records.get('job')!;
      await goTo(3.5);
      if (how === 'gone') server.records.clear();
      else server.records.set('job', how === 'older' ? older : '{"settled":"soon"}');
      await goTo(4.1);
      expect(begun).toEqual([1, 2, 3, 4]);
      expect(instances[0].logs.at(-1)).toContain('has put back its record');
    },
  );

  test('an instance that waited for the lock does not repeat a tick whose end the server has lost', async () => {
    await start({ catchUp, work: () => pause(1000) });
    await start({ catchUp, latency: 200 });
    await goTo(1 + 1100 / MINUTE);
    server.records.clear();
    await goTo(2.5);
    expect(begun).toEqual([1, 2]);
  });

  test('nor does one that asks a moment after the runner', async () => {
    await start({ catchUp, schedule: every(MINUTE / 100), latency: 0 });
    await start({ catchUp, schedule: every(MINUTE / 100), latency: 100 });
    await goTo(0.6 + 50 / MINUTE);
    server.records.clear();
    await goTo(0.8);
    expect(begun.at(-1)).toBe(0.79);
    expect(begun).toEqual([...new Set(begun)].toSorted());
  });
});

test.each<[CatchUp, number[]]>([
  ['all', [60, 60, 63, 70]],
  ['latest', [60, 70]],
])("after an error with 'all', a new schedule with %s goes on at its own next tick", async (catchUp, expected) => {
  const work = () => Promise.reject(new Error('down'));
  const old = await start({ catchUp: 'all', schedule: every(60 * MINUTE), work });
  await goTo(64);
  await old.stop();
  const sevens = { after: (moment: number) => START + every(7 * MINUTE).after(moment - START) };
  await start({ catchUp, schedule: sevens });
  await goTo(69.9);
  expect(begun).toEqual([60]);
  await goTo(70.1);
  expect(begun).toEqual(expected);
});

test('a runner puts back the record that the server lost during its run, and goes on at once', async () => {
  await start({ catchUp: 'all', work: (tick) => tick === 1 && pause(2.5 * MINUTE) });
  await goTo(2);
  server.records.clear();
  await goTo(3.51);
  expect(begun).toEqual([1, 2, 3]);
});

test("a newcomer's fresh record doesn't drop the ticks that another instance knows to be missed", async () => {
  const old = await start({ catchUp: 'all' });
  await goTo(1.5);
  old.link = 'down';
  await goTo(3.5);
  server.records.clear();
  await start({ catchUp: 'all' });
  old.link = 'up';
  await goTo(4.5);
  expect(begun).toEqual([1, 2, 3, 4]);
});

test('a server that can be read and not written is logged once, and not asked in a tight loop', async () => {
  const instance = await start();
  instance.link = 'full';
  await goTo(1.5);
  expect([begun, instance.logs.length]).toEqual([[], 1]);
  expect(server.requests).toBeLessThan(100);
  instance.link = 'up';
  await goTo(1.6);
  expect(begun).toEqual([1]);
});

test('once the strategy has noticed an older record, an instance that starts before the next tick repeats none', async () => {
  const [behind, knower] = [await start({ catchUp: 'all' }), await start({ catchUp: 'all' })];
  await goTo(1.5);
  const older = server.records.get('job')!;
  await goTo(2.5);
  behind.link = 'down';
  await goTo(3.5);
  server.records.set('job', older);
  await behind.noticeLoss();
  await knower.noticeLoss();
  await start({ catchUp: 'all' });
  await goTo(4.5);
  expect(begun).toEqual([1, 2, 3, 4]);
});

test('a first start in an outage has missed only the ticks since then', async () => {
  const instance = await start({ catchUp: 'all', link: 'down' });
  await goTo(2.5);
  instance.link = 'up';
  await goTo(2.6);
  expect(begun).toEqual([1, 2]);
});

test.each([0, 5000])("'all' makes up for its limit of ticks, and names the %d beyond that", async (beyond) => {
  await (await start({ catchUp: 'all' })).stop();
  await goTo(MAX_CATCH_UP + beyond + 0.5);
  const instances = await startThree({ catchUp: 'all' });
  await goTo(MAX_CATCH_UP + beyond + 0.6);
  expect(begun).toEqual(range(beyond + 1, beyond + MAX_CATCH_UP));
  const error =
    /^error: .* more than 1000 ticks.* from 2027-01-01T00:01:00.000Z to 2027-01-04T11:20:00.000Z will not run/;
  expect(instances.flatMap(({ logs }) => logs)).toEqual(beyond ? [expect.stringMatching(error)] : []);
});

test('a tick that was cut short is repeated even if it lies beyond the limit', async () => {
  const first = await start({ catchUp: 'all', work: () => gate().opened });
  await goTo(1.5);
  await first.stop();
  await goTo(2);
  jest.setSystemTime(START + 2000.5 * MINUTE);
  await start({ catchUp: 'all' });
  await goTo(2000.6);
  expect(begun).toEqual([1, 1, ...range(1001, 2000)]);
});

test.each([
  ['latest', [1, 1, 1, 2]],
  ['all', [1, 1, 1, 1]],
] as const)('with %s, the ticks begun while each run loses its lock are %j', async (catchUp, ticks) => {
  const { locks, logs } = await start({ catchUp, work: () => pause(25_000).then(() => locks.revoke('job')) });
  await goTo(2.4);
  expect(begun).toEqual(ticks);
  expect(logs.some((line) => line.startsWith("error: The job 'job' gives up the tick"))).toBe(catchUp !== 'all');
});

test('an instance whose job is stopped while it waits for the lock runs nothing, and makes up for it when started', async () => {
  const runner = await start({ work: hangsOnce() });
  const other = await start();
  await goTo(1.2);
  other.schedule = undefined;
  void runner.locks.revoke('job');
  await goTo(1.5);
  const { requests } = server;
  await goTo(3.5);
  expect([begun, server.requests]).toEqual([[1], requests]);
  other.schedule = every(MINUTE);
  other.job.wake();
  await goTo(3.6);
  expect(begun).toEqual([1, 1, 3]);
});

test("a server's clock that is days off runs nothing, and leaves the record as it was", async () => {
  const { logs } = await start({ catchUp: 'all' });
  server.ahead = 3 * 1440 * MINUTE;
  await jest.advanceTimersByTimeAsync(MINUTE);
  expect([begun, logs]).toEqual([[], [expect.stringMatching(/^error: .* clock is 3 days ahead of this machine's/)]]);
  server.ahead = 0;
  await goTo(2.5);
  expect(begun).toEqual([1, 2]);
});

test('a tick that is further away than a timer can reach runs on time', async () => {
  const sixtyDays = 60 * 1440;
  await start({
    catchUp: false,
    schedule: { after: (moment) => START + (minutes(moment) < sixtyDays ? sixtyDays * MINUTE : Infinity) },
  });
  await goTo(sixtyDays - 0.01);
  expect([begun, server.requests]).toEqual([[], 3]);
  await goTo(sixtyDays + 0.01);
  expect(begun).toEqual([sixtyDays]);
});

test('the record is as the manual shows it', async () => {
  const shown = JSON.parse(/```json\n([^`]*)/.exec(readFileSync('docs/formats/ticks.md', 'utf8'))![1]!);
  await goTo(9.5 * 60);
  await start({ schedule: every(60 * MINUTE), work: (tick) => tick > 600 && gate().opened });
  await goTo(11 * 60 + 0.01);
  expect(JSON.parse(server.records.get('job')!)).toEqual({ ...shown, token: expect.any(Number) });
  expect(JSON.parse(encodeTickRecord(decodeTickRecord(JSON.stringify({ ...shown, later: 1 }))!))).toEqual(shown);
});

test("a run's transaction doesn't commit once the job's lock is lost, so the repeat is the only one that takes effect", async () => {
  const committed: number[] = [];
  const database = (tick: number) => (run: (tx: object) => Promise<unknown>) =>
    run({}).then(() => committed.push(tick));
  const { locks } = await start({ work: (tick): unknown => locks.transaction(database(tick), () => pause(2000)) });
  await goTo(1.01);
  void locks.revoke('job');
  await goTo(2.5);
  expect([begun, committed]).toEqual([
    [1, 1, 2],
    [1, 2],
  ]);
});
