import type { Redis } from 'ioredis';
import { ignore } from '../../../core/caught.js';
import { flag, integer, optionsOf, type Duration } from '../../../core/option-checks.js';
import { graceOf } from '../../../core/server/recovery.js';
import type { Strategy } from '../../../core/strategy.js';
import { ADDRESS_OPTIONS, endpointOf, type RedisAddress } from '../connection/endpoint.js';
import { failureOf, failureOfRehearsal, untilConnected, type Rehearsal } from '../connection/failures.js';
import { refuseEviction, warnOnce } from '../findings.js';
import { Names, prefixOf } from '../names.js';
import { RedisBackend } from './redis.backend.js';
import type { Topology } from './topology.js';

/** How many keys start-up tries, to reach every shard. */
const SHARD_SAMPLES = 32;

/** The options of `redis()`: an address, as a `url`, a `client` or ioredis's options, and these. */
export interface RedisStrategyOptions extends RedisAddress {
  /** Replaces `lock:` or `<namespace>:lock:` at the start of a lock's Redis key. */
  prefix?: string;
  /** How many replicas must confirm a grant, a renewal or a worker's reservation before it counts. None by default. */
  minReplicas?: number | string;
  /** How long a server that has lost its data grants nothing, so that holders can take their locks back. 5 seconds by default, 0 for none. */
  grace?: Duration;
  /** Accepts a server that evicts keys when it is full, and so can drop a lock that is held. */
  allowEviction?: boolean | string;
}

/** Locks and worker slots on one Redis master, a master found through Sentinel, or a Cluster. */
export function redis(options: RedisStrategyOptions): Strategy {
  const {
    prefix: given,
    minReplicas = 0,
    grace: givenGrace,
    allowEviction = false,
    ...address
  } = optionsOf('redis()', options, [...ADDRESS_OPTIONS, 'prefix', 'minReplicas', 'grace', 'allowEviction']);
  const prefix = prefixOf('redis()', given);
  const replicas = integer('minReplicas in redis()', minReplicas, 0, 100);
  const grace = graceOf('redis()', givenGrace);
  const mayEvict = flag('allowEviction in redis()', allowEviction);
  const endpoint = endpointOf('redis()', address);
  return {
    name: 'redis',
    offers: ['shared', 'limit', 'holdAtLeast', 'once', 'lease', 'list', 'revoke', 'ticks', 'turns'],
    async connect({ namespace, signal, logger, restoreRecords }) {
      const template = await endpoint();
      const { keyPrefix, db } = (template as Redis).options;
      const backend = new RedisBackend(template, {
        names: new Names(keyPrefix ?? '', namespace, prefix, Number(db ?? 0)),
        minReplicas: replicas,
        onNoWakeUps: warnOnce(logger),
        grace,
        restoreRecords,
      });
      const { topology } = backend;
      const attempt = async (): Promise<void> => {
        if (topology.problem) throw topology.problem;
        await rehearse(backend);
        if (!mayEvict) await refuseEviction('redis()', topology.servers);
      };
      try {
        await untilConnected(signal, attempt);
        await backend.start(signal);
        return backend;
      } catch (error) {
        await backend.close();
        throw error;
      }
    },
  };
}

/** Rejects if the server grants nothing, scripts may not run some of the commands that locks need, or a key isn't served. */
async function rehearse(backend: RedisBackend): Promise<void> {
  const { topology } = backend;
  const { scratch } = topology.names;
  await backend.ping().catch(async (error: unknown) => {
    throw (failureOf(error).remedy.final && (await missingCommands(topology))) || error;
  });
  const reply = await topology.run<Rehearsal>(scratch, ['rehearse'], { unconfirmed: true });
  if (reply !== 1) throw topology.serverOf(scratch)!.commands.unavailable(failureOfRehearsal(reply));
  // The address may be that of one node of a Cluster, which has served every key so far by chance.
  const spread = Array.from({ length: SHARD_SAMPLES }, (_, index) => `${scratch}-${index}`);
  await Promise.all(spread.map((lock) => topology.run(lock, ['inspect', -1, ''], { unconfirmed: true })));
}

/** Names all the commands that are missing. It goes past the check of the epoch, which may have failed for want of one. */
async function missingCommands(topology: Topology): Promise<Error | undefined> {
  const { names } = topology;
  const server = topology.serverOf(names.scratch);
  const keys = [topology.counterOf(names.scratch), names.scratch, ...names.helpers(names.scratch)];
  const replies = await server?.script.run(server.commands.client, keys, [['rehearse']]).catch(ignore);
  const [reply] = (replies ?? []) as Rehearsal[];
  return Array.isArray(reply) ? server!.commands.unavailable(failureOfRehearsal(reply)) : undefined;
}
