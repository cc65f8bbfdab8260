import type { Stat } from './connection.js';
import type { LockNode } from './names.js';

const RECENT_KEYS = 1000;

/**
 * Saves a lock that nobody else wants from reading its token, which the driver's create doesn't return. A listing gives
 * the path's `pzxid`, the last change to its children. That is our node's `czxid` if no child came or went after it.
 */
export class LoneNodes {
  /** By path: the last of our nodes that a listing showed alone, and which incarnation of the path it was in. */
  readonly #last = new Map<string, { incarnation: number; sequence: number }>();

  /** The `czxid` of our node, the only child in a listing that gave `stat`, if it follows from that. */
  tokenOf(path: string, { sequence }: LockNode, stat: Stat): number | undefined {
    const last = this.#last.get(path);
    if (!last && this.#last.size >= RECENT_KEYS) this.#last.clear();
    this.#last.set(path, { incarnation: stat.czxid, sequence });
    const earlierOnesWereOurs = last?.incarnation === stat.czxid && last.sequence === sequence - 1;
    // `cversion` counts creates and deletes.
    const noLaterOnes = stat.cversion === 2 * sequence + 1;
    return earlierOnesWereOurs && noLaterOnes ? stat.pzxid : undefined;
  }
}
