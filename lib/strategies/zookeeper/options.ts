import { InvalidOptionsError } from '../../core/errors.js';
import { type Duration, duration, invalid, optionsOf, text } from '../../core/option-checks.js';
import { isPath } from './names.js';

/** The options of `zookeeper()`. */
export interface ZooKeeperOptions {
  /** The servers, and a chroot if you use one: `'zk1:2181,zk2:2181,zk3:2181/shop'`, or a list of them. `undefined` is refused. */
  connect: string | readonly string[] | undefined;
  /** How long the locks of a dead process stay taken, within the server's limits. Defaults to the module's `lock.ttl`. */
  sessionTimeout?: Duration;
  /** The path under which each key has its queue. Defaults to `/locks`, or `/<namespace>/locks`. */
  root?: string;
  /** Logs in with the digest scheme, and restricts the nodes that it creates to this user. */
  auth?: { username: string | undefined; password: string | undefined };
  /** The pause after every server has been tried. It doubles from `minDelay` (50 ms) to `maxDelay` (1 s), with jitter. */
  retry?: { minDelay?: Duration; maxDelay?: Duration };
}

export interface Address {
  readonly host: string;
  readonly port: number;
}

/** The options, checked and with their defaults. */
export interface Settings {
  /** For messages. */
  readonly connect: string;
  readonly servers: readonly Address[];
  /** This and `root` have no trailing slash, so the top of the tree is the empty string. */
  readonly chroot: string;
  readonly root: string | undefined;
  readonly sessionTimeout: number | undefined;
  /** `username:password`. */
  readonly credentials: string | undefined;
  readonly minDelay: number;
  readonly maxDelay: number;
}

const SERVER = /^(?:\[(?<ipv6>[\da-f:.]+)\]|(?<name>[\w.-]+))(?::(?<port>\d+))?$/i;

export function readOptions(options: unknown): Settings {
  const known = ['connect', 'sessionTimeout', 'root', 'auth', 'retry'] as const;
  const given = optionsOf('zookeeper()', options, known);
  const [{ connect }, { sessionTimeout, root, auth, retry = {} }] = [given, filledIn(given)];
  return {
    ...readConnect(text('zookeeper.connect', Array.isArray(connect) ? connect.join() : connect)),
    ...readRetry(retry),
    root: root === undefined ? undefined : readPath('zookeeper.root', text('zookeeper.root', root)),
    sessionTimeout:
      sessionTimeout === undefined ? undefined : duration('zookeeper.sessionTimeout', sessionTimeout, 500),
    credentials: auth === undefined ? undefined : readAuth(auth),
  };
}

/** Leaves out the options that a configuration file or an environment variable has left blank. */
function filledIn<T extends object>(options: T): Partial<T> {
  const blank = (value: unknown): boolean => value === null || (typeof value === 'string' && value.trim() === '');
  return Object.fromEntries(Object.entries(options).filter(([, value]) => !blank(value))) as Partial<T>;
}

function readConnect(connect: string): Pick<Settings, 'connect' | 'servers' | 'chroot'> {
  const slash = connect.includes('/') ? connect.indexOf('/') : connect.length;
  const servers = connect
    .slice(0, slash)
    .split(',')
    .map((server) => {
      const { ipv6, name, port = '2181' } = SERVER.exec(server.trim())?.groups ?? {};
      const host = ipv6 ?? name;
      if (host && Number(port) >= 1 && Number(port) <= 65_535) return { host, port: Number(port) };
      const expected = "servers with no scheme or user, and maybe a chroot, such as 'zk1:2181,zk2:2181/shop'";
      throw invalid('zookeeper.connect', connect, expected);
    });
  return { connect, servers, chroot: readPath('The chroot in zookeeper.connect', connect.slice(slash)) };
}

function readPath(name: string, written: string): string {
  const path = written.replace(/\/$/, '');
  if (!isPath(path)) throw invalid(name, written, "a ZooKeeper path such as '/shop/locks'");
  return path;
}

function readAuth(auth: unknown): string {
  // The messages here show no value: any of them may be the password.
  if (typeof auth !== 'object') throw new InvalidOptionsError('zookeeper.auth must be { username, password }.');
  const { username, password } = optionsOf('zookeeper.auth', auth, ['username', 'password']);
  if (typeof username !== 'string' || !/^[^:]+$/.test(username.trim())) {
    throw new InvalidOptionsError("zookeeper.auth.username must be a string that isn't empty and has no colon.");
  }
  if (typeof password === 'number') {
    throw new InvalidOptionsError('zookeeper.auth.password is a number, which may have lost digits. Put it in quotes.');
  }
  if (typeof password !== 'string' || password === '') {
    throw new InvalidOptionsError(
      "zookeeper.auth.password must be a string that isn't empty. Is its environment variable set?",
    );
  }
  return `${username.trim()}:${password}`;
}

function readRetry(retry: unknown): Pick<Settings, 'minDelay' | 'maxDelay'> {
  const { minDelay: min, maxDelay: max } = filledIn(optionsOf('zookeeper.retry', retry, ['minDelay', 'maxDelay']));
  const ceiling = max === undefined ? undefined : duration('zookeeper.retry.maxDelay', max, 10);
  const minDelay = duration('zookeeper.retry.minDelay', min ?? Math.min(50, ceiling ?? 50), 10);
  const maxDelay = ceiling ?? Math.max(1000, minDelay);
  if (maxDelay < minDelay) throw invalid('zookeeper.retry.maxDelay', max, `at least minDelay (${minDelay} ms)`);
  return { minDelay, maxDelay };
}
