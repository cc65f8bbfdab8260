import { expect, test } from '@jest/globals';
import { gate } from '../../support/time.js';
import { pass, scriptedApp, watch } from './scripted.js';

test('a call that tries once waits a grace out, and one with onOutage: throw does not', async () => {
  const { locks, tickets } = await scriptedApp();
  const [once, hasty] = [watch(locks.tryAcquire('a')), watch(locks.acquire('b', { onOutage: 'throw' }))];
  for (const { observer } of tickets) observer.recovering!(5000);
  await pass(1);
  expect(hasty.value).toMatchObject({ code: 'BACKEND_UNAVAILABLE', message: expect.stringContaining('lost its data') });
  await pass(5200);
  tickets[0]!.observer.held(1, performance.now(), 3000);
  await pass(0);
  expect(once.value.held).toBe(true);
});

test("the grace is no part of a call's wait, and one that never ends is no timeout", async () => {
  const { locks, tickets } = await scriptedApp();
  const [queued, stuck] = ['a', 'b'].map((key) => watch(locks.acquire(key, { wait: 2000 })));
  for (const { observer } of tickets) observer.recovering!(5000);
  await pass(5000);
  tickets[0]!.observer.busy();
  await pass(1999);
  expect([queued!.state, stuck!.state]).toEqual(['pending', 'BACKEND_UNAVAILABLE']);
  await pass(1);
  expect(queued!.state).toBe('LOCK_TIMEOUT');
});

test('a holder whose release finds its grant gone is told, unless the grant may just have expired', async () => {
  const { locks, tickets } = await scriptedApp({ lock: { ttl: 500 } });
  const late = gate<'gone'>();
  const calls = ['robbed', 'slow'].map((key) => watch(locks.withLock(key, () => 'done')));
  tickets[0]!.release.mockResolvedValue('gone' as never);
  tickets[1]!.release.mockReturnValue(late.opened as never);
  for (const ticket of tickets) ticket.grant();
  await pass(600);
  late.open('gone');
  await pass(0);
  expect(calls).toMatchObject([{ state: 'LOCK_LOST', value: { result: 'done', keys: ['robbed'] } }, { value: 'done' }]);
});
