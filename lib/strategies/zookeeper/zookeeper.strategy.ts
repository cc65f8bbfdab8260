import type { Strategy } from '../../core/strategy.js';
import { readOptions, type ZooKeeperOptions } from './options.js';
import { ZooKeeperBackend } from './zookeeper.backend.js';

/** Keeps locks and worker slots in ZooKeeper, in queues that Curator's `InterProcessMutex` shares. */
export function zookeeper(options: ZooKeeperOptions): Strategy {
  const settings = readOptions(options);
  return {
    name: 'zookeeper',
    offers: ['shared', 'limit', 'holdAtLeast', 'lease', 'list', 'revoke', 'ticks'],
    connect: (context) => ZooKeeperBackend.connect(settings, context),
  };
}
