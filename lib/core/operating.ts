import { BackendUnavailableError, InvalidOptionsError, NotRevokedError, ShuttingDownError } from './errors.js';
import { checkKey, quote } from './lock/keys.js';
import { checkLockOptions } from './lock/lock.options.js';
import type { Locker } from './lock/locker.js';
import { integer, invalid, optionsOf } from './option-checks.js';
import { backOff, pause } from './server/back-off.js';
import type { ConnectedStrategy } from './server/connected-strategy.js';
import type { Backend, ListedLock, LockHolder, LockState } from './strategy.js';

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
  const strategy = strategyFor(locker, 'list', given.strategy);
  const found = await strategy.ask('under way', prefix, ({ operating }) => operating!.list(prefix, most), Infinity);
  return found.toSorted((a, b) => b.waiting - a.waiting || (a.key < b.key ? -1 : 1));
}

/** @internal */
export async function inspectLock(locker: Locker, key: string, options: unknown): Promise<LockState> {
  const { strategy } = locker.settings(checkLockOptions("inspect's options", options, ['strategy']));
  return await strategy.ask('under way', checkKey(key), (backend) => backend.inspect(key));
}

/** The strategy that an operator's call is about, once it is known to offer that call. */
function strategyFor(locker: Locker, call: 'list' | 'revoke', name: unknown): ConnectedStrategy {
  const { strategy } = locker.settings(checkLockOptions(`${call}'s options`, { strategy: name }, ['strategy']));
  if (strategy.definition.offers.includes(call)) return strategy;
  throw new InvalidOptionsError(
    `The ${strategy.definition.name} strategy doesn't offer ${call}. Use inspect to find a key's holder, and stop that process.`,
  );
}

/** The options of `locks.revoke`. */
export interface RevokeOptions {
  /** Only the holder with this token, so that one who has got the key since you looked is left alone. */
  fencingToken?: number;
  /** One of the module's `strategies`, instead of its `strategy`. */
  strategy?: string;
}

/** How long the server may go without answering a request of `revoke`. */
const SILENCE = 10_000;
/** We wait this long past a holder's expiry before we give up. It also covers a clock offset, and an expiry that isn't known. */
const OVERSTAY = 60_000;
/** Holders that are still there are revoked again this often, since a failover can forget that they were. */
const REPEAT = 2000;

/** It never frees a key itself: it has the holders told, and watches until they have gone. @internal */
export async function revokeLock(locker: Locker, name: unknown, options: unknown = {}): Promise<number> {
  const given = optionsOf("revoke's options", options, ['fencingToken', 'strategy']);
  const token =
    given.fencingToken === undefined
      ? undefined
      : integer("fencingToken in revoke's options", given.fencingToken, 0, Number.MAX_SAFE_INTEGER);
  const strategy = strategyFor(locker, 'revoke', given.strategy);
  const key = checkKey(name);
  let progress = 'may or may not have been revoked';
  try {
    // Not repeated after a failure: if it was applied, a repeat would hit the next holder.
    const tokens = await strategy.ask('under way', key, ({ operating }) => operating!.revoke(key, token), SILENCE);
    progress = 'was revoked, but its holders may still have it';
    if (tokens.length > 0) await untilGone(locker, strategy, key, new Set(tokens));
    return tokens.length;
  } catch (cause) {
    const message = `The lock ${quote(key)} ${progress}: look at it before revoking again. ${(cause as Error).message}`;
    if (cause instanceof BackendUnavailableError) throw new BackendUnavailableError(message, { cause, keys: [key] });
    throw cause instanceof ShuttingDownError ? new ShuttingDownError(message) : cause;
  }
}

async function untilGone(
  locker: Locker,
  strategy: ConnectedStrategy,
  key: string,
  tokens: Set<unknown>,
): Promise<void> {
  const listened = (): number => performance.now() - locker.alarms.paused;
  const ask = <T>(send: (backend: Backend) => Promise<T>, until = listened() + SILENCE): Promise<T> =>
    strategy.insist('under way', key, send, () => listened() < until);
  let deadline: number | undefined;
  for (let polls = 1, repeatAt = listened() + REPEAT; locker.state === 'open'; polls++) {
    const { holders } = await ask((backend) => backend.inspect(key));
    const staying = holders.filter(({ fencingToken }) => tokens.has(fencingToken));
    if (staying.length === 0) return;
    deadline ??= listened() + timeLeft(staying) + OVERSTAY;
    if (listened() >= deadline) throw overstayed(key, staying[0]!);
    if (listened() >= repeatAt) {
      await Promise.all(
        staying.map(({ fencingToken }) => ask(({ operating }) => operating!.revoke(key, fencingToken))),
      );
      repeatAt = listened() + REPEAT;
    }
    await pause(backOff(polls, 10, 250));
  }
  throw new ShuttingDownError('The application is closing.');
}

function timeLeft(holders: readonly LockHolder[]): number {
  const now = Date.now();
  return holders.reduce((longest, { expiresAt }) => Math.max(longest, (expiresAt?.getTime() ?? now) - now), 0);
}

function overstayed(key: string, { host, pid }: LockHolder): Error {
  return new NotRevokedError(
    `The lock ${quote(key)} was revoked, but its holder has not let go, and its grant has not expired. Freeing the key by ` +
      `force could give two holders. Stop ${host === undefined ? 'that process' : `process ${pid} on ${quote(host)}`}.`,
  );
}
