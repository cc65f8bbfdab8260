import { setTimeout as sleep } from 'node:timers/promises';
import { InvalidOptionsError } from '../../../core/errors.js';
import { ignore } from '../connection/reconnecting-client.js';
import { REMEDIES, type Remedy } from '../connection/remedies.js';
import { untilReady } from '../connection/start-up.js';
import { warnOfEviction } from '../findings.js';
import type { StrategyContext } from '../../../core/strategy.js';
import type { Node } from './node.js';
import type { RedlockBackend } from './redlock.backend.js';

/** How long start-up waits for silent nodes. Only with all of them heard is a new set, or a twin, recognised. */
const STRAGGLERS = 1000;

/** What helps `redis()` on a Cluster or a Sentinel would be refused here. */
const NODE_REMEDIES: readonly Remedy[] = [
  {
    when: /MOVED \d|CROSSSLOT|CLUSTERDOWN|unknown command .eval/i,
    advice: 'Each node must be a single server that runs scripts. For a Cluster, shards or Sentinel, use redis().',
    final: true,
  },
  ...REMEDIES,
];

/** Resolves once a majority is connected, even if some of it has no vote yet. */
export async function startUp(
  backend: RedlockBackend,
  signal: AbortSignal,
  logger: StrategyContext['logger'],
): Promise<void> {
  const { quorum, membership } = backend;
  const problems = (): Error[] => quorum.nodes.flatMap((node) => node.server.problem ?? []);
  const patientUntil = performance.now() + STRAGGLERS;
  while (quorum.nodes.some(isSilent) && performance.now() < patientUntil && !signal.aborted) await sleep(5);

  const connected = async (): Promise<void> => {
    if (!membership.duplicate && problems().length > quorum.spare) throw quorum.outage(problems());
  };
  // A connectTimeout that ran out while waiting for a silent minority is no reason to fail.
  await connected().catch(() => untilReady(connected, signal.aborted ? AbortSignal.timeout(1) : signal, NODE_REMEDIES));

  const servers = quorum.nodes.map(({ server }) => server).filter(({ commands }) => commands.up);
  const checks = Promise.all([membership.survey().then(() => backend.ping()), warnOfEviction(servers, logger)]);
  const outage = await Promise.race([
    checks.then(ignore, (error: Error) => error),
    sleep(STRAGGLERS, undefined, { ref: false }),
  ]);
  if (membership.duplicate) throw new InvalidOptionsError(membership.duplicate);
  if (outage) logger.warn(`Locks are refused for now. ${outage.message}`);
  else {
    for (const { message } of problems()) {
      const { advice } = NODE_REMEDIES.find(({ when }) => when.test(message))!;
      logger.warn(
        `${message} ${advice.replace(', or raise connectTimeout', '')} Redlock goes on with the other nodes.`,
      );
    }
  }
}

/** Whether it has neither connected in full nor failed to. */
function isSilent({ server }: Node): boolean {
  return server.reachable && !!server.problem;
}
