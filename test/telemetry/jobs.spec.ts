import { expect, jest, test } from '@jest/globals';
import { Injectable } from '@nestjs/common';
import { Cron, ScheduleModule } from '@nestjs/schedule';
import { memory, OncePerTick, type Strategy } from 'nestjs-distributed';
import { startApp } from '../support/app.js';
import { onCleanup } from '../support/cleanup.js';
import { startSdk } from './sdk.js';

const attributes = { 'nestjs_distributed.lock.name': 'billing', 'nestjs_distributed.strategy.name': 'default' };

/** An hourly job that starts half an hour before its first tick. */
async function start(strategy: Strategy, work: () => void) {
  const sdk = startSdk();
  jest.useFakeTimers({ now: Date.parse('2027-01-01T00:30Z'), doNotFake: ['nextTick', 'setImmediate'] });
  onCleanup(() => jest.useRealTimers());
  @Injectable()
  class Billing {
    @Cron('0 * * * *', { timeZone: 'UTC' })
    @OncePerTick('billing', { catchUp: 'all' })
    async bill() {
      work();
    }
  }
  await startApp({ strategy, snowflake: false }, { imports: [ScheduleModule.forRoot()], providers: [Billing] });
  return async (minutes: number, metric: string) => {
    await jest.advanceTimersByTimeAsync(minutes * 60_000);
    return (await Promise.all([sdk.series(metric), jest.advanceTimersByTimeAsync(0)]))[0];
  };
}

test('a job is overdue from a tick that fails until its run succeeds, which is measured as late', async () => {
  const work = jest.fn().mockImplementationOnce(() => {
    throw new Error('No database.');
  });
  const after = await start(memory(), work);
  expect(await after(20, 'job.overdue')).toMatchObject([{ attributes, value: 0 }]);
  expect(await after(20, 'job.overdue')).toMatchObject([{ attributes, value: 600 }]);
  expect(await after(0, 'lock.calls')).toMatchObject([{ attributes: { 'nestjs_distributed.lock.outcome': 'error' } }]);
  expect(await after(60, 'job.overdue')).toMatchObject([{ attributes, value: 0 }]);
  expect(await after(0, 'job.delay')).toMatchObject([
    { attributes, value: { count: 3, min: expect.closeTo(0, 1), max: expect.closeTo(3600, 1) } },
  ]);
});

test('a job that has never reached its server is overdue from its first tick', async () => {
  const ticks = { update: () => new Promise<void>(() => {}) };
  const connect: Strategy['connect'] = async (context) => Object.assign(await memory().connect(context), { ticks });
  const after = await start({ ...memory(), connect }, () => {});
  expect(await after(31, 'job.overdue')).toMatchObject([{ attributes, value: 60 }]);
});
