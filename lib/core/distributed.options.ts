import { InvalidOptionsError } from './errors.js';
import { checkLockOptions, DEFAULT_OPTIONS, type CheckedOptions, type LockDefaults } from './lock/lock.options.js';
import { duration, flag, invalid, oneOf, optionsOf, show, text, type Duration } from './option-checks.js';
import { snowflakeSettings, type SnowflakeOptions, type SnowflakeSettings } from './snowflake/snowflake.options.js';
import type { Strategy } from './strategy.js';

/** The options of `DistributedModule.forRoot`. */
export interface DistributedOptions {
  /** Where locks and worker slots live. `memory()` if omitted, which is allowed only in development and tests. */
  strategy?: Strategy;
  /** More strategies by name, which a lock chooses with `{ strategy: 'name' }`. */
  strategies?: Record<string, Strategy>;
  /** Keeps the locks and worker slots of applications on one server apart. */
  namespace?: string;
  /** Defaults for every lock. */
  lock?: LockDefaults;
  /** The layout of ids and their worker slot. `false` reserves none. */
  snowflake?: SnowflakeOptions | false;
  /** `'background'` starts without the servers, and keeps trying to reach them. `'await'` by default. */
  connect?: 'await' | 'background';
  /** How long start-up waits for the server. `'10s'` by default. */
  connectTimeout?: Duration;
  /** How long `app.close()` lets holders finish. `'10s'` by default. */
  shutdownTimeout?: Duration;
  /** `false` keeps the module from watching the transactions of the ORMs that it finds. */
  transactions?: boolean;
}

/** @internal */
export interface DistributedSettings {
  /** By name; `'default'` is the module's `strategy`. */
  readonly strategies: ReadonlyMap<string, Strategy>;
  readonly namespace: string | undefined;
  readonly lock: CheckedOptions;
  readonly snowflake: SnowflakeSettings;
  readonly connect: 'await' | 'background';
  readonly connectTimeout: number;
  readonly shutdownTimeout: number;
  readonly transactions: boolean;
}

/** @internal */
export const OPTION_NAMES = [
  'strategy',
  'strategies',
  'namespace',
  'lock',
  'snowflake',
  'connect',
  'connectTimeout',
  'shutdownTimeout',
  'transactions',
] as const;

/** @internal */
export function distributedSettings(value: unknown, implicitStrategy?: () => Strategy): DistributedSettings {
  const options = optionsOf("DistributedModule's options", value, OPTION_NAMES);
  const { strategies: named = {}, connect = 'await', connectTimeout = '10s', shutdownTimeout = '10s' } = options;
  if (typeof named !== 'object' || named === null || Array.isArray(named))
    throw invalid('strategies', named, 'an object of strategies by name');
  if ('default' in named)
    throw new InvalidOptionsError("In strategies, 'default' is the name of the module's strategy. Choose another.");
  return {
    strategies: new Map([
      ['default', strategyOf('strategy', 'strategy' in options ? options.strategy : implicitStrategy?.())],
      ...Object.entries(named).map(
        ([name, strategy]) => [name, strategyOf(`${show(name)} in strategies`, strategy)] as const,
      ),
    ]),
    namespace: options.namespace === undefined ? undefined : namespaceOf(options.namespace),
    lock: checkLockOptions("the module's lock options", options.lock, DEFAULT_OPTIONS),
    snowflake: snowflakeSettings(options.snowflake),
    connect: oneOf('connect', connect, ['await', 'background']),
    connectTimeout: duration('connectTimeout', connectTimeout, 100),
    shutdownTimeout: duration('shutdownTimeout', shutdownTimeout, 0),
    transactions: flag('transactions', options.transactions ?? true),
  };
}

function strategyOf(name: string, value: unknown): Strategy {
  const strategy = value as Partial<Strategy> | undefined;
  if (typeof strategy?.connect === 'function' && Array.isArray(strategy.offers)) return strategy as Strategy;
  throw invalid(name, value, 'the result of calling redis(), redlock(), postgres(), zookeeper() or memory()');
}

/** The reserved words would put one application's keys or znodes inside another's. */
function namespaceOf(value: unknown): string {
  const namespace = text('namespace', value);
  if (!/^[\w.:-]{1,100}$/.test(namespace)) throw invalid('namespace', value, 'up to 100 letters, digits and _ . - :');
  if (/(^|:)lock(:|$)|^(locks|zookeeper|\.\.?)$/.test(namespace)) {
    throw invalid('namespace', value, "a name other than the reserved 'lock', 'locks', 'zookeeper', '.' and '..'");
  }
  return namespace;
}
