import { randomBytes } from 'node:crypto';
import { ignore } from './caught.js';
import { BackendUnavailableError, InvalidOptionsError, LockLostError } from './errors.js';
import { checkKey, quote } from './lock/keys.js';
import type { CallLock } from './lock/lock.js';
import { checkLockOptions, type LockOptions } from './lock/lock.options.js';
import type { Locker } from './lock/locker.js';
import { integer, invalid, longDuration, optionsOf, type Duration } from './option-checks.js';
import { textHash } from './text-hash.js';

/** An exclusive lock that belongs to no process, as plain data that survives JSON. Whoever has all of it can extend or end it. */
export interface Lease {
  readonly key: string;
  readonly fencingToken: number;
  /** When it ends, in Unix milliseconds. This is for display: the server keeps its own time. */
  readonly expiresAt: number;
  /** Its strategy's name in the module's `strategies`, or `'default'`. */
  readonly strategy: string;
  /** Random text, without which the lease can't be extended or ended. The server keeps only its hash. */
  readonly secret: string;
}

/** The options of `locks.lease`. */
export interface LeaseOptions extends Pick<LockOptions, 'signal' | 'strategy'> {
  /** How long the lease lasts, up to 400 days. Nothing renews it. */
  ttl: Duration;
  /** How long to queue for a key that is taken. 0 by default. */
  wait?: Duration;
}

/** If the server goes out of reach after the grant, we try for this long to turn the grant into the lease. */
const OUTAGE_TIMEOUT = 1000;
/** We ask for the lock this many times, since a grant can lapse before it has become a lease if this process pauses. */
const ATTEMPTS = 3;

/** @internal */
export async function takeLease(locker: Locker, name: unknown, options: unknown): Promise<Lease> {
  const key = checkKey(name);
  const where = "lease's options";
  const { ttl: lasts, ...rest } = optionsOf(where, options, ['ttl', 'wait', 'signal', 'strategy']);
  const ttl = longDuration(`ttl in ${where}`, lasts);
  const usual = locker.settings({
    wait: 0,
    ...checkLockOptions(where, rest),
    reentrant: false,
    maxHold: Infinity,
    transaction: false,
  });
  const { strategy } = usual;
  strategy.require('lease');
  // If this process dies before its grant has become the lease, the key is taken for no longer than the lease would last.
  const grantTtl = Math.min(usual.ttl, Math.max(ttl, 1000));
  const settings = { ...usual, ttl: grantTtl, awaitRelease: false, label: 'lease' };
  const askedAt = performance.now();

  const secret = randomBytes(16).toString('base64url');
  const hash = textHash(secret);

  for (let attempt = 1; ; attempt++) {
    const lock = (await locker.run(key, attempt > 1 ? { ...settings, askedAt, underWay: true } : settings)) as CallLock;
    const { fencingToken } = lock;
    const keyLock = lock.keyLockOf(key);
    const expiresAt = Date.now() + ttl;
    const until = performance.now() + OUTAGE_TIMEOUT;
    try {
      const goOn = (): boolean => lock.held && performance.now() < until;
      if (await strategy.insist('holder', key, ({ leases }) => leases!.make(keyLock.ticket, hash, ttl), goOn))
        return { key, fencingToken, expiresAt, strategy: strategy.name, secret };
      keyLock.lost();
      if (attempt === ATTEMPTS) lock.assertHeld();
    } catch (cause) {
      if (!(cause instanceof BackendUnavailableError)) throw cause;
      strategy.ask('release', key, ({ leases }) => leases!.change(key, fencingToken, hash, 0)).catch(ignore);
      throw new BackendUnavailableError(
        `The lease on ${quote(key)} was not confirmed, so you don't have it. If the server made it, the key may stay taken ` +
          `for ${ttl} ms, unless you revoke it. ${cause.message}`,
        { cause, ...lock.call },
      );
    } finally {
      await lock.release();
    }
  }
}

/** @internal */
export async function extendLease(locker: Locker, given: unknown, lasts: unknown): Promise<Lease> {
  const lease = checkLease("extendLease's first argument", given);
  const ttl = longDuration("extendLease's second argument", lasts);
  const expiresAt = Date.now() + ttl;
  if (await changeLease(locker, lease, ttl)) return { ...lease, expiresAt };
  throw new LockLostError(
    `${quote(lease.key)} has no lease with the token ${lease.fencingToken} and ${lease.secret ? 'that' : 'no'} secret on the ` +
      `strategy ${quote(lease.strategy)}: it has expired or was ended, or it is not all of what lease() gave. Take a new ` +
      'lease, and check what has changed.',
    { keys: [lease.key], nested: locker.current() !== undefined },
  );
}

/** @internal */
export async function endLease(locker: Locker, given: unknown): Promise<boolean> {
  return await changeLease(locker, checkLease("endLease's argument", given), 0);
}

function changeLease(
  locker: Locker,
  { key, fencingToken, strategy: name, secret }: Lease,
  ms: number,
): Promise<boolean> {
  const { strategy } = locker.settings({ strategy: name });
  strategy.require('lease');
  const call = { keys: [key], nested: locker.current() !== undefined };
  const what = `${ms > 0 ? 'extend' : 'end'} the lease on ${quote(key)}`;
  return strategy.change(ms > 0 ? 'holder' : 'release', call, what, ({ leases }) =>
    leases!.change(key, fencingToken, secret ? textHash(secret) : undefined, ms),
  );
}

/** A lease has been to a browser or a database, so nothing about it is taken on trust. */
function checkLease(name: string, value: unknown): Lease {
  if (typeof value !== 'object' || value === null)
    throw invalid(name, value, 'the object that lease() gave, or a parsed copy of its JSON');
  const { key, fencingToken, expiresAt, strategy } = value as Record<string, unknown>;
  // A lease that was stored in format 2 has no secret.
  const secret = (value as Record<string, unknown>).secret ?? '';
  if (typeof key !== 'string' || typeof strategy !== 'string' || typeof secret !== 'string')
    throw new InvalidOptionsError(`${name} is no lease: it needs key, fencingToken, expiresAt, strategy and secret.`);
  return {
    key: checkKey(key),
    fencingToken: integer("The lease's fencingToken", fencingToken, 0, Number.MAX_SAFE_INTEGER),
    expiresAt: integer("The lease's expiresAt", expiresAt, 0, Number.MAX_SAFE_INTEGER),
    strategy,
    secret,
  };
}
