import { distributedSettings, type DistributedSettings } from './distributed.options.js';
import { Alarms } from './lock/alarms.js';
import { DEFAULT_TTL } from './lock/lock.options.js';
import { Locker } from './lock/locker.js';
import { Server } from './lock/server.js';
import { startIds, type Ids } from './snowflake/start-ids.js';
import type { StrategyContext } from './strategies/strategy.js';

type Logger = StrategyContext['logger'];

/** All that one application has running: its connections, its locks and its ids. */
export class Runtime {
  #closing: Promise<void> | undefined;

  constructor(
    readonly locker: Locker,
    readonly ids: Ids,
    private readonly shutdownTimeout: number,
  ) {}

  /** If it fails, nothing is left open. */
  static async start(options: unknown, logger: Logger): Promise<Runtime> {
    const settings = distributedSettings(options, logger);
    const alarms = new Alarms();
    const servers = new Map<string, Server>();
    try {
      await connect(settings, servers, alarms, logger);
      const locker = new Locker(servers, settings.lock, alarms);
      const { server } = locker.settings({}); // Refuses defaults that the strategy can't serve.
      const ids = await startIds(settings.snowflake, server.backend, {
        logger,
        connectTimeout: settings.connectTimeout,
      });
      return new Runtime(locker, ids, settings.shutdownTimeout);
    } catch (error) {
      await disconnect(servers);
      throw error;
    }
  }

  /** Ids stop after locks, since the holders that are finishing may need some. */
  close(): Promise<void> {
    return (this.#closing ??= this.locker
      .close(this.shutdownTimeout)
      .then(() => this.ids.stop())
      .then(() => disconnect(this.locker.servers)));
  }
}

/** Puts each strategy that connects into `servers`, even if another fails. */
async function connect(
  settings: DistributedSettings,
  servers: Map<string, Server>,
  alarms: Alarms,
  logger: Logger,
): Promise<void> {
  const timeout = new AbortController();
  const timer = setTimeout(() => timeout.abort(), settings.connectTimeout);
  const context = {
    namespace: settings.namespace,
    ttl: settings.lock.ttl ?? DEFAULT_TTL,
    signal: timeout.signal,
    logger,
  };
  const outcomes = await Promise.allSettled(
    [...settings.strategies].map(async ([name, strategy]) => {
      servers.set(name, new Server(name, strategy, await strategy.connect(context), alarms, logger));
    }),
  );
  clearTimeout(timer);
  for (const outcome of outcomes) if (outcome.status === 'rejected') throw outcome.reason;
}

async function disconnect(servers: ReadonlyMap<string, Server>): Promise<void> {
  await Promise.all([...servers.values()].map(({ backend }) => backend.close()));
}
