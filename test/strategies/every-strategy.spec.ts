import { randomUUID } from 'node:crypto';
import { beforeAll, describe, expect, test } from '@jest/globals';
import type { LockService } from 'nestjs-distributed';
import { startApp } from '../support/app.js';
import { Child } from '../support/child.js';
import { EVERY_STRATEGY, type Servers } from '../support/every-strategy.js';
import { Proxy } from '../support/proxy.js';
import { strategyOf } from '../support/strategy-spec.js';
import { block, sleep, until } from '../support/time.js';
import { expectHarmlessBurst } from './burst.js';
import { expectSoundMix } from './mixed-calls.js';

/** A call, which tells when its handler begins. */
type Call = (locks: LockService, key: string, begun: () => void) => Promise<unknown>;

const keysAfter = (key: string, count: number) => Array.from({ length: count }, (_, index) => `${key}-${index}`);

const CALLS: Record<string, Call> = {
  'one key': (locks, key, begun) => locks.withLock(key, begun),
  'one key, tried once': (locks, key, begun) => locks.withLock(key, begun, { wait: 0 }),
  'ten keys': (locks, key, begun) => locks.withLock(keysAfter(key, 10), begun),
  '100 keys': (locks, key, begun) => locks.withLock(keysAfter(key, 100), begun),
  'awaitRelease: false': (locks, key, begun) => locks.withLock(key, begun, { awaitRelease: false }),
  're-entry': (locks, key, begun) => locks.withLock(key, () => locks.withLock(key, begun)),
  holdAtLeast: (locks, key, begun) => locks.withLock(key, begun, { holdAtLeast: 100 }),
  lease: (locks, key, begun) => locks.lease(key, { ttl: 500 }).then(begun),
  once: (locks, key, begun) => locks.once(key, begun, { keep: '1 min' }),
  'a stored result': (locks, _, begun) => locks.once('stored', () => {}, { keep: '1 min' }).then(begun),
};

/** Round trips until the handler begins, and until the call settles. */
const LOCK_TRIPS = {
  'one key': [1, 2],
  'one key, tried once': [1, 2],
  'ten keys': [1, 2],
  '100 keys': [1, 2],
  'awaitRelease: false': [1, 1],
  're-entry': [1, 2],
  holdAtLeast: [2, 3],
};
const ALL_TRIPS = { ...LOCK_TRIPS, lease: [2, 2], once: [1, 2], 'a stored result': [1, 1] };
const ROUND_TRIPS: Record<string, Record<string, number[]>> = {
  redis: ALL_TRIPS,
  cluster: ALL_TRIPS,
  postgres: ALL_TRIPS,
  redlock: LOCK_TRIPS,
  // A hold's name has its end, so the server's clock is read first. A lease is confirmed once its node is known to be in time.
  zookeeper: { ...LOCK_TRIPS, holdAtLeast: [3, 4], lease: [4, 4] },
};

/** Lets replies through one round at a time. A slow machine can only add rounds, so the least of several counts is the true one. */
async function countRoundTrips(proxies: Proxy[], call: (begun: () => void) => Promise<unknown>, patience: number) {
  let [rounds, begun, settled] = [0, NaN, NaN];
  for (const proxy of proxies) proxy.hold('replies');
  const done = call(() => void (begun = rounds)).finally(() => (settled = rounds));
  for (await sleep(patience); Number.isNaN(settled); await sleep(patience)) {
    rounds++;
    for (const proxy of proxies) proxy.heal();
    for (const proxy of proxies) proxy.hold('replies');
  }
  for (const proxy of proxies) proxy.heal();
  await done;
  return [begun, settled];
}

