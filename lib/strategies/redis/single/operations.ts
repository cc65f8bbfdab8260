import type { Finding, ListedLock, LockState, Operating } from '../../../core/strategy.js';
import { checkServers, persistence, replicas } from '../findings.js';
import { AT_ONCE, describeHolder, holdersToRevoke, Listing, type StoredHolder } from '../operating.js';
import type { Topology } from './topology.js';

type InspectReply = [waiting: number, from: number, cursor: string, ...holders: StoredHolder[]];

/** What an operator does: inspect, list, revoke and check. Each goes in pages, so no script runs for long. */
export class Operations implements Operating {
  constructor(private readonly topology: Topology) {}

  async inspect(key: string): Promise<LockState> {
    const { holders, waiting } = await this.#read(this.topology.names.lock(key), 0);
    return { holders: holders.map(describeHolder), waiting };
  }

  async list(prefix: string, limit: number): Promise<ListedLock[]> {
    const listing = new Listing(this.topology.names, prefix, limit, (key) => this.inspect(key));
    for (const master of this.topology.masters) await listing.scan(master);
    return listing.mostContended();
  }

  /** Each step names one grant, so one that is sent again can't hit a later holder. */
  async revoke(key: string, token: number | undefined): Promise<number[]> {
    const lock = this.topology.names.lock(key);
    const { holders } = await this.#read(lock, -1);
    const chosen = holdersToRevoke(key, lock, holders, token);
    for (let done = 0; done < chosen.length; done += AT_ONCE) {
      const page = chosen.slice(done, done + AT_ONCE);
      await Promise.all(page.map(([, , each, owner]) => this.topology.run(lock, ['revoke', `${each}`, owner])));
    }
    return chosen.map(([, , each]) => each);
  }

  /** A Cluster's replica may become a master, so its settings count too. */
  check(): Promise<Finding[]> {
    return checkServers(this.topology.servers, (name, facts) => [
      persistence(name, facts),
      ...(facts.role === 'slave' ? [] : [replicas(name, facts, this.topology.confirms)]),
    ]);
  }

  /** Waiters are counted from the score `from` on, or not at all for -1. */
  async #read(lock: string, from: number): Promise<{ holders: StoredHolder[]; waiting: number }> {
    const holders = new Map<number | undefined, StoredHolder>();
    let waiting = 0;
    for (let cursor = '0'; from >= 0 || cursor !== '';) {
      const [count, onward, next, ...page]: InspectReply = await this.topology.run(lock, ['inspect', from, cursor], {
        unconfirmed: true,
      });
      for (const holder of page) holders.set(holder[2], holder);
      waiting += count;
      from = onward;
      cursor = next === '0' ? '' : next;
    }
    return { holders: [...holders.values()], waiting };
  }
}
