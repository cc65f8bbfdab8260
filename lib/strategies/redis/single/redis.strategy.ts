import { flag, integer, optionsOf, type Duration } from '../../../core/option-checks.js';
import { graceOf } from '../../../core/server/recovery.js';
import type { Strategy } from '../../../core/strategy.js';
import { ADDRESS_OPTIONS, endpointOf, type RedisAddress } from '../connection/endpoint.js';
import { untilConnected } from '../connection/failures.js';
import { refuseEviction, warnOnce } from '../findings.js';
import { Names, prefixOf } from '../names.js';
import { RedisBackend } from './redis.backend.js';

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
      const backend = new RedisBackend(template, new Names(template.options.keyPrefix ?? '', namespace, prefix), {
        minReplicas: replicas,
        onNoWakeUps: warnOnce(logger),
        grace,
        restoreRecords,
      });
      const { topology } = backend;
      const attempt = async (): Promise<void> => {
        if (topology.problem) throw topology.problem;
        await backend.rehearse();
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
