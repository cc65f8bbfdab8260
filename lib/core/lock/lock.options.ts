import { InvalidOptionsError } from '../errors.js';
import { duration, flag, integer, invalid, oneOf, optionsOf, show, text, type Duration } from '../option-checks.js';
import type { Backend, LockRequest, Ticket, TicketObserver } from '../strategy.js';
import type { ConnectedStrategy } from '../server/connected-strategy.js';

/** The options that the module can set for every lock. */
export interface LockDefaults {
  /** How long a dead holder blocks the key. The watchdog renews a live one's lock. At least 500 ms; `'30s'` by default. */
  ttl?: Duration;
  /** How long to queue. `0` tries once and `Infinity` never gives up; `'10s'` by default, but no limit for an event. */
  wait?: Duration;
  /** Gives the lock up after this long, which counts as a loss. No limit by default. */
  maxHold?: Duration;
  /** `false` makes a nested call queue like a stranger. */
  reentrant?: boolean;
  /** `'throw'` rejects at once while the server has been out of reach for over a second. `'wait'` by default. */
  onOutage?: 'wait' | 'throw';
  /** Whether an HTTP caller who leaves ends the wait. By default that ends only the wait of the route's own decorator. */
  cancelOnHangUp?: boolean;
  /** `false` settles the call once its release is sent, which saves a round trip. */
  awaitRelease?: boolean;
}

/** The options of one lock. Those that may skip a call are a `LockOptions<'skip'>`, since they change its result's type. */
export interface LockOptions<Busy extends 'throw' | 'skip' = 'throw'> extends LockDefaults {
  /** Cancels the waiting: the call rejects with the signal's reason. */
  signal?: AbortSignal;
  /** Keeps the key taken for this long from the grant, whatever becomes of its holder. Exclusive locks only. */
  holdAtLeast?: Duration;
  /** `'skip'` tries once, and resolves to `undefined` if the lock is taken. */
  onBusy?: Busy;
  /** Holds the key together with other shared holders. */
  shared?: boolean;
  /** Lets up to this many hold the key at once. */
  limit?: number;
  /** One of the module's `strategies`, instead of its `strategy`. */
  strategy?: string;
  /** `false` releases the lock when its handler ends, even inside a transaction. */
  transaction?: boolean;
  /** For a hot key: up to this many of a process's waiting calls use one grant, one after another. 1, by default, keeps strict order. */
  callsPerTurn?: number;
}

export const DEFAULT_TTL = 30_000;
export const MIN_TTL = 500;
export const DEFAULT_WAIT = 10_000;

const READERS = {
  ttl: (name: string, value: unknown) => duration(name, value, MIN_TTL),
  wait: (name: string, value: unknown) => duration(name, value, 0, true),
  maxHold: (name: string, value: unknown) => duration(name, value, 1, true),
  reentrant: flag,
  onOutage: (name: string, value: unknown) => oneOf(name, value, ['wait', 'throw']),
  cancelOnHangUp: flag,
  awaitRelease: flag,
  signal: (name: string, value: unknown) => {
    if (!(value instanceof AbortSignal)) throw invalid(name, value, 'an AbortSignal');
    return value;
  },
  holdAtLeast: (name: string, value: unknown) => duration(name, value, 0),
  onBusy: (name: string, value: unknown) => oneOf(name, value, ['throw', 'skip']),
  shared: flag,
  limit: (name: string, value: unknown) => integer(name, value, 1, 10_000),
  strategy: text,
  transaction: flag,
  callsPerTurn: (name: string, value: unknown) => integer(name, value, 1, 1000),
};

type OptionName = keyof typeof READERS;

/** The options that were given, each checked and in its one clean form. */
export type CheckedOptions = { [Name in OptionName]?: ReturnType<(typeof READERS)[Name]> };

export const ALL_OPTIONS = Object.keys(READERS) as OptionName[];
export const DEFAULT_OPTIONS: OptionName[] = [
  'ttl',
  'wait',
  'maxHold',
  'reentrant',
  'onOutage',
  'cancelOnHangUp',
  'awaitRelease',
];

/** Checks what can be checked without an application. `where` names the options in messages. */
export function checkLockOptions(where: string, value: unknown = {}, known = ALL_OPTIONS): CheckedOptions {
  const given = optionsOf(where, value, known);
  const options: CheckedOptions = {};
  for (const name of known) {
    if (given[name] !== undefined)
      Object.assign(options, { [name]: READERS[name](`${name} in ${where}`, given[name]) });
  }
  const refuse = (problem: string): never => {
    throw new InvalidOptionsError(`In ${where}, ${problem}.`);
  };
  if (options.shared && options.limit) refuse('shared and limit are two kinds of lock: choose one');
  if (options.holdAtLeast && kindOf(options) !== 'exclusive')
    refuse('holdAtLeast needs an exclusive lock: drop shared or limit');
  if ((options.callsPerTurn ?? 1) > 1 && (options.holdAtLeast || kindOf(options) !== 'exclusive'))
    refuse('callsPerTurn passes an exclusive lock from call to call: drop it, or drop shared, limit and holdAtLeast');
  if (options.onBusy === 'skip' && options.wait) refuse("onBusy: 'skip' tries once: drop wait");
  return options;
}

