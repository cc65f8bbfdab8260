import { setTimeout as sleep } from 'node:timers/promises';
import { ignore } from '../../../core/caught.js';
import { InvalidOptionsError } from '../../../core/errors.js';
import type { StrategyContext } from '../../../core/strategy.js';
import { failureOf, untilConnected, type Remedy } from '../connection/failures.js';
import { refuseEviction } from '../findings.js';
import type { Node } from './node.js';
import type { RedlockBackend } from './redlock.backend.js';

/** How long start-up waits for silent nodes. It must hear them all to recognise a new set, or one server given twice. */
const SILENT_NODE_TIMEOUT = 1000;

/** Resolves once a majority is connected, even if some of it has no vote yet. */
export async function startUp(
  backend: RedlockBackend,
  { signal, logger }: StrategyContext,
  mayEvict: boolean,
): Promise<void> {
  const { quorum, membership } = backend;
  const problems = (): Error[] => quorum.nodes.flatMap((node) => node.server.problem ?? []);
  const deadline = performance.now() + SILENT_NODE_TIMEOUT;
  while (quorum.nodes.some(isSilent) && performance.now() < deadline && !signal.aborted) await sleep(5);

  const connected = async (): Promise<void> => {
    if (!membership.duplicate && problems().length > quorum.spare) throw quorum.outage(problems());
  };
  const firstRemedy = (): Remedy => {
    const remedies = problems().map(remedyForNode);
    return remedies.find(({ final }) => final) ?? remedies.find(({ advice }) => advice) ?? remedies[0] ?? {};
  };
  // A connectTimeout that ran out while waiting for a silent minority is no reason to fail.
  await connected().catch(() =>
    untilConnected(signal.aborted ? AbortSignal.timeout(1) : signal, connected, firstRemedy),
  );

  const servers = quorum.nodes.map(({ server }) => server).filter(({ commands }) => commands.up);
  const silence = sleep(SILENT_NODE_TIMEOUT, undefined, { ref: false });
  const pinged = membership.survey().then(() => backend.ping());
  const [outage] = await Promise.all([
    Promise.race([pinged.then(ignore, (error: Error) => error), silence]),
    // Each node is asked apart, so that a silent one hides nothing.
    ...(mayEvict ? [] : servers).map((server) => Promise.race([refuseEviction('redlock()', [server]), silence])),
  ]);
  if (membership.duplicate) throw new InvalidOptionsError(membership.duplicate);
  if (outage) return logger.warn(`Locks are refused for now. ${outage.message}`);
  for (const problem of problems()) {
    const { advice = 'Check its address and that it is running.' } = remedyForNode(problem);
    logger.warn(`${problem.message} ${advice} Redlock goes on with the other nodes.`);
  }
}

/** What helps `redis()` on a Cluster or a Sentinel would be refused here. */
function remedyForNode(problem: Error): Remedy {
  const { message, remedy } = failureOf(problem);
  if (!/MOVED \d|CROSSSLOT|CLUSTERDOWN|unknown command .eval/i.test(message)) return remedy;
  const advice = 'Each node must be a single server that runs scripts. For a Cluster, shards or Sentinel, use redis().';
  return { advice, final: true };
}

/** Whether it has neither connected in full nor failed to. */
function isSilent({ server }: Node): boolean {
  return server.reachable && !!server.problem;
}
