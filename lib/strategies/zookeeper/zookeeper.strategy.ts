import type { Backend, Strategy, StrategyContext } from '../../core/strategy.js';
import { Access } from './client/access.js';
import { Addresses } from './client/addresses.js';
import { loadDriver } from './client/driver.js';
import { Session } from './client/session.js';
import { Tree } from './client/tree.js';
import { Holds } from './holds.js';
import { Home } from './home.js';
import { ZooKeeperLeases } from './leases.js';
import { encode, pathsFor } from './names.js';
import { ZooKeeperOperating } from './operating.js';
import { readOptions, type Settings, type ZooKeeperOptions } from './options.js';
import { SessionPool } from './queue/admission.js';
import { MAX_UNANSWERED } from './queue/lock-queue.js';
import { startUp } from './start-up.js';

/** Keeps locks and worker slots in ZooKeeper, in queues that Curator's `InterProcessMutex` shares. */
export function zookeeper(options: ZooKeeperOptions): Strategy {
  const settings = readOptions(options);
  return {
    name: 'zookeeper',
    offers: ['shared', 'limit', 'holdAtLeast', 'lease', 'list', 'revoke', 'ticks'],
    connect: (context) => connect(settings, context),
  };
}

/** Opens the application's main session. Only requests for locks may go through another, which the pool then opens. */
async function connect(settings: Settings, { namespace, ttl, logger, signal }: StrategyContext): Promise<Backend> {
  const driver = await loadDriver();
  const paths = pathsFor(settings.chroot, settings.root, namespace);
  const timeout = settings.sessionTimeout ?? ttl;
  const session = new Session({ driver, settings, addresses: new Addresses(settings.servers), timeout, logger });
  const tree = new Tree(session, new Access(settings.credentials));
  const started = await startUp(tree, paths, signal).catch(async (error: unknown) => {
    await session.close();
    throw error;
  });
  for (const { message, remedy } of started.warnings) logger.warn(`${message} ${remedy}`);

  const { root } = paths;
  const home = new Home(tree, started.home);
  const holds = new Holds(tree, home);
  const pool = new SessionPool(tree, root, holds);
  const operating = new ZooKeeperOperating(tree, root, home, holds, (key) => pool.backlogOf(key), started.warnings);
  holds.sweepEvery(timeout);
  return {
    maxUnanswered: MAX_UNANSWERED,
    request: (request, observer) => pool.request(request, observer),
    inspect: (key) => operating.inspect(key),
    ping: () => session.ping(),
    updateSlot: (slot, change) => home.update(`workers/${slot}`, change),
    leases: new ZooKeeperLeases(tree, root, holds),
    ticks: { update: (key, change) => home.update(`ticks/${encode(key)}`, change), list: () => home.list('ticks') },
    operating,
    close() {
      holds.close();
      return pool.close();
    },
  };
}
