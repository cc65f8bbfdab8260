import { sleep } from '../../support/time.js';
import { freeze } from '../fault.js';
import { LEASE } from '../lanes.js';
import type { Random } from '../random.js';
import { flushAndDisconnect, keysLeft, RedisNode, restart } from './redis-node.js';
import type { SetUp } from './set-up.js';

/** As long as a worker's range, so that a node which has forgotten a mark sits that out too. */
const MAX_TTL = 2 * LEASE;

/** Five independent nodes. */
export const redlock: SetUp = {
  title: 'Redlock',
  lanes: ['exclusive', 'several', 'holdAtLeast'],
  lease: LEASE,
  async start() {
    const nodes = await Promise.all(Array.from({ length: 5 }, () => RedisNode.start()));
    // These two sync every write, and so keep their votes through a restart. The others must sit it out.
    for (const node of nodes.slice(0, 2)) {
      node.flags.push('--appendfsync', 'always');
      await node.restart();
    }
    const some = (count: number, random: Random) => random.shuffle(nodes).slice(0, count);
    const wipe = (node: RedisNode) => node.wipe();

    return {
      ports: nodes.map(({ port }) => port),
      strategies: (via) => ({
        strategy: {
          kind: 'redlock',
          options: { nodes: nodes.map(({ port }) => `redis://127.0.0.1:${via(port)}`), maxTtl: MAX_TTL },
        },
      }),
      leftovers: () => keysLeft(nodes),
      faults: [
        flushAndDisconnect(nodes),
        ...[2, 3].flatMap((count) => [
          {
            name: `freeze ${count} nodes`,
            family: 'server' as const,
            inject: (ms: number, random: Random) =>
              freeze(
                some(count, random).map(({ program }) => program),
                ms,
              ),
          },
          {
            name: `restart ${count} nodes with data`,
            family: 'server' as const,
            inject: (ms: number, random: Random) => restart(some(count, random), ms / 2),
          },
        ]),
        {
          name: 'restart a node without data',
          family: 'server',
          inject: (ms, random) => restart(some(1, random), ms / 10, wipe),
        },
        {
          name: 'restart 3 nodes without data',
          family: 'server',
          // The nodes that are left may never have had the latest marks, and the workers' clocks are far apart.
          waives: ['ids'],
          inject: (ms, random) => restart(some(3, random), ms / 10, wipe),
        },
        {
          name: 'restart every node without data',
          family: 'server',
          waives: ['exclusion', 'ids'],
          inject: (ms) => restart(nodes, ms / 10, wipe),
        },
        {
          name: "step a node's clock ahead, and later back",
          family: 'clock',
          waives: ['exclusion'],
          // The manual asks for clocks that differ by less than maxTtl, so steps must not add up.
          async inject(ms, random) {
            const [node, step] = [random.pick(nodes), Math.round(ms / 2)];
            await node.stepClock(step);
            await sleep(step);
            await node.stepClock(-step);
            await sleep(step);
          },
        },
      ],
    };
  },
};
