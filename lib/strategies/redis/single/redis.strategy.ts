import { integer, optionsOf } from '../../../core/option-checks.js';
import type { Strategy } from '../../../core/strategy.js';
import { ADDRESS_OPTIONS, endpointOf, type RedisAddress } from '../connection/endpoint.js';
import { untilConnected } from '../connection/failures.js';
import { warnOfEviction, warnOnce } from '../findings.js';
import { Names, prefixOf } from '../names.js';
import { RedisBackend } from './redis.backend.js';

/** The options of `redis()`: an address, as a `url`, a `client` or ioredis's options, and these two. */
export interface RedisStrategyOptions extends RedisAddress {
  /** Replaces `lock:` or `<namespace>:lock:` at the start of a lock's Redis key. */
  prefix?: string;
  /** How many replicas must confirm a grant, a renewal or a worker's reservation before it counts. None by default. */
  minReplicas?: number | string;
}

/** Locks and worker slots on one Redis master, a master found through Sentinel, or a Cluster. */
export function redis(options: RedisStrategyOptions): Strategy {
  const {
    prefix: given,
    minReplicas = 0,
    ...address
  } = optionsOf('redis()', options, [...ADDRESS_OPTIONS, 'prefix', 'minReplicas']);
  const prefix = prefixOf('redis()', given);
  const replicas = integer('minReplicas in redis()', minReplicas, 0, 100);
  const endpoint = endpointOf('redis()', address);
  return {
    name: 'redis',
    offers: ['shared', 'limit', 'holdAtLeast', 'once', 'lease', 'list', 'revoke', 'ticks'],
    async connect({ namespace, signal, logger }) {
      const template = await endpoint();
      const backend = new RedisBackend(
        template,
        new Names(template.options.keyPrefix ?? '', namespace, prefix),
        replicas,
        warnOnce(logger),
      );
      const { topology } = backend;
      const attempt = async (): Promise<void> => {
        if (topology.problem) throw topology.problem;
        await backend.ping();
        await backend.rehearse();
        await warnOfEviction(topology.servers, logger);
      };
      try {
        await untilConnected(signal, attempt);
        return backend;
      } catch (error) {
        await backend.close();
        throw error;
      }
    },
  };
}
