import type { Proxy } from '../support/proxy.js';
import { sleep, until } from '../support/time.js';
import { freeze, type Fault } from './fault.js';
import { REVOCABLE } from './lanes.js';
import type { Worker } from './worker.js';

/** A fault on a worker's way to every server, or to some of them. */
const network = (name: string, spoil: (proxy: Proxy, ms: number) => void): Fault<Worker> => ({
  name,
  family: 'network',
  async inject(ms, random, worker) {
    const all = random.shuffle([...worker.proxies.values()]);
    const proxies = random.chance(0.6) ? all : all.slice(0, Math.ceil(random.between(0.01, all.length)));
    for (const proxy of proxies) spoil(proxy, ms);
    await sleep(ms);
    for (const proxy of proxies) proxy.heal();
  },
});

/** Waits for `condition`, but for no longer than `ms`. */
const atMost = (ms: number, condition: () => boolean) => until(condition, ms).catch(() => {});

export const WORKER_FAULTS: Fault<Worker>[] = [
  { name: 'kill', family: 'process', inject: (_, __, worker) => worker.kill().then(() => worker.boot()) },
  { name: 'freeze', family: 'process', inject: (ms, _, { child }) => freeze([child], ms) },
  { name: 'block the event loop', family: 'process', inject: (ms, _, { child }) => child.call('block', ms) },
  {
    name: 'close and start again',
    family: 'process',
    inject: (_, __, worker) => worker.child.call('close').then(() => worker.startApplication()),
  },
  {
    name: 'step the clock',
    family: 'clock',
    excuses: [],
    inject: (_, random, worker) => worker.stepClock((all) => random.pick(all)),
  },
  {
    name: 'step the clock back across a restart',
    family: 'clock',
    async inject(_, random, worker) {
      await worker.child.call('close');
      await worker.stepClock((all) => random.pick(all.filter((offset) => offset < 0)));
      await worker.startApplication();
    },
  },
  network('drop all traffic', (proxy) => proxy.drop()),
  network('drop requests', (proxy) => proxy.drop('requests')),
  network('drop replies', (proxy) => proxy.drop('replies')),
  network('hold requests back', (proxy) => proxy.hold('requests')),
  network('hold replies back', (proxy) => proxy.hold('replies')),
  network('delay traffic', (proxy, ms) => (proxy.delay = ms / 4)),
  {
    name: 'reset connections',
    family: 'network',
    async inject(ms, random, worker) {
      for (let resets = 0; resets < 4; resets++) {
        for (const proxy of worker.proxies.values()) proxy.reset();
        await sleep(random.between(0, ms / 3));
      }
    },
  },
  {
    name: 'drop the busiest connection silently',
    family: 'network',
    async inject(ms, _, worker) {
      const [busiest] = worker.connections
        .filter(({ listens }) => !listens)
        .sort((a, b) => b.lastTraffic - a.lastTraffic);
      busiest?.drop();
      // It lasts until the client gives the connection up. One that is slow to notice is told in the end.
      await atMost(ms + 1000, () => !busiest?.sockets[0]!.readable);
      busiest?.close();
    },
  },
  {
    name: 'revoke locks',
    family: 'operator',
    excuses: [],
    inject: (_, random, { child }) => child.call('revoke', random.shuffle(REVOCABLE).slice(0, 3)),
  },
];

/** It strikes every worker at the same moment, so that no instance runs for a while. */
export const STOP_WITH_ALL: Fault<Worker> = {
  name: 'stop, as all the others do',
  family: 'process',
  async inject(ms, random, worker) {
    if (random.chance(0.5)) await worker.child.call('close');
    await worker.kill();
    await sleep(ms);
    await worker.boot();
  },
};

/** One step of a rolling deploy, forwards or back. */
export const CHANGE_VERSION: Fault<Worker> = {
  name: 'upgrade or roll back',
  family: 'process',
  async inject(_, random, worker) {
    if (random.chance(0.7)) await worker.child.call('close');
    await worker.kill();
    worker.version = worker.version === 'current' ? 'released' : 'current';
    await worker.boot();
  },
};

/** What happens every day beside a healthy server. */
export const EVERYDAY_FAULTS: Fault<Worker>[] = [
  {
    name: 'add 40 ms to each round trip',
    family: 'network',
    excuses: [],
    async inject(ms, _, worker) {
      for (const proxy of worker.proxies.values()) proxy.delay = 20;
      await sleep(ms);
      for (const proxy of worker.proxies.values()) proxy.delay = 0;
    },
  },
  {
    name: 'block the event loop for 1.2 s at a tick',
    family: 'process',
    excuses: ['losses', 'delays'],
    inject: (_, random, { child }) => child.call('blockAtTick', 1200, random.chance(0.8)),
  },
  {
    name: 'overload',
    family: 'load',
    // The excess may be refused, but no lock that is held may be lost.
    excuses: ['refusals', 'delays'],
    inject: (_, __, { child }) => child.call('overload', 3000),
  },
];

/** Everyday faults that need a connection which listens, or which falls idle. */
export const IDLE_FAULTS: Fault<Worker>[] = [
  {
    name: 'drop the listening connections silently',
    family: 'network',
    excuses: [],
    async inject(ms, _, worker) {
      for (const proxy of worker.proxies.values()) proxy.dropListeners();
      // Long enough for a waiter that is never woken to time out.
      await sleep(3 * ms);
    },
  },
  {
    name: 'close idle connections',
    family: 'network',
    excuses: [],
    // A worker is never idle for seconds, so each connection is closed in its first lull, just before a call that tries once.
    async inject(ms, _, worker) {
      const closings = worker.connections.map(async (connection) => {
        await atMost(ms, () => connection.askedAt === undefined && performance.now() - connection.lastTraffic > 3);
        connection.close();
        await worker.child.call('takeFreeKey');
      });
      await Promise.all(closings);
    },
  },
];
