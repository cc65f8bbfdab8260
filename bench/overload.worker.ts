// Offers a strategy more calls of one kind than it can serve, each on a free key, beside a bystander. It needs --expose-gc.
import { setImmediate as nextTurn } from 'node:timers/promises';
import type { Lease } from 'nestjs-distributed';
import { serve } from '../test/fixtures/serve.js';
import { gate, sleep } from '../test/support/time.js';
import { ourApp } from './contenders.js';

export type Kind = 'lock' | 'once' | 'lease';

const LOCK = { wait: '2s' } as const;
const ONCE = { wait: '2s', keep: '2 min' } as const;
const LEASE = { wait: '2s', ttl: '2 min' } as const;
/** Every so many results and leases, one is looked for on the server afterwards. */
const SAMPLE = 20;

function heap() {
  globalThis.gc!();
  return process.memoryUsage().heapUsed;
}

serve(async ({ spec, kind }) => {
  const { locks } = await ourApp(spec);
  const nothing = () => {};
  let [keys, ran] = [0, 0];
  const run = () => void ran++;
  const take: (key: string) => Promise<unknown> = {
    lock: (key: string) => locks.withLock(key, nothing, LOCK),
    once: (key: string) => locks.once(key, run, ONCE).then(() => key),
    lease: (key: string) => locks.lease(key, LEASE),
  }[kind as Kind];

  /** Whether the server still has what a call was given: the result of that key, or that lease. */
  async function isKept(given: unknown) {
    if (kind === 'lease') return locks.endLease(given as Lease);
    return (await locks.once(given as string, () => 'ran again', ONCE)) === undefined;
  }

  /** Holds a lock, and keeps a lease alive that has only 3 s at a time. The function it gives counts which were lost. */
  async function startBystander() {
    const lock = await locks.acquire(`bystander-${keys++}`, { ttl: '5s' });
    let lease = kind === 'lease' && (await locks.lease(`bystander-${keys++}`, { ttl: '3s' }));
    let over = false;
    const extend = async () => {
      for (; lease && !over; await sleep(500)) lease = await locks.extendLease(lease, '3s');
    };
    const leaseLost = extend().then(
      () => 0,
      () => 1,
    );
    return async () => {
      over = true;
      const lost = Number(!lock.held) + (await leaseLost);
      await lock.release();
      return lost;
    };
  }

  /** Runs `load`, and counts the calls that are served from `from` to `to` ms after its start. */
  async function measure(from: number, to: number, load: (call: () => Promise<unknown>, end: number) => unknown) {
    const stopBystander = await startBystander();
    const start = performance.now();
    const tally = { offered: 0, served: 0, falseTimeouts: 0, lost: 0 };
    const [sample, answered] = [[] as unknown[], gate()];
    let [pending, given] = [1, (ran = 0)];
    const onAnswer = () => --pending === 0 && answered.open();
    const onServed = (value: unknown) => {
      const now = performance.now();
      if (++given % SAMPLE === 0 && kind !== 'lock') sample.push(value);
      if (now >= start + from && now <= start + to) tally.served++;
      onAnswer();
    };
    const onRefused = ({ code }: { code: string }) => {
      if (code === 'LOCK_TIMEOUT') tally.falseTimeouts++;
      if (code === 'LOCK_LOST' && kind !== 'once') tally.lost++;
      onAnswer();
    };
    await load(() => {
      tally.offered++;
      pending++;
      return take(`key-${keys++}`).then(onServed, onRefused);
    }, start + to);
    onAnswer();
    await answered.opened;
    const ms = performance.now() - start;
    // A handler that ran, and whose caller got an error, has lost its result.
    tally.lost += (kind === 'once' ? ran - given : 0) + (await stopBystander());
    while (sample.length > 0)
      tally.lost += (await Promise.all(sample.splice(0, 200).map(isKept))).filter((kept) => !kept).length;
    return { ...tally, ms, rate: (tally.served * 1000) / (to - from) };
  }

  return {
    /** So many callers each make one call after another. */
    steady: (callers: number, ms: number) =>
      measure(ms / 4, ms, (call, end) =>
        Promise.all(
          Array.from({ length: callers }, async () => {
            while (performance.now() < end) await call();
          }),
        ),
      ),

    /** Calls arrive at `rate` a second, whatever becomes of the earlier ones. Counting begins once the first have given up. */
    async offer(rate: number, ms: number) {
      const result = await measure(2000, ms, async (call, end) => {
        for (let made = 0; performance.now() < end; await sleep(5)) {
          const due = Math.min(((ms - (end - performance.now())) * rate) / 1000, made + rate / 10);
          for (; made < due; made++) void call();
        }
      });
      return { ...result, offered: (result.offered * 1000) / ms };
    },

    /** All calls arrive at once. */
    burst(calls: number) {
      heap();
      return measure(0, Infinity, (call) => {
        for (let made = 0; made < calls; made++) void call();
      });
    },

    /** The bytes that each call of a burst takes while nearly all are held back, with its key and its caller's promise. */
    async heapPerCall(calls: number) {
      const before = heap();
      const made = Array.from({ length: calls }, () => take(`key-${keys++}`).then(nothing, nothing));
      await nextTurn();
      const bytes = heap() - before;
      await Promise.all(made);
      return bytes / calls;
    },
  };
});
