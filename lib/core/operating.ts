import { BackendUnavailableError, InvalidOptionsError, NotRevokedError, ShuttingDownError } from './errors.js';
import { checkKey, quote } from './lock/keys.js';
import { checkLockOptions } from './lock/lock.options.js';
import type { Locker } from './lock/locker.js';
import { integer, invalid, optionsOf } from './option-checks.js';
import { backOff } from './server/back-off.js';
import type { Backend, ListedLock, LockHolder } from './strategy.js';

/** The options of `locks.list`. */
export interface ListOptions {
  /** Only the keys that begin with this text. It is never a pattern. */
  prefix?: string;
  /** How many keys to give at most, up to 1,000,000. 1,000 by default. */
  limit?: number;
  /** One of the module's `strategies`, instead of its `strategy`. */
  strategy?: string;
}

/** @internal */
export const DEFAULT_LIMIT = 1000;
/** @internal */
export const MAX_LIMIT = 1_000_000;

/** @internal */
export async function listLocks(locker: Locker, options: unknown = {}): Promise<ListedLock[]> {
  const given = optionsOf("list's options", options, ['prefix', 'limit', 'strategy']);
  const { prefix = '', limit = DEFAULT_LIMIT } = given;
  if (typeof prefix !== 'string') throw invalid("prefix in list's options", prefix, 'a string');
  const most = integer("limit in list's options", limit, 1, MAX_LIMIT);
  const found = await backendFor(locker, 'list', given.strategy).listLocks!(prefix, most);
  return found.toSorted((a, b) => b.waiting - a.waiting || (a.key < b.key ? -1 : 1));
}

/** The backend that an operator's call is about, once it is known to offer that call. */
function backendFor(locker: Locker, call: 'list' | 'revoke', name: unknown): Backend {
  const { strategy } = locker.settings(checkLockOptions(`${call}'s options`, { strategy: name }, ['strategy']));
  if (!strategy.definition.offers.includes(call)) {
    throw new InvalidOptionsError(
      `The ${strategy.definition.name} strategy doesn't offer ${call}. Use inspect to find a key's holder, and stop that process.`,
    );
  }
  if (locker.state === 'closed') throw new ShuttingDownError('The application has closed.');
  return strategy.backend;
}

/** The options of `locks.revoke`. */
export interface RevokeOptions {
  /** Only the holder with this token, so that one who has got the key since you looked is left alone. */
  fencingToken?: number;
  /** One of the module's `strategies`, instead of its `strategy`. */
  strategy?: string;
}

const TICK = 100;
/** How long the server may go without answering. */
const SILENCE = 10_000;
/** How long past its lease a holder may stay. It also covers a clock offset, and a lease whose end isn't known. */
const OVERSTAY = 60_000;
/** Holders that are still there are revoked again this often, since a failover can forget that they were. */
const REPEAT = 2000;

/** @internal */
export async function revokeLock(locker: Locker, key: unknown, options: unknown = {}): Promise<number> {
  const { fencingToken, strategy } = optionsOf("revoke's options", options, ['fencingToken', 'strategy']);
  const token =
    fencingToken === undefined
      ? undefined
      : integer("fencingToken in revoke's options", fencingToken, 0, Number.MAX_SAFE_INTEGER);
  return new Revocation(locker, backendFor(locker, 'revoke', strategy), checkKey(key)).run(token);
}

/** One call of `revoke`. It never frees a key itself: it has the holders told, and watches until they have gone. */
class Revocation {
  /** Counted in ticks, so that a pause of this process isn't taken for the server's silence or a holder's stay. */
  #time = 0;
  #heardAt = 0;
  #deadline = Infinity;
  #staying: readonly LockHolder[] = [];
  #failure: unknown;
  #told = false;
  #over = false;

  constructor(
    private readonly locker: Locker,
    private readonly backend: Backend,
    private readonly key: string,
  ) {}

  async run(token: number | undefined): Promise<number> {
    let timer: NodeJS.Timeout | undefined;
    try {
      return await new Promise<number>((resolve, reject) => {
        timer = setInterval(() => {
          this.#time += TICK;
          const error = this.#reasonToStop();
          if (error) reject(error);
        }, TICK);
        this.#revoke(token).then(resolve, reject);
      });
    } finally {
      clearInterval(timer);
      this.#over = true;
    }
  }

  async #revoke(token: number | undefined): Promise<number> {
    // Not repeated after a failure: if it was applied, a repeat would hit the next holder.
    const tokens = await this.backend.revokeHolders!(this.key, token).catch((error: unknown) => {
      if (!(error instanceof BackendUnavailableError)) throw error;
      this.#failure = error;
      throw this.#unanswered();
    });
    this.#told = true;
    this.#heardAt = this.#time;
    if (tokens.length > 0) await this.#untilGone(new Set(tokens));
    return tokens.length;
  }

  async #untilGone(tokens: ReadonlySet<number | undefined>): Promise<void> {
    for (let looks = 1, repeatedAt = this.#time; !this.#over; looks++) {
      try {
        const { holders } = await this.backend.inspect(this.key);
        this.#heardAt = this.#time;
        this.#staying = holders.filter(({ fencingToken }) => tokens.has(fencingToken));
        if (this.#staying.length === 0 || this.#over) return;
        if (this.#deadline === Infinity) this.#deadline = this.#time + leaseLeft(this.#staying) + OVERSTAY;
        if (this.#time - repeatedAt >= REPEAT) {
          repeatedAt = this.#time;
          await Promise.all(this.#staying.map((holder) => this.backend.revokeHolders!(this.key, holder.fencingToken)));
        }
      } catch (error) {
        if (!(error instanceof BackendUnavailableError)) throw error;
        this.#failure = error;
      }
      await new Promise((resolve) => setTimeout(resolve, backOff(looks, 10, 250)).unref());
    }
  }

  #reasonToStop(): Error | undefined {
    if (this.locker.state !== 'open') return new ShuttingDownError(`The application is closing. ${this.#progress()}`);
    if (this.#time - this.#heardAt >= SILENCE) return this.#unanswered();
    if (this.#time < this.#deadline) return undefined;
    const [{ host, pid } = {}] = this.#staying;
    return new NotRevokedError(
      `The lock ${quote(this.key)} was revoked, but its holder has not let go, and its lease has not ended. Freeing the ` +
        `key by force could give two holders. Stop ${host === undefined ? 'that process' : `process ${pid} on ${quote(host)}`}.`,
    );
  }

  #unanswered(): Error {
    const cause = this.#failure;
    const why = cause instanceof Error ? cause.message : `The server gave no answer for ${SILENCE} ms.`;
    return new BackendUnavailableError(`${this.#progress()} ${why}`, { cause, keys: [this.key] });
  }

  #progress(): string {
    const state = this.#told ? 'was revoked, but its holders may still have it' : 'may or may not have been revoked';
    return `The lock ${quote(this.key)} ${state}: look at it before revoking again.`;
  }
}

function leaseLeft(holders: readonly LockHolder[]): number {
  const now = Date.now();
  return holders.reduce((longest, { expiresAt }) => Math.max(longest, (expiresAt?.getTime() ?? now) - now), 0);
}
