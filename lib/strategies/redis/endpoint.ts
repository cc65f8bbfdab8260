import type { Cluster, Redis, RedisOptions } from 'ioredis';
import { InvalidOptionsError } from '../../errors.js';
import { integer, invalid, text } from '../../option-checks.js';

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
    if (typeof (client as RedisClient | undefined)?.duplicate !== 'function') {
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
  for (const name of ['host', 'path']) if (name in options) options[name] = text(`${name} in ${where}`, options[name]);
  if ('port' in options) options.port = integer(`port in ${where}`, options.port, 1, 65_535);
  if (options.db !== undefined) options.db = integer(`db in ${where}`, options.db, 0, 2 ** 31 - 1);
  if ('sentinels' in options) {
    options.sentinels = sentinelsOf(`sentinels in ${where}`, options.sentinels);
    options.name = text(`name (of the master) in ${where}`, options.name);
  }
  const href = 'url' in address ? urlOf(`url in ${where}`, url) : undefined;
  return async () => {
    const { Redis } = await loadDriver();
    const settings = { ...(options as RedisOptions), lazyConnect: true };
    return (href ? new Redis(href, settings as object) : new Redis(settings as object)) as Redis;
  };
}

function urlOf(name: string, value: unknown): string {
  const written = text(name, value);
  const url = URL.parse(written);
  // A raw / ? or # in a password ends the host early, which puts the rest of it, and the @, into another part.
  if (
    !url?.hostname ||
    !/^rediss?:$/.test(url.protocol) ||
    !/^\/?\d*$/.test(url.pathname) ||
    (url.search + url.hash).includes('@') ||
    /%(?![\da-f]{2})/i.test(url.href)
  ) {
    throw new InvalidOptionsError(
      `${name} must look like redis://user:password@host:6379/0, or rediss://… for TLS, with any / ? # or % in the ` +
        'password percent-encoded. The value is not shown, as it may hold a password.',
    );
  }
  return url.href;
}

function sentinelsOf(name: string, value: unknown): object[] {
  if (!Array.isArray(value) || value.length === 0) throw invalid(name, value, 'a list of at least one { host, port }');
  return value.map((sentinel: { host?: unknown; port?: unknown } | undefined) => ({
    ...sentinel,
    host: text(`host of ${name}`, sentinel?.host),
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
