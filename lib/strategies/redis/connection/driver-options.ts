import { InvalidOptionsError } from '../../../core/errors.js';
import { flag, integer, invalid, text } from '../../../core/option-checks.js';
import { isBlank, readTlsOptions } from '../../shared/address.js';

const MAX_INTEGER = 2 ** 31 - 1;
const TLS_PROFILES = ['RedisCloudFixed', 'RedisCloudFlexible'];

type Reader = (name: string, value: unknown) => unknown;

/** The options of ioredis that have a bearing on our connections, each with how it is read. */
const READERS: Record<string, Reader> = {
  host: hostOf,
  port: portOf,
  path: pathOf,
  sentinels: sentinelsOf,
  family: familyOf,
  db: databaseOf,
  username: wordOf,
  password: (name, value) => (typeof value === 'function' ? value : wordOf(name, value)),
  tls: tlsOf,
  keyPrefix: wordOf,
  connectionName: wordOf,
  keepAlive: keepAliveOf,
  noDelay: flag,
  name: (name, value) => wordOf(name, value).trim(),
  sentinelUsername: wordOf,
  sentinelPassword: wordOf,
  sentinelTLS: tlsOf,
  enableTLSForSentinelMode: flag,
  updateSentinels: flag,
  sentinelMaxConnections: (name, value) => integer(name, value, 0, MAX_INTEGER),
  sentinelReconnectStrategy: (name, value) => ofType(name, value, ['function']),
  natMap: (name, value) => ofType(name, value, ['object', 'function']),
  Connector: (name, value) => ofType(name, value, ['function']),
};

/** Accepted, so that one configuration can serve ioredis and us. Our connections set these for themselves. */
const IGNORED =
  `role preferredSlaves failoverDetector sentinelCommandTimeout sentinelRetryStrategy autoPipeliningIgnoredCommands
  autoResendUnfulfilledCommands autoResubscribe blockingTimeout blockingTimeoutGrace clientInfoTag commandQueue commandTimeout
  connectTimeout disableClientInfo disconnectTimeout enableAutoPipelining enableOfflineQueue enableReadyCheck himportFieldsets
  lazyConnect maintEndpointType maintNotifications maintRelaxedCommandTimeout maintRelaxedSocketTimeout maxLoadingRetryTime
  maxRetriesPerRequest monitor offlineQueue protocol readOnly reconnectOnError replyMapping retryStrategy scripts
  showFriendlyErrorStack socketTimeout stringNumbers`.split(/\s+/);

/** For these a missing value is an error, since ioredis would dial localhost:6379 instead. */
const WHEREABOUTS = ['host', 'port', 'path', 'sentinels'];

export const DRIVER_OPTIONS = [...Object.keys(READERS), ...IGNORED];

/** Turns options as a configuration file or the environment gives them into what ioredis takes. Blank ones are left out. */
export function driverOptionsOf(where: string, given: Record<string, unknown>): Record<string, unknown> {
  const isSet = (name: string): boolean => (WHEREABOUTS.includes(name) ? name in given : !isBlank(given[name]));
  return Object.fromEntries(
    Object.entries(READERS).flatMap(([name, read]) =>
      isSet(name) ? [[name, read(`${name} in ${where}`, given[name])]] : [],
    ),
  );
}

export function databaseOf(name: string, value: unknown): number {
  return integer(name, value, 0, MAX_INTEGER);
}

/** The host appears in messages, so it must not be a URL with a password. */
function hostOf(name: string, value: unknown): string {
  const host = text(name, value);
  if (/[/@]|^[^:]*:\d*$|\]:/.test(host))
    throw invalid(name, host, 'a host name or IP address alone, with no scheme or port');
  return host.replace(/^\[(.*)\]$/, '$1');
}

function portOf(name: string, value: unknown): number {
  return integer(name, value, 1, 65_535);
}

function pathOf(name: string, value: unknown): string {
  const path = text(name, value);
  if (path.includes('://')) throw invalid(name, path, 'the path of a socket (a URL goes in url)');
  return path;
}

/** Each is a `{ host, port }` or `host:port`, and the list may be one string with commas. */
function sentinelsOf(name: string, value: unknown): object[] {
  const list: unknown = typeof value === 'string' ? value.split(',').filter((each) => each.trim()) : value;
  if (!Array.isArray(list) || list.length === 0) throw invalid(name, value, 'a list of at least one { host, port }');
  return list.map((each: string | { host?: unknown; port?: unknown } | undefined) => {
    const sentinel =
      typeof each === 'string'
        ? (/^(?<host>[^:]*|\s*\[.*\]):(?<port>[\d\s]+)$/.exec(each)?.groups ?? { host: each })
        : each;
    return {
      ...sentinel,
      host: hostOf(`host of ${name}`, sentinel?.host),
      port: sentinel && 'port' in sentinel ? portOf(`port of ${name}`, sentinel.port) : 26_379,
    };
  });
}

function familyOf(name: string, value: unknown): number {
  const [, digit] = /^\s*(?:ipv)?([046])\s*$/i.exec(String(value)) ?? [];
  if (!digit) throw invalid(name, value, '4 or 6, or 0 for either');
  return Number(digit);
}

/** Only a number turns ioredis's keep-alive on, and only `null` keeps its default from being filled in. */
function keepAliveOf(name: string, value: unknown): number | null | undefined {
  if (/^\s*(true|false)\s*$/i.test(String(value))) return flag(name, value) ? undefined : null;
  return integer(name, value, 0, MAX_INTEGER);
}

/** YAML reads a password of digits as a number. Spaces may be part of it. */
function wordOf(name: string, value: unknown): string {
  if (typeof value === 'string' || Number.isSafeInteger(value) || Buffer.isBuffer(value)) return `${value}`;
  throw new InvalidOptionsError(`${name} must be a string. In a configuration file, put it in quotes.`);
}

function tlsOf(name: string, value: unknown): object | false {
  if (TLS_PROFILES.includes(value as string)) return { profile: value };
  if (typeof value !== 'object') {
    if (!/^\s*(true|false|1|0)\s*$/i.test(String(value)))
      throw new InvalidOptionsError(`${name} must be true, false, or an object of TLS options such as { ca }.`);
    return /true|1/i.test(String(value)) && {};
  }
  return readTlsOptions(name, value!);
}

function ofType(name: string, value: unknown, types: string[]): unknown {
  if (types.includes(typeof value)) return value;
  throw invalid(name, value, types.map((type) => (type === 'object' ? 'an object' : `a ${type}`)).join(' or '));
}
