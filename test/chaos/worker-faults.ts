import type { Proxy } from '../support/proxy.js';
import { sleep } from '../support/time.js';
import { freeze, type Fault } from './fault.js';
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
];
