import { setImmediate as nextTurn } from 'node:timers/promises';
import { expect } from '@jest/globals';
import type { Lock, LockOptions, LockService, Strategy } from 'nestjs-distributed';
import { Random } from '../chaos/random.js';
import { sleep, until } from '../support/time.js';

const CALLS_PER_ROUND = 16;
const LEFT = new Error('The caller left.');

type Kind = 'exclusive' | 'shared' | 'limited';

/** Gives a wait of another length each time: none, a few microtasks, a turn of the event loop, or a timer. */
function pauseOf(random: Random): () => Promise<unknown> {
  const microtasks = random.integer(0, 8);
  const short = async () => {
    for (let count = 0; count < microtasks; count++) await undefined;
  };
  const ms = random.integer(1, 4);
  return random.pick([short, short, nextTurn, () => sleep(ms)]);
}

function optionsOf(random: Random, kind: Kind, { offers }: Strategy): LockOptions {
  const inTurns = kind === 'exclusive' && offers.includes('turns') && random.chance(0.7);
  return {
    ttl: random.pick(['30s', '40s']),
    wait: random.chance(0.15) ? 0 : Infinity,
    awaitRelease: random.chance(0.7),
    ...(kind === 'shared' && { shared: true }),
    ...(kind === 'limited' && { limit: 2 }),
    ...(inTurns && { callsPerTurn: random.pick([2, 16]) }),
  };
}

/** Notes who holds which key, and each time that this breaks a rule. */
class Holders {
  readonly violations: string[] = [];
  readonly #kinds = new Map<string, Kind[]>();
  readonly #lastExclusiveToken = new Map<string, number>();

  async hold(lock: Lock, kind: Kind, work: () => Promise<unknown>) {
    for (const key of lock.keys) {
      const [others, token] = [this.#kinds.get(key) ?? [], lock.fencingTokenOf(key)];
      const room = { exclusive: 1, limited: 2, shared: Infinity }[kind];
      if (others.length >= room || others.some((other) => other !== kind))
        this.violations.push(`${key} was granted as ${kind} beside ${others}`);
      if (token <= (this.#lastExclusiveToken.get(key) ?? -1)) this.violations.push(`${key} has an old token`);
      if (kind === 'exclusive') this.#lastExclusiveToken.set(key, token);
      this.#kinds.set(key, [...others, kind]);
    }
    await work();
    for (const key of lock.keys) this.#kinds.get(key)!.pop();
  }
}

/**
 * Has `apps` make calls with all sorts of options on two keys, and leave at odd moments. No two holders may overlap, each call
 * that stays must be served, and the keys must end up free. The seed fixes the calls, but not their timing.
 */
export async function expectSoundMix(strategy: Strategy, apps: LockService[], seed: string, rounds: number) {
  const kinds: Kind[] = ['exclusive', 'exclusive', 'exclusive', 'exclusive'];
  if (strategy.offers.includes('shared')) kinds.push('shared');
  if (strategy.offers.includes('limit')) kinds.push('limited');
  const holders = new Holders();
  let served = 0;
  for (let round = 0; round < rounds; round++) {
    const random = new Random(`${seed}/${round}`);
    const keys = [`${round}:a`, `${round}:b`];
    const calls: Promise<unknown>[] = [];
    for (let count = 0; count < CALLS_PER_ROUND; count++) {
      const [locks, kind, work] = [random.pick(apps), random.pick(kinds), pauseOf(random)];
      const key = random.chance(0.15) ? random.shuffle(keys) : random.pick([keys[0]!, ...keys]);
      const leave = new AbortController();
      const options = { ...optionsOf(random, kind, strategy), signal: leave.signal };
      const call = locks.withLock(key, (lock) => (served++, holders.hold(lock, kind, work)), options);
      const isExpected = (error: any) => error === LEFT || (options.wait === 0 && error.code === 'LOCK_TIMEOUT');
      calls.push(call.catch((error) => isExpected(error) || holders.violations.push(`${key}: ${error}`)));
      if (random.chance(0.3)) void pauseOf(random)().then(() => leave.abort(LEFT));
      if (random.chance(0.4)) await pauseOf(random)();
    }
    await Promise.all(calls);
    for (const key of keys) {
      await until(async () => {
        const state = await apps[0]!.inspect(key);
        return state.holders.length + state.waiting === 0;
      }, 10_000);
    }
  }
  expect(holders.violations).toEqual([]);
  expect(served).toBeGreaterThan((rounds * CALLS_PER_ROUND) / 2);
}
