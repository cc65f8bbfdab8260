import { now } from '../../shared/real-time.js';
import { type Connection, CONTAINER, NO_NODE, NODE_EXISTS, OK } from '../client/connection.js';
import type { Stat } from '../client/driver.js';
import type { Tree } from '../client/tree.js';
import { OUR_PATH } from '../names.js';

/** After so many of our requests in a row with none of another's between them, we expect the next to be alone too. */
const UNDISTURBED = 8;
const MAX_IDLE_PATHS = 1000;
const MAX_IDLE_TIME = 3000;

/** Removes a lock's path if it is empty and this package made it. One that an administrator made is left, with its ACL. */
export async function removeIfUnused(tree: Tree, path: string): Promise<void> {
  const lock = await tree.get(path);
  if (lock?.data === OUR_PATH && lock.stat.numChildren === 0) tree.session.connection?.delete(path);
}

/** The node under which one key has its queue, and what one session knows about it. */
export class LockPath {
  /** Whether the path has to be created before the next node. */
  mayBeMissing = true;
  /** The server's code, if it refused the last create. That matters only if the path isn't there. */
  refusal: number | undefined;
  idleSince = 0;
  /** Whether our last create made it. */
  #made = false;
  /** How the path stands, or is expected to, just before our next node is created. */
  #before: Pick<Stat, 'czxid' | 'cversion'> | undefined;
  #undisturbed = 0;

  constructor(
    readonly path: string,
    private readonly tree: Tree,
  ) {}

  /** Whether nodes have to wait for the answer to `create`. Anyone may delete the children of a path that is still open. */
  get restricted(): boolean {
    return this.tree.access.aclFor(this.path) !== undefined;
  }

  /** Creates the path. It calls `reply` only after it has sent the request that restricts the path, if one is needed. */
  create(connection: Connection, reply: (parentMissing: boolean) => void): void {
    const { path, tree } = this;
    const inherits = tree.access.inheritedBy(path) !== undefined;
    let parentMissing = false;
    tree.creating(path);
    connection.create(path, OUR_PATH, CONTAINER, (code) => {
      this.#made = code === OK;
      parentMissing = code === NO_NODE;
      this.refusal = code === OK || code === NODE_EXISTS || parentMissing ? undefined : code;
      tree.created(path, this.#made);
      if (!inherits) reply(parentMissing);
    });
    if (!inherits) return;
    connection.get(path, false, (code, stat, data) => {
      // Its maker has yet to restrict it, or died before it could.
      if (code === OK && !this.#made && stat.aversion === 0 && data?.toString() === OUR_PATH) tree.created(path, true);
      reply(parentMissing);
    });
  }

  /** Call just before the create of a node whose token `tokenFrom` is to give. */
  readBefore(connection: Connection): void {
    if (this.#undisturbed >= UNDISTURBED) return;
    connection.stat(this.path, (code, stat) => {
      this.#undisturbed = code === OK && this.#changesUpTo(stat) === 0 ? this.#undisturbed + 1 : 0;
      this.#before = code === OK ? stat : undefined;
    });
  }

  /**
   * The `czxid` of our new node, which the driver's create doesn't return, from a listing that shows the node alone. The path's
   * `pzxid` is the last change to its children. That is our create if there has been no other change since just before it.
   */
  tokenFrom(stat: Stat): number | undefined {
    const onlyChange = stat.cversion === 1 || this.#changesUpTo(stat) === 1;
    if (!onlyChange) this.#undisturbed = 0;
    // This session deletes the node before it creates the next.
    this.#before = { czxid: stat.czxid, cversion: stat.cversion + 1 };
    return onlyChange ? stat.pzxid : undefined;
  }

  /** The server refuses this if the path is in use. What a disconnect leaves undone, the server does in its own time. */
  remove(): void {
    const { connection } = this.tree.session;
    if (this.#made) connection?.delete(this.path);
    else if (connection) removeIfUnused(this.tree, this.path).catch(() => {});
  }

  /** `cversion` counts creates and deletes, and starts again with each incarnation of the path. */
  #changesUpTo({ czxid, cversion }: Stat): number | undefined {
    return this.#before?.czxid === czxid ? cversion - this.#before.cversion : undefined;
  }
}

/**
 * The paths of the keys that a session used last, which are left in place in case they are used again. Older ones are removed,
 * since the server by itself removes no more than 10,000 a minute.
 */
export class IdlePaths {
  /** The oldest comes first. */
  readonly #paths = new Map<string, LockPath>();

  constructor(private readonly tree: Tree) {}

  take(path: string): LockPath {
    const idle = this.#paths.get(path);
    this.#paths.delete(path);
    return idle ?? new LockPath(path, this.tree);
  }

  add(lockPath: LockPath): void {
    lockPath.idleSince = now();
    this.#paths.set(lockPath.path, lockPath);
    if (this.#paths.size > MAX_IDLE_PATHS) this.removeOld();
  }

  removeOld(): void {
    if (!this.tree.session.connection && this.#paths.size <= MAX_IDLE_PATHS) return;
    const old = now() - MAX_IDLE_TIME;
    for (const lockPath of this.#paths.values()) {
      if (this.#paths.size <= MAX_IDLE_PATHS && lockPath.idleSince > old) return;
      this.#paths.delete(lockPath.path);
      lockPath.remove();
    }
  }
}
