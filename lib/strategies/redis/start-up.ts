import { setTimeout as sleep } from 'node:timers/promises';
import { BackendUnavailableError } from '../../errors.js';
import type { StrategyContext } from '../strategy.js';
import type { Link } from './link.js';

/** Answers that waiting won't change, with what to do about each. */
const REFUSALS: [RegExp, string][] = [
  [/WRONGPASS|NOAUTH|invalid password/, 'Check the user name and password.'],
  [/NOPERM|ACL failure|can't (run this command|access)/, 'Give the user the rights that the manual lists.'],
  [/DB index is out of range|SELECT is not allowed/, 'Check the database number.'],
  [/MOVED \d|CROSSSLOT/, 'This is a Cluster: pass an ioredis Cluster as client.'],
  [/cluster support disabled/, 'This is no Cluster: pass its url, or an ioredis Redis as client.'],
  [/unknown command .eval/i, 'Locks need scripts. If this is a Sentinel, pass it in sentinels, with a name.'],
];

/** What to do about problems that may pass, if they haven't by the deadline. */
const ADVICE: [RegExp, string][] = [
  [/READONLY/, 'This is a replica: give the address of its master, or of its Sentinels.'],
  [/minReplicas is/, 'Check the replicas, or lower minReplicas.'],
  [/No such master/, 'Check name, which is what the Sentinels call the master.'],
  [/certificate/, 'Check the host name, or pass the certificate of its authority as tls.ca.'],
];

const remedyFor = (message: string, remedies: [RegExp, string][]): string | undefined =>
  remedies.find(([pattern]) => pattern.test(message))?.[1];

/** Repeats `attempt` until it resolves. It gives up on a refusal, or when `signal` aborts, with the last problem. */
export async function untilReady(attempt: () => Promise<unknown>, signal: AbortSignal): Promise<void> {
  const aborted = new Promise<void>((resolve) => signal.addEventListener('abort', () => resolve(), { once: true }));
  let problem: Error | undefined;
  while (!signal.aborted) {
    try {
      if (await Promise.race([attempt().then(() => true), aborted])) return;
    } catch (error) {
      problem = error as Error;
      const remedy = remedyFor(problem.message, REFUSALS);
      if (remedy) throw new BackendUnavailableError(`${problem.message} ${remedy}`);
      await sleep(10);
    }
  }
  const message = problem?.message ?? 'Redis gave no answer.';
  const advice = remedyFor(message, ADVICE) ?? 'Check its address and that it is running, or raise connectTimeout.';
  throw new BackendUnavailableError(`${message} ${advice}`);
}

/** Warns if a full server may drop locks. A hosted server may refuse to say, which is no reason to stop. */
export async function warnOfEviction(links: Iterable<Link>, logger: StrategyContext['logger']): Promise<void> {
  const answers = await Promise.allSettled([...links].map((link) => link.commands.client.info('memory')));
  const policy = answers
    .map((answer) => (answer.status === 'fulfilled' ? /^maxmemory_policy:(\S+)/m.exec(answer.value)?.[1] : undefined))
    .find((name) => name !== undefined && name !== 'noeviction');
  if (policy) {
    logger.warn(
      `Redis has the eviction policy ${policy}, so it can drop a held lock when it is full. Set maxmemory-policy to noeviction.`,
    );
  }
}
