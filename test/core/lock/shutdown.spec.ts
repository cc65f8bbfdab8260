import { expect, jest, test } from '@jest/globals';
import { Injectable, Module } from '@nestjs/common';
import { createDistributed, LockService, memory, SnowflakeService } from 'nestjs-distributed';
import { asEvent } from '../../../lib/core/lock/call-chain.js';
import { startApp } from '../../support/app.js';
import { gate, sleep, until } from '../../support/time.js';
import { hang, pass, scriptedApp, watch } from './scripted.js';

const shuttingDown = { code: 'SHUTTING_DOWN' };

test('waiters and newcomers are refused, while a running handler still gets further locks and ids', async () => {
  const { close, locks, ids } = await createDistributed({ strategy: memory(), shutdownTimeout: '30s' });
  const finish = gate();
  const holder = locks.withLock('key', () => finish.opened.then(() => locks.withLock('other', () => ids.nextId())));
  const waiter = locks.withLock('key', () => 'ran');
  const closed = close();
  await expect(waiter).rejects.toMatchObject(shuttingDown);
  await expect(locks.acquire('free')).rejects.toMatchObject(shuttingDown);
  finish.open();
  expect(await holder).toMatch(/^\d+$/);
  await closed;
  expect(() => ids.nextId()).toThrow(expect.objectContaining(shuttingDown));
});

test('events that keep coming neither use up shutdownTimeout nor lose their locks', async () => {
  const consumer = { provide: 'consumer', useValue: { onApplicationShutdown: () => clearInterval(timer) } };
  const { app, locks } = await startApp({ shutdownTimeout: '1h' }, { providers: [consumer] });
  const outcomes = new Set<string>();
  let sent = 0;
  const emit = () => asEvent(() => locks.withLock(`${sent++}`, () => sleep(20, 'ran')).catch(({ code }) => code));
  const timer = setInterval(() => void emit().then((outcome) => outcomes.add(outcome)), 5);
  await until(() => outcomes.size > 0);
  await app.close();
  await sleep(1);
  expect([...outcomes]).toEqual(['ran']);
});

test("other modules' shutdown hooks still get locks and ids", async () => {
  const got: string[] = [];
  @Injectable()
  class Worker {
    constructor(
      private readonly locks: LockService,
      private readonly ids: SnowflakeService,
    ) {}
    async onApplicationShutdown() {
      got.push(await this.locks.withLock('key', () => this.ids.nextId()));
    }
  }
  @Module({ providers: [Worker] })
  class Inner {}
  @Module({ imports: [Inner], providers: [Worker] })
  class Outer {}
  await (await startApp({}, { imports: [Outer], providers: [Worker] })).app.close();
  expect(got).toHaveLength(3);
});

test("after shutdownTimeout all are told; an acquired lock is released, a running handler's lease is left to run out", async () => {
  const { app, locks, tickets, backend } = await scriptedApp({ shutdownTimeout: 500 });
  let signal!: AbortSignal;
  watch(locks.withLock('running', (lock) => (({ signal } = lock), hang())));
  const acquired = watch(locks.acquire('acquired'));
  for (const ticket of tickets) ticket.grant();
  await pass(0);
  const closed = watch(app.close());
  await pass(499);
  expect([closed.state, signal.aborted]).toEqual(['pending', false]);
  await pass(1);
  expect([closed.state, signal.aborted, acquired.value.held]).toEqual(['resolved', true, false]);
  expect(tickets.map(({ release }) => release.mock.calls.length)).toEqual([0, 1]);
  expect([backend.close.mock.calls.length, jest.getTimerCount()]).toEqual([1, 0]);
});

test('a server that hangs delays closing by a second, and leaves no timer', async () => {
  const { app, locks, tickets } = await scriptedApp({ shutdownTimeout: '10s' });
  watch(locks.acquire('key'));
  tickets[0]!.release.mockImplementation(hang);
  const closed = watch(app.close());
  await pass(1000);
  expect([closed.state, jest.getTimerCount()]).toEqual(['resolved', 0]);
});
