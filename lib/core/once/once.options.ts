import { checkLockOptions, type CheckedOptions, type LockOptions } from '../lock/lock.options.js';
import { invalid, longDuration, optionsOf, type Duration } from '../option-checks.js';
import { textHash } from '../text-hash.js';
import { checkClasses, type ResultClass, type ResultClasses } from './result-classes.js';
import {
  checkOnceTransaction,
  type OnceTransaction,
  type OnceTransactionOptions,
} from '../transaction/exactly-once.js';

/** The options of a lock that `once` has too. */
export const LOCK_OPTIONS = ['ttl', 'wait', 'signal', 'maxHold', 'onOutage', 'cancelOnHangUp', 'strategy'] as const;
const OPTIONS = ['keep', 'fingerprint', 'classes', 'transaction', 'dialect', 'table', ...LOCK_OPTIONS] as const;

/** The options of `locks.once`. In `@Once`, the fingerprint is a function of the method's arguments. */
export interface OnceOptions<Fingerprint = string>
  extends Pick<LockOptions, (typeof LOCK_OPTIONS)[number]>, OnceTransactionOptions {
  /** How long the result is stored, up to 400 days. */
  keep: Duration;
  /** What the request is about. The same key with another fingerprint rejects with `KeyReusedError`. */
  fingerprint?: Fingerprint;
  /** The classes whose instances the result may hold, such as `[Payment, Decimal]`. They come back as themselves. */
  classes?: readonly ResultClass[];
}

/** @internal */
export interface CheckedOnceOptions {
  readonly lock: CheckedOptions;
  readonly keep: number;
  /** As it was given. */
  readonly fingerprint: unknown;
  readonly classes: ResultClasses;
  readonly inTransaction: OnceTransaction;
}

/** @internal */
export function checkOnceOptions(where: string, value: unknown = {}): CheckedOnceOptions {
  const { keep, fingerprint, classes, transaction, dialect, table, ...rest } = optionsOf(where, value, OPTIONS);
  return {
    keep: longDuration(`keep in ${where}`, keep),
    fingerprint,
    classes: checkClasses(`classes in ${where}`, classes),
    inTransaction: checkOnceTransaction(where, { transaction, dialect, table }),
    lock: checkLockOptions(where, rest),
  };
}

/** @internal */
export function hashFingerprint(name: string, value: unknown): string {
  if (typeof value !== 'string') throw invalid(name, value, 'a string, such as JSON.stringify(request)');
  return textHash(value);
}
