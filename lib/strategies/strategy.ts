import type { BackendUnavailableError } from '../errors.js';

/** What a strategy may offer beyond exclusive locks. The rest is refused before the strategy sees it. */
export type Capability = 'shared' | 'limit' | 'holdAtLeast';

/** A way to reach a server. It holds no connection itself, so one value can serve several applications. */
export interface Strategy {
  /** For messages, such as `'redis'`. */
  readonly name: string;
  readonly offers: readonly Capability[];
  /** The longest `ttl` that it accepts, in milliseconds. */
  readonly maxTtl?: number;
  /**
   * Connects for one application. Once `context.signal` aborts, it closes what it opened and rejects with a
   * `BackendUnavailableError` that names the address and the last cause, and never a password.
   */
  connect(context: StrategyContext): Promise<Backend>;
}

/** What a strategy is told about the application that connects. */
export interface StrategyContext {
  /** Keeps applications on one server apart. Made of letters, digits and `_ . - :`. */
  readonly namespace: string | undefined;
  /** The application's default lease, in milliseconds. */
  readonly ttl: number;
  /** Aborts at `connectTimeout`. It means nothing once `connect` has settled. */
  readonly signal: AbortSignal;
  readonly logger: { log(message: string): void; warn(message: string): void };
}

/**
 * One application's connection to a server. It reconnects by itself. Its promises reject with
 * `BackendUnavailableError`, which leaves open whether the server applied the request.
 */
export interface Backend {
  /**
   * Asks for a lock, and keeps asking through outages until the ticket is answered or released. Requests made one after
   * another queue in that order. The observer may be called before this returns.
   */
  request(request: LockRequest, observer: TicketObserver): Ticket;
  inspect(key: string): Promise<LockState>;
  /** Resolves if the server could grant a lock right now: on `key`, where that makes a difference. */
  ping(key?: string): Promise<void>;
  /**
   * Replaces a worker slot's record in one atomic step. `change` gets the stored record and the server's clock (Unix
   * milliseconds), and returns the new record, or `undefined` to leave it. After a conflict `change` is called again;
   * its last call is the one that took effect. Records are opaque and never expire.
   */
  updateSlot(slot: number, change: (stored: string | undefined, now: number) => string | undefined): Promise<void>;
  /** Closes the connections that it opened and stops its timers, promptly even if the server hangs. Never rejects. */
  close(): Promise<void>;
}

/**
 * A request is granted when all those ahead of it, holders and waiters, allow it: an `exclusive` one when there are none,
 * a `shared` one when they are all shared, and a `limited` one when they are all limited and fewer than its `limit`.
 */
export interface LockRequest {
  /** Any text of 1 to 512 characters, lone surrogates included. */
  readonly key: string;
  readonly kind: 'exclusive' | 'shared' | 'limited';
  /** At least 2 for a `limited` request; otherwise 1. */
  readonly limit: number;
  /** The lease asked for, in milliseconds. */
  readonly ttl: number;
  /** Whether to wait in the queue, rather than try once. */
  readonly queue: boolean;
}

/** Hears what becomes of one ticket. Its methods never throw, and may call the ticket's. */
export interface TicketObserver {
  /**
   * The lock is granted, or renewed: nobody else can have it until `duration` ms after `since`, a reading of
   * `performance.now()` from before the server began that lease. The token grows with each grant of the key.
   */
  held(token: number, since: number, duration: number): void;
  /** Others are ahead. A queueing request now waits for its turn; for any other this is the last word. */
  busy(): void;
  /** The server no longer has this grant, or this place in the queue. The ticket is released next. */
  lost(): void;
  /** The server didn't answer a request or a renewal, or refused it. */
  failed(error: BackendUnavailableError): void;
}

/** One request for one key, from the queue to its release. */
export interface Ticket {
  /** Extends a granted lease, and answers with `held`, `lost` or `failed`. It never retakes a lock that has expired. */
  renew(): void;
  /**
   * Keeps a granted exclusive key taken for `ms` from now, through a release, a crash or `close()`. If the grant is gone,
   * it reports `lost` and resolves. Only called on a strategy that offers `holdAtLeast`.
   */
  keep(ms: number): Promise<void>;
  /**
   * Removes all that the request has or may yet get on the server, and wakes whoever is next. The observer hears nothing
   * more. After a rejection it is called again, until it resolves or the backend is closed.
   */
  release(): Promise<void>;
}

/** Who holds a key, and how many wait for it. */
export interface LockState {
  readonly holders: readonly LockHolder[];
  readonly waiting: number;
}

/** One holder of a key. A field is missing where it isn't known, as for another lock library's client. */
export interface LockHolder {
  readonly host?: string;
  readonly pid?: number;
  readonly since?: Date;
  readonly fencingToken?: number;
}
