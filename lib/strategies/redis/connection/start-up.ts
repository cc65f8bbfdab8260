import { setTimeout as sleep } from 'node:timers/promises';
import { BackendUnavailableError } from '../../../core/errors.js';
import type { StrategyContext } from '../../../core/strategy.js';
import { REMEDIES, type Remedy } from './remedies.js';
import type { ServerConnection } from './server-connection.js';

/**
 * Repeats `attempt` until it resolves. It gives up on a refusal, or when `signal` aborts, with the last problem and the first
 * of `remedies` that fits it.
 */
export async function untilReady(
  attempt: () => Promise<unknown>,
  signal: AbortSignal,
  remedies: readonly Remedy[] = REMEDIES,
): Promise<void> {
  const aborted = new Promise<void>((resolve) => signal.addEventListener('abort', () => resolve(), { once: true }));
  let problem = '';
  const remedy = (): Remedy => remedies.find(({ when }) => when.test(problem))!;
  while (!signal.aborted && !remedy().final) {
    try {
      if (await Promise.race([attempt().then(() => true), aborted])) return;
    } catch (error) {
      const { message } = error as Error;
      // A reconnect that is under way, or was cut short, says less than what led to it.
      if (remedy() === remedies.at(-1) || !/(no answer|ECONNRESET|EPIPE)\.$/.test(message)) problem = message;
      await sleep(10);
    }
  }
  throw new BackendUnavailableError(`${problem || 'Redis gave no answer.'} ${remedy().advice}`);
}

/** Warns if a full server may drop locks. A hosted server may refuse to say, which is no reason to stop. */
export async function warnOfEviction(
  servers: Iterable<ServerConnection>,
  logger: StrategyContext['logger'],
): Promise<void> {
  const answers = await Promise.allSettled([...servers].map((server) => server.commands.client.info('memory')));
  const policy = answers
    .map((answer) => (answer.status === 'fulfilled' ? /^maxmemory_policy:(\S+)/m.exec(answer.value)?.[1] : undefined))
    .find((name) => name !== undefined && name !== 'noeviction');
  if (policy) {
    logger.warn(
      `Redis has the eviction policy ${policy}, so it can drop a held lock when it is full. Set maxmemory-policy to noeviction.`,
    );
  }
}

/** Passes on only the first warning, however many servers and reconnects repeat it. */
export function warnOnce(logger: StrategyContext['logger']): (warning: string) => void {
  let warned = false;
  return (warning) => {
    if (!warned) logger.warn(warning);
    warned = true;
  };
}
