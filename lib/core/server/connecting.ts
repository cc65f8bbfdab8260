import { messageOf } from '../caught.js';
import { BackendUnavailableError } from '../errors.js';
import type { DistributedLogger } from '../logger.js';
import type { StrategyContext } from '../strategy.js';
import { backOff, pause } from './back-off.js';
import type { ConnectedStrategy } from './connected-strategy.js';

/** What a strategy is told, apart from when to give up. */
type ConnectContext = Omit<StrategyContext, 'signal'> & { logger: Required<DistributedLogger> };

/** How long a strategy that has been told to give up may take to say why it failed. */
const TIME_TO_EXPLAIN = 1000;

/** One attempt to connect. It is given up after `timeout` ms or when `attempt` aborts, even if the strategy hangs. */
export function connectOnce(
  strategy: ConnectedStrategy,
  context: ConnectContext,
  timeout: number,
  attempt: AbortController,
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

/**
 * Connects one strategy while the application runs, and then calls `prepare`, the rest of the start-up. It repeats each until it
 * works. The function that it returns stops that, and resolves when no attempt is under way.
 */
export function connectInBackground(
  strategy: ConnectedStrategy,
  context: ConnectContext,
  timeout: number,
  prepare: () => Promise<void>,
): () => Promise<void> {
  const server = `The ${strategy.definition.name} server`;
  const stop = new AbortController();
  let attempt: AbortController | undefined;
  let logged = { why: '', at: -Infinity };
  const failCalls = (why: string): void => strategy.unreached?.fail(`${server} ${why}`);
  const silence = setTimeout(() => failCalls('has not answered since this application started.'), SILENCE);
  const connect = (): Promise<void> =>
    connectOnce(strategy, context, timeout, (attempt = new AbortController())).finally(() => clearTimeout(silence));
  const repeat = async (step: () => Promise<void>): Promise<void> => {
    for (let failures = 1; !stop.signal.aborted; failures++) {
      try {
        return await step();
      } catch (error) {
        if (!stop.signal.aborted) report(messageOf(error));
      }
      await pause(backOff(failures, 100, 2000), stop.signal);
    }
  };
  const report = (why: string): void => {
    failCalls(`has not been reached since this application started. ${why}`);
    if (why === logged.why && performance.now() - logged.at < LOG_EVERY) return;
    logged = { why, at: performance.now() };
    context.logger.error(`${why} Trying again in the background.`);
  };
  const done = repeat(connect).then(async () => {
    await repeat(prepare);
    if (logged.why && !stop.signal.aborted) context.logger.log(`${server} has been reached.`);
  });
  return () => {
    stop.abort();
    attempt?.abort();
    return done;
  };
}
