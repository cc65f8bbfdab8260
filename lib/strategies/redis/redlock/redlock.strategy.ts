import type { Redis } from 'ioredis';
import { InvalidOptionsError } from '../../../core/errors.js';
import { duration, flag, invalid, optionsOf, type Duration } from '../../../core/option-checks.js';
import type { Strategy } from '../../../core/strategy.js';
import {
  ADDRESS_OPTIONS,
  endpointOf,
  type Endpoint,
  type RedisAddress,
  type RedisClient,
} from '../connection/endpoint.js';
import { prefixOf } from '../names.js';
import { sameServer } from './membership.js';
import { RedlockBackend } from './redlock.backend.js';
import { startUp } from './start-up.js';

/** The options of `redlock()`. */
export interface RedlockOptions {
  /** Three or more independent Redis servers, each as a URL, ioredis's options or an ioredis client. */
  nodes: readonly (string | RedisAddress | RedisClient | undefined)[];
  /** The longest `ttl` or `holdAtLeast`, and how long a node that lost its data has no vote. 60 seconds by default. */
  maxTtl?: Duration;
  /** Replaces `lock:` or `<namespace>:lock:` at the start of a lock's Redis key. */
  prefix?: string;
  /** Accepts nodes that evict keys when they are full, and so can drop a lock that is held. */
  allowEviction?: boolean | string;
}

/** Exclusive locks and worker slots on a majority of independent Redis servers. */
export function redlock(options: RedlockOptions): Strategy {
  const { nodes, ...given } = optionsOf('redlock()', options, ['nodes', 'maxTtl', 'prefix', 'allowEviction']);
  if (!Array.isArray(nodes)) throw invalid('nodes in redlock()', nodes, 'an array of URLs, options or clients');
  if (nodes.length < 3) {
    throw new InvalidOptionsError(
      `redlock() needs at least three nodes to outlive one, but has ${nodes.length}. For one server, use redis().`,
    );
  }
  const prefix = prefixOf('redlock()', given.prefix);
  const maxTtl = duration('maxTtl in redlock()', given.maxTtl ?? '60s', 500);
  const mayEvict = flag('allowEviction in redlock()', given.allowEviction ?? false);
  const endpoints = Array.from(nodes, (node, index) => endpointOfNode(`nodes[${index}] of redlock()`, node));
  return {
    name: 'redlock',
    offers: ['holdAtLeast', 'list', 'revoke', 'ticks'],
    maxTtl,
    async connect(context) {
      const { namespace, idLease = 0, logger } = context;
      // A node that has lost its data votes again after maxTtl. By then, every range of ids that it forgot must have passed.
      if (maxTtl < idLease) {
        throw new InvalidOptionsError(
          `redlock() has a maxTtl of ${maxTtl} ms, below snowflake.lease (${idLease} ms), so ids could repeat after nodes lose ` +
            `their data. Raise maxTtl to ${idLease} or more on every instance, or lower snowflake.lease. If you make no ids, ` +
            'set snowflake: false.',
        );
      }
      const templates = (await Promise.all(endpoints.map((endpoint) => endpoint()))) as Redis[];
      checkIndependent(templates);
      const keyPrefix = keyPrefixOf(templates);
      const backend = new RedlockBackend(templates, { keyPrefix, namespace, prefix, maxTtl, logger });
      try {
        await startUp(backend, context, mayEvict);
        return backend;
      } catch (error) {
        await backend.close();
        throw error;
      }
    },
  };
}

function endpointOfNode(where: string, node: unknown): Endpoint {
  if (typeof node === 'string' || node === undefined) return endpointOf(where, { url: node });
  if (typeof (node as RedisClient | null)?.duplicate === 'function') return endpointOf(where, { client: node });
  return endpointOf(where, optionsOf(where, node, ADDRESS_OPTIONS));
}

/** One server under two names is found later, by asking. */
function checkIndependent(templates: readonly Redis[]): void {
  const addresses = templates.map(({ options }) => options.path ?? `${options.host?.toLowerCase()}:${options.port}`);
  for (const [index, { isCluster, options }] of templates.entries()) {
    if (isCluster || options.sentinels) {
      throw new InvalidOptionsError(
        `nodes[${index}] of redlock() must be a single server, since a failover can forget a vote. ` +
          'For Sentinel or a Cluster, use redis().',
      );
    }
    const first = addresses.indexOf(addresses[index]!);
    if (first < index) throw new InvalidOptionsError(sameServer(first, index));
  }
}

function keyPrefixOf(templates: readonly Redis[]): string {
  const [keyPrefix = '', ...others] = new Set(templates.map(({ options }) => options.keyPrefix ?? ''));
  if (others.length > 0) throw new InvalidOptionsError('The nodes of redlock() must all have the same keyPrefix.');
  return keyPrefix;
}
