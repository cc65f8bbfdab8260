import { setTimeout as sleep } from 'node:timers/promises';
import { BackendUnavailableError } from '../../../core/errors.js';
import { REMEDIES, type Remedy } from './remedies.js';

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
