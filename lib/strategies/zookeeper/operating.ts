import { inspect } from 'node:util';
import { NotRevokedError } from '../../core/errors.js';
import type { Finding, ListedLock, LockHolder, LockState, Operating } from '../../core/strategy.js';
import { inBatches, type StoredNode, type Tree } from './client/tree.js';
import type { Holds } from './holds.js';
import type { Home } from './home.js';
import { decode, describeRevoked, type LockNode, lockPathOf, type NodeData, parseData, parseQueue } from './names.js';
import { Discipline } from './queue/known-queue.js';

/** One place in a key's queue: a request's node, the holds that it made, or both. */
interface Place {
  /** The request's node or, if that is gone, the hold that lasts longest. */
  node: LockNode;
  readonly holds: LockNode[];
}

interface Holder extends Place {
  readonly stored: StoredNode;
  readonly data: NodeData;
  readonly token: number;
}

/** Reads who holds keys, and revokes them. */
export class ZooKeeperOperating implements Operating {
  constructor(
    private readonly tree: Tree,
    private readonly root: string,
    private readonly home: Home,
    private readonly holds: Holds,
    /** How many requests for a key wait in this process, with no node. */
    private readonly backlogOf: (key: string) => number,
    /** What start-up has warned about. */
    private readonly warnings: readonly Finding[],
  ) {}

  inspect(key: string): Promise<LockState> {
    return this.tree.upToDate(() => this.#stateOf(key));
  }

  /** ZooKeeper can neither page nor sort. So this counts the waiters of every key, and reads the holders of those it gives. */
  async list(prefix: string, limit: number): Promise<ListedLock[]> {
    const { tree, root } = this;
    const names = await tree.upToDate(() => tree.list(root || '/'));
    let keys = names.flatMap((name) => decode(name) ?? []).filter((key) => key.startsWith(prefix));
    if (keys.length > limit) {
      const counted = await inBatches(keys, async (key) => {
        const { granted, waiting } = placesOf(parseQueue(await tree.list(lockPathOf(root, key))));
        return granted.length > 0 ? [{ key, waiting: waiting + this.backlogOf(key) }] : [];
      });
      keys = counted
        .flat()
        .sort((a, b) => b.waiting - a.waiting)
        .map(({ key }) => key);
    }
    let found: ListedLock[] = [];
    // A key may be free by the time that it is read, and the next one then takes its place.
    while (keys.length > 0 && found.length < limit) {
      const next = keys.splice(0, limit - found.length);
      const locks = await inBatches(next, async (key) => ({ key, ...(await this.#stateOf(key)) }));
      found = found.concat(locks.filter(({ holders, waiting }) => holders.length + waiting > 0));
    }
    return found;
  }

  /**
   * Marks the holders' nodes, which they watch, and removes their holds. It never deletes a request's node: only its holder
   * does, once it has stopped, or the server, once the holder's session has ended.
   */
  async revoke(key: string, token: number | undefined): Promise<number[]> {
    const path = lockPathOf(this.root, key);
    const { holders } = await this.tree.upToDate(() => this.#read(path));
    const chosen = holders.filter((holder) => token === undefined || holder.token === token);
    const foreign = chosen.find(({ node, data }) => node.until === undefined && !data.revocable);
    if (foreign) throw notRevocable(key, foreign.data);
    const requests = chosen.filter(({ node }) => node.until === undefined);
    await inBatches(requests, ({ node, data }) => this.tree.set(`${path}/${node.name}`, describeRevoked(data)));
    const tokens = chosen.map((holder) => holder.token);
    await this.#removeHolds(path, new Set(tokens));
    return tokens;
  }

  async check(): Promise<Finding[]> {
    return [this.tree.session.judgeTimeout(), ...this.warnings];
  }

  /** A grant may become a lease, and an extension may replace a lease's node, after any read. So this reads until none is left. */
  async #removeHolds(path: string, tokens: ReadonlySet<number>): Promise<void> {
    for (;;) {
      const { holders } = await this.#read(path);
      const left = holders.filter(({ token }) => tokens.has(token)).flatMap(({ holds }) => holds);
      if (left.length === 0) return;
      await inBatches(left, ({ name }) => this.holds.remove(`${path}/${name}`));
    }
  }

  async #stateOf(key: string): Promise<LockState> {
    const { holders, waiting } = await this.#read(lockPathOf(this.root, key));
    return { holders: holders.map(describe), waiting: waiting + this.backlogOf(key) };
  }

  /** Reads who holds the lock at `path`, and how many wait on the server. */
  async #read(path: string): Promise<{ holders: Holder[]; waiting: number }> {
    const nodes = parseQueue(await this.tree.list(path));
    const now = nodes.some(({ until }) => until !== undefined) ? await this.home.now() : 0;
    const { granted, waiting } = placesOf(nodes.filter(({ until }) => (until ?? Infinity) > now));
    const read = await inBatches(granted, ({ node }) => this.tree.get(`${path}/${node.name}`));
    // If a node has left since the listing, its hold or its lease's next node may have taken over.
    if (granted.some(({ holds }, index) => !read[index] && holds.length > 0)) return this.#read(path);
    const holders = read.flatMap((stored, index) => {
      if (!stored) return [];
      const data = parseData(stored.data);
      return { ...granted[index]!, stored, data, token: data.fencingToken ?? stored.stat.czxid };
    });
    return { holders, waiting };
  }
}

/** A request and its holds have one sequence number, and count once. */
function placesOf(nodes: readonly LockNode[]): { granted: Place[]; waiting: number } {
  const places = new Map<number, Place>();
  for (const node of nodes) {
    const place = places.get(node.sequence) ?? { node, holds: [] };
    places.set(node.sequence, place);
    if (node.until === undefined) place.node = node;
    else place.holds.push(node);
  }
  const discipline = new Discipline<Place>();
  const granted = [...places.values()].filter((place) => {
    const allowed = discipline.blockersOf(place.node).length === 0;
    discipline.pass(place);
    return allowed;
  });
  return { granted, waiting: places.size - granted.length };
}

/** A holder's `since` is when it joined the queue, since a grant writes nothing. */
function describe({ node, stored, data, token }: Holder): LockHolder {
  const grant = { since: new Date(stored.stat.ctime), fencingToken: token };
  if (node.until !== undefined)
    return { ...grant, kind: data.lease ? 'lease' : 'holdAtLeast', expiresAt: new Date(node.until) };
  const { host, pid } = data;
  return { ...grant, kind: node.kind, ...(host !== undefined && { host }), ...(pid !== undefined && { pid }) };
}

function notRevocable(key: string, { host, pid }: NodeData): NotRevokedError {
  const who = `${pid === undefined ? 'that process' : `process ${pid}`}${host === undefined ? '' : ` on ${inspect(host)}`}`;
  return new NotRevokedError(
    `The lock ${inspect(key)} was not revoked. Its holder runs another library, such as Curator, which can't be told to let ` +
      `go, and ZooKeeper can't refuse the renewals of one lock. Deleting its node could give two holders. Stop ${who}: ` +
      'the key passes on when its session ends.',
  );
}
