// What leaders and scheduled jobs keep when a replica that is behind takes over.
import { expect, test } from '@jest/globals';
import { Injectable } from '@nestjs/common';
import { Interval, ScheduleModule } from '@nestjs/schedule';
import { OncePerTick, WhileLeader, type Lock, type Tick } from 'nestjs-distributed';
import { postgres, postgresSchema } from 'nestjs-distributed/postgres';
import { redis } from 'nestjs-distributed/redis';
import { startApp } from '../support/app.js';
import { PostgresServer } from '../support/postgres-server.js';
import { Proxy } from '../support/proxy.js';
import { untilReplicated } from '../support/redis-replicas.js';
import { RedisSentinels } from '../support/redis-sentinel.js';
import { gate, until } from '../support/time.js';

test('a leader keeps its term when Sentinel promotes a replica that lacks its lock, and the stand-by begins only when it stops', async () => {
  const group = await RedisSentinels.start();
  const [master, replica] = group.servers;
  const terms: Lock[] = [];
  class Relay {
    @WhileLeader('relay')
    async relay(lock: Lock) {
      terms.push(lock);
    }
  }
  // No renewal falls within the test, so only the recovery can put the lock back.
  const start = () =>
    startApp({ strategy: redis(group.options), snowflake: false, lock: { ttl: '10m' } }, { providers: [Relay] });
  const leader = await start();
  const term = await until(() => terms[0]);
  const { locks } = await start();
  const untilStandingBy = () => until(async () => (await locks.inspect('relay')).waiting === 1 || terms.length > 1);
  await untilStandingBy();

  await untilReplicated(master!, 1);
  await replica!.admin.config('SET', 'replica-read-only', 'no');
  expect(await replica!.admin.del('lock:relay')).toBe(1);
  await master!.kill();
  expect(await group.master()).toBe(replica);

  await untilStandingBy();
  // A free key is granted only once the grace is over.
  await locks.withLock('free', () => {}, { wait: '30s' });
  expect((await locks.inspect('relay')).holders).toMatchObject([{ fencingToken: term.fencingToken }]);
  expect([terms.length, term.held, term.signal.aborted]).toEqual([1, true, false]);
  await leader.app.close();
  expect((await until(() => terms[1])).fencingToken).toBeGreaterThan(term.fencingToken);
});

test("a job puts its record back on a PostgreSQL standby that missed the tick's end, without waiting for the next tick", async () => {
  const period = 20 * 86_400_000;
  const tick = Math.floor(Date.now() / period) * period;
  const [runs, end] = [[] as number[], gate()];
  @Injectable()
  class Billing {
    @Interval(period)
    @OncePerTick('billing')
    async bill({ due }: Tick) {
      runs.push(due.getTime());
      await end.opened;
    }
  }
  const records = 'nestjs_distributed.tick_records';
  const recordOn = async (server: PostgresServer) =>
    JSON.parse((await server.query(`SELECT record FROM ${records}`))[0].record);

  // The job has missed a tick, and so runs as soon as it starts.
  const primary = await PostgresServer.start();
  await primary.query(postgresSchema());
  const missed = { settled: tick - period, next: tick, done: tick - period };
  await primary.query(`INSERT INTO ${records} VALUES ('/billing', $1)`, [JSON.stringify(missed)]);
  const [address, link] = [await Proxy.start(primary.port), await Proxy.start(primary.port)];
  const { locks, logs } = await startApp(
    {
      strategy: postgres({ url: `postgres://postgres@127.0.0.1:${address.port}/postgres`, grace: '1s' }),
      snowflake: false,
    },
    { imports: [ScheduleModule.forRoot()], providers: [Billing] },
  );
  await until(() => runs.length > 0);

  const standby = await primary.replica(link.port);
  link.drop();
  end.open();
  await until(async () => (await recordOn(primary)).done === tick && (await locks.list()).length === 0);
  expect(await recordOn(standby)).toMatchObject({ open: tick, done: tick - period });
  await primary.crash();
  link.heal();
  await standby.promote();
  address.targetPort = standby.port;

  await until(() => logs.some((line) => line.includes('has put back its record')));
  expect(await recordOn(standby)).toEqual({ settled: tick, next: tick + period, done: tick });
  expect(runs).toEqual([tick]);
});
