import { quote } from '../../core/lock/keys.js';
import { nameHolder, note, print, printJson, printTable, relativeTime } from '../output.js';
import { inNamespace, type CommonFlags, type Connection } from '../target.js';

/** After this long, `revoke` says what it is waiting for. */
const EXPLAIN_AFTER = 2000;

type Flags = CommonFlags & { limit: number; token?: number };

export async function showLocks({ locks, target }: Connection, { json, limit }: Flags, prefix?: string): Promise<void> {
  const listed = await locks.list({ prefix, limit });
  const rows = listed.flatMap(({ key, holders, waiting }) =>
    (holders.length > 0 ? holders : [undefined]).map((holder) => [
      waiting,
      holder?.turn ? 'turn' : holder?.kind,
      holder ? nameHolder(holder) : 'nobody',
      relativeTime(holder?.since),
      relativeTime(holder?.expiresAt),
      holder?.fencingToken,
      key,
    ]),
  );
  if (json) printJson(listed);
  else if (rows.length > 0) printTable(['WAITING', 'KIND', 'HOLDER', 'SINCE', 'EXPIRES', 'TOKEN', 'KEY'], rows);
  else if (prefix?.includes('*'))
    print(`No key begins with ${quote(prefix)}. A prefix is no pattern: leave out the *.`);
  else print(`No key${prefix ? ' with that prefix' : ''} is held or waited for${inNamespace(target)}`);
  if (listed.length === limit)
    note(`Stopped at the ${limit} keys with the most waiters. For others, give a prefix or raise --limit.`);
}

export async function revoke({ locks, target }: Connection, { json, token }: Flags, key: string): Promise<void> {
  const explanation = 'The holder has not let go yet. Waiting for that, or for its ttl to run out.';
  const timer = setTimeout(note, EXPLAIN_AFTER, explanation);
  const revoked = await locks.revoke(key, { fencingToken: token }).finally(() => clearTimeout(timer));
  const withToken = token === undefined ? '' : ' with that token';
  if (json) printJson({ key, revoked });
  else if (revoked > 0) print(`Revoked ${quote(key)} from ${revoked} ${revoked === 1 ? 'holder' : 'holders'}.`);
  else print(`Nothing was revoked: nobody holds ${quote(key)}${withToken}${inNamespace(target)}`);
}
