import type { Strategy } from './strategies/strategy.js';
import { ZooKeeperBackend } from './strategies/zookeeper/backend.js';
import { readOptions, type ZooKeeperOptions } from './strategies/zookeeper/options.js';

export type { ZooKeeperOptions };

/** Keeps locks and worker ids in ZooKeeper, in queues that Curator's `InterProcessMutex` shares. */
export function zookeeper(options: ZooKeeperOptions): Strategy {
  const settings = readOptions(options);
  return {
    name: 'zookeeper',
    offers: ['shared', 'limit', 'holdAtLeast'],
    connect: (context) => ZooKeeperBackend.connect(settings, context),
  };
}
