import type { Strategy } from '../../core/strategy.js';
import { MemoryBackend, MemoryStore } from './memory.backend.js';

/** Locks and worker slots within this process. Applications that are given the same value exclude each other. */
export function memory(): Strategy {
  const stores = new Map<string | undefined, MemoryStore>();
  return {
    name: 'memory',
    offers: ['shared', 'limit', 'holdAtLeast', 'once', 'lease', 'list', 'revoke', 'ticks', 'turns'],
    async connect({ namespace }) {
      if (!stores.has(namespace)) stores.set(namespace, new MemoryStore());
      return new MemoryBackend(stores.get(namespace)!);
    },
  };
}
