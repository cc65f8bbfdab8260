import { setTimeout as sleep } from 'node:timers/promises';
import { InvalidOptionsError } from '../../errors.js';
import { ignore } from '../redis/connection.js';
import { untilReady, warnOfEviction } from '../redis/start-up.js';
import type { StrategyContext } from '../strategy.js';
import type { Node } from './node.js';
import type { RedlockBackend } from './redlock.backend.js';

/** How long start-up waits for silent nodes. Only with all of them heard is a new set, or a twin, recognised. */
const STRAGGLERS = 1000;

/** Resolves once a majority is connected, even if some of it has no vote yet. */
export async function startUp(
  backend: RedlockBackend,
  signal: AbortSignal,
  logger: StrategyContext['logger'],
): Promise<void> {
  const { quorum, membership } = backend;
  const problems = (): Error[] => quorum.nodes.flatMap((node) => (node.ready ? node.link.problem : node.problem) ?? []);
  const patientUntil = performance.now() + STRAGGLERS;
  while (quorum.nodes.some(isSilent) && performance.now() < patientUntil && !signal.aborted) await sleep(5);

  const connected = async (): Promise<void> => {
    if (!membership.duplicate && problems().length > quorum.spare) throw quorum.outage(problems());
  };
  // A connectTimeout that ran out while waiting for a silent minority is no reason to fail.
  await connected().catch(() => untilReady(connected, signal.aborted ? AbortSignal.timeout(1) : signal));

  const links = quorum.nodes.filter(({ ready }) => ready).map(({ link }) => link);
  const checks = Promise.all([membership.survey().then(() => backend.ping()), warnOfEviction(links, logger)]);
  const outage = await Promise.race([
    checks.then(ignore, (error: Error) => error),
    sleep(STRAGGLERS, undefined, { ref: false }),
  ]);
  if (membership.duplicate) throw new InvalidOptionsError(membership.duplicate);
  if (outage) logger.warn(`Locks are refused for now. ${outage.message}`);
  else for (const { message } of problems()) logger.warn(`${message} Redlock goes on with the other nodes.`);
}

/** Whether it has neither connected in full nor failed to. */
function isSilent({ ready, refusal, link: { commands, subscriber } }: Node): boolean {
  return ready ? !subscriber.up && !subscriber.problem : !refusal && !commands.problem;
}
