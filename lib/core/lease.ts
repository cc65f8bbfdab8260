import { BackendUnavailableError, InvalidOptionsError, LockLostError } from './errors.js';
import { askAsHolder, changeKey } from './key-request.js';
import { checkKey, quote } from './lock/keys.js';
import type { CallLock } from './lock/lock.js';
import { checkLockOptions, type LockOptions } from './lock/lock.options.js';
import type { Locker } from './lock/locker.js';
import { duration, integer, invalid, optionsOf, type Duration } from './option-checks.js';

/** An exclusive lock that belongs to no process, as plain data that survives JSON. It is no secret and no permission. */
export interface Lease {
  readonly key: string;
  readonly fencingToken: number;
  /** When it ends, in Unix milliseconds. This is for display: the server keeps its own time. */
  readonly expiresAt: number;
  /** Its strategy's name in the module's `strategies`, or `'default'`. */
  readonly strategy: string;
}

/** The options of `locks.lease`. */
export interface LeaseOptions extends Pick<LockOptions, 'signal' | 'strategy'> {
  /** How long the lease lasts, up to 24 days. Nothing renews it. */
  ttl: Duration;
  /** How long to queue for a key that is taken. 0 by default. */
  wait?: Duration;
}

/** How long an outage is sat out between the grant and the lease. */
const PATIENCE = 1000;
/** A grant can lapse before it has become a lease, if this process pauses. */
const ATTEMPTS = 3;

/** @internal */
export async function takeLease(locker: Locker, name: unknown, options: unknown): Promise<Lease> {
  const key = checkKey(name);
  const where = "lease's options";
  const { ttl: lasts, ...rest } = optionsOf(where, options, ['ttl', 'wait', 'signal', 'strategy']);
  const ttl = duration(`ttl in ${where}`, lasts, 1);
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
  const settings = { ...usual, ttl: grantTtl, awaitRelease: false, label: 'lease', askedAt: performance.now() };

  for (let attempt = 1; ; attempt++) {
    const lock = (await locker.run(key, settings)) as CallLock;
    const { fencingToken } = lock;
    const expiresAt = Date.now() + ttl;
    try {
      if (await askAsHolder(lock.keyLockOf(key), PATIENCE, (ticket) => ticket.becomeLease!(ttl)))
        return { key, fencingToken, expiresAt, strategy: strategy.name };
      if (attempt === ATTEMPTS) lock.assertHeld();
    } catch (cause) {
      if (!(cause instanceof BackendUnavailableError)) throw cause;
      strategy.ask('release', key, (backend) => backend.changeLease!(key, fencingToken, 0)).catch(() => {});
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
  const ttl = duration("extendLease's second argument", lasts, 1);
  const expiresAt = Date.now() + ttl;
  if (await changeLease(locker, lease, ttl)) return { ...lease, expiresAt };
  throw new LockLostError(
    `${quote(lease.key)} has no lease with the token ${lease.fencingToken} on the strategy ${quote(lease.strategy)}: it has ` +
      'expired or was ended, or it is not one that this strategy gave out. Take a new lease, and check what has changed.',
    { keys: [lease.key], nested: locker.current() !== undefined },
  );
}

/** @internal */
export async function endLease(locker: Locker, given: unknown): Promise<boolean> {
  return await changeLease(locker, checkLease("endLease's argument", given), 0);
}

function changeLease(locker: Locker, { key, fencingToken, strategy: name }: Lease, ms: number): Promise<boolean> {
  const { strategy } = locker.settings({ strategy: name });
  strategy.require('lease');
  const what = `${ms > 0 ? 'extend' : 'end'} the lease on`;
  return changeKey(locker, strategy, key, what, (backend) => backend.changeLease!(key, fencingToken, ms));
}

/** A lease has been to a browser or a database, so nothing about it is taken on trust. */
function checkLease(name: string, value: unknown): Lease {
  if (typeof value !== 'object' || value === null)
    throw invalid(name, value, 'the object that lease() gave, or a parsed copy of its JSON');
  const { key, fencingToken, expiresAt, strategy } = value as Record<string, unknown>;
  if (typeof key !== 'string' || typeof strategy !== 'string')
    throw new InvalidOptionsError(`${name} is no lease: it needs key, fencingToken, expiresAt and strategy.`);
  return {
    key: checkKey(key),
    fencingToken: integer("The lease's fencingToken", fencingToken, 0, Number.MAX_SAFE_INTEGER),
    expiresAt: integer("The lease's expiresAt", expiresAt, 0, Number.MAX_SAFE_INTEGER),
    strategy,
  };
}
