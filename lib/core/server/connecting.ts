import { BackendUnavailableError } from '../errors.js';
import type { DistributedLogger } from '../logger.js';
import type { StrategyContext } from '../strategy.js';
import { backOff } from './back-off.js';
import type { ConnectedStrategy } from './connected-strategy.js';
import type { PendingBackend } from './pending-backend.js';

/** What a strategy is told, apart from when to give up. */
type ConnectContext = Omit<StrategyContext, 'signal'>;

/** How long a strategy that has been told to give up may take to say why it failed. */
const TIME_TO_EXPLAIN = 1000;

/** One attempt to connect. It is given up after `timeout` ms or when `attempt` aborts, even if the strategy hangs. */
export function connectOnce(
  strategy: ConnectedStrategy,
  context: ConnectContext,
  timeout: number,
  attempt = new AbortController(),
): Promise<void> {
  const { definition } = strategy;
  return new Promise((resolve, reject) => {
    let abandoned = false;
    const abandon = (): void => {
      abandoned = true;
      reject(
        new BackendUnavailableError(
          `The ${definition.name} strategy did not connect within ${timeout} ms. Check its address, or raise connectTimeout.`,
        ),
      );
    };
    const onAbort = (): void => {
      clearTimeout(timer);
      timer = setTimeout(abandon, TIME_TO_EXPLAIN);
    };
    let timer = setTimeout(() => attempt.abort(), timeout);
    attempt.signal.addEventListener('abort', onAbort);
    const connect = async (): Promise<void> => {
      try {
        const backend = await definition.connect({ ...context, signal: attempt.signal });
        if (abandoned) await backend.close();
        else strategy.connected(backend);
        resolve();
      } finally {
        attempt.signal.removeEventListener('abort', onAbort);
        clearTimeout(timer);
      }
    };
    connect().catch(reject);
  });
}

/** How long calls wait in silence for the first connection, before it counts as an outage. */
const SILENCE = 1000;
/** The same failure is logged at most this often. */
const LOG_EVERY = 60_000;

/** Connects one strategy while the application runs, and keeps trying until that works or it is stopped. */
export class BackgroundConnection {
  #stopped = false;
  #attempt: AbortController | undefined;
  #endPause: (() => void) | undefined;
  #logged = { message: '', at: -Infinity };
  readonly #done: Promise<void>;

  /** `prepare` is the rest of the start-up, which needs the server. It is repeated too if it fails. */
  constructor(
    private readonly strategy: ConnectedStrategy,
    private readonly context: ConnectContext & { logger: Required<DistributedLogger> },
    private readonly timeout: number,
    private readonly prepare: () => Promise<void>,
  ) {
    this.#done = this.#run();
  }

  /** Resolves when no attempt is under way. What has connected by then is the strategy's backend, for its owner to close. */
  stop(): Promise<void> {
    this.#stopped = true;
    this.#attempt?.abort();
    this.#endPause?.();
    return this.#done;
  }

  async #run(): Promise<void> {
    const { strategy } = this;
    const pending = strategy.backend as PendingBackend;
    const server = `The ${strategy.definition.name} server`;
    const silence = setTimeout(
      () => pending.fail(`${server} has not answered since this application started.`),
      SILENCE,
    );
    await this.#repeat(
      async () => {
        this.#attempt = new AbortController();
        await connectOnce(strategy, this.context, this.timeout, this.#attempt).finally(() => clearTimeout(silence));
      },
      (why) => pending.fail(`${server} has not been reached since this application started. ${why}`),
    );
    await this.#repeat(() => this.prepare());
    if (this.#logged.message && !this.#stopped) this.context.logger.log(`${server} has been reached.`);
  }

  async #repeat(step: () => Promise<void>, onFailure?: (why: string) => void): Promise<void> {
    for (let failures = 1; !this.#stopped; failures++) {
      try {
        return await step();
      } catch (error) {
        if (this.#stopped) return;
        const why = error instanceof Error ? error.message : String(error);
        onFailure?.(why);
        this.#log(why);
      }
      await this.#pause(backOff(failures, 100, 2000));
    }
  }

  #log(message: string): void {
    const now = performance.now();
    if (message === this.#logged.message && now - this.#logged.at < LOG_EVERY) return;
    this.#logged = { message, at: now };
    this.context.logger.error(`${message} Trying again in the background.`);
  }

  async #pause(ms: number): Promise<void> {
    let timer: NodeJS.Timeout | undefined;
    if (!this.#stopped) await new Promise<void>((resolve) => (timer = setTimeout((this.#endPause = resolve), ms)));
    clearTimeout(timer);
  }
}
