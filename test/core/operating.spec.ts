import { describe, expect, it } from '@jest/globals';
import FakeTimers from '@sinonjs/fake-timers';
import {
  BackendUnavailableError,
  createDistributed,
  memory,
  type Backend,
  type Operating,
  type Strategy,
} from 'nestjs-distributed/core';
import { onCleanup } from '../support/cleanup.js';

const HOLDER = { fencingToken: 7, host: 'web-1', pid: 41 };
const held = async () => ({ holders: [HOLDER], waiting: 0 });
const never = () => new Promise<never>(() => {});
const away = () => Promise.reject(new BackendUnavailableError('The server is away.'));

/** Revokes a key, in simulated time, on a server that answers with these functions. */
async function revoking({ revoke = async () => [7], inspect = held }: Partial<Operating & Backend>) {
  const inner = memory();
  const strategy: Strategy = {
    name: 'scripted',
    offers: ['revoke'],
    connect: async (context) => Object.assign(await inner.connect(context), { operating: { revoke }, inspect }),
  };
  const { locks, close } = await createDistributed({ strategy, snowflake: false });
  const clock = FakeTimers.install({ toFake: ['setTimeout', 'clearTimeout', 'performance', 'Date'] });
  onCleanup(() => (clock.uninstall(), close()));
  const call = { outcome: undefined as any, clock, close };
  locks.revoke('key').then(
    (count) => (call.outcome = count),
    (error) => (call.outcome = error),
  );
  return call;
}

describe('revoke', () => {
  it('resolves only once the revoked holder is no longer shown, whoever holds the key then', async () => {
    let holder = HOLDER;
    const call = await revoking({ inspect: async () => ({ holders: [holder], waiting: 0 }) });
    await call.clock.tickAsync(30_000);
    expect(call.outcome).toBeUndefined();
    holder = { ...HOLDER, fencingToken: 8 };
    await call.clock.tickAsync(300);
    expect([call.outcome, call.clock.countTimers()]).toEqual([1, 0]);
  });

  it('revokes a holder that stays again, by its token alone', async () => {
    const tokens: unknown[] = [];
    const call = await revoking({ revoke: async (_, token) => (tokens.push(token), [7]) });
    await call.clock.tickAsync(5000);
    expect(tokens).toEqual([undefined, 7, 7]);
  });

  it('waits out a long ttl, and names the process that outstays it', async () => {
    const inspect = async () => ({ holders: [{ ...HOLDER, expiresAt: new Date(Date.now() + 100_000) }], waiting: 0 });
    const call = await revoking({ inspect });
    await call.clock.tickAsync(159_000);
    expect(call.outcome).toBeUndefined();
    await call.clock.tickAsync(2000);
    expect(call.outcome).toMatchObject({ code: 'NOT_REVOKED', message: expect.stringContaining("41 on 'web-1'") });
    expect(call.clock.countTimers()).toBe(0);
  });

  it.each([
    ['refuses the request', { revoke: away }, 'may or may not have been revoked'],
    ['never answers the request', { revoke: never }, 'may or may not have been revoked'],
    ['fails afterwards', { inspect: away }, 'its holders may still have it'],
    ['falls silent afterwards', { inspect: never }, 'its holders may still have it'],
  ])('says how far it got when the server %s', async (_, answers, progress) => {
    const call = await revoking(answers);
    await call.clock.tickAsync(10_600);
    expect(call.outcome).toMatchObject({ code: 'BACKEND_UNAVAILABLE', message: expect.stringContaining(progress) });
    expect(call.clock.countTimers()).toBe(0);
  });

  it('outlasts a short outage', async () => {
    let asked = 0;
    const inspect = () => (asked++ < 12 ? away() : Promise.resolve({ holders: [], waiting: 0 }));
    const call = await revoking({ inspect });
    await call.clock.tickAsync(6000);
    expect(call.outcome).toBe(1);
  });

  it('ends when the application closes', async () => {
    const call = await revoking({ inspect: never });
    void call.close();
    await call.clock.tickAsync(200);
    expect(call.outcome).toMatchObject({ code: 'SHUTTING_DOWN' });
  });
});

describe('the options of list and revoke', () => {
  it('choose a named strategy, take numbers as text, and are refused when wrong', async () => {
    const { locks, close } = await createDistributed({ strategy: memory(), strategies: { other: memory() } });
    onCleanup(close);
    const { fencingToken } = await locks.acquire('key', { strategy: 'other' });
    expect(await locks.list()).toEqual([]);
    expect(await locks.list({ strategy: 'other', limit: ' 5' as never })).toMatchObject([{ key: 'key' }]);
    for (const options of [{ limit: 0 }, { prefix: /k/ }, { pattern: 'k*' }, { strategy: 'none' }, 'key']) {
      await expect(locks.list(options as never)).rejects.toMatchObject({ code: 'OPTIONS_INVALID' });
    }
    for (const options of [{ fencingToken: null }, { fencingToken: NaN }, { token: 1 }, fencingToken]) {
      await expect(locks.revoke('key', options as never)).rejects.toMatchObject({ code: 'OPTIONS_INVALID' });
    }
    await expect(locks.revoke('')).rejects.toMatchObject({ code: 'LOCK_KEY_INVALID' });
    expect(await locks.revoke('key', { strategy: 'other', fencingToken: `${fencingToken}` as never })).toBe(1);
    await close();
    await expect(locks.list()).rejects.toMatchObject({ code: 'SHUTTING_DOWN' });
  });
});
