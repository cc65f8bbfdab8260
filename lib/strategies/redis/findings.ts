import { InvalidOptionsError } from '../../core/errors.js';
import type { Finding, StrategyContext } from '../../core/strategy.js';
import { findingsOf } from '../shared/findings.js';
import type { ServerConnection } from './connection/server-connection.js';

const NEARLY_FULL = 0.9;

/** What a server says of itself in `INFO`, and its `appendfsync` if it tells that. */
type Facts = Record<string, string | undefined>;

/** Judges each server by what matters to both strategies, and by `more`. */
export async function checkServers(
  servers: readonly ServerConnection[],
  more: (name: string, facts: Facts) => Finding[] = () => [],
): Promise<Finding[]> {
  const findings = servers.map(async ({ commands, listener }) => {
    const { client, problem } = commands;
    if (problem) return findingsOf('nodes')('warning', problem.message, 'Bring it back before another one fails.');
    const { remoteAddress, remotePort } = client.stream ?? {};
    const name = remoteAddress === undefined ? 'Redis' : `Redis at ${remoteAddress}:${remotePort}`;
    const polling = listener.whyPolling ? [listener.whyPolling] : [];
    try {
      const facts = factsIn(await client.info());
      // Hosted servers have no CONFIG.
      [, facts.appendfsync] = (await client.config('GET', 'appendfsync').catch(() => [])) as string[];
      return [...polling, eviction(name, facts), memory(name, facts), ...more(name, facts)];
    } catch (error) {
      const remedy = 'Give this user "+info" and "+config|get", or look up maxmemory-policy and appendonly yourself.';
      const message = `${name} did not show its settings: ${(error as Error).message}`;
      return [...polling, findingsOf('settings')('unknown', message, remedy)];
    }
  });
  return (await Promise.all(findings)).flat();
}

/** Rejects if a full server would drop locks. A hosted server may refuse to say, which is no reason to stop. */
export async function refuseEviction(where: string, servers: readonly ServerConnection[]): Promise<void> {
  const answers = await Promise.all(servers.map(({ commands }) => commands.client.info('memory').catch(() => '')));
  const finding = answers.map((info) => eviction('Redis', factsIn(info))).find(({ status }) => status === 'problem');
  if (!finding) return;
  throw new InvalidOptionsError(
    `${finding.message} ${finding.remedy} To accept that risk, pass allowEviction: true to ${where}.`,
  );
}

/** Logs only the first finding that it is given, however many servers and reconnects repeat it. */
export function warnOnce(logger: StrategyContext['logger']): (finding: Finding) => void {
  let warned = false;
  return ({ message, remedy }) => {
    if (!warned) logger.warn(`${message} ${remedy}`);
    warned = true;
  };
}

function factsIn(info: string): Facts {
  return Object.fromEntries(info.split(/\r?\n/).map((line) => line.split(':')));
}

function eviction(name: string, { maxmemory_policy: policy, maxmemory: most }: Facts): Finding {
  const finding = findingsOf('eviction');
  if (policy === undefined)
    return finding('unknown', `${name} names no eviction policy.`, 'Make sure that it never evicts keys.');
  if (policy === 'noeviction') return finding('ok', `${name} evicts nothing.`);
  // Only a 0 means no limit. A hosted server that hides its limit still has one.
  if (most === '0') return finding('ok', `${name} has no memory limit, so it evicts nothing.`);
  return finding(
    'problem',
    `${name} has the eviction policy ${policy}, so it can drop a held lock when it is full.`,
    'Set "maxmemory-policy noeviction": on ElastiCache and MemoryDB in a custom parameter group, on Memorystore with ' +
      '--update-redis-config, on Azure under Advanced settings, on Redis Cloud as the data eviction policy. If this server ' +
      'is a cache, give the locks one of their own.',
  );
}

function memory(name: string, { used_memory: used, maxmemory: most }: Facts): Finding {
  const finding = findingsOf('memory');
  if (most === '0') return finding('ok', `${name} has no memory limit.`);
  if (most === undefined || used === undefined)
    return finding('unknown', `${name} does not say how full it is.`, "Watch its memory in your provider's console.");
  const share = Number(used) / Number(most);
  const message = `${name} uses ${Math.round(share * 100)}% of its memory.`;
  if (share < NEARLY_FULL) return finding('ok', message);
  return finding(
    'problem',
    `${message} A full server grants no locks.`,
    `Delete data, or set "maxmemory ${Math.ceil(Number(used) / 2 ** 19)}mb" or more.`,
  );
}

export function persistence(name: string, { aof_enabled: logs, appendfsync }: Facts): Finding {
  const finding = findingsOf('persistence');
  const remedy = 'Set "appendonly yes" and "appendfsync always", or guard your writes with fencing tokens.';
  if (logs === '0')
    return finding(
      'warning',
      `${name} can forget leases and results when it restarts, and the locks of instances that miss the grace.`,
      remedy,
    );
  if (logs === undefined || appendfsync === undefined)
    return finding(
      'unknown',
      `${name} does not say when it writes to disk.`,
      'Give this user "+config|get", or ask your provider whether a restart can lose writes.',
    );
  if (appendfsync === 'always') return finding('ok', `${name} writes each grant to disk before it answers.`);
  return finding(
    'warning',
    `${name} has appendfsync ${appendfsync}, so a power cut can lose its latest leases and results.`,
    remedy,
  );
}

export function replicas(name: string, { connected_slaves: count }: Facts, confirmed: boolean): Finding {
  const finding = findingsOf('replicas');
  if (confirmed) return finding('ok', `Replicas of ${name} confirm each grant.`);
  if (count === undefined)
    return finding(
      'unknown',
      `${name} does not say whether it has replicas.`,
      'Ask your provider what a failover can lose.',
    );
  if (!Number(count)) return finding('ok', `${name} shows no replica that could take over with old data.`);
  return finding(
    'warning',
    `${name} answers before its replicas have a grant, so a failover can lose leases and results, and the locks of instances that miss the grace.`,
    `Pass minReplicas: ${count} to redis(), and check again with --config.`,
  );
}
