import { hostname } from 'node:os';
import { beforeAll, describe, expect, test } from '@jest/globals';
import { Injectable } from '@nestjs/common';
import { Interval, ScheduleModule, SchedulerRegistry } from '@nestjs/schedule';
import { memory, OncePerTick, type Lock, type Tick } from 'nestjs-distributed';
import { redis } from 'nestjs-distributed/redis';
import { cli, json } from '../../cli/command.js';
import { startApp } from '../../support/app.js';
import { Child } from '../../support/child.js';
import { EVERY_STRATEGY } from '../../support/every-strategy.js';
import { RedisServer } from '../../support/redis-server.js';
import { strategyOf } from '../../support/strategy-spec.js';
import { gate, sleep, until } from '../../support/time.js';

/** The ticks from the first of these to the last, with no gap and no repeat. */
const unbroken = (ticks: number[], period: number) => ticks.map((_, index) => ticks[0]! + index * period);

function jobWith(key: string, period: number, work: (due: number, lock: Lock) => unknown) {
  @Injectable()
  class Job {
    @Interval(key, period)
    @OncePerTick(key, { catchUp: 'all' })
    async run({ due }: Tick, lock: Lock) {
      await work(due.getTime(), lock);
    }
  }
  return { imports: [ScheduleModule.forRoot()], providers: [Job] };
}

test.each(['memory', 'redis', 'redlock', 'zookeeper', 'postgres'])(
  'on %s every tick is done once and in order, through a lost lock and a stop of every instance',
  async (name) => {
    const servers = await EVERY_STRATEGY[name]?.();
    const strategy = servers ? await strategyOf(servers.specOn(servers.ports)) : memory();
    const done: number[] = [];
    let stuck: number | undefined;
    const job = jobWith('billing: é/%\n', 200, async (due, lock) => {
      if (done.length === 2 && stuck === undefined) {
        stuck = due;
        await new Promise((resolve) => (lock.signal.onabort = resolve));
      } else done.push(due);
    });
    const start = () =>
      Promise.all([1, 2, 3].map(() => startApp({ strategy, snowflake: false, shutdownTimeout: '10s' }, job)));
    const first = await start();
    await until(() => stuck);
    await first[0]!.locks.revoke('billing: é/%\n');
    await until(() => done.length >= 4);
    await Promise.all(first.map(({ app }) => app.close()));
    await sleep(500);
    const restartedAt = Date.now();
    await start();
    await until(() => done.at(-1)! > restartedAt);
    expect(done).toEqual(unbroken(done, 200));
  },
);

