import { posix } from 'node:path';
import { BackendUnavailableError } from '../../core/errors.js';
import type { Finding } from '../../core/strategy.js';
import { findingsOf } from '../shared/findings.js';
import { untilReady } from '../shared/start-up.js';
import { NO_NODE } from './client/connection.js';
import type { Stat } from './client/driver.js';
import { readAcls } from './client/read-acls.js';
import type { Tree } from './client/tree.js';
import type { Paths } from './names.js';

/** Start-up tries this often to read the ACLs before it goes on without them. */
const ACL_ATTEMPTS = 3;

interface Started {
  /** The path of the home that this application uses. */
  readonly home: string;
  readonly warnings: Finding[];
}

/** Waits for a connection, and creates the nodes that the first lock needs. */
export function startUp(tree: Tree, paths: Paths, signal: AbortSignal): Promise<Started> {
  const root = paths.root || '/';
  const { session } = tree;
  const silence = (): { message: string } => session.unavailable();
  let aclFailures = 0;
  return untilReady(signal, {
    async attempt() {
      if (!session.connection) await session.ping();
      const unread = await inheritAcls(tree, [root, paths.home], signal).then(
        () => [],
        (error: Error) => (++aclFailures < ACL_ATTEMPTS ? Promise.reject(error) : [unreadAcl(root, error)]),
      );
      // The server accepts any digest login, so a wrong password shows only when a node is read.
      if (!(await tree.get(root))) await tree.ensure(root);
      const { home, warnings } = await chooseHome(tree, paths);
      return { home, warnings: [...unread, ...warnings] };
    },
    diagnose(error) {
      const refused = error instanceof BackendUnavailableError && !session.outage;
      return refused ? { message: error.message, final: true } : silence();
    },
    silence,
    // An attempt sends nothing while the session is reconnecting, and the session has its own pauses.
    longestPause: 50,
  });
}

/** Chooses the fallback if this client may not create the usual home, or if an earlier client has chosen it. */
async function chooseHome(tree: Tree, { home: usual, fallbackHome: fallback }: Paths): Promise<Started> {
  const { session } = tree;
  const exists = async (path: string): Promise<boolean> =>
    (await session.call<[Stat]>((to, reply) => to.stat(path, reply)))[0] !== NO_NODE;
  const creates = (path: string): Promise<boolean> =>
    tree.ensure(path).then(
      () => true,
      (error: unknown) => (error === session.outage ? Promise.reject(error) : false),
    );

  const [moved, usualExists] = await Promise.all([exists(fallback), exists(usual)]);
  if (moved && !usualExists) return { home: fallback, warnings: [] };
  if (!moved && (usualExists || (await creates(usual)) || !(await creates(fallback))))
    return { home: usual, warnings: [] };
  const message =
    `Worker ids are kept in ${fallback}, since ${usual} could not be created. Ids are unique only among ` +
    'instances that have the same root.';
  const remedy = 'To share them more widely, use a chroot in connect instead of root.';
  return { home: fallback, warnings: [findingsOf('worker slots')('warning', message, remedy)] };
}

const unreadAcl = (root: string, { message }: Error): Finding =>
  findingsOf('access')(
    'warning',
    `Could not read the ACL of ${root}, so new nodes won't inherit it: ${message}.`,
    "Reading it takes a second connection for a moment: check the server's maxClientCnxns.",
  );

/** Each subtree follows the ACL of its top node or, if that is missing, of its nearest ancestor. */
async function inheritAcls({ session, access }: Tree, subtrees: string[], signal: AbortSignal): Promise<void> {
  const { connection, context } = session;
  if (!connection) throw new Error('the connection was lost');
  const paths = [...new Set(subtrees.flatMap(upFrom))];
  const acls = await readAcls(connection.address, context.settings.credentials, paths, signal);
  for (const lineage of subtrees.map(upFrom)) {
    const found = lineage.map((path) => acls[paths.indexOf(path)]!);
    const nearest = found.findIndex((acl) => acl.length > 0);
    if (nearest >= 0) access.inherit(lineage[Math.max(0, nearest - 1)]!, found[nearest]!);
  }
}

function upFrom(path: string): string[] {
  return path === '/' ? [path] : [path, ...upFrom(posix.dirname(path))];
}
