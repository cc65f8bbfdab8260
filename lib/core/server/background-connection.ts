import { backOff } from './back-off.js';
import type { ConnectedStrategy } from './connected-strategy.js';
import type { DistributedLogger } from '../logger.js';
import type { Backend } from '../strategy.js';
import { connectOnce, type ConnectContext } from './connect-once.js';
import type { PendingBackend } from './pending-backend.js';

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
    private readonly pending: PendingBackend,
    private readonly context: ConnectContext & { logger: Required<DistributedLogger> },
    private readonly timeout: number,
    private readonly prepare: (backend: Backend) => Promise<void>,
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
    const { strategy, pending } = this;
    const server = `The ${strategy.definition.name} server`;
    const silence = setTimeout(
      () => pending.fail(`${server} has not answered since this application started.`),
      SILENCE,
    );
    await this.#repeat(
      async () => {
        this.#attempt = new AbortController();
        const connecting = connectOnce(strategy.definition, this.context, this.timeout, this.#attempt);
        strategy.backend = await connecting.finally(() => clearTimeout(silence));
        pending.handOver(strategy.backend);
      },
      (why) => pending.fail(`${server} has not been reached since this application started. ${why}`),
    );
    await this.#repeat(() => this.prepare(strategy.backend));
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
