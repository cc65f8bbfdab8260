import { cpSync } from 'node:fs';
import { scratchFolder } from '../../support/program.js';
import { sleep } from '../../support/time.js';
import { freeze } from '../fault.js';
import { EVERY_KIND, LEASE } from '../lanes.js';
import { flush, flushAndDisconnect, keysLeft, RedisNode, restart } from './redis-node.js';
import type { SetUp } from './set-up.js';

export const oneRedis: SetUp = {
  title: 'Redis',
  lanes: EVERY_KIND,
  lease: LEASE,
  grace: 800,
  async start() {
    const node = await RedisNode.start();
    return {
      ports: [node.port],
      strategies: (via) => ({ strategy: { kind: 'redis', options: { url: `redis://127.0.0.1:${via(node.port)}` } } }),
      leftovers: () => keysLeft([node]),
      faults: [
        flushAndDisconnect([node]),
        flush(() => node),
        { name: 'freeze the server', family: 'server', inject: (ms) => freeze([node.program], ms) },
        { name: 'restart with data', family: 'server', inject: (ms) => restart([node], ms / 2) },
        {
          name: 'restart without data',
          family: 'server',
          waives: ['exclusion', 'ids'],
          withinGrace: true,
          inject: (ms) => restart([node], ms / 10, () => node.wipe()),
        },
        {
          name: 'restart with old data',
          family: 'server',
          waives: ['exclusion', 'ids'],
          withinGrace: true,
          async inject(ms) {
            const backup = scratchFolder();
            cpSync(node.folder, backup, { recursive: true });
            await sleep(ms / 2);
            await restart([node], 0, () => (node.wipe(), cpSync(backup, node.folder, { recursive: true })));
          },
        },
        {
          name: "step the server's clock back",
          family: 'clock',
          // It lasts until the clock has caught up. Before that, a loss of data could lower tokens.
          inject: (ms) => node.stepClock(-ms).then(() => sleep(ms)),
        },
        {
          name: "step the server's clock ahead",
          family: 'clock',
          waives: ['exclusion'],
          inject: (ms) => node.stepClock(ms),
        },
      ],
    };
  },
};