describe.each(Object.keys(EVERY_STRATEGY))('on %s', (name) => {
  let servers: Servers;
  beforeAll(async () => void (servers = await EVERY_STRATEGY[name]!()));

  function stage(options: object = {}) {
    const config = { strategy: servers.specOn(servers.ports), namespace: randomUUID(), ...options };
    return () => Child.start('crowd', config);
  }
  const appOn = async (ports: number[]) =>
    startApp({ strategy: await strategyOf(servers.specOn(ports)), namespace: randomUUID(), snowflake: false });

  test('each kind of call takes the round trips that the manual states', async () => {
    const proxies = await Promise.all(servers.ports.map((port) => Proxy.start(port)));
    const { locks } = await appOn(proxies.map(({ port }) => port));
    const counted: Record<string, number[]> = {};
    for (const [kind, expected] of Object.entries(ROUND_TRIPS[name]!)) {
      const call = (begun: () => void) => CALLS[kind]!(locks, randomUUID(), begun);
      await call(() => {});
      for (const patience of [15, 60, 150, 400, 1000]) {
        counted[kind] = await countRoundTrips(proxies, call, patience);
        if (counted[kind].every((trips, at) => trips <= expected[at]!)) break;
      }
    }
    expect(counted).toEqual(ROUND_TRIPS[name]);
  });

  test('calls with all sorts of options, whose callers leave at odd moments, never overlap and are all served', async () => {
    const options = { strategy: await strategyOf(servers.specOn(servers.ports)), namespace: randomUUID() };
    const apps = [await startApp({ ...options, snowflake: false }), await startApp({ ...options, snowflake: false })];
    const locks = apps.map((app) => app.locks);
    await expectSoundMix(options.strategy, locks, '2026', 40);
  });

  // A pause in an immediate is followed by the timers, before any socket is read.
  test.each([
    ['a timer', () => sleep(0)],
    ['an immediate', () => new Promise(setImmediate)],
  ])('a job that skips runs though the event loop blocks for 1.2 s in %s, just as it asks', async (_, reachPhase) => {
    const { locks } = await appOn(servers.ports);
    const options = { onBusy: 'skip', holdAtLeast: '20s' } as const;
    const sent = locks.withLock('sent', () => 'ran', options);
    await reachPhase();
    const unsent = locks.withLock('unsent', () => 'ran', options);
    block(1200);
    expect(await Promise.all([sent, unsent])).toEqual(['ran', 'ran']);
  });

  test('of 20,000 calls of every kind at once on free keys, the excess is refused as overload, and bystanders are unharmed', async () => {
    await expectHarmlessBurst(servers, 20_000);
  }, 180_000);

  test('30,000 waiters that share one aborted signal cost no other key its lock or its turn', async () => {
    expect(await (await stage()()).call('giveUpTogether', 30_000)).toEqual({
      calls: { cancelled: 30_000, served: 1 },
      bystander: { held: true, served: 1 },
    });
  });

  if (name === 'redlock' || name === 'zookeeper') {
    test('once is refused, with the remedy', async () => {
      const { locks } = await appOn(servers.ports);
      await expect(locks.once('key', () => {}, { keep: 1 })).rejects.toThrow("to the module's strategies");
    });
  } else {
    test('of 1,000 callers in four processes one runs; when it throws, is killed or freezes, one takes over', async () => {
      const start = stage({ lock: { ttl: '2s' } });
      const [failing, killed, frozen, ...others] = await Promise.all(Array.from({ length: 7 }, start));
      const runners = { failing: failing!, killed: killed!, frozen: frozen! };
      const first = Object.entries(runners).map(([key, child]) => child.call('once', key, 1));
      for (const child of Object.values(runners)) await child.event('ran');
      const keys = ['undisturbed', ...Object.keys(runners)];
      const crowds = keys.map((key) => Promise.all(others.map((child) => child.call('once', key, 250, { ms: 200 }))));
      await crowds[0];
      frozen!.freeze();
      await Promise.all([failing!.call('finish', true), killed!.kill()]);

      for (const [index, key] of keys.entries()) {
        const results = (await crowds[index]!).flat().map(({ result }) => result);
        const ran = others.filter(({ events }) => events.some((event) => event.key === key));
        const result = { pid: ran[0]!.process.pid, at: results[0].at, big: 2n ** 64n };
        expect(results).toEqual(Array(1000).fill(result));
      }
      expect(others.flatMap(({ events }) => events)).toHaveLength(keys.length);
      frozen!.thaw();
      await frozen!.call('finish');
      expect([(await first[0])[0].result, (await first[2])[0].result]).toEqual(['The handler failed.', 'LOCK_LOST']);
      expect((await frozen!.call('once', 'frozen', 1))[0].result).toEqual((await crowds[3]!)[0][0].result);
    });
  }

  if (name === 'redlock') {
    test('a lease is refused, with the remedy', async () => {
      const { locks } = await appOn(servers.ports);
      await expect(locks.lease('key', { ttl: 1 })).rejects.toThrow("to the module's strategies");
    });
  } else {
    test('a lease outlasts the process that took it, is extended in a second and ended in a third', async () => {
      const start = stage();
      const [taker, extender, ender] = await Promise.all([start(), start(), start()]);
      const lease = await taker.call('locks', 'lease', 'seat', { ttl: '10 min' });
      await taker.call('close');
      expect(await taker.exited).toBe(0);
      const longer = await extender.call('locks', 'extendLease', JSON.parse(JSON.stringify(lease)), '20 min');
      const waiter = extender.call('enter', 'seat', { wait: '40s' });
      await until(async () => (await ender.call('locks', 'inspect', 'seat')).waiting === 1);
      expect(await ender.call('locks', 'endLease', longer)).toBe(true);
      expect(await waiter).toBeGreaterThan(lease.fencingToken);
    });
  }
});
