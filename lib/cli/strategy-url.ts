import { DistributedError, InvalidOptionsError } from '../core/errors.js';
import type { Strategy } from '../core/strategy.js';

/** `URL` can't read a list of servers. */
const ZOOKEEPER_URL = /^zookeeper:\/\/(?:(?<username>[^:@/]*):(?<password>[^@]*)@)?(?<connect>[^@?#]+)$/i;

/** The strategy that a URL stands for. Its remedies may name options, so its errors add where those can be set. */
export async function strategyAt(url: string, migrate: boolean): Promise<Strategy> {
  const strategy = await load(url, migrate);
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
async function load(url: string, migrate: boolean): Promise<Strategy> {
  switch (/^(\w+):\/\//.exec(url)?.[1]!.toLowerCase()) {
    case 'redis':
    case 'rediss':
      return (await import('../redis.js')).redis({ url });
    case 'valkey':
    case 'valkeys':
      return (await import('../redis.js')).redis({ url: url.replace(/^valkey/i, 'redis') });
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
