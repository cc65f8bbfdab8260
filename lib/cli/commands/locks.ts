import { checkKey, quote } from '../../core/lock/keys.js';
import { DEFAULT_LIMIT, MAX_LIMIT } from '../../core/operating.js';
import { integer } from '../../core/option-checks.js';
import type { LockHolder } from '../../core/strategy.js';
import { EXIT } from '../exit-status.js';
import { note, print, printJson, printLine, printTable, relativeTime } from '../output.js';
import { connected, inNamespace, targetOf, type CommonFlags } from '../target.js';

/** After this long, `revoke` says what it is waiting for. */
const EXPLAIN_AFTER = 2000;

export async function showLocks(prefix: string | undefined, flags: CommonFlags & { limit?: string }): Promise<number> {
  const limit = integer('--limit', flags.limit ?? DEFAULT_LIMIT, 1, MAX_LIMIT);
  const target = await targetOf(flags);
  const listed = await connected(target, ({ locks }) => locks.list({ prefix, limit }));
  const rows = listed.flatMap(({ key, holders, waiting }) =>
    (holders.length > 0 ? holders : [undefined]).map((holder) => [
      waiting,
      holder?.turn ? 'turn' : holder?.kind,
      holder ? nameOf(holder) : 'nobody',
      relativeTime(holder?.since),
      relativeTime(holder?.expiresAt),
      holder?.fencingToken,
      key,
    ]),
  );
  if (flags.json) printJson(listed);
  else if (rows.length > 0) printTable(['WAITING', 'KIND', 'HOLDER', 'SINCE', 'EXPIRES', 'TOKEN', 'KEY'], rows);
  else if (prefix?.includes('*'))
    printLine(`No key begins with ${quote(prefix)}. A prefix is no pattern: leave out the *.`);
  else print(`No key${prefix ? ' with that prefix' : ''} is held or waited for${inNamespace(target)}`);
  if (listed.length === limit)
    note(`Stopped at the ${limit} keys with the most waiters. For others, give a prefix or raise --limit.`);
  return EXIT.ok;
}

function nameOf({ kind, host, pid }: LockHolder): string {
  if (kind === 'holdAtLeast' || kind === 'lease') return 'no process';
  return host === undefined ? 'unknown' : `${host} pid ${pid}`;
}

export async function revoke(key: string, flags: CommonFlags & { token?: string }): Promise<number> {
  checkKey(key);
  const fencingToken =
    flags.token === undefined ? undefined : integer('--token', flags.token, 0, Number.MAX_SAFE_INTEGER);
  const target = await targetOf(flags);
  const revoked = await connected(target, ({ locks }) => {
    const timer = setTimeout(
      note,
      EXPLAIN_AFTER,
      'The holder has not let go yet. Waiting for that, or for its ttl to run out.',
    );
    return locks.revoke(key, { fencingToken }).finally(() => clearTimeout(timer));
  });
  if (flags.json) printJson({ key, revoked });
  else if (revoked > 0) printLine(`Revoked ${quote(key)} from ${revoked} ${revoked === 1 ? 'holder' : 'holders'}.`);
  else
    printLine(
      `Nothing was revoked: nobody holds ${quote(key)}${fencingToken === undefined ? '' : ' with that token'}${inNamespace(target)}`,
    );
  return EXIT.ok;
}