export function areSame(some: CheckedOptions, others: CheckedOptions): boolean {
  for (const name in some) if (some[name as OptionName] !== others[name as OptionName]) return false;
  for (const name in others) if (!(name in some)) return false;
  return true;
}

/** Asks for a lock in place of `Backend.request`, for a layer that has the server do more in the same step. */
export type RequestSender = (backend: Backend, request: LockRequest, observer: TicketObserver) => Ticket;

/** All that a call needs to know to take its lock. */
export interface LockSettings extends Pick<LockRequest, 'kind' | 'limit' | 'ttl'> {
  readonly strategy: ConnectedStrategy;
  readonly wait: number;
  readonly maxHold: number;
  readonly holdAtLeast: number;
  readonly reentrant: boolean;
  readonly onOutage: 'wait' | 'throw';
  readonly cancelOnHangUp: boolean | undefined;
  readonly awaitRelease: boolean;
  readonly skip: boolean;
  readonly callsPerTurn: number;
  /** Whether a transaction that it is taken in keeps it. */
  readonly transaction: boolean;
  /** The options that the call itself gave. Only these override the wait of an event. */
  readonly own: CheckedOptions;
  /** For messages: the decorated method, such as `Orders.place`. */
  readonly method?: string;
  /** Whether this is a later step of a call that has had its turn in the scheduler. */
  readonly underWay?: boolean;
  /** It takes no place in the queue, and is skipped if the key is taken. Its `wait` is only for an outage or an overload. */
  readonly triesOnce?: boolean;
  readonly sender?: RequestSender;
  /** Names the call in telemetry without any of its arguments, as a decorator's template does. */
  readonly label?: string;
  /** The reading of `performance.now()` from which `wait` counts, if the call began before its lock was asked for. */
  readonly askedAt?: number;
  readonly signal: AbortSignal | undefined;
}

/** Fills in the defaults, and refuses what the chosen strategy doesn't offer. */
export function lockSettings(
  options: CheckedOptions,
  defaults: CheckedOptions,
  strategies: ReadonlyMap<string, ConnectedStrategy>,
): LockSettings {
  const strategy = strategies.get(options.strategy ?? 'default');
  if (!strategy) {
    const names = [...strategies.keys()].map(show).join(', ');
    throw new InvalidOptionsError(
      `No strategy is named ${show(options.strategy)}. Add it to strategies, or use one of: ${names}.`,
    );
  }
  const skip = options.onBusy === 'skip';
  const settings: LockSettings = {
    strategy,
    kind: kindOf(options),
    limit: options.limit ?? 1,
    ttl: options.ttl ?? defaults.ttl ?? DEFAULT_TTL,
    wait: skip ? 0 : (options.wait ?? defaults.wait ?? DEFAULT_WAIT),
    maxHold: options.maxHold ?? defaults.maxHold ?? Infinity,
    holdAtLeast: options.holdAtLeast ?? 0,
    reentrant: options.reentrant ?? defaults.reentrant ?? true,
    onOutage: options.onOutage ?? defaults.onOutage ?? 'wait',
    cancelOnHangUp: options.cancelOnHangUp ?? defaults.cancelOnHangUp,
    awaitRelease: options.awaitRelease ?? defaults.awaitRelease ?? true,
    skip,
    callsPerTurn: options.callsPerTurn ?? 1,
    transaction: options.transaction !== false && kindOf(options) !== 'limited',
    own: options,
    signal: options.signal,
  };
  const { name, maxTtl = Infinity } = strategy.definition;
  if (settings.kind !== 'exclusive') strategy.require(settings.kind === 'shared' ? 'shared' : 'limit');
  if (settings.holdAtLeast > 0) strategy.require('holdAtLeast');
  if (settings.callsPerTurn > 1) strategy.require('turns');
  for (const option of ['ttl', 'holdAtLeast'] as const) {
    if (settings[option] > maxTtl)
      throw invalid(option, settings[option], `at most the ${name} strategy's maxTtl of ${maxTtl} ms`);
  }
  return settings;
}

function kindOf({ shared, limit = 1 }: CheckedOptions): LockRequest['kind'] {
  return shared ? 'shared' : limit > 1 ? 'limited' : 'exclusive';
}
