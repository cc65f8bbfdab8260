// One process of one contender. Each has its own, so that none pays for another's async hooks or garbage.
import { serve } from '../test/fixtures/serve.js';
import { moment, sleep } from '../test/support/time.js';
import { clientOf, ourApp, OUR_OPTIONS, PEERS } from './contenders.js';
import { POSTGRES_PEERS } from './postgres-peers.js';
import type { Lap, Race } from './races.js';

/** A hot key's callers start within this many milliseconds, so that those of one process don't stand together in the queue. */
const STAGGER = 200;

serve(async ({ name, spec }) => {
  const locked = Object.hasOwn(OUR_OPTIONS, name)
    ? (await ourApp(spec, OUR_OPTIONS[name])).locked
    : await (spec.kind === 'postgres' ? POSTGRES_PEERS[name]!(spec.options.url) : PEERS[name]!(clientOf(spec)));

  /** Each caller locks a key of its own, again and again, and does no work. */
  async function onFreeKeys({ callers, ms }: Race): Promise<Lap> {
    const nothing = async () => {};
    const [start, cpuBefore] = [performance.now(), process.cpuUsage()];
    let locks = 0;
    const caller = async (key: string) => {
      for (; performance.now() < start + ms; locks++) await locked(key, nothing);
    };
    await Promise.all(Array.from({ length: callers }, (_, index) => caller(`key-${index}`)));
    const { user, system } = process.cpuUsage(cpuBefore);
    return { rate: (1000 * locks) / (performance.now() - start), cpu: (user + system) / locks, calls: [] };
  }

  async function onHotKey({ callers, processes, arrivals, ms }: Race): Promise<Lap> {
    const calls: Lap['calls'] = [];
    const start = moment() + (arrivals ? 0 : STAGGER);
    const end = start + ms;
    let locks = 0;
    async function call() {
      const askedAt = moment();
      const work = () => (calls.push({ askedAt, answeredAt: moment(), gaveUp: false }), sleep(1));
      try {
        await locked('hot', work);
        if (moment() >= start && moment() <= end) locks++;
      } catch {
        calls.push({ askedAt, answeredAt: moment(), gaveUp: true });
      }
    }
    async function caller() {
      await sleep(Math.random() * STAGGER);
      while (moment() < end) await call();
    }
    if (arrivals) {
      // Each call arrives on time, whatever has become of the earlier ones.
      const gap = () => (-Math.log(1 - Math.random()) * 1000 * processes) / arrivals;
      const made = [];
      for (let due = start + gap(); due < end; due += gap()) made.push(sleep(Math.max(due - moment(), 0)).then(call));
      await Promise.all(made);
    } else await Promise.all(Array.from({ length: callers }, caller));
    return { rate: (1000 * locks) / ms, cpu: NaN, calls };
  }

  return { race: (race: Race) => (race.hot ? onHotKey(race) : onFreeKeys(race)) };
});
