import type { Leases } from '../../core/strategy.js';
import type { Tree } from './client/tree.js';
import { describeLease, type LockNode, lockPathOf, type NodeData, parseData, parseQueue } from './names.js';
import type { Holds, Preparation } from './holds.js';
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
  constructor(
    private readonly tree: Tree,
    private readonly root: string,
    private readonly holds: Holds,
  ) {}

  make(holder: ZooKeeperTicket, secretHash: string, ms: number): Promise<boolean> {
    return holder.keepWith(async (grant, repeated) => {
      if (repeated && (await this.change(holder.request.key, grant.token, secretHash, ms))) return true;
      const data = { fencingToken: grant.token, secretHash };
      const hold = await this.holds.add(grant, ms, describeLease(data));
      if (hold) await this.#confirm(hold, data);
      return hold !== undefined;
    });
  }

  /** An extension takes four round trips. Keep them few: in an overloaded process each one waits behind hundreds of requests. */
  async change(key: string, token: number, secretHash: string | undefined, ms: number): Promise<boolean> {
    const { tree } = this;
    const lock = lockPathOf(this.root, key);
    const needsOtherSecret = ({ data }: LeaseNode): boolean => (data.secretHash ?? secretHash) !== secretHash;
    for (let lastSeen = ''; ;) {
      const names = await tree.upToDate(() => tree.list(lock));
      const [prepared, nodes] = await Promise.all([this.holds.prepare(lock), this.#read(lock, names, token)]);
      if (!nodes) continue;
      const current = nodes.find(({ version }) => version === CURRENT);
      if ((current ? [current] : nodes).some(needsOtherSecret)) return false;
      if (current) {
        if (current.node.until! <= prepared.now) return false;
        // The change that made the current node creates it again if its reply was lost, and takes it for the lease if its
        // predecessor still names it. So the predecessor has to go first, or a lease that has ended could come back.
        await this.#remove(nodes.filter(({ data }) => data.next === current.node.name));
        if (await (ms > 0 ? this.#replace(prepared, current, nodes, ms) : this.#end(current, nodes))) return true;
        continue;
      }
      // Another change may be under way, or its process may have died. The lease is over once nothing moves any more.
      const seen = nodes.map(({ path, version }) => `${path} ${version}`).join();
      if (seen === '' || seen === lastSeen) return this.#remove(ms > 0 ? [] : nodes).then(() => false);
      lastSeen = seen;
      for (const { data } of nodes) if (data.next) await this.#confirm(`${lock}/${data.next}`, data);
    }
  }

  /** Makes a new node current, and removes all the `old` ones. False if a rival change came first. */
  async #replace(prepared: Preparation, current: LeaseNode, old: LeaseNode[], ms: number): Promise<boolean> {
    const { path, node, data } = current;
    const { tree } = this;
    const [hold, replaced] = await this.holds.place(prepared, node, ms, describeLease(data), (name) =>
      tree.set(path, describeLease(data, name), CURRENT),
    );
    // A write that was repeated after a disconnect fails on its own success.
    if (replaced || `${prepared.lock}/${parseData((await tree.get(path))?.data ?? '').next}` === hold) {
      // The server applies these in order, so the old nodes go only after the new one is current.
      await Promise.all([this.#confirm(hold, data), this.#remove(old)]);
      return true;
    }
    if (await tree.delete(hold, PROPOSED)) await this.holds.remove(hold);
    return false;
  }

  /** False if a rival change came first. */
  async #end(current: LeaseNode, nodes: LeaseNode[]): Promise<boolean> {
    const ended = await this.tree.delete(current.path, CURRENT);
    if (ended) await this.#remove(nodes);
    return ended;
  }

  #confirm(hold: string, data: NodeData): Promise<unknown> {
    return this.tree.set(hold, describeLease(data), PROPOSED);
  }

  #remove(nodes: readonly LeaseNode[]): Promise<unknown> {
    return Promise.all(nodes.map(({ path }) => this.holds.remove(path)));
  }

  /** Reads the lease's nodes among `names`. If a hold has gone it gives nothing, since the listing may have missed a successor. */
  async #read(lock: string, names: string[], token: number): Promise<LeaseNode[] | undefined> {
    const holds = parseQueue(names).filter(({ until }) => until !== undefined);
    const stored = await Promise.all(holds.map(({ name }) => this.tree.get(`${lock}/${name}`)));
    if (stored.includes(undefined)) return undefined;
    return holds.flatMap((node, index) => {
      const [{ version }, data] = [stored[index]!.stat, parseData(stored[index]!.data)];
      return data.lease && data.fencingToken === token ? { path: `${lock}/${node.name}`, node, version, data } : [];
    });
  }
}
