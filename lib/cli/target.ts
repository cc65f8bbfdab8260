import { existsSync } from 'node:fs';
import { pathToFileURL } from 'node:url';
import { ignore, messageOf } from '../core/caught.js';
import { distributedSettings, type DistributedOptions } from '../core/distributed.options.js';
import { InvalidOptionsError } from '../core/errors.js';
import { LockService } from '../core/lock.service.js';
import { invalid, show } from '../core/option-checks.js';
import { Runtime } from '../core/runtime.js';
import type { ConnectedStrategy } from '../core/server/connected-strategy.js';
import type { Backend, Strategy } from '../core/strategy.js';
import { note } from './output.js';
import { strategyAt, type Use } from './strategy-url.js';

/** The flags that every command takes. */
export interface CommonFlags {
  url?: string;
  config?: string;
  namespace?: string;
  strategy?: string;
  json?: boolean;
}

/** The app's options, with the one strategy that the command is about. */
export type Target = DistributedOptions & { strategy: Strategy };

export interface Connection {
  readonly locks: LockService;
  readonly strategy: ConnectedStrategy;
  readonly backend: Backend;
  readonly target: Target;
}

export async function loadConfig(path: string): Promise<DistributedOptions> {
  if (!existsSync(path)) throw new InvalidOptionsError(`--config names ${show(path)}, but there is no such file.`);
  let options: unknown;
  try {
    const { default: exported } = await import(pathToFileURL(path).href);
    // TypeScript's CommonJS output keeps its default export one level down.
    // oxlint-disable-next-line no-underscore-dangle
    options = await (exported?.__esModule ? exported.default : exported);
  } catch (error) {
    const hint = /\.[cm]?ts$/.test(path) ? ' Name the compiled .js file.' : '';
    throw new InvalidOptionsError(`Could not load ${show(path)}: ${messageOf(error)}${hint}`);
  }
  if (typeof options === 'object' && options !== null) {
    // The options of createDistributed may have a logger. The command has its own.
    const { logger: _, ...rest } = options as DistributedOptions & { logger?: unknown };
    return rest;
  }
  throw invalid(`The default export of ${show(path)}`, options, "the app's options, such as { strategy: redis(…) }");
}

export async function targetOf(
  { url, config, namespace, strategy: name = 'default' }: CommonFlags,
  use: Use = {},
): Promise<Target> {
  const options = config === undefined ? { strategy: await strategyAt(urlOf(url), use) } : await loadConfig(config);
  const { strategies } = distributedSettings(options);
  const strategy = strategies.get(name);
  if (!strategy)
    throw invalid('--strategy', name, `one of the strategies of --config (${[...strategies.keys()].join(', ')})`);
  if (strategy.name === 'memory') {
    throw new InvalidOptionsError(
      'These options use memory(), whose locks exist only inside one process. Is an environment variable missing here?',
    );
  }
  return {
    ...options,
    strategy,
    strategies: {},
    namespace: namespace ?? options.namespace,
    // The app's other defaults, such as maxHold, are meant for its requests.
    lock: { ttl: options.lock?.ttl },
    snowflake: name === 'default' && options.snowflake,
    connect: 'await',
  };
}

function urlOf(flag: string | undefined): string {
  // Docker's --env-file keeps the quotes around a value.
  const url = (flag ?? process.env.DISTRIBUTED_URL)?.trim().replace(/^(['"])(.*)\1$/, '$2');
  if (url) return url;
  throw new InvalidOptionsError('Which server? Give --url or --config, or set DISTRIBUTED_URL.');
}

/** Ends a sentence which says that nothing was found. A forgotten namespace is the usual reason. */
export function inNamespace({ namespace }: Target): string {
  return namespace === undefined
    ? '. If the app has a namespace, give it with --namespace.'
    : ` in the namespace ${namespace.trim()}.`;
}

/** Runs `work` on a connection that takes no worker slot. */
export async function connected<T>(
  target: Target,
  work: (connection: Connection) => Promise<T>,
  warn: (message: string) => void = note,
): Promise<T> {
  const runtime = await Runtime.start({ ...target, snowflake: false, shutdownTimeout: 0 }, { log: ignore, warn });
  try {
    const { strategy } = runtime.locker.settings({});
    return await work({ locks: new LockService(runtime.locker), strategy, backend: strategy.backend, target });
  } finally {
    await runtime.close();
  }
}
