import type { RedlockBackend } from '../../strategies/redis/redlock/redlock.backend.js';
import type { ServerConnection } from '../../strategies/redis/connection/server-connection.js';
import type { RedisBackend } from '../../strategies/redis/single/redis.backend.js';
import { messageOf } from '../output.js';
import { findingsOf, type Finding } from './finding.js';

const NEARLY_FULL = 0.9;

/** What one server says of itself in `INFO`, and its `appendfsync` if it tells that. */
type Facts = Record<string, string | undefined>;

export function checkRedis({ topology, confirms }: RedisBackend): Promise<Finding[]> {
  // A Cluster's replica may become a master, so its settings count too.
  return checkEach([...topology.servers], (name, facts) => [
    eviction(name, facts),
    memory(name, facts),
    persistence(name, facts),
    ...(facts.role === 'slave' ? [] : [replicas(name, facts, confirms)]),
  ]);
}

/** A node that has lost its data has no vote until its locks have ended, so it needs no persistence. */
export function checkRedlock({ quorum }: RedlockBackend): Promise<Finding[]> {
  const servers = quorum.nodes.map(({ server }) => server);
  return checkEach(servers, (name, facts) => [eviction(name, facts), memory(name, facts)]);
}

async function checkEach(
  servers: ServerConnection[],
  judge: (name: string, facts: Facts) => Finding[],
): Promise<Finding[]> {
  const findings = servers.map(async ({ commands: { client, problem } }) => {
    if (problem) return findingsOf('nodes')('warning', problem.message, 'Bring it back before another one fails.');
    const { remoteAddress, remotePort } = client.stream;
    const name = remoteAddress === undefined ? 'Redis' : `Redis at ${remoteAddress}:${remotePort}`;
    try {
      const facts: Facts = Object.fromEntries((await client.info()).split('\r\n').map((line) => line.split(':')));
      // Hosted servers have no CONFIG.
      [, facts.appendfsync] = (await client.config('GET', 'appendfsync').catch(() => [])) as string[];
      return judge(name, facts);
    } catch (error) {
      const remedy = 'Give this user "+info" and "+config|get", or look up maxmemory-policy and appendonly yourself.';
      return findingsOf('settings')('unknown', `${name} did not show its settings: ${messageOf(error)}`, remedy);
    }
  });
  return (await Promise.all(findings)).flat();
}

function eviction(name: string, { maxmemory_policy: policy }: Facts): Finding {
  const finding = findingsOf('eviction');
  if (policy === undefined)
    return finding('unknown', `${name} names no eviction policy.`, 'Make sure that it never evicts keys.');
  if (policy === 'noeviction') return finding('ok', `${name} evicts nothing.`);
  return finding(
    'problem',
    `${name} has the eviction policy ${policy}, so it can drop a held lock when it is full.`,
    'Set "maxmemory-policy noeviction". If this server is a cache, give the locks one of their own.',
  );
}

function memory(name: string, { used_memory: used, maxmemory: most }: Facts): Finding {
  const finding = findingsOf('memory');
  if (!Number(most)) return finding('ok', `${name} states no memory limit.`);
  const share = Number(used) / Number(most);
  const message = `${name} uses ${Math.round(share * 100)}% of its memory.`;
  if (share < NEARLY_FULL) return finding('ok', message);
  return finding(
    'problem',
    `${message} A full server grants no locks.`,
    `Delete data, or set "maxmemory ${Math.ceil(Number(used) / 2 ** 19)}mb" or more.`,
  );
}

function persistence(name: string, { aof_enabled: logs, appendfsync }: Facts): Finding {
  const finding = findingsOf('persistence');
  const remedy = 'Set "appendonly yes" and "appendfsync always", or guard your writes with fencing tokens.';
  if (logs === '0')
    return finding('warning', `${name} can forget held locks when it restarts, and grant them again.`, remedy);
  if (logs === undefined || appendfsync === undefined)
    return finding(
      'unknown',
      `${name} does not say when it writes to disk.`,
      'Give this user "+config|get", or ask your provider whether a restart can lose writes.',
    );
  if (appendfsync === 'always') return finding('ok', `${name} writes each grant to disk before it answers.`);
  return finding(
    'warning',
    `${name} has appendfsync ${appendfsync}, so a power cut can lose its latest grants.`,
    remedy,
  );
}

function replicas(name: string, { connected_slaves: count }: Facts, confirmed: boolean): Finding {
  const finding = findingsOf('replicas');
  if (confirmed) return finding('ok', `Replicas of ${name} confirm each grant.`);
  if (!Number(count)) return finding('ok', `${name} shows no replica that could take over with old data.`);
  return finding(
    'warning',
    `${name} answers before its replicas have a grant, so a failover can lose a held lock.`,
    `Pass minReplicas: ${count} to redis(), and check again with --config.`,
  );
}
