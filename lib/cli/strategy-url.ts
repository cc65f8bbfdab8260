import { DistributedError, InvalidOptionsError } from '../core/errors.js';
import type { Strategy } from '../core/strategy.js';

/** `URL` can't read a list of servers. */
const ZOOKEEPER_URL = /^zookeeper:\/\/(?:(?<username>[^:@/]*):(?<password>[^@]*)@)?(?<connect>[^@?#]+)$/i;

/** What a command asks of a server that it reaches by URL. */
export interface Use {
  /** Without it, a URL of the wrong database is an error, and doesn't get a set of empty tables. */
  readonly migrate?: boolean;
  /** Whether work depends on its lock. The other commands also reach a Redis that evicts, which `check` reports. */
  readonly holdsLock?: boolean;
}

/** The strategy that a URL stands for. Its remedies may name options, so its errors add where those can be set. */
export async function strategyAt(url: string, { migrate = false, holdsLock = false }: Use): Promise<Strategy> {
  const strategy = await load(url, migrate, !holdsLock);
  const tables = "Check the database's name too. Of the commands, only run and check create or upgrade tables. ";
  const advice = `${strategy.name === 'postgres' && !migrate ? tables : ''}To set an option, use --config.`;
  return {
    ...strategy,
    connect: (context) =>
      strategy.connect(context).catch((error: unknown) => {
        // A message with no full stop ends in a statement to copy, which nothing may follow.
        if (error instanceof DistributedError && error.message.endsWith('.')) error.message += ` ${advice}`;
        throw error;
      }),
  };
}

/** Only the strategy that is asked for is loaded, since the app has only that one's driver. */
async function load(url: string, migrate: boolean, allowEviction: boolean): Promise<Strategy> {
  switch (/^(\w+):\/\//.exec(url)?.[1]!.toLowerCase()) {
    case 'redis':
    case 'rediss':
    case 'valkey':
    case 'valkeys':
      return (await import('../redis.js')).redis({ url, allowEviction });
    case 'postgres':
    case 'postgresql':
      return (await import('../postgres.js')).postgres({ url, migrate });
    case 'zookeeper':
      return (await import('../zookeeper.js')).zookeeper(zookeeperOptions(url));
    default:
      throw new InvalidOptionsError(
        'The URL must begin with redis://, rediss://, valkey://, valkeys://, postgres:// or zookeeper://.',
      );
  }
}

function zookeeperOptions(url: string): { connect: string; auth?: { username: string; password: string } } {
  const { connect, username, password } = ZOOKEEPER_URL.exec(url)?.groups ?? {};
  const malformed = new InvalidOptionsError(
    'The URL must look like zookeeper://user:password@zk1:2181,zk2:2181/chroot, with any @ or % in the password percent-encoded.',
  );
  if (connect === undefined) throw malformed;
  if (username === undefined) return { connect };
  try {
    return { connect, auth: { username: decodeURIComponent(username), password: decodeURIComponent(password!) } };
  } catch {
    throw malformed;
  }
}
