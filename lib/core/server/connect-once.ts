import { BackendUnavailableError } from '../errors.js';
import type { Backend, Strategy, StrategyContext } from '../strategy.js';

/** What a strategy is told, apart from when to give up. */
export type ConnectContext = Omit<StrategyContext, 'signal'>;

/** How long a strategy that has been told to give up may take to say why it failed. */
const GRACE = 1000;

/** One attempt to connect. It is given up after `timeout` ms or when `attempt` aborts, even if the strategy hangs. */
export function connectOnce(
  strategy: Strategy,
  context: ConnectContext,
  timeout: number,
  attempt = new AbortController(),
): Promise<Backend> {
  return new Promise((resolve, reject) => {
    let abandoned = false;
    const abandon = (): void => {
      abandoned = true;
      reject(
        new BackendUnavailableError(
          `The ${strategy.name} strategy did not connect within ${timeout} ms. Check its address, or raise connectTimeout.`,
        ),
      );
    };
    const onAbort = (): void => {
      clearTimeout(timer);
      timer = setTimeout(abandon, GRACE);
    };
    let timer = setTimeout(() => attempt.abort(), timeout);
    attempt.signal.addEventListener('abort', onAbort);
    const connect = async (): Promise<void> => {
      try {
        const backend = await strategy.connect({ ...context, signal: attempt.signal });
        if (abandoned) await backend.close();
        resolve(backend);
      } finally {
        attempt.signal.removeEventListener('abort', onAbort);
        clearTimeout(timer);
      }
    };
    connect().catch(reject);
  });
}
