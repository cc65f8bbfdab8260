import { setTimeout as sleep } from 'node:timers/promises';
import { backOff } from '../../core/server/back-off.js';
import { BackendUnavailableError } from '../../core/errors.js';
import type { ListedLock, LockState } from '../../core/strategy.js';
import type { Names } from './names.js';
import { isRefusal } from './connection/reconnecting-client.js';
import type { ServerConnection } from './connection/server-connection.js';

/** How many names one SCAN goes through. It takes about a millisecond. */
const SCAN_COUNT = 1000;
/** How many locks are looked at before waiting for the answers. */
const AT_ONCE = 256;
/** How often a page is asked for. That outlasts a routine reconnect. */
const MAX_TRIES = 15;

/** One call of `list`. It goes through servers' names in pages, and looks at each lock among them once. */
export class Listing {
  readonly #locks: ListedLock[] = [];
  readonly #looks = new Map<string, Promise<void>>();
  #finished = false;

  constructor(
    private readonly names: Names,
    private readonly prefix: string,
    private readonly limit: number,
    private readonly inspect: (key: string) => Promise<LockState>,
  ) {}

  /** Resolves once the server's locks are listed, or enough are. A script would see only one shard behind an endpoint. */
  async scan(server: ServerConnection): Promise<void> {
    const { names, prefix } = this;
    for (let cursor: string | undefined; cursor !== '0' && this.#wanted > 0;) {
      const [next, found] = await scanPage(server, cursor ?? '0', names.pattern(prefix));
      const keys = found.flatMap((name) => names.keyOf(name) ?? []).filter((key) => key.startsWith(prefix));
      while (keys.length > 0 && this.#wanted > 0)
        await Promise.all(keys.splice(0, Math.min(AT_ONCE, this.#wanted)).map((key) => this.#lookOnce(key)));
      cursor = next;
    }
  }

  /** Ends the scans that are still under way. */
  finish(): ListedLock[] {
    this.#finished = true;
    return this.#locks.slice(0, this.limit);
  }

  get #wanted(): number {
    return this.#finished ? 0 : this.limit - this.#locks.length;
  }

  #lookOnce(key: string): Promise<void> {
    if (!this.#looks.has(key)) this.#looks.set(key, this.#look(key));
    return this.#looks.get(key)!;
  }

  async #look(key: string): Promise<void> {
    try {
      const state = await this.inspect(key);
      if (state.holders.length + state.waiting > 0) this.#locks.push({ key, ...state });
    } catch (error) {
      // With a short prefix, the application's other data can have the name of a lock.
      if (!/\bWRONGTYPE\b/.test((error as Error).message)) throw error;
    }
  }
}

async function scanPage({ commands }: ServerConnection, cursor: string, pattern: string): Promise<[string, string[]]> {
  for (let tries = 1; !commands.problem; tries++) {
    try {
      return await commands.client.scan(cursor, 'MATCH', pattern, 'COUNT', SCAN_COUNT);
    } catch (cause) {
      const error = commands.unavailable(cause);
      if (/NOPERM|unknown command|unsupported/i.test(error.message))
        throw new BackendUnavailableError(
          `${error.message} Listing locks needs the SCAN command: allow it with +scan.`,
        );
      if (isRefusal(cause) || tries === MAX_TRIES) throw error;
      await sleep(backOff(tries, 20, 200));
    }
  }
  throw commands.problem;
}
