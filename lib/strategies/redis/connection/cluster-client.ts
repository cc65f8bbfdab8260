import { checkServerIdentity, type ConnectionOptions } from 'node:tls';
import type { Cluster, ClusterNode, ClusterOptions, Redis } from 'ioredis';
import { backOff } from '../../../core/server/back-off.js';
import { ignoreErrorsAfterClose } from './client-settings.js';

/** Our own copy of the user's Cluster client. It connects at once, and only serves to keep the map of hash slots. */
export function copyCluster(template: Cluster, onError: (cause: unknown) => void): Cluster {
  const given = { ...template.options.redisOptions };
  const settings: ClusterOptions = {
    lazyConnect: false,
    clusterRetryStrategy: (failures) => backOff(failures, 50, 500),
    enableReadyCheck: false,
    shardedSubscribers: false,
    // The timer of ioredis 5 outlives a client that is closed during a refresh.
    slotsRefreshInterval: 0,
    redisOptions: {
      ...given,
      ...(given.tls && { tls: trustingNames(given.tls as ConnectionOptions, template) }),
      lazyConnect: true,
      stringNumbers: false,
      protocol: 2,
      replyMapping: 'legacy',
      disconnectTimeout: 100,
    },
  };
  let socketError: unknown;
  return template
    .duplicate([], settings)
    .on('error', (error: { lastNodeError?: Error }) => {
      const cause = error.lastNodeError;
      onError(cause?.message === 'Connection is closed.' ? (socketError ?? cause) : (cause ?? error));
    })
    .on('+node', (node: Redis) => {
      followLogin(ignoreErrorsAfterClose(node), template, given);
      // ioredis reads the map on a copy of the node's client, and keeps the reason why that closed to itself.
      const duplicate = node.duplicate.bind(node) as (override: object) => Redis;
      node.duplicate = ((override: object) =>
        ignoreErrorsAfterClose(duplicate(override)).on(
          'error',
          (error) => (socketError = error),
        )) as Redis['duplicate'];
    });
}

/** Every connection to a node is a copy of its options, so each logs in with what the user's client has by then. */
function followLogin({ options }: Redis, template: Cluster, given: ClusterOptions['redisOptions']): void {
  for (const name of ['username', 'password'] as const) {
    // A start-up node may have its own.
    if ((options[name] ?? undefined) !== (given?.[name] ?? undefined)) continue;
    Object.defineProperty(options, name, { enumerable: true, get: () => template.options.redisOptions?.[name] });
  }
}

/**
 * ioredis turns a start-up node's name into an address before it connects, and nodes may announce addresses too, which
 * certificates rarely list. So a node may also show a certificate for a name by which the user reaches the Cluster.
 */
function trustingNames(tls: ConnectionOptions, cluster: Cluster): ConnectionOptions {
  if (typeof tls === 'string' || tls.servername || tls.checkServerIdentity) return tls;
  const names = seedsOf(cluster).flatMap((node) => hostOf(node) ?? []);
  return {
    ...tls,
    checkServerIdentity: (host, certificate) =>
      names.some((name) => !checkServerIdentity(name, certificate))
        ? undefined
        : checkServerIdentity(host, certificate),
  };
}

/** The list that `cluster` connects to first. ioredis has no public way to read it. */
export function seedsOf(cluster: Cluster): ClusterNode[] {
  return (cluster as unknown as { startupNodes: ClusterNode[] }).startupNodes;
}

/** A start-up node is a port, a `{ host, port }`, a URL or `host:port`. */
function hostOf(node: ClusterNode): string | undefined {
  if (typeof node !== 'string') return (node as { host?: string }).host;
  return URL.parse(node.includes('://') ? node : `redis://${node}`)?.hostname;
}
