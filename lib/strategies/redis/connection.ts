import type { Redis, RedisOptions } from 'ioredis';
import { BackendUnavailableError } from '../../errors.js';

/** How long a server may stay silent before its connection is given up for a new one. */
const SILENCE = 3000;

/** A delay that grows to half a second, with jitter so that a fleet doesn't return all at once. */
export const reconnectDelay = (attempt: number): number => Math.min(attempt * 50, 400) + Math.random() * 100;

/**
 * These override the user's. By default ioredis queues and resends commands, so a request could land after its caller
 * has left. Here a command is written once or fails at once, and the caller decides what to repeat.
 */
const SAFE_OPTIONS = {
  enableOfflineQueue: false,
  autoResendUnfulfilledCommands: false,
  autoResubscribe: false,
  maxRetriesPerRequest: 0,
  commandTimeout: undefined,
  socketTimeout: SILENCE,
  connectTimeout: SILENCE,
  disconnectTimeout: 100,
  retryStrategy: reconnectDelay,
  reconnectOnError: null,
  sentinelRetryStrategy: reconnectDelay,
  sentinelCommandTimeout: 1000,
  failoverDetector: true,
  role: 'master',
  lazyConnect: false,
  enableReadyCheck: false,
  // ioredis 5 calls a connection ready, and never replaces it, if it drops while one of these two is being sent.
  disableClientInfo: true,
  connectionName: undefined,
  // ioredis 6 would otherwise move to another server without telling us.
  maintNotifications: 'disabled',
  enableAutoPipelining: false,
  keyPrefix: '',
  stringNumbers: false,
  replyMapping: 'legacy',
  readOnly: false,
  monitor: false,
};

/** One connection of our own to the server of `template`. It reconnects until it is closed. */
export class Connection {
  readonly client: Redis;
  /** Whether it is logged in, on the right database, and prepared. */
  up = false;
  /** Why it is down, once that is known. It is kept until the connection is up again. */
  problem: BackendUnavailableError | undefined;
  #closed = false;
  /** Whether the present socket has had an error. Those after the first are only its consequences. */
  #broken = false;
  #revival: NodeJS.Timeout | undefined;

  constructor(template: Redis, prepare: (client: Redis) => Promise<unknown>, onChange: () => void) {
    const client = (this.client = template.duplicate(SAFE_OPTIONS as object));
    const { connectionName } = template.options;
    const setUp = (up: boolean): void => {
      if (this.up === up || this.#closed) return;
      this.up = up;
      if (up) this.problem = undefined;
      onChange();
    };
    client.on('error', (error) => this.#blame(error));
    client.on('close', () => {
      // ioredis 5 leaves this timer running, to end the next connection or keep the process alive.
      const timers = client as unknown as { socketTimeoutTimer: NodeJS.Timeout | undefined };
      clearTimeout(timers.socketTimeoutTimer);
      timers.socketTimeoutTimer = undefined;
      this.#broken = false;
      setUp(false);
    });
    // ioredis 5 gives up for good if a failover is announced while it is asking the Sentinels.
    client.on('end', () => {
      if (!this.#closed) this.#revival = setTimeout(() => client.connect().catch(ignore), reconnectDelay(1));
    });
    client.on('ready', async () => {
      try {
        if (connectionName) client.client('SETNAME', connectionName).catch(ignore);
        // If ioredis fails to select the database it carries on in database 0, where our locks would exclude nobody.
        if (client.options.db) await client.select(client.options.db);
        await prepare(client);
        // ioredis 5 sends commands behind a failed login, which a server answers as its default user.
        setUp(client.status === 'ready' && client.stream.writable);
      } catch (error) {
        this.reconnect(error);
      }
    });
  }

  /** The error for a request that `cause` has failed. ioredis's own errors carry command arguments, passwords among them. */
  unavailable(cause?: unknown): BackendUnavailableError {
    return unavailable(addressOf(this.client.options), cause);
  }

  /** Replaces the connection, unless that is under way. */
  reconnect(cause?: unknown): void {
    if (this.#closed || this.client.status !== 'ready') return;
    this.#blame(cause);
    this.client.disconnect(true);
  }

  close(): void {
    this.#closed = true;
    this.up = false;
    clearTimeout(this.#revival);
    this.client.disconnect();
  }

  #blame(cause: unknown): void {
    if (!this.#broken) this.problem = this.unavailable(cause);
    this.#broken = this.client.status === 'connect' || this.client.status === 'ready';
  }
}

export function unavailable(address: string, cause: unknown): BackendUnavailableError {
  const { message, code, name } = (cause ?? {}) as Partial<NodeJS.ErrnoException>;
  const reason = name === 'MaxRetriesPerRequestError' ? 'the connection was lost' : message || code || 'no answer';
  // A server that doesn't know a login command repeats its arguments.
  return new BackendUnavailableError(
    `Redis at ${address} is unavailable: ${reason.replace(/, with args beginning.*|\.$/s, '')}.`,
  );
}

function addressOf({ sentinels, name, path, host, port }: RedisOptions): string {
  if (!sentinels) return path ?? `${host}:${port}`;
  return `${sentinels.map((sentinel) => `${sentinel.host}:${sentinel.port}`).join(', ')} (Sentinels of ${name})`;
}

export function ignore(): void {}
