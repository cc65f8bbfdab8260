import type { Leases } from '../../core/strategy.js';
import type { Tree } from './client/tree.js';
import type { Home } from './home.js';
import { describeLease, type LockNode, lockPathOf, type NodeData, parseData, parseQueue } from './names.js';
import type { Holds } from './holds.js';
import type { ZooKeeperTicket } from './queue/ticket.js';

/** A lease's node goes through these versions. Each step is a versioned write, so of two rival changes only one succeeds. */
const PROPOSED = 0;
const CURRENT = 1;

interface LeaseNode {
  readonly path: string;
  readonly node: LockNode;
  readonly version: number;
  readonly data: NodeData;
}

/**
 * A lease is a hold, which every version of this package respects and Curator too. A hold's end is in its name, so changing a
 * lease replaces its node: a new one is proposed beside it, the old one is made to name it, and then the new one is current.
 * A proposed node may have come too late to keep a rival out, so it is never taken for the lease.
 */
export class ZooKeeperLeases implements Leases {
  /** The grants that `make` has been called for. */
  readonly #begun = new WeakSet<ZooKeeperTicket>();

  constructor(
    private readonly tree: Tree,
    private readonly root: string,
    private readonly home: Home,
    private readonly holds: Holds,
  ) {}

  make(holder: ZooKeeperTicket, secretHash: string, ms: number): Promise<boolean> {
    const repeated = this.#begun.has(holder);
    this.#begun.add(holder);
    return holder.keepWith(async (grant) => {
      if (repeated && (await this.change(holder.request.key, grant.token, secretHash, ms))) return true;
      const data = { fencingToken: grant.token, secretHash };
      const hold = await this.holds.add(grant, ms, describeLease(data));
      if (hold) await this.#confirm(hold, data);
      return hold !== undefined;
    });
  }

  async change(key: string, token: number, secretHash: string | undefined, ms: number): Promise<boolean> {
    const lock = lockPathOf(this.root, key);
    for (let lastSeen = ''; ;) {
      const [now, nodes] = await Promise.all([this.home.now(), this.#read(lock, token)]);
      const current = nodes.find(({ version }) => version === CURRENT);
      const needsOtherSecret = ({ data }: LeaseNode): boolean => (data.secretHash ?? secretHash) !== secretHash;
      if ((current ? [current] : nodes).some(needsOtherSecret)) return false;
      if (current && current.node.until! <= now) return false;
      if (current) {
        const changed = ms > 0 ? await this.#replace(lock, current, ms) : await this.tree.delete(current.path, CURRENT);
        if (!changed) continue;
        await this.#remove(nodes);
        return true;
      }
      // Another change may be under way, or its process may have died. The lease is over once nothing moves any more.
      const seen = nodes.map(({ path, version }) => `${path} ${version}`).join();
      if (seen === '' || seen === lastSeen) return this.#remove(ms > 0 ? [] : nodes).then(() => false);
      lastSeen = seen;
      for (const { data } of nodes) if (data.next) await this.#confirm(`${lock}/${data.next}`, data);
    }
  }

  async #replace(lock: string, { path, node, data }: LeaseNode, ms: number): Promise<boolean> {
    const { tree } = this;
    const [hold, replaced] = await this.holds.place(lock, node, ms, describeLease(data), (name) =>
      tree.set(path, describeLease(data, name), CURRENT),
    );
    // A write that was repeated after a disconnect fails on its own success.
    if (replaced || `${lock}/${parseData((await tree.get(path))?.data ?? '').next}` === hold) {
      await this.#confirm(hold, data);
      return true;
    }
    if (await tree.delete(hold, PROPOSED)) await this.holds.remove(hold);
    return false;
  }

  #confirm(hold: string, data: NodeData): Promise<unknown> {
    return this.tree.set(hold, describeLease(data), PROPOSED);
  }

  #remove(nodes: readonly LeaseNode[]): Promise<unknown> {
    return Promise.all(nodes.map(({ path }) => this.holds.remove(path)));
  }

  async #read(lock: string, token: number): Promise<LeaseNode[]> {
    const holds = parseQueue(await this.tree.list(lock)).filter(({ until }) => until !== undefined);
    const stored = await Promise.all(holds.map(({ name }) => this.tree.get(`${lock}/${name}`)));
    // One that has gone may have a successor that the listing missed.
    if (stored.includes(undefined)) return this.#read(lock, token);
    return holds.flatMap((node, index) => {
      const [{ version }, data] = [stored[index]!.stat, parseData(stored[index]!.data)];
      return data.lease && data.fencingToken === token ? { path: `${lock}/${node.name}`, node, version, data } : [];
    });
  }
}
