import { BackgroundConnection } from './server/background-connection.js';
import { connectOnce } from './server/connect-once.js';
import { PendingBackend } from './server/pending-backend.js';
import { distributedSettings, type DistributedSettings } from './distributed.options.js';
import { Alarms } from './server/alarms.js';
import { ConnectedStrategy } from './server/connected-strategy.js';
import { DEFAULT_TTL } from './lock/lock.options.js';
import { Locker } from './lock/locker.js';
import { safeLogger, type DistributedLogger } from './logger.js';
import { prepareIds, type Ids, type PreparedIds } from './snowflake/start-ids.js';
import type { Backend, Strategy } from './strategy.js';

/** All that one application has running: its connections, its locks and its ids. */
export class Runtime {
  #background: BackgroundConnection[] = [];
  #closing: Promise<void> | undefined;

  constructor(
    readonly locker: Locker,
    readonly ids: Ids,
    private readonly shutdownTimeout: number,
  ) {}

  /** If it fails, nothing is left open. */
  static async start(
    options: unknown,
    usersLogger: DistributedLogger,
    implicitStrategy?: () => Strategy,
  ): Promise<Runtime> {
    const settings = distributedSettings(options, implicitStrategy);
    const logger = safeLogger(usersLogger);
    const alarms = new Alarms();
    const strategies = new Map<string, ConnectedStrategy>();
    for (const [name, definition] of settings.strategies)
      strategies.set(name, new ConnectedStrategy(name, definition, new PendingBackend(), alarms, logger));
    const locker = new Locker(strategies, settings.lock, alarms);
    locker.settings({}); // Refuses defaults that the strategy can't serve.
    const ids = prepareIds(settings.snowflake, { logger, connectTimeout: settings.connectTimeout });
    const runtime = new Runtime(locker, ids, settings.shutdownTimeout);
    try {
      await runtime.#connect(settings, ids, logger);
    } catch (error) {
      await runtime.close();
      throw error;
    }
    return runtime;
  }

  close(): Promise<void> {
    return (this.#closing ??= this.#close());
  }

  async #connect(settings: DistributedSettings, ids: PreparedIds, logger: Required<DistributedLogger>): Promise<void> {
    const { namespace, lock, snowflake, connectTimeout } = settings;
    const { strategies } = this.locker;
    const contextOf = ({ name }: ConnectedStrategy) => ({
      namespace,
      ttl: lock.ttl ?? DEFAULT_TTL,
      logger,
      ...(name === 'default' && snowflake.enabled && { idLease: snowflake.lease }),
    });
    if (settings.connect === 'background') {
      this.#background = [...strategies.values()].map((strategy) => {
        const prepare = async (backend: Backend): Promise<void> =>
          strategy.name === 'default' ? ids.reserve(backend) : undefined;
        const pending = strategy.backend as PendingBackend;
        return new BackgroundConnection(strategy, pending, contextOf(strategy), connectTimeout, prepare);
      });
      return;
    }
    // All settle first, so that those which connect are closed if another fails.
    const outcomes = await Promise.allSettled(
      [...strategies.values()].map(async (strategy) => {
        strategy.backend = await connectOnce(strategy.definition, contextOf(strategy), connectTimeout);
      }),
    );
    for (const outcome of outcomes) if (outcome.status === 'rejected') throw outcome.reason;
    await ids.reserve(strategies.get('default')!.backend);
  }

  /** Ids stop after locks, since the holders that are finishing may need some. */
  async #close(): Promise<void> {
    await this.locker.close(this.shutdownTimeout);
    await Promise.all([...this.#background.map((connection) => connection.stop()), this.ids.stop()]);
    await Promise.all([...this.locker.strategies.values()].map((strategy) => strategy.close()));
  }
}
