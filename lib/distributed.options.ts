import { InvalidOptionsError } from './errors.js';
import { checkLockOptions, DEFAULT_OPTIONS, type CheckedOptions, type LockDefaults } from './lock/lock.options.js';
import { duration, invalid, optionsOf, show, text, type Duration } from './option-checks.js';
import { snowflakeSettings, type SnowflakeOptions, type SnowflakeSettings } from './snowflake/snowflake.options.js';
import { memory } from './strategies/memory/memory.strategy.js';
import type { Strategy, StrategyContext } from './strategies/strategy.js';

/** The options of `DistributedModule.forRoot`. */
export interface DistributedOptions {
  /** Where locks and worker slots live. `memory()` if omitted, which is refused under `NODE_ENV=production`. */
  strategy?: Strategy;
  /** More strategies by name, which a lock chooses with `{ strategy: 'name' }`. */
  strategies?: Record<string, Strategy>;
  /** Keeps the locks and worker slots of applications on one server apart. */
  namespace?: string;
  /** Defaults for every lock. */
  lock?: LockDefaults;
  /** The layout of ids and their worker id. `false` reserves none. */
  snowflake?: SnowflakeOptions | false;
  /** How long start-up waits for the server. `'10s'` by default. */
  connectTimeout?: Duration;
  /** How long `app.close()` lets holders finish. `'10s'` by default. */
  shutdownTimeout?: Duration;
}

/** @internal */
export interface DistributedSettings {
  /** By name; `'default'` is the module's `strategy`. */
  readonly strategies: ReadonlyMap<string, Strategy>;
  readonly namespace: string | undefined;
  readonly lock: CheckedOptions;
  readonly snowflake: SnowflakeSettings;
  readonly connectTimeout: number;
  readonly shutdownTimeout: number;
}

/** @internal */
export function distributedSettings(value: unknown, logger: StrategyContext['logger']): DistributedSettings {
  const known = [
    'strategy',
    'strategies',
    'namespace',
    'lock',
    'snowflake',
    'connectTimeout',
    'shutdownTimeout',
  ] as const;
  const options = optionsOf("DistributedModule's options", value, known);
  const { strategies: named = {}, connectTimeout = '10s', shutdownTimeout = '10s' } = options;
  if (typeof named !== 'object' || named === null || Array.isArray(named))
    throw invalid('strategies', named, 'an object of strategies by name');
  if ('default' in named)
    throw new InvalidOptionsError("In strategies, 'default' is the name of the module's strategy. Choose another.");
  return {
    strategies: new Map([
      ['default', 'strategy' in options ? strategyOf('strategy', options.strategy) : implicitStrategy(logger)],
      ...Object.entries(named).map(
        ([name, strategy]) => [name, strategyOf(`${show(name)} in strategies`, strategy)] as const,
      ),
    ]),
    namespace: options.namespace === undefined ? undefined : namespaceOf(options.namespace),
    lock: checkLockOptions("the module's lock options", options.lock, DEFAULT_OPTIONS),
    snowflake: snowflakeSettings(options.snowflake),
    connectTimeout: duration('connectTimeout', connectTimeout, 100),
    shutdownTimeout: duration('shutdownTimeout', shutdownTimeout, 0),
  };
}

function strategyOf(name: string, value: unknown): Strategy {
  const strategy = value as Partial<Strategy> | undefined;
  if (typeof strategy?.connect === 'function' && Array.isArray(strategy.offers)) return strategy as Strategy;
  throw invalid(name, value, 'the result of calling redis(), redlock(), zookeeper() or memory()');
}

function implicitStrategy(logger: StrategyContext['logger']): Strategy {
  const advice = 'Pass one, such as redis({ url }), or memory() if there is only ever one process.';
  const environment = process.env.NODE_ENV?.trim().toLowerCase();
  if (environment === 'production')
    throw new InvalidOptionsError(`DistributedModule needs a strategy in production. ${advice}`);
  if (environment !== 'test')
    logger.warn(`DistributedModule has no strategy, so its locks and ids hold within this process only. ${advice}`);
  return memory();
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
