import type { Cluster, Redis, RedisOptions } from 'ioredis';
import { InvalidOptionsError } from '../../../core/errors.js';
import { invalid, text } from '../../../core/option-checks.js';
import { urlText } from '../../shared/address.js';
import { databaseOf, DRIVER_OPTIONS, driverOptionsOf } from './driver-options.js';

/** An ioredis client of version 5 or 6, whose types don't fit each other. It is only copied, never used or closed. */
export interface RedisClient {
  readonly options: object;
  duplicate(): unknown;
}

type FromText = 'port' | 'db' | 'family' | 'keepAlive' | 'noDelay' | 'sentinels' | 'enableTLSForSentinelMode';
type OptionsFromText = { [Name in FromText]?: RedisOptions[Name] | string | undefined };

/** Where a server is: its `url`, a `client` to copy the settings of, or ioredis's own options. */
export interface RedisAddress extends Omit<RedisOptions, FromText | 'tls' | 'password'>, OptionsFromText {
  /** `redis://` or `valkey://`, or with TLS `rediss://` or `valkeys://`. */
  url?: string | undefined;
  /** An ioredis `Redis` or `Cluster` whose settings are copied, and whose password is followed. It is never used or closed. */
  client?: RedisClient | undefined;
  /** `true` turns TLS on with Node's defaults. */
  tls?: RedisOptions['tls'] | boolean | string | undefined;
  /** For a password that expires, a function. It is called before each new connection. */
  password?: string | (() => string | Promise<string>) | undefined;
}

export const ADDRESS_OPTIONS = ['url', 'client', ...DRIVER_OPTIONS];

/** Gives a client that isn't ours to connect. Our connections are copies of it. */
export type Endpoint = () => Promise<Redis | Cluster>;

/** Checks an address at once. ioredis would dial localhost for whatever is missing. */
export function endpointOf(where: string, given: Record<string, unknown>): Endpoint {
  const address = withoutUnsetAlternatives(given);
  if ('client' in address) return clientOf(where, address);
  // ioredis would quietly follow one of two, and other processes may be following the other.
  const [first, second] = ['url', 'sentinels', 'path', 'host' in address ? 'host' : 'port'].filter(
    (name) => name in address,
  );
  if (!first) throw new InvalidOptionsError(`${where} needs an address: give it url, host, sentinels or client.`);
  if (second) throw new InvalidOptionsError(`${where} takes one address, but has both ${first} and ${second}.`);
  let options = driverOptionsOf(where, address);
  if (first === 'url') options = withUrl(`url in ${where}`, address.url, options);
  if (first === 'sentinels') checkSentinelOptions(where, options);
  return async () => new (await loadDriver())({ ...options, lazyConnect: true } as object) as Redis;
}

/** A configuration may offer several addresses, of which the environment sets one. */
function withoutUnsetAlternatives(address: Record<string, unknown>): Record<string, unknown> {
  const isUnset = (name: string): boolean => {
    const value = address[name] ?? '';
    return typeof value === 'string' ? value.trim() === '' : Number.isNaN(value);
  };
  const chosen = ['client', 'url', 'sentinels', 'path', 'host'].filter((name) => !isUnset(name));
  // With none set, the one that is reported is the first.
  if (chosen.length === 0) return 'url' in address && 'host' in address ? { url: address.url } : address;
  const alternatives = ['client', 'url', 'sentinels', 'path', 'host', ...(chosen.includes('host') ? [] : ['port'])];
  const isLeftOut = (name: string): boolean => alternatives.includes(name) && isUnset(name);
  return Object.fromEntries(Object.entries(address).filter(([name]) => !isLeftOut(name)));
}

function clientOf(where: string, { client, ...others }: Record<string, unknown>): Endpoint {
  // A node-redis client has duplicate() too.
  if (typeof (client as Partial<Redis> | undefined)?.defineCommand !== 'function') {
    throw invalid(`client in ${where}`, client, 'an ioredis client');
  }
  const [other] = Object.keys(others);
  if (other) throw new InvalidOptionsError(`${where} copies all settings from client, so it can't take ${other} too.`);
  return async () => client as Redis | Cluster;
}

function checkSentinelOptions(where: string, { name, tls, enableTLSForSentinelMode }: Record<string, unknown>): void {
  text(`name (of the master) in ${where}`, name);
  if (tls && enableTLSForSentinelMode === undefined) {
    throw new InvalidOptionsError(
      `${where} has tls and sentinels, but ioredis would then use plain text. Add enableTLSForSentinelMode: true.`,
    );
  }
}

/** As in ioredis, what the URL says goes before the other options. */
function withUrl(name: string, value: unknown, options: Record<string, unknown>): Record<string, unknown> {
  const url = urlOf(name, value);
  const { hostname, port, username, password, pathname, protocol, searchParams } = url;
  const db = pathname.slice(1) || searchParams.get('db');
  if (db !== null && databaseOf(`The database of ${name}`, db) !== (options.db ?? Number(db))) {
    throw new InvalidOptionsError(`${name} names the database ${db}, but db is ${options.db}. Leave one of them out.`);
  }
  const parts = {
    host: hostname,
    port,
    db,
    username: decodeURIComponent(username),
    password: decodeURIComponent(password),
  };
  const inUrl = driverOptionsOf(name, {
    ...Object.fromEntries(searchParams),
    ...Object.fromEntries(Object.entries(parts).filter(([, part]) => part)),
  });
  if (inUrl.password && typeof options.password === 'function') {
    throw new InvalidOptionsError(`${name} has a password, but password is a function. Take it out of the URL.`);
  }
  const switches = [/^(rediss|valkeys):$/.test(protocol) ? {} : undefined, inUrl.tls, options.tls];
  const tls = switches.findLast(Boolean);
  if (tls && switches.includes(false)) {
    throw new InvalidOptionsError(
      `${name} and tls disagree on whether to use TLS. Leave tls out, and write rediss:// for TLS or redis:// for plain text.`,
    );
  }
  return { ...options, ...inUrl, tls };
}

function urlOf(name: string, value: unknown): URL {
  const url = URL.parse(urlText(name, value));
  // A raw / ? or # in a password ends the host early, which puts the rest of it, and the @, into another part.
  if (
    !url?.hostname ||
    !/^(redis|valkey)s?:$/.test(url.protocol) ||
    !/^\/?\d*$/.test(url.pathname) ||
    (url.search + url.hash).includes('@') ||
    !decodes(url.href)
  ) {
    throw new InvalidOptionsError(
      `${name} must look like redis://user:password@host:6379/0, or rediss://… for TLS, with any / ? # or % in the ` +
        'password percent-encoded. The value is not shown, as it may hold a password.',
    );
  }
  return url;
}

function decodes(href: string): boolean {
  try {
    decodeURIComponent(href);
    return true;
  } catch {
    return false;
  }
}

async function loadDriver(): Promise<typeof Redis> {
  const driver: { Redis?: typeof Redis; default: unknown } = await import('ioredis').catch((cause: unknown) => {
    throw new InvalidOptionsError('The Redis strategies need the ioredis package: run "npm install ioredis".', {
      cause,
    });
  });
  // A bundler may give a CommonJS module nothing but a default export.
  return driver.Redis ?? (driver.default as typeof Redis);
}
