import { isIP } from 'node:net';
import type { ConnectionOptions } from 'node:tls';
import type { Redis, RedisOptions } from 'ioredis';
import { ignore } from '../../../core/caught.js';
import { BAD_PASSWORD_FUNCTION, Failure } from './failures.js';

/**
 * These override the user's. By default ioredis queues and resends commands, so a request could land after its caller
 * has left. Here a client connects only once, and a command is written once or fails at once.
 */
const OVERRIDES = {
  enableOfflineQueue: false,
  autoResendUnfulfilledCommands: false,
  autoResubscribe: false,
  retryStrategy: null,
  sentinelRetryStrategy: null,
  reconnectOnError: null,
  // After a pause of ours, these fire before the answer is read.
  commandTimeout: undefined,
  socketTimeout: undefined,
  connectTimeout: 0,
  disconnectTimeout: 100,
  sentinelCommandTimeout: 1000,
  failoverDetector: true,
  role: 'master',
  lazyConnect: false,
  enableReadyCheck: false,
  // ioredis 5 calls a connection ready if it drops while one of these two is being sent.
  disableClientInfo: true,
  connectionName: undefined,
  // ioredis 6 would otherwise move to another server without telling us.
  maintNotifications: 'disabled',
  himportFieldsets: undefined,
  enableAutoPipelining: false,
  keyPrefix: '',
  stringNumbers: false,
  // Proxies know no HELLO, and under protocol 3 Kvrocks sends messages in a form that ioredis doesn't read.
  protocol: 2,
  replyMapping: 'legacy',
  readOnly: false,
  monitor: false,
};

/** The settings in which our next connection differs from `template`. `previous` is the client that it replaces. */
export function settingsFor(template: Redis, previous: Redis | undefined): object {
  const { sentinels } = template.options;
  const tls = template.options.tls as ConnectionOptions | undefined;
  const name = hostNameOf(template.options);
  return {
    ...OVERRIDES,
    // Node sends no server name by itself, and hosted servers that share an address need it.
    ...(tls && name && !tls.host && { tls: { servername: name, ...tls } }),
    // This also bounds each connection to a Sentinel, which we don't watch.
    ...(sentinels && { sentinels: sentinelsKnownTo(previous) ?? sentinels, connectTimeout: 3000 }),
  };
}

/** The commands whose arguments hold users' keys and results. */
const PRIVATE_COMMANDS = new Set(['eval', 'evalsha', 'scan']);

/** OpenTelemetry's wrapper of a method keeps the method that it has replaced. */
type SendCommand = Redis['sendCommand'] & { __original?: SendCommand };

/**
 * Keeps the commands of one of our own clients out of traces. It goes past OpenTelemetry's wrapper, which would record their
 * arguments, errors and replies. Other tracers, and ioredis's diagnostics channel, see a command without its arguments.
 */
export function hideFromTracing(client: Redis): void {
  let send: SendCommand = client.sendCommand;
  while (send.__original) send = send.__original;
  client.sendCommand = (command, stream) => {
    if (PRIVATE_COMMANDS.has(command.name)) {
      const bytes = command.toWritable(client.stream);
      command.toWritable = () => bytes;
      command.args = [];
    }
    return send.call(client, command, stream);
  };
}

/** A socket that is closed in a TLS handshake can report two errors. ioredis listens for one, so the other would end the process. */
export function ignoreErrorsAfterClose(client: Redis): Redis {
  const { disconnect } = client;
  client.disconnect = (reconnect) => {
    if (!client.stream?.listeners('error').includes(ignore)) client.stream?.on('error', ignore);
    disconnect.call(client, reconnect);
  };
  return client;
}

/** The name that must be looked up to reach the server, if there is one. */
export function hostNameOf({ sentinels, path, host }: RedisOptions): string | undefined {
  return sentinels || path || !host || isIP(host) ? undefined : host;
}

/** Whether the client is connected to this machine. */
export function isOnLoopback({ stream, options }: Redis): boolean {
  return !!options.path || /^(::1$|(::ffff:)?127\.)/.test(stream?.remoteAddress ?? '');
}

export function addressOf({ sentinels, name, path, host, port }: RedisOptions): string {
  if (!sentinels) return path ?? `${host}:${port}`;
  return `${sentinels.map((sentinel) => `${sentinel.host}:${sentinel.port}`).join(', ')} (Sentinels of ${name})`;
}

/** The password to log in with now. A user's client may have been given a new one, and ours may hold a function. */
export async function passwordOf(template: Redis): Promise<unknown> {
  const given: unknown = template.options.password;
  if (typeof given !== 'function') return given;
  let password: unknown;
  try {
    password = await given();
  } catch (error) {
    throw new Failure(
      `the password function failed: ${error instanceof Error ? error.message : 'it threw'}`,
      BAD_PASSWORD_FUNCTION,
    );
  }
  if (typeof password === 'string' && password !== '') return password;
  throw new Failure(
    `the password function gave ${password === '' ? 'an empty string' : `no string (${typeof password})`}`,
    BAD_PASSWORD_FUNCTION,
  );
}

/** A client learns of further Sentinels, which may outlive those it was given. ioredis has no public way to read them. */
function sentinelsKnownTo(client: Redis | undefined): object[] | undefined {
  const inside = client as { connector?: { sentinelIterator?: { sentinels?: object[] } } } | undefined;
  return inside?.connector?.sentinelIterator?.sentinels;
}
