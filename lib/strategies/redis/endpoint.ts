import type { Cluster, Redis, RedisOptions } from 'ioredis';
import { InvalidOptionsError } from '../../errors.js';
import { integer, invalid, text } from '../../option-checks.js';

const MAX_DB = 2 ** 31 - 1;

/** An ioredis client of version 5 or 6, whose types don't fit each other. It is only copied, never used or closed. */
export interface RedisClient {
  readonly options: object;
  duplicate(): unknown;
}

/** Where a server is: its `url`, a `client` to copy the settings of, or ioredis's own options. */
export interface RedisAddress extends Omit<RedisOptions, 'port' | 'db'> {
  url?: string | undefined;
  client?: RedisClient | undefined;
  port?: number | string | undefined;
  db?: number | string | undefined;
}

export const ADDRESS_OPTIONS = `url client host port path family db username password tls keyPrefix connectionName
  sentinels name role sentinelUsername sentinelPassword sentinelTLS enableTLSForSentinelMode natMap preferredSlaves
  updateSentinels failoverDetector sentinelCommandTimeout sentinelMaxConnections sentinelReconnectStrategy sentinelRetryStrategy
  Connector autoPipeliningIgnoredCommands autoResendUnfulfilledCommands autoResubscribe blockingTimeout blockingTimeoutGrace
  clientInfoTag commandTimeout connectTimeout disableClientInfo disconnectTimeout enableAutoPipelining enableOfflineQueue
  enableReadyCheck himportFieldsets keepAlive lazyConnect maintEndpointType maintNotifications maintRelaxedCommandTimeout
  maintRelaxedSocketTimeout maxLoadingRetryTime maxRetriesPerRequest monitor noDelay protocol readOnly reconnectOnError
  replyMapping retryStrategy scripts showFriendlyErrorStack socketTimeout stringNumbers`.split(/\s+/);

/** Gives a client that isn't ours to connect. Our connections are copies of it. */
export type Endpoint = () => Promise<Redis | Cluster>;

/** Checks an address at once. ioredis would dial localhost for whatever is missing. */
export function endpointOf(where: string, address: Record<string, unknown>): Endpoint {
  const { url, client, ...options } = address;
  if ('client' in address) {
    // A node-redis client has duplicate() too.
    if (typeof (client as Partial<Redis> | undefined)?.defineCommand !== 'function') {
      throw invalid(`client in ${where}`, client, 'an ioredis client');
    }
    const [other] = Object.keys(address).filter((name) => name !== 'client');
    if (other)
      throw new InvalidOptionsError(`${where} copies all settings from client, so it can't take ${other} too.`);
    return async () => client as Redis | Cluster;
  }

  if (!['url', 'host', 'port', 'path', 'sentinels'].some((name) => name in address)) {
    throw new InvalidOptionsError(`${where} needs an address: give it url, host, sentinels or client.`);
  }
  // ioredis would quietly follow one of the two, and other processes may be following the other.
  const [first, second] = ['url', 'sentinels', 'path', 'host' in address ? 'host' : 'port'].filter(
    (name) => name in address,
  );
  if (second) throw new InvalidOptionsError(`${where} takes one address, but has both ${first} and ${second}.`);
  if ('host' in options) options.host = hostOf(`host in ${where}`, options.host);
  if ('path' in options) options.path = text(`path in ${where}`, options.path);
  if (/:\/\//.test(`${options.path}`))
    throw invalid(`path in ${where}`, options.path, 'the path of a socket (a URL goes in url)');
  if ('port' in options) options.port = integer(`port in ${where}`, options.port, 1, 65_535);
  if (options.db !== undefined) options.db = integer(`db in ${where}`, options.db, 0, MAX_DB);
  if ('sentinels' in options) {
    options.sentinels = sentinelsOf(`sentinels in ${where}`, options.sentinels);
    options.name = text(`name (of the master) in ${where}`, options.name);
  }
  const href = 'url' in address ? urlOf(`url in ${where}`, url, options.db) : undefined;
  return async () => {
    const { Redis } = await loadDriver();
    const settings = { ...(options as RedisOptions), lazyConnect: true };
    return (href ? new Redis(href, settings as object) : new Redis(settings as object)) as Redis;
  };
}

/** The host appears in messages, so it must not be a URL with a password. */
function hostOf(name: string, value: unknown): string {
  const host = text(name, value);
  if (/[/@]|^[^:]*:\d*$/.test(host))
    throw invalid(name, host, 'a host name or IP address alone, with no scheme or port');
  return host;
}

function urlOf(name: string, value: unknown, db: unknown): string {
  const written = text(name, value);
  const url = URL.parse(written);
  // A raw / ? or # in a password ends the host early, which puts the rest of it, and the @, into another part.
  if (
    !url?.hostname ||
    !/^rediss?:$/.test(url.protocol) ||
    !/^\/?\d*$/.test(url.pathname) ||
    (url.search + url.hash).includes('@') ||
    !decodes(url.href)
  ) {
    throw new InvalidOptionsError(
      `${name} must look like redis://user:password@host:6379/0, or rediss://… for TLS, with any / ? # or % in the ` +
        'password percent-encoded. The value is not shown, as it may hold a password.',
    );
  }
  // ioredis reads a database that isn't a number as 0.
  const inUrl = url.pathname.slice(1) || url.searchParams.get('db');
  if (inUrl !== null && integer(`The database of ${name}`, inUrl, 0, MAX_DB) !== (db ?? Number(inUrl))) {
    throw new InvalidOptionsError(`${name} names the database ${inUrl}, but db is ${db}. Leave one of them out.`);
  }
  return url.href;
}

function decodes(href: string): boolean {
  try {
    decodeURIComponent(href);
    return true;
  } catch {
    return false;
  }
}

function sentinelsOf(name: string, value: unknown): object[] {
  if (!Array.isArray(value) || value.length === 0) throw invalid(name, value, 'a list of at least one { host, port }');
  return value.map((sentinel: { host?: unknown; port?: unknown } | undefined) => ({
    ...sentinel,
    host: hostOf(`host of ${name}`, sentinel?.host),
    port: sentinel && 'port' in sentinel ? integer(`port of ${name}`, sentinel.port, 1, 65_535) : 26_379,
  }));
}

function loadDriver(): Promise<{ Redis: typeof Redis }> {
  return import('ioredis').catch((cause: unknown) => {
    throw new InvalidOptionsError('The Redis strategies need the ioredis package: run "npm install ioredis".', {
      cause,
    });
  });
}
