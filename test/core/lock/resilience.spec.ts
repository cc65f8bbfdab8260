import { AsyncLocalStorage } from 'node:async_hooks';
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import os from 'node:os';
import { afterEach, describe, expect, jest, test } from '@jest/globals';
import { Logger } from '@nestjs/common';
import { LOCK_CHANNELS } from 'nestjs-distributed';
import { onCleanup } from '../../support/cleanup.js';
import { hang, outage, pass, pause, scriptedApp, watch } from './scripted.js';

afterEach(() => void jest.restoreAllMocks());

test('a logger that throws stops no renewal and no release', async () => {
  const { locks, tickets } = await scriptedApp();
  const warn = jest.spyOn(Logger.prototype, 'warn').mockImplementation(() => {
    throw new Error('The log is full.');
  });
  for (const key of ['neglected', 'bystander']) watch(locks.withLock(key, hang));
  const [neglected, bystander] = tickets;
  neglected!.grant();
  for (let elapsed = 0; elapsed < 9000; elapsed += 500) {
    bystander!.grant();
    await pass(500);
  }
  expect([warn.mock.calls.length, neglected!.release.mock.calls.length]).toEqual([1, 1]);
  expect(bystander!.release).not.toHaveBeenCalled();
  expect(bystander!.renewals.length).toBeGreaterThan(7);
});

describe('when the machine has been suspended', () => {
  /** The wall clock and the uptime go on, and the monotonic clock doesn't. */
  async function holding() {
    const app = await scriptedApp();
    let asleep = 0;
    const lead = os.uptime() * 1000;
    jest.spyOn(os, 'uptime').mockImplementation(() => (performance.now() + lead + asleep) / 1000);
    const acquired = watch(app.locks.acquire('key'));
    app.tickets[0]!.grant();
    await pass(0);
    const suspend = (ms: number) => ((asleep += ms), jest.setSystemTime(Date.now() + ms));
    return { ticket: app.tickets[0]!, lock: acquired.value, suspend };
  }

  test('past the lease, held is false before any timer has run', async () => {
    const { lock, suspend } = await holding();
    suspend(3000);
    expect(lock.held).toBe(false);
  });

  test('past the lease, the signal aborts though nobody looks', async () => {
    const { lock, suspend } = await holding();
    const { signal } = lock;
    suspend(3000);
    await pass(250);
    expect(signal.aborted).toBe(true);
  });

  test('for part of the lease, the lock is renewed at once and kept', async () => {
    const { lock, suspend, ticket } = await holding();
    suspend(2000);
    await pass(260);
    expect([lock.held, ticket.renewals.length]).toEqual([true, 1]);
  });

  test('but only the wall clock says so, the lock is kept', async () => {
    const { lock } = await holding();
    jest.setSystemTime(Date.now() + 3_600_000);
    expect(lock.held).toBe(true);
  });
});

test('an uptime in whole seconds, as on macOS, turns no small step of the clock into a suspension', async () => {
  const { locks, tickets } = await scriptedApp();
  let asleep = 0;
  jest.spyOn(os, 'uptime').mockImplementation(() => Math.floor((performance.now() + asleep) / 1000));
  const acquired = watch(locks.acquire('key', { ttl: 1000 }));
  for (let step = 0; step < 40; step++) {
    tickets[0]!.grant();
    await pass(170);
    jest.setSystemTime(Date.now() + 30);
    expect(acquired.value.held).toBe(true);
  }
  jest.setSystemTime(Date.now() + (asleep = 3000));
  expect(acquired.value.held).toBe(false);
});

test("each event is published in its own caller's async context", async () => {
  const request = new AsyncLocalStorage<string>();
  const seen: string[] = [];
  for (const [name, channel] of Object.entries(LOCK_CHANNELS)) {
    const listener = ({ key }: any) => seen.push(`${name} ${key} in ${request.getStore()}`);
    subscribe(channel, listener);
    onCleanup(() => unsubscribe(channel, listener));
  }
  const { locks, tickets } = await scriptedApp();
  for (const key of ['a', 'b', 'c']) request.run(key, () => watch(locks.withLock(key, hang, { wait: 200 })));
  for (const ticket of tickets.slice(0, 2)) ticket.observer.busy();
  tickets[2]!.grant();
  await pass(3000);
  expect(seen).toEqual(['acquired c in c', 'timedOut a in a', 'timedOut b in b', 'lost c in c']);
});

test('a job that skips still runs if this process pauses while its grant and its holdAtLeast are on their way', async () => {
  const { locks, tickets } = await scriptedApp();
  const call = watch(locks.withLock('tick', () => 'ran', { onBusy: 'skip', holdAtLeast: '1 min', ttl: '30s' }));
  tickets[0]!.keep.mockImplementation(() => (pause(1200), new Promise((resolve) => setTimeout(resolve, 300))));
  pause(1200);
  await pass(260);
  tickets[0]!.grant();
  await pass(300);
  expect(call).toEqual({ state: 'resolved', value: 'ran' });
});

describe("onOutage: 'throw'", () => {
  const options = { onOutage: 'throw', wait: '10s' } as const;

  test('sits out the first second of an outage, and no more', async () => {
    const { locks, tickets } = await scriptedApp();
    const [hasty, patient] = [watch(locks.acquire('a', options)), watch(locks.acquire('b', { wait: '10s' }))];
    for (const ticket of tickets) ticket.observer.failed(outage);
    await pass(999);
    expect(hasty.state).toBe('pending');
    await pass(1);
    expect([hasty.state, patient.state]).toEqual(['BACKEND_UNAVAILABLE', 'pending']);
  });

  test('rejects at once when the server has been out of reach for longer', async () => {
    const { locks, tickets } = await scriptedApp({ lock: options });
    const call = watch(locks.acquire('key'));
    tickets[0]!.observer.failed(outage, performance.now() - 1001);
    await pass(0);
    expect(call.value).toMatchObject({ code: 'BACKEND_UNAVAILABLE', keys: ['key'], nested: false });
  });

  test('waits for a busy key as usual, also after a short outage', async () => {
    const { locks, tickets } = await scriptedApp();
    const call = watch(locks.acquire('key', options));
    tickets[0]!.observer.failed(outage);
    await pass(500);
    tickets[0]!.observer.busy();
    await pass(9499);
    expect(call.state).toBe('pending');
    await pass(1);
    expect(call.state).toBe('LOCK_TIMEOUT');
  });
});
