import type { LockHolder, LockState } from '../strategy.js';
import { Discipline } from './known-queue.js';
import { type LockNode, parseOwner, parseQueue } from './names.js';
import type { Tree } from './tree.js';

/** Reads who holds the lock at `path`. A holder's `since` is when it joined the queue, since a grant writes nothing. */
export async function inspectLock(tree: Tree, path: string): Promise<LockState> {
  const nodes = parseQueue(await tree.list(path));
  const now = nodes.some(({ until }) => until !== undefined) ? await tree.now() : 0;
  const places = nodes
    .filter(({ until }) => (until ?? Infinity) > now)
    // A holder and its holds have one sequence number, and count once.
    .filter((node, index, all) => node.sequence !== all[index - 1]?.sequence);

  const discipline = new Discipline<{ node: LockNode }>();
  const granted = places.filter((node) => {
    const allowed = discipline.blockersOf(node).length === 0;
    discipline.pass({ node });
    return allowed;
  });
  const holders = await Promise.all(
    granted.map(async ({ name }): Promise<LockHolder> => {
      const node = await tree.get(`${path}/${name}`);
      // One that has left since the listing stays unknown.
      return node ? { since: new Date(node.stat.ctime), fencingToken: node.stat.czxid, ...parseOwner(node.data) } : {};
    }),
  );
  return { holders, waiting: places.length - granted.length };
}
