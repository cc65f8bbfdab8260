import { RedisCluster } from '../../support/redis-cluster.js';
import { isMaster } from '../../support/redis-replicas.js';
import type { RedisServer } from '../../support/redis-server.js';
import { sleep, until } from '../../support/time.js';
import { freeze, type Fault } from '../fault.js';
import { EVERY_KIND, KEYS, LEASE } from '../lanes.js';
import type { Random } from '../random.js';
import {
  flush,
  flushAndDisconnect,
  keysLeft,
  killAheadOf,
  natMap,
  restartEmpty,
  restartWithData,
} from './redis-node.js';
import type { SetUp } from './set-up.js';

/** Outside a failover fault the nodes wait this long for each other, so that a busy machine causes no failover. */
const CALM = 120_000;
const ALERT = 700;

const anyKey = (random: Random) => random.pick([...KEYS.map((key) => `lock:${key}`), '{snowflake}:workers']);

/** Three shards, each with a replica. Only the lane `second` has `minReplicas`. */
export const cluster: SetUp = {
  title: 'Cluster',
  lanes: [...EVERY_KIND, 'second'],
  lease: LEASE,
  grace: 1500,
  async start() {
    const group = await RedisCluster.start({ replicas: 1, nodeTimeout: ALERT });
    const { nodes, ports } = group;
    const setTimeoutOf = (some: RedisServer[], ms: number) =>
      Promise.all(some.map(({ admin }) => admin.config('SET', 'cluster-node-timeout', ms)));
    /** Nodes gossip as seldom as they are patient, so they settle on the short timeout. */
    const settle = async () => {
      await group.boot();
      await setTimeoutOf(nodes, CALM);
      await group.boot();
    };
    await settle();
    const shardOf = async (key: string) => {
      const master = await group.masterOf(key);
      return { master, replica: (await group.replicasOf(master))[0]! };
    };
    const failover = (
      name: string,
      oldMaster: 'dies' | 'serves on',
      cause: (master: RedisServer, replica: RedisServer) => unknown,
    ): Fault => ({
      name,
      family: 'failover',
      waives: ['exclusion', 'ids'],
      withinGrace: oldMaster === 'dies',
      async inject(_, random) {
        const { master, replica } = await shardOf(anyKey(random));
        await setTimeoutOf(nodes, ALERT);
        await cause(master, replica);
        await until(() => isMaster(replica), 55_000);
        await settle();
      },
    });

    return {
      ports,
      strategies(via) {
        const spec = { kind: 'cluster' as const, ports: ports.map(via), natMap: natMap(ports, via) };
        return { strategy: spec, second: { ...spec, options: { minReplicas: 1 } } };
      },
      leftovers: () => keysLeft(nodes),
      faults: [
        flushAndDisconnect(nodes),
        flush((random) => group.masterOf(anyKey(random))),
        { name: 'freeze a node', family: 'server', inject: (ms, random) => freeze([random.pick(nodes).program], ms) },
        {
          name: 'move a slot',
          family: 'server',
          async inject(ms, random) {
            await group.moveSlot(anyKey(random), () => sleep(ms / 10));
            await setTimeoutOf(nodes, 3 * ALERT);
            await settle();
          },
        },
        {
          name: 'restart a replica without data',
          family: 'server',
          inject: async (ms, random) => restartEmpty((await shardOf(anyKey(random))).replica, ms / 2).then(settle),
        },
        {
          name: 'restart a master with data',
          family: 'server',
          inject: async (ms, random) => restartWithData((await shardOf(anyKey(random))).master, ms / 10).then(settle),
        },
        {
          name: 'restart a master without data',
          family: 'server',
          waives: ['exclusion', 'confirmed', 'ids'],
          withinGrace: true,
          inject: async (ms, random) => restartEmpty((await shardOf(anyKey(random))).master, ms / 10).then(settle),
        },
        {
          name: 'hand a shard over to its replica',
          family: 'failover',
          async inject(_, random) {
            // Masters vote on one master only once in two timeouts, and a replica stands only once in four.
            await setTimeoutOf(nodes, 3 * ALERT);
            await group.failover(anyKey(random));
            await settle();
          },
        },
        failover('kill a master', 'dies', (master) => master.kill()),
        failover('kill a master while its replica lags', 'dies', (master, replica) => killAheadOf(replica, master)),
        failover('freeze a master until it is replaced', 'serves on', (master) => master.program.freeze()),
        failover('have a replica take over unasked', 'serves on', (_, replica) =>
          replica.admin.call('CLUSTER', 'FAILOVER', 'TAKEOVER'),
        ),
      ],
    };
  },
};
