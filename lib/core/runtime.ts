import { ignore } from './caught.js';
import { distributedSettings, type DistributedSettings } from './distributed.options.js';
import { ShuttingDownError } from './errors.js';
import { DEFAULT_TTL } from './lock/lock.options.js';
import { Locker } from './lock/locker.js';
import { safeLogger, type DistributedLogger } from './logger.js';
import { Alarms } from './server/alarms.js';
import { ConnectedStrategy } from './server/connected-strategy.js';
import { connectInBackground, connectOnce } from './server/connecting.js';
import { ReservedIds, type Ids } from './snowflake/ids.js';
import { slotsOf } from './snowflake/slot-store.js';
import type { Strategy } from './strategy.js';
import { inTurns } from './turns.js';

/** All that one application has running: its connections, its locks and its ids. */
export class Runtime {
  /** Connects the strategies and starts the ids: at the start, and at each `reopen`. */
  connect = async (): Promise<void> => {};
  /** Each ends one strategy's attempts to connect, and resolves when none is under way. */
  #stopConnecting: (() => Promise<void>)[] = [];
  /** How much of `shutdownTimeout` has gone into waiting for holders. */
  #waited = 0;
  #closing: Promise<void> | undefined;

  constructor(
    readonly locker: Locker,
    readonly ids: Ids,
    private readonly shutdownTimeout: number,
    readonly settings: Pick<DistributedSettings, 'transactions'> = { transactions: true },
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
      strategies.set(name, new ConnectedStrategy(name, definition, undefined, alarms, logger));
    const locker = new Locker(strategies, settings.lock, alarms, inTurns, settings.namespace);
    locker.settings({}); // Refuses defaults that the strategy can't serve.
    const ids = new ReservedIds(settings.snowflake, settings.connectTimeout, logger);
    const runtime = new Runtime(locker, ids, settings.shutdownTimeout, settings);
    runtime.connect = () => runtime.#connectAll(settings, ids, logger);
    strategies.get('default')!.onDataLoss.add(() => ids.renew());
    await runtime.#open();
    return runtime;
  }

  /** The first step of a shutdown, while all else still works. `since` is the `performance.now()` at the end of the boot. */
  async letHoldersFinish(since: number): Promise<void> {
    const began = performance.now();
    if (!this.#closing) await this.locker.letHoldersFinish(since, this.shutdownTimeout - this.#waited);
    this.#waited += performance.now() - began;
  }

  close(timeout = this.shutdownTimeout - this.#waited): Promise<void> {
    return (this.#closing ??= this.#close(timeout));
  }

  /** Connects again if it has been closed, for a second attempt at a boot that failed. */
  async reopen(): Promise<void> {
    const closing = this.#closing;
    await closing;
    if (!closing || this.#closing !== closing) return;
    this.#closing = undefined;
    this.#waited = 0;
    this.locker.alarms.restart();
    this.locker.state = 'open';
    for (const strategy of this.locker.strategies.values()) strategy.reopen();
    await this.#open();
  }

  async #open(): Promise<void> {
    try {
      await this.connect();
    } catch (error) {
      await this.close();
      throw error;
    }
  }

  async #connectAll(
    settings: DistributedSettings,
    ids: ReservedIds,
    logger: Required<DistributedLogger>,
  ): Promise<void> {
    const { namespace, lock, snowflake, connectTimeout } = settings;
    const strategies = [...this.locker.strategies.values()];
    const contextOf = ({ name, onDataLoss }: ConnectedStrategy) => ({
      namespace,
      ttl: lock.ttl ?? DEFAULT_TTL,
      logger,
      restoreRecords: async () => void (await Promise.all(Array.from(onDataLoss, (restore) => restore()))),
      ...(name === 'default' && snowflake.enabled && { idLease: snowflake.lease }),
    });
    const reserveIds = async (strategy: ConnectedStrategy): Promise<void> =>
      strategy.name === 'default' ? ids.reserve(slotsOf(strategy)) : undefined;
    if (settings.connect === 'background') {
      this.#stopConnecting = strategies.map((strategy) =>
        connectInBackground(strategy, contextOf(strategy), connectTimeout, () => reserveIds(strategy)),
      );
      return;
    }
    const connect = (strategy: ConnectedStrategy): Promise<void> => {
      const attempt = new AbortController();
      const connected = connectOnce(strategy, contextOf(strategy), connectTimeout, attempt);
      this.#stopConnecting.push(async () => {
        if (strategy.unreached) attempt.abort();
        await connected.catch(ignore);
      });
      return connected;
    };
    // All settle first, so that those which connect are closed if another fails.
    const outcomes = await Promise.allSettled(strategies.map(connect));
    if (this.#closing) throw new ShuttingDownError('The application was closed while it was connecting.');
    for (const outcome of outcomes) if (outcome.status === 'rejected') throw outcome.reason;
    await Promise.all(strategies.map(reserveIds));
  }

  /** Ids stop after locks, since the holders that are finishing may need some. */
  async #close(timeout: number): Promise<void> {
    await this.locker.close(timeout);
    await Promise.all([...this.#stopConnecting.splice(0).map((stop) => stop()), this.ids.stop()]);
    this.locker.alarms.stop();
    await Promise.all([...this.locker.strategies.values()].map((strategy) => strategy.close()));
  }
}
