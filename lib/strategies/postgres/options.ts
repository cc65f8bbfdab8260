import type { ConnectionOptions } from 'node:tls';
import { InvalidOptionsError } from '../../core/errors.js';
import { flag, integer, invalid, oneOf, optionsOf, text, type Duration } from '../../core/option-checks.js';
import { graceOf } from '../../core/server/recovery.js';
import { readTlsOptions } from '../shared/address.js';
import { PostgresUrl, type Endpoint, type Password } from './url.js';

/** The options of `postgres()`: an address, as a `url` or as `pg`'s connection options, and four of its own. */
export interface PostgresOptions {
  /** Such as `'postgres://user:password@host:5432/database'`. `undefined` is refused. */
  url?: string | undefined;
  /** The schema that has the tables and functions. `'nestjs_distributed'` by default. */
  schema?: string | undefined;
  /** Whether to create or upgrade the schema at start-up. True by default. */
  migrate?: boolean | string | undefined;
  /** A direct URL of the same database, where `url` is a pooler's. It carries wake-ups, and all else while the pool is full. */
  listen?: string | undefined;
  /** How long nothing is granted after a failover, so that holders can put their locks back. `'5s'` by default, and 0 for none. */
  grace?: Duration | undefined;

  /** `pg`'s name for `url`. */
  connectionString?: string | undefined;
  /** A host name, an IP address, or the folder of a Unix socket. */
  host?: string | undefined;
  /** 5432 by default. */
  port?: number | string | undefined;
  /** The user's name by default. */
  database?: string | undefined;
  /** The role to log in as. */
  user?: string | undefined;
  /** A function is called for each new connection, which suits a password that expires. */
  password?: Password | undefined;
  /** `true`, `'no-verify'`, or Node's TLS options, such as `{ ca }`. */
  ssl?: boolean | string | ConnectionOptions | undefined;
  /** `'direct'` begins with TLS at once, which PostgreSQL allows from version 17. */
  sslnegotiation?: string | undefined;
  /** Whether to tie the login to the server's certificate, where the server offers that. */
  enableChannelBinding?: boolean | string | undefined;
  /** What `pg_stat_activity` shows. `'nestjs-distributed'` by default. */
  application_name?: string | undefined;
  /** Server settings for the session, such as `'-c role=locks'`. */
  options?: string | undefined;
  /** Makes the socket, as a cloud provider's connector does. */
  stream?: (() => unknown) | undefined;
}

/** The options, checked and with their defaults. */
export interface Settings {
  readonly commands: Endpoint;
  /** From `listen`. */
  readonly direct: Endpoint | undefined;
  readonly schema: string;
  /** The URL has Prisma's `?schema=`, and the options name no schema, so only a namespace can keep two apps apart. */
  readonly needsNamespace: boolean;
  readonly migrate: boolean;
  /** In milliseconds. */
  readonly grace: number;
}

const READERS: Record<string, (name: string, value: unknown) => unknown> = {
  host: readHost,
  port: (name, value) => integer(name, value, 1, 65_535),
  database: text,
  user: text,
  ssl: readSsl,
  sslnegotiation: (name, value) => oneOf(name, value, ['postgres', 'direct']),
  enableChannelBinding: flag,
  application_name: text,
  options: text,
  stream(name, value) {
    if (typeof value !== 'function') throw invalid(name, value, 'a function that makes a socket');
    return value;
  },
};

/** An app's pool has these, so its options can be passed as they are. The strategy has its own connections and time limits. */
const IGNORED = `max min maxUses maxLifetimeSeconds idleTimeoutMillis allowExitOnIdle connectionTimeoutMillis keepAlive
  keepAliveInitialDelayMillis statement_timeout query_timeout lock_timeout idle_in_transaction_session_timeout types
  client_encoding fallback_application_name`.split(/\s+/);

const OWN = ['url', 'schema', 'migrate', 'listen', 'grace', 'connectionString', 'password'];

export function readOptions(options: unknown): Settings {
  const given = optionsOf('postgres()', options, [...OWN, ...Object.keys(READERS), ...IGNORED]);
  const config: Record<string, unknown> = {};
  for (const [name, read] of Object.entries(READERS))
    if (given[name] !== undefined) config[name] = read(`${name} in postgres()`, given[name]);
  const password = readPassword(given.password);

  const addresses = ['url', 'connectionString', 'host', 'stream'].filter((name) => name in given);
  const address = addresses.find((name) => given[name] !== undefined) ?? addresses[0];
  // pg would dial localhost, where each instance would have locks of its own.
  if (!address) throw new InvalidOptionsError('postgres() needs an address: give it url or host.');
  if (given[address] === undefined) text(`${address} in postgres()`, undefined);
  const url = address === 'host' || address === 'stream' ? undefined : new PostgresUrl(address, given[address]);
  const conflict = url?.conflictWith({ ...given, ...config, password });
  // pg would quietly let the URL win.
  if (conflict)
    throw new InvalidOptionsError(
      `postgres() has both ${address} and ${conflict}, and they disagree. Leave one of them out.`,
    );

  return {
    commands: url?.endpoint(config, password) ?? { config, password },
    direct: given.listen === undefined ? undefined : new PostgresUrl('listen', given.listen).endpoint(config, password),
    schema: readSchema('schema in postgres()', given.schema),
    needsNamespace: given.schema === undefined && url?.namesSchema === true,
    migrate: flag('migrate in postgres()', given.migrate ?? true),
    grace: graceOf('postgres()', given.grace).ms,
  };
}

/** Gives a name that is safe between double quotes, single quotes and dollar quotes. */
export function readSchema(name: string, value: unknown = 'nestjs_distributed'): string {
  const schema = text(name, value);
  if (!/^(?!pg_)[\w-]{1,63}$/.test(schema))
    throw invalid(name, value, "up to 63 letters, digits, _ and -, and not begin with 'pg_'");
  return schema;
}

/** The host appears in messages, so it must not be a URL with a password. */
function readHost(name: string, value: unknown): string {
  const host = text(name, value);
  if (!host.startsWith('/') && /[/@,]|^[^:]*:\d*$/.test(host))
    throw invalid(name, host, 'one host name, IP address or socket folder, with no scheme or port');
  return host;
}

function readSsl(name: string, value: unknown): unknown {
  if (typeof value === 'boolean') return value;
  if (typeof value === 'object' && value !== null) return readTlsOptions(name, value);
  const word = oneOf(name, value, ['true', 'false', 'no-verify']);
  return word === 'no-verify' ? word : word === 'true';
}

function readPassword(value: unknown): Password | undefined {
  if (value === undefined || value === null || value === '') return undefined;
  if (typeof value === 'string' || typeof value === 'function') return value as Password;
  throw new InvalidOptionsError(
    `password in postgres() must be a string or a function, but has the type ${typeof value}. In YAML, put it in quotes.`,
  );
}
