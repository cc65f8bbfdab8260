import { inspect as quote } from 'node:util';
import { BackendUnavailableError, NotRevokedError } from '../../core/errors.js';
import { backOff } from '../../core/server/back-off.js';
import type { ListedLock, LockHolder, LockState } from '../../core/strategy.js';
import { sleep } from '../shared/real-time.js';
import { failureOf, isRefusal } from './connection/failures.js';
import type { ServerConnection } from './connection/server-connection.js';
import type { Names } from './names.js';

/** How many names one SCAN goes through. It takes about a millisecond. */
const SCAN_COUNT = 1000;
/** How often we ask for one page of names. That outlasts a routine reconnect. */
const MAX_TRIES = 15;
/** How many locks we inspect, or holders we revoke, before we wait for the answers. */
export const AT_ONCE = 256;

/** One of our holders as a script tells it. `expiry` is by the server's clock. */
export type OwnHolder = [
  kind: NonNullable<LockHolder['kind']>,
  expiry: number,
  token: number,
  owner: string,
  firstReserved?: number,
  lastReserved?: number,
];
/** Another client's lock has no fields. */
export type StoredHolder = OwnHolder | [];

export function describeHolder(holder: StoredHolder): LockHolder {
  if (holder.length === 0) return {};
  const [kind, expiry, token, owner, firstReserved] = holder;
  // A token follows the server's clock in microseconds, so it also tells when its grant was made.
  const grant = {
    since: new Date(token / 1000),
    fencingToken: token,
    expiresAt: new Date(expiry),
    ...(firstReserved && { turn: true as const }),
  };
  const [, pid, host] = (kind !== 'holdAtLeast' && kind !== 'lease' && /\/(\d+)\/(.*)$/s.exec(owner)) || [];
  return host === undefined ? { kind, ...grant } : { kind, host, pid: Number(pid), ...grant };
}

/** Those of the holders of `key`, stored as `lock`, that a revocation is meant for. */
export function holdersToRevoke(
  key: string,
  lock: string,
  holders: readonly StoredHolder[],
  token: number | undefined,
): OwnHolder[] {
  if (token === undefined && holders.length > 0 && holders.every((holder) => holder.length === 0)) {
    throw new NotRevokedError(
      `The lock ${quote(key)} is held by another client of Redis, which can't be told that it has lost it. ` +
        `Stop that client, then delete the Redis key ${quote(lock)}.`,
    );
  }
  const hasToken = ([, , own, , first = own, last = own]: OwnHolder): boolean =>
    token === undefined || token === own || (token >= first && token <= last);
  return holders.filter((holder): holder is OwnHolder => holder.length !== 0 && hasToken(holder));
}

/** One call of `list`. It goes through the servers' names in pages, and keeps only the locks with the most waiters. */
export class Listing {
  #found = new Map<string, ListedLock>();
  /** Redlock's nodes are scanned side by side, and share the inspections that are under way. */
  readonly #inspections = new Map<string, Promise<void>>();
  #stopped = false;

  constructor(
    private readonly names: Names,
    private readonly prefix: string,
    private readonly limit: number,
    private readonly inspect: (key: string) => Promise<LockState>,
  ) {}

  /** Resolves once the server's locks are listed. This is no script, since that would see only one shard of an endpoint. */
  async scan(server: ServerConnection): Promise<void> {
    const { names, prefix } = this;
    for (let cursor: string | undefined; cursor !== '0' && !this.#stopped;) {
      const [next, page] = await scanPage(server, cursor ?? '0', names.pattern(prefix));
      while (page.length > 0 && !this.#stopped)
        await Promise.all(page.splice(0, AT_ONCE).map((name) => this.#consider(name)));
      cursor = next;
    }
  }

  /** Ends the scans that are still under way. */
  stop(): void {
    this.#stopped = true;
  }

  mostContended(): ListedLock[] {
    return [...this.#found.values()].toSorted((a, b) => b.waiting - a.waiting).slice(0, this.limit);
  }

  #consider(name: string): Promise<void> | undefined {
    const key = this.names.keyOf(name);
    if (!key?.startsWith(this.prefix) || this.#found.has(key)) return undefined;
    // A lock with waiters also turns up under the name of its queue. Once the list is full, only those can get in.
    if (this.#found.size >= this.limit && name === this.names.lock(key)) return undefined;
    if (!this.#inspections.has(key)) this.#inspections.set(key, this.#add(key));
    return this.#inspections.get(key);
  }

  async #add(key: string): Promise<void> {
    try {
      const state = await this.inspect(key);
      if (state.holders.length + state.waiting > 0) this.#found.set(key, { key, ...state });
      if (this.#found.size > 2 * this.limit)
        this.#found = new Map(this.mostContended().map((lock) => [lock.key, lock]));
    } catch (error) {
      // With a short prefix, the application's other data can have the name of a lock.
      if (!/\bWRONGTYPE\b/.test(failureOf(error).message)) throw error;
    } finally {
      this.#inspections.delete(key);
    }
  }
}

async function scanPage({ commands }: ServerConnection, cursor: string, pattern: string): Promise<[string, string[]]> {
  for (let tries = 1; !commands.problem; tries++) {
    try {
      return await commands.client.scan(cursor, 'MATCH', pattern, 'COUNT', SCAN_COUNT);
    } catch (cause) {
      const error = commands.unavailable(cause);
      if (/NOPERM|unknown command|unsupported/i.test((cause as Error).message))
        throw new BackendUnavailableError(
          `${error.message} Listing locks needs the SCAN command: allow it with +scan.`,
        );
      if (isRefusal(cause) || tries === MAX_TRIES) throw error;
      await sleep(backOff(tries, 20, 200));
    }
  }
  throw commands.problem;
}
