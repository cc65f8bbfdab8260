import type { Finding } from '../../core/strategy.js';
import { findingsOf } from '../shared/findings.js';

const NEARLY_ALL = 0.9;

/** What the step `server` gives. The strategy sets its own isolation and `synchronous_commit`, so those don't matter. */
export interface ServerFacts {
  readonly fsync: 'on' | 'off';
  readonly synchronousNames: string;
  /** `syncState` is null unless the role may read statistics. */
  readonly replicas: { readonly name: string; readonly logical: boolean; readonly syncState: string | null }[];
  readonly connections: number;
  readonly allowed: number;
}

export function serverFindings(facts: ServerFacts, hasGrace: boolean): Finding[] {
  return [persistence(facts), replicas(facts, hasGrace), connections(facts)];
}

/** For a process whose test notification did not arrive. Start-up logs it as a warning. */
export function undeliveredFinding(server: string): Finding {
  return findingsOf('polling')(
    'warning',
    `Notifications from ${server} don't arrive, as behind a pooler in transaction mode. Waiters poll, so they get their turn ` +
      "later. If the app's own queries fill the pool, renewals wait behind them, and holders can lose their locks.",
    'Set listen in postgres() to a direct URL of the same database. Where there is none, give the locks a pool of their own.',
  );
}

/** For a process that has no listening connection. */
export function notListeningFinding(server: string): Finding {
  return findingsOf('polling')(
    'warning',
    `The listening connection to ${server} is down, so waiters poll.`,
    'Check that the server has room for two connections for each instance.',
  );
}

function persistence({ fsync }: ServerFacts): Finding {
  const finding = findingsOf('persistence');
  if (fsync === 'on') return finding('ok', 'PostgreSQL writes each grant to disk before it answers.');
  return finding(
    'warning',
    'PostgreSQL has fsync off, so a power cut can lose held locks.',
    'Set "fsync = on" in postgresql.conf, and reload it.',
  );
}

/** A logical subscriber is no standby: it can't take over, and may never confirm a commit. */
function replicas({ synchronousNames, replicas: all }: ServerFacts, hasGrace: boolean): Finding {
  const finding = findingsOf('replicas');
  const standbys = all.filter(({ logical }) => !logical);
  if (synchronousNames !== '' && all.length === 0) {
    return finding(
      'problem',
      'synchronous_standby_names is set and no standby is connected, so every commit hangs.',
      'Start the standby, or clear that setting and reload.',
    );
  }
  if (standbys.length === 0) return finding('ok', 'PostgreSQL shows no standby that could take over with old data.');
  if (synchronousNames !== '' && standbys.some(({ syncState }) => syncState !== 'async'))
    return finding('ok', 'A standby confirms each grant.');
  // With '*', a logical subscriber could be chosen to confirm the commits.
  const names = new Set(standbys.map(({ name }) => name.replaceAll("'", "''")));
  const list = Array.from(names, (name) => (/^[a-z_]\w*$/i.test(name) ? name : `"${name.replaceAll('"', '""')}"`));
  return finding(
    'warning',
    'PostgreSQL answers before its standbys have a grant, so a failover can lose ' +
      (hasGrace ? 'leases, results, and the locks of an instance that misses the grace.' : 'a held lock.'),
    `Guard your writes with fencing tokens, or set "synchronous_standby_names = '${list.join(', ')}'". ` +
      "All commits, the app's own too, then wait for a standby, and hang while none is connected.",
  );
}

function connections({ connections: used, allowed }: ServerFacts): Finding {
  const finding = findingsOf('connections');
  const message = `${used} of ${allowed} connections are in use.`;
  if (used < allowed * NEARLY_ALL) return finding('ok', message);
  return finding(
    'warning',
    `${message} Each instance needs two, and can't renew its locks if it can't reconnect.`,
    `Set "max_connections = ${used * 2}" and restart the server, or use a pooler.`,
  );
}
