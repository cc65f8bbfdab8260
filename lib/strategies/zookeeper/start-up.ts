import { posix } from 'node:path';
import type { Finding } from '../../core/strategy.js';
import { findingsOf } from '../shared/findings.js';
import { untilReady } from '../shared/start-up.js';
import { readAcls } from './client/read-acls.js';
import type { Tree } from './client/tree.js';
import type { Home } from './home.js';

/** Start-up tries this often to read the ACLs before it goes on without them. */
const ACL_ATTEMPTS = 3;

/** Waits for a connection, creates the nodes that the first lock needs, and resolves to what it has to warn about. */
export function startUp(tree: Tree, root: string, home: Home, signal: AbortSignal): Promise<Finding[]> {
  const { session } = tree;
  const silence = (): { message: string } => session.unavailable();
  let aclFailures = 0;
  let refused = false;
  return untilReady(signal, {
    async attempt() {
      if (!session.connection) await session.ping();
      const warnings = await inheritAcls(tree, [root, home.path], signal).then(
        () => [],
        (error: Error) => (++aclFailures < ACL_ATTEMPTS ? Promise.reject(error) : [unreadAcl(root, error)]),
      );
      try {
        // The server accepts any digest login, so a wrong password shows only when a node is read.
        if (!(await tree.get(root))) await tree.ensure(root);
        return [...warnings, ...(await home.settle())];
      } catch (error) {
        refused = !session.outage;
        throw error;
      }
    },
    diagnose: (error) => (refused ? { message: (error as Error).message, final: true } : silence()),
    silence,
    // An attempt sends nothing while the session is reconnecting, and the session has its own pauses.
    longestPause: 50,
  });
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
