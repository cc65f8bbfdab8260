import { InvalidOptionsError } from '../errors.js';
import { duration, flag, integer, invalid, oneOf, optionsOf, show, text, type Duration } from '../option-checks.js';
import type { Capability, LockRequest } from '../strategies/strategy.js';
import type { Server } from './server.js';

/** The options that the module can set for every lock. */
export interface LockDefaults {
  /** The lease, which the watchdog renews: how long a dead holder blocks the key. At least 500 ms; `'30s'` by default. */
  ttl?: Duration;
  /** How long to queue. `0` tries once and `Infinity` never gives up; `'10s'` by default. */
  wait?: Duration;
  /** Gives the lock up after this long, which counts as a loss. No limit by default. */
  maxHold?: Duration;
  /** `false` makes a nested call queue like a stranger. */
  reentrant?: boolean;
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
}

export const DEFAULT_TTL = 30_000;
const DEFAULT_WAIT = 10_000;

const READERS = {
  ttl: (name: string, value: unknown) => duration(name, value, 500),
  wait: (name: string, value: unknown) => duration(name, value, 0, true),
  maxHold: (name: string, value: unknown) => duration(name, value, 1, true),
  reentrant: flag,
  signal: (name: string, value: unknown) => {
    if (!(value instanceof AbortSignal)) throw invalid(name, value, 'an AbortSignal');
    return value;
  },
  holdAtLeast: (name: string, value: unknown) => duration(name, value, 0),
  onBusy: (name: string, value: unknown) => oneOf(name, value, ['throw', 'skip']),
  shared: flag,
  limit: (name: string, value: unknown) => integer(name, value, 1, 10_000),
  strategy: text,
};

type OptionName = keyof typeof READERS;

/** The options that were given, each checked and in its one clean form. */
export type CheckedOptions = { [Name in OptionName]?: ReturnType<(typeof READERS)[Name]> };

export const ALL_OPTIONS = Object.keys(READERS) as OptionName[];
export const DEFAULT_OPTIONS: OptionName[] = ['ttl', 'wait', 'maxHold', 'reentrant'];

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
  if (options.onBusy === 'skip' && options.wait) refuse("onBusy: 'skip' tries once: drop wait");
  return options;
}

/** All that a call needs to know to take its lock. */
export interface LockSettings extends Pick<LockRequest, 'kind' | 'limit' | 'ttl'> {
  readonly server: Server;
  readonly wait: number;
  readonly maxHold: number;
  readonly holdAtLeast: number;
  readonly reentrant: boolean;
  readonly skip: boolean;
  readonly signal: AbortSignal | undefined;
}

/** Fills in the defaults, and refuses what the chosen strategy doesn't offer. */
export function lockSettings(
  options: CheckedOptions,
  defaults: CheckedOptions,
  servers: ReadonlyMap<string, Server>,
): LockSettings {
  const server = servers.get(options.strategy ?? 'default');
  if (!server) {
    const names = [...servers.keys()].map(show).join(', ');
    throw new InvalidOptionsError(
      `No strategy is named ${show(options.strategy)}. Add it to strategies, or use one of: ${names}.`,
    );
  }
  const skip = options.onBusy === 'skip';
  const settings: LockSettings = {
    server,
    kind: kindOf(options),
    limit: options.limit ?? 1,
    ttl: options.ttl ?? defaults.ttl ?? DEFAULT_TTL,
    wait: skip ? 0 : (options.wait ?? defaults.wait ?? DEFAULT_WAIT),
    maxHold: options.maxHold ?? defaults.maxHold ?? Infinity,
    holdAtLeast: options.holdAtLeast ?? 0,
    reentrant: options.reentrant ?? defaults.reentrant ?? true,
    skip,
    signal: options.signal,
  };
  const { name, offers, maxTtl = Infinity } = server.strategy;
  const need = (capability: Capability): void => {
    if (offers.includes(capability)) return;
    throw new InvalidOptionsError(
      `The ${name} strategy doesn't offer ${capability}. Drop the option, or choose another strategy.`,
    );
  };
  if (settings.kind !== 'exclusive') need(settings.kind === 'shared' ? 'shared' : 'limit');
  if (settings.holdAtLeast > 0) need('holdAtLeast');
  for (const lease of ['ttl', 'holdAtLeast'] as const) {
    if (settings[lease] > maxTtl)
      throw invalid(lease, settings[lease], `at most the ${name} strategy's maxTtl of ${maxTtl} ms`);
  }
  return settings;
}

function kindOf({ shared, limit = 1 }: CheckedOptions): LockRequest['kind'] {
  return shared ? 'shared' : limit > 1 ? 'limited' : 'exclusive';
}