describe('on one Redis', () => {
  let server: RedisServer;
  beforeAll(async () => void (server = await RedisServer.start()));

  const store = (namespace: string, records: Record<string, object>) =>
    server.admin.hset(
      `${namespace}:lock:%ticks`,
      ...Object.entries(records)
        .flat()
        .map((each, at) => JSON.stringify(at % 2 ? JSON.stringify(each) : each)),
    );
  const startChild = (namespace: string, config: object) =>
    Child.start('ticker', { strategy: { kind: 'redis', options: { url: server.url } }, namespace, ...config });
  const eventsOf = (children: Child[], name: string) =>
    children.flatMap(({ events }) => events.filter((event) => event.name === name)).toSorted((a, b) => a.at - b.at);
  const dueOf = (children: Child[], name: string): number[] => eventsOf(children, name).map(({ due }) => due);

  test('processes whose clocks are minutes apart run no tick early, and miss none when the fastest leaves', async () => {
    const children = await Promise.all(
      [300_000, -300_000, 0].map((skew) => startChild('clocks', { period: '* * * * * *', catchUp: 'all', skew })),
    );
    for (const child of children.toReversed()) {
      const before = dueOf(children, 'done').length;
      await until(() => dueOf(children, 'done').length > before);
      expect(await child.call('close').then(() => child.exited)).toBe(0);
    }
    const done = dueOf(children, 'done');
    expect(done).toEqual(unbroken(done, 1000));
    expect(eventsOf(children, 'begun').filter(({ due, time }) => time < due || time > due + 60_000)).toEqual([]);
    expect(children[0]!.output).toContain("The server's clock is 5 minutes behind this machine's.");
  });

  test('with catchUp false, the tick of a process that is killed or frozen is done by another', async () => {
    const config = { period: 300, catchUp: false, lock: { ttl: '1s' } };
    const children = await Promise.all([1, 2, 3].map(() => startChild('faults', config)));
    const sound = new Set(children);
    for (const fault of ['kill', 'freeze'] as const) {
      const since = eventsOf([...sound], 'begun').filter(({ held }) => held);
      await Promise.all([...sound].map((child) => child.call('hold')));
      const run = await until(() =>
        eventsOf([...sound], 'begun').find((event) => event.held && !since.includes(event)),
      );
      const runner = children.find(({ events }) => events.includes(run))!;
      sound.delete(runner);
      await runner[fault]();
      await Promise.all([...sound].map((child) => child.call('letGo')));
      await until(() => dueOf([...sound], 'done').includes(run.due));
      if (fault === 'freeze') await (runner.thaw(), runner.call('letGo'));
    }
    const before = dueOf(children, 'done').length;
    await until(() => dueOf(children, 'done').length > before);
    const done = dueOf(children, 'done');
    expect(done).toEqual([...new Set(done)].toSorted());
  });

  test('after a day without instances, a job that ticks every second meets the limit, and the start does not wait', async () => {
    const last = Math.floor(Date.now() / 1000) * 1000 - 86_400_000;
    await store('long', { billing: { settled: last, next: last + 1000, done: last } });
    const child = await startChild('long', { period: '* * * * * *', catchUp: 'all' });
    const atStart = dueOf([child], 'done').length;
    await until(() => dueOf([child], 'done').length >= 20);
    const done = dueOf([child], 'done');
    expect(atStart).toBe(0);
    expect(Date.now() - done[0]!).toBeLessThan(1_060_000);
    // Ticks come due while it counts and runs, so it may meet the limit again. Each tick is run, or logged as skipped.
    const skipped = Array.from(child.output.matchAll(/ERROR.* more than 1000 ticks.* from (\S+) to (\S+) will not/g));
    const isSkipped = (due: number) => skipped.some(([, from, to]) => Date.parse(from) <= due && due <= Date.parse(to));
    const all = Array.from({ length: (done.at(-1)! - last) / 1000 }, (_, index) => last + 1000 * (index + 1));
    expect(done).toEqual(all.filter((due) => !isSkipped(due)));
    expect(done[0]! - last).toBeLessThan(86_400_000 - 940_000);
  });

  test('a flush repeats and skips no tick', async () => {
    const done: number[] = [];
    const job = jobWith('flushed', 200, (due) => done.push(due));
    const strategy = redis({ url: `${server.url}/1` });
    const [, { logs }] = [
      await startApp({ strategy, snowflake: false }, job),
      await startApp({ strategy, snowflake: false }, job),
    ];
    await until(() => done.length >= 2);
    // A flush under a holder would also take its lock, and for that a tick is rightly repeated.
    const flushIfIdle =
      "redis.call('SELECT', 1) if #redis.call('KEYS', '*flushed*') > 0 then return 0 end redis.call('FLUSHDB') return 1";
    await until(() => server.admin.eval(flushIfIdle, 0));
    const flushedAt = Date.now();
    await until(() => done.at(-1)! > flushedAt + 200);
    expect(done).toEqual(unbroken(done, 200));
    expect(logs).toContainEqual(expect.stringContaining('has put back its record'));
  });

  test("an interval that is ended with clearInterval, as Nest's manual does it, runs no more", async () => {
    const done: number[] = [];
    const { app } = await startApp(
      { strategy: memory() },
      jobWith('cleared', 20, (due) => done.push(due)),
    );
    await until(() => done.length > 0);
    clearInterval(app.get(SchedulerRegistry).getInterval('cleared'));
    const count = done.length;
    await sleep(100);
    expect(done).toHaveLength(count);
  });

  test("the command's jobs shows each job's last tick, who is running it, and what has gone wrong", async () => {
    const flags = ['jobs', '--url', server.url, '--namespace', 'shop'];
    expect((await cli(flags)).stdout).toBe('No job with @OncePerTick has been started in the namespace shop.\n');
    const [ticks, end] = [[] as number[], gate()];
    const job = jobWith('billing', 100, (due) => ticks.push(due) > 1 && end.opened);
    await startApp({ strategy: redis({ url: server.url }), namespace: 'shop', snowflake: false }, job);
    const soon = Date.now() + 3_600_000;
    await store('shop', {
      dead: { settled: 0, next: 1000, open: 1000, attempts: 1, token: 5 },
      'idle\u001b[2J': { settled: 1000, next: soon, done: 1000 },
      thrown: { settled: 0, next: 1000, failed: 1000, notBefore: soon },
      torn: {},
    });
    await until(() => ticks.length === 2);
    const [last, next] = ticks.map((tick) => new Date(tick).toJSON());
    const [listed, { stdout }] = await Promise.all([json(flags), cli(flags)]);
    expect(listed).toMatchObject([
      {
        key: 'billing',
        state: 'running',
        lastTick: last,
        nextTick: next,
        runner: { host: hostname(), pid: process.pid },
      },
      { key: 'dead', state: 'overdue' },
      { state: 'idle' },
      { key: 'thrown', state: 'failed', failedTick: '1970-01-01T00:00:01.000Z' },
      { key: 'torn', state: 'unreadable' },
    ]);
    expect(stdout).toMatch(new RegExp(`^running +${last} +\\S+ ago +${hostname()} pid ${process.pid} +billing$`, 'm'));
    expect(stdout).toMatch(/^idle +1970-01-01T00:00:01.000Z +in \S+ +- +idle\\u001b\[2J$/m);
    end.open();
  });
});

test('after Redis restarts from an older snapshot, the record is put back without waiting for the next tick', async () => {
  const [server, day] = [await RedisServer.start(), 86_400_000];
  const today = Math.floor(Date.now() / day) * day;
  const stored = async () => JSON.parse(JSON.parse((await server.admin.hget('lock:%ticks', '"billing"'))!));
  const older = { settled: today - day, next: today, done: today - day };
  await server.admin.hset('lock:%ticks', '"billing"', JSON.stringify(JSON.stringify(older)));
  const [done, end] = [[] as number[], gate()];
  const job = jobWith('billing', day, (due) => end.opened.then(() => done.push(due)));
  const { locks, logs } = await startApp({ strategy: redis({ url: server.url, grace: '1s' }), snowflake: false }, job);
  await until(async () => (await stored()).open === today);
  await server.admin.save();
  end.open();
  await until(async () => (await stored()).done === today && (await locks.list()).length === 0);
  await server.restart();
  await until(() => logs.some((line) => line.includes('has put back its record')));
  expect((await stored()).done).toBe(today);
  expect(done.filter((due) => due === today)).toHaveLength(1);
});
