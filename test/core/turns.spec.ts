import { describe, expect, test } from '@jest/globals';
import { createDistributed, memory, type Lock, type Strategy } from 'nestjs-distributed/core';
import type { LockRequest, TicketObserver } from 'nestjs-distributed/core';
import { onCleanup } from '../support/cleanup.js';
import { EVERY_STRATEGY } from '../support/every-strategy.js';
import { strategyOf } from '../support/strategy-spec.js';
import { sleep, until } from '../support/time.js';

const turns = { callsPerTurn: 4 };
const ignore = () => {};

/** An application that counts its requests for locks. */
async function instance(server: Strategy) {
  const sent = { requests: 0 };
  const connect: Strategy['connect'] = async (context) => {
    const backend = await server.connect(context);
    const request = backend.request.bind(backend);
    return Object.assign(backend, {
      request: (...args: Parameters<typeof request>) => (sent.requests++, request(...args)),
    });
  };
  const logger = { log: ignore, warn: ignore };
  const app = await createDistributed({
    strategy: { ...server, connect },
    snowflake: false,
    shutdownTimeout: 0,
    logger,
  });
  onCleanup(app.close);
  return { ...app, sent };
}

async function serverOf(name: string) {
  if (name === 'memory') return memory();
  const { ports, specOn } = await EVERY_STRATEGY[name]!();
  return strategyOf(specOn(ports));
}

describe.each(['memory', 'redis', 'postgres'])('turns on %s', (name) => {
  test('exclude each other and plain calls, keep each process in order, and give every call a higher token', async () => {
    const server = await serverOf(name);
    const apps = [await instance(server), await instance(server), await instance(server)];
    const [tokens, order] = [[] as number[], apps.map(() => [] as number[])];
    let inside = 0;
    const work = (app: number, call: number) => async (lock: Lock) => {
      expect(++inside).toBe(1);
      tokens.push(lock.fencingToken);
      order[app]!.push(call);
      await Promise.resolve();
      inside--;
    };
    const calls = Array.from({ length: 60 }, (_, call) => call);
    await Promise.all(
      apps.flatMap(({ locks }, app) =>
        calls.map((call) => locks.withLock('key', work(app, call), app < 2 ? turns : {})),
      ),
    );
    expect(order).toEqual([calls, calls, calls]);
    expect(tokens.filter((token, index) => token <= tokens[index - 1]!)).toEqual([]);
    expect(apps.map(({ sent }) => sent.requests >= 15 && sent.requests < 60)).toEqual([true, true, false]);
    expect(await apps[0]!.locks.inspect('key')).toEqual({ holders: [], waiting: 0 });
  });

  test("are revoked by the running call's own token, and those behind it queue again", async () => {
    const server = await serverOf(name);
    const [{ locks, sent }, operator] = [await instance(server), await instance(server)];
    let [lastRequest, revoked] = [0, undefined as Promise<number> | undefined];
    // A turn can run out of time before its second call, so the test takes the first call that does share a grant.
    const work = async ({ fencingToken, signal }: Lock) => {
      if (revoked || lastRequest !== (lastRequest = sent.requests)) return 'ran';
      expect((await operator.locks.inspect('key')).holders).toMatchObject([{ turn: true }]);
      revoked = operator.locks.revoke('key', { fencingToken });
      await until(() => signal.aborted);
    };
    const outcomes: unknown[] = [];
    await until(async () => {
      outcomes.push(
        ...(await Promise.all([1, 2, 3, 4].map(() => locks.withLock('key', work, turns).catch(({ code }) => code)))),
      );
      return revoked !== undefined;
    });
    expect([await revoked, outcomes.filter((outcome) => outcome !== 'ran')]).toEqual([1, ['LOCK_LOST']]);
  });
});

test('a process has one place in the queue, and each of its calls keeps its own wait and signal', async () => {
  const server = memory();
  const [{ locks }, rival] = [await instance(server), await instance(server)];
  const lock = await rival.locks.acquire('key');
  const cancel = new AbortController();
  const calls = [{ wait: 30 }, { signal: cancel.signal }, { wait: 0 }, {}, {}].map((options) =>
    locks.withLock('key', () => 'ran', { ...turns, ...options }).catch((error) => error.code ?? error),
  );
  expect((await locks.inspect('key')).waiting).toBe(1);
  cancel.abort('left');
  expect(await Promise.all(calls.slice(0, 3))).toEqual(['LOCK_TIMEOUT', 'left', 'LOCK_TIMEOUT']);
  await lock.release();
  expect(await Promise.all(calls.slice(3))).toEqual(['ran', 'ran']);
});

test('the place goes when its last call has left', async () => {
  const { locks } = await instance(memory());
  await locks.acquire('key');
  await expect(locks.withLock('key', ignore, { ...turns, wait: 10 })).rejects.toMatchObject({ code: 'LOCK_TIMEOUT' });
  expect((await locks.inspect('key')).waiting).toBe(0);
});

test('a turn ends after about 25 ms, so slow calls alternate with another process', async () => {
  const server = memory();
  const apps = [await instance(server), await instance(server)];
  const ran: number[] = [];
  const call = (app: number) => apps[app]!.locks.withLock('key', () => (ran.push(app), sleep(30)), turns);
  await Promise.all([0, 0, 1, 1].map(call));
  expect(ran).toEqual([0, 1, 0, 1]);
});

test('a call in a turn is renewed, re-entered, and kept until its transaction ends', async () => {
  const { locks } = await instance(memory());
  const ran: string[] = [];
  const options = { ...turns, ttl: 500 };
  const first = locks.transaction(
    async (run) => (await run({}), await sleep(600), ran.push('commit')),
    () => locks.withLock('key', () => locks.withLock('key', () => ran.push('first'), options), options),
  );
  await until(() => ran.length > 0);
  await Promise.all([first, locks.withLock('key', () => ran.push('second'), options)]);
  expect(ran).toEqual(['first', 'commit', 'second']);
});

test('turns are refused with shared, limit and holdAtLeast, and on a strategy without them', async () => {
  const { locks } = await instance({ ...memory(), offers: ['shared', 'limit', 'holdAtLeast'] });
  for (const options of [{ shared: true }, { limit: 2 }, { holdAtLeast: 100 }])
    await expect(locks.withLock('key', ignore, { ...turns, ...options })).rejects.toThrow('callsPerTurn passes');
  await expect(locks.withLock('key', ignore, turns)).rejects.toThrow("doesn't offer callsPerTurn");
  expect(await locks.withLock('key', () => 'ran', { callsPerTurn: ' 1' as never })).toBe('ran');
});

test('a call never runs with the token of a grant that lapsed while its process paused', async () => {
  let token = 0;
  const server = memory();
  const connect: Strategy['connect'] = async (context) =>
    Object.assign(await server.connect(context), {
      request({ ttl }: LockRequest, observer: TicketObserver) {
        const grant = (age: number) => void setImmediate(() => observer.held(++token, performance.now() - age, ttl));
        grant(token === 0 ? 2 * ttl : 0);
        return { renew: () => grant(0), keep: async () => {}, release: async () => {} };
      },
    });
  const { locks } = await instance({ ...server, connect });
  expect(await locks.withLock('key', (lock) => lock.fencingToken, turns)).toBe(token);
  expect(token).toBeGreaterThan(1);
});
