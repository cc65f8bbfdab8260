import { RedisSentinels } from '../../support/redis-sentinel.js';
import type { RedisServer } from '../../support/redis-server.js';
import { sleep, until } from '../../support/time.js';
import { freeze, type Fault } from '../fault.js';
import { EVERY_KIND, LEASE } from '../lanes.js';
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

/** Outside a failover fault the Sentinels wait this long for a master, so that a busy machine causes no failover. */
const CALM = 120_000;
const ALERT = 500;

/** A master, a replica and three Sentinels. Ids and all lanes but `second` have `minReplicas`. */
export const sentinel: SetUp = {
  title: 'Sentinel',
  lanes: [...EVERY_KIND, 'second'],
  lease: LEASE,
  grace: 1500,
  async start() {
    const group = await RedisSentinels.start({ sentinels: 3, downAfter: CALM });
    const { servers, sentinels } = group;
    const { name } = group.options;
    const ports = [...servers, ...sentinels].map(({ port }) => port);
    // The replica may be the master by the time that it is restarted.
    for (const { flags } of servers) if (flags.includes('--replicaof')) flags.splice(flags.indexOf('--replicaof'), 3);

    const setDownAfter = (ms: number) =>
      Promise.all(sentinels.map((each) => each.ask('set', name, 'down-after-milliseconds', `${ms}`)));
    const roles = async () => {
      const master = await group.master();
      return { master, replica: servers.find((server) => server !== master)! };
    };
    const failover = (
      title: string,
      oldMaster: 'dies' | 'serves on',
      cause: (master: RedisServer, replica: RedisServer) => Promise<unknown>,
    ): Fault => ({
      name: title,
      family: 'failover',
      waives: ['exclusion'],
      withinGrace: oldMaster === 'dies',
      async inject(ms) {
        const { master, replica } = await roles();
        await cause(master, replica);
        await until(async () => {
          const answers = await Promise.all(sentinels.map((each) => each.ask('get-master-addr-by-name', name)));
          return answers.every(([, port]) => Number(port) === replica.port);
        }, 55_000);
        await setDownAfter(CALM);
        master.program.thaw();
        await sleep(ms / 4);
        await group.boot();
      },
    });

    return {
      ports,
      strategies(via) {
        const options = { natMap: natMap(ports, via) };
        return { strategy: group.spec({ ...options, minReplicas: 1 }), second: group.spec(options) };
      },
      leftovers: () => keysLeft(servers),
      faults: [
        flushAndDisconnect(servers),
        flush(() => group.master()),
        {
          name: 'freeze the master or the replica',
          family: 'server',
          inject: (ms, random) => freeze([random.pick(servers).program], ms),
        },
        {
          name: 'restart a Sentinel',
          family: 'server',
          async inject(ms, random) {
            const victim = random.pick(sentinels);
            await victim.kill();
            await sleep(ms);
            await victim.boot();
          },
        },
        {
          name: 'restart the replica without data',
          family: 'server',
          inject: async (ms) => restartEmpty((await roles()).replica, ms / 2).then(() => group.boot()),
        },
        {
          name: 'restart the master with data',
          family: 'server',
          inject: async (ms) => restartWithData((await roles()).master, ms / 2).then(() => group.boot()),
        },
        {
          name: 'restart the master without data',
          family: 'server',
          waives: ['exclusion', 'confirmed', 'ids'],
          withinGrace: true,
          inject: async (ms) => restartEmpty((await roles()).master, ms / 10).then(() => group.boot()),
        },
        failover('force a failover', 'serves on', () => group.failover()),
        failover('kill the master', 'dies', (master) => master.kill().then(() => setDownAfter(ALERT))),
        failover(
          'freeze the master until it is replaced',
          'serves on',
          (master) => (master.program.freeze(), setDownAfter(ALERT)),
        ),
        failover('kill the master while its replica lags', 'dies', async (master, replica) => {
          await killAheadOf(replica, master);
          await setDownAfter(ALERT);
        }),
      ],
    };
  },
};
