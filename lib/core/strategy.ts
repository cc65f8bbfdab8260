import type { BackendUnavailableError } from './errors.js';

/** What a strategy may offer beyond exclusive locks. The rest is refused before the strategy sees it. */
export type Capability = 'shared' | 'limit' | 'holdAtLeast' | 'once' | 'lease' | 'list' | 'revoke' | 'ticks' | 'turns';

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
  /** The application's default `ttl`, in milliseconds. */
  readonly ttl: number;
  /** How far ahead the application reserves time for ids on this strategy, in milliseconds. Missing if it doesn't. */
  readonly idLease?: number;
  /** For a strategy whose server has lost its data: has the application's worker slot and jobs' records written again. Never rejects. */
  restoreRecords?(): Promise<void>;
  /** Aborts at `connectTimeout`. It means nothing once `connect` has settled. */
  readonly signal: AbortSignal;
  /** Its methods never throw. */
  readonly logger: { log(message: string): void; warn(message: string): void };
}

/**
 * One application's connection to a server. It reconnects by itself. Its promises reject with
 * `BackendUnavailableError`, which leaves open whether the server applied the request. An optional group is needed only
 * by a strategy that offers the capability named in its comment.
 */
export interface Backend {
  /**
   * How many requests it is given before it has answered them. The rest wait in the process, so that a renewal is never far
   * back in the server's input. Releases and holders' requests each have the same limit, counted apart. No limit by default.
   */
  readonly maxUnanswered?: number;
  /** Whether its waiters poll for now, because no wake-up arrives. The health check tells. */
  readonly polling?: boolean;
  /**
   * Asks for a lock, and keeps asking through outages until the ticket is answered or released. Requests made one after
   * another queue in that order. The observer may be called before this returns.
   */
  request(request: LockRequest, observer: TicketObserver): Ticket;
  inspect(key: string): Promise<LockState>;
  /** Resolves if the server could grant a lock right now: on `key`, where that makes a difference. */
  ping(key?: string): Promise<void>;
  /** Replaces a worker slot's record in one atomic step. Records are opaque and never expire. Slot -1 holds the list of id layouts. */
  updateSlot(slot: number, change: RecordChange): Promise<void>;
  /** For `'once'`. */
  readonly results?: Results;
  /** For `'lease'`. */
  readonly leases?: Leases;
  /** For `'ticks'`. */
  readonly ticks?: TickRecords;
  /** For `'turns'`. */
  readonly turns?: Turns;
  /** For `'list'` and `'revoke'`. */
  readonly operating?: Operating;
  /** Closes the connections that it opened and stops its timers, promptly even if the server hangs. Never rejects. */
  close(): Promise<void>;
}

/**
 * Gets a stored record and the server's clock (Unix milliseconds), and returns the new record, or `undefined` to leave it.
 * After a conflict it is called again. Its last call is the one that took effect.
 */
export type RecordChange = (stored: string | undefined, now: number) => string | undefined;

/** The results of `once`, as opaque text. A key's result and its lock are stored apart. Each method is one round trip. */
export interface Results {
  /**
   * Tries once for an exclusive lock, as `Backend.request` does, unless the key has a result. It then takes nothing, and calls
   * `found` as its last word. A result is found even while the key is taken. Both happen in one atomic step.
   */
  request(request: LockRequest, observer: TicketObserver & { found(result: string): void }): Ticket;
  /** The key's result, for an exclusive holder that came by `Backend.request`. An earlier `forget` no longer affects it. */
  read(holder: Ticket): Promise<string | undefined>;
  /**
   * Stores the result for `ms`, in one step with the check that this exclusive grant still stands. With `release`, that step
   * also hands the key on, so the ticket's own `release` has nothing left to send. `'lost'` and `'forgotten'` store nothing.
   * Safe to repeat: no two grants store the same text, so a step that finds its own text there answers `'stored'`.
   */
  store(holder: Ticket, result: string, ms: number, release: boolean): Promise<'stored' | 'forgotten' | 'lost'>;
  /** Removes the result, and tells whether there was one. If the key has an exclusive holder, its `store` is `'forgotten'`. */
  forget(key: string): Promise<boolean>;
  /** When the key's result ends, by the server's clock, if it has one. */
  expiry(key: string): Promise<Date | undefined>;
}

/** Exclusive locks that belong to no process. A `secret` here is 64 hex digits, and is never shown. */
export interface Leases {
  /**
   * Turns this exclusive grant into a lease with the same token, which ends `ms` from now whatever the ttl. It resolves to
   * false if the grant is gone. Safe to repeat. Later renewals and the release that follows leave the lease alone.
   */
  make(holder: Ticket, secret: string, ms: number): Promise<boolean>;
  /**
   * Has the lease end `ms` from now, or at once for 0, and wakes waiters in time. It resolves to false, and changes nothing,
   * unless the key has a running lease with that token and that secret. A lease that was stored with no secret needs none.
   */
  change(key: string, token: number, secret: string | undefined, ms: number): Promise<boolean>;
}

/** One small record for each scheduled job, by its key. Records are opaque and never expire. */
export interface TickRecords {
  /** Replaces a record in one atomic step. */
  update(key: string, change: RecordChange): Promise<void>;
  list(): Promise<Map<string, string>>;
}

/** Lets several calls of one process use one exclusive grant, one after another. */
export interface Turns {
  /**
   * Sets `count` tokens aside for this grant, and resolves to the first. They follow each other, are above the grant's own, and
   * below that of every later grant of the key. `revoke` takes any of them for the grant's own, and `inspect` marks the holder
   * as a `turn`. It resolves to `undefined` if the grant is gone.
   */
  reserve(holder: Ticket, count: number): Promise<number | undefined>;
}

/** What an operator asks of a server. */
export interface Operating {
  /** Of the keys that are held or waited for, and begin with the plain text `prefix`, the `limit` with the most waiters. */
  list(prefix: string, limit: number): Promise<ListedLock[]>;
  /**
   * Tells the holders of `key`, or the one with `token`, that they have lost it, and refuses their renewals. Each keeps the
   * key until its release or its expiry; one that is only kept taken is freed at once. It resolves to their tokens, which
   * `inspect` shows until they have let go. If it can't be done it rejects with `NotRevokedError`.
   */
  revoke(key: string, token: number | undefined): Promise<number[]>;
  /** Judges the server's settings. It includes all that the strategy would log a warning about. */
  check(): Promise<Finding[]>;
}

/** One line of the command's `check`. */
export interface Finding {
  readonly check: string;
  /**
   * With a `problem`, calls fail or two can hold a key while the server runs normally. A `warning` costs speed, or matters
   * once the server crashes. `unknown` is for a server that won't say.
   */
  readonly status: 'ok' | 'warning' | 'problem' | 'unknown';
  readonly message: string;
  readonly remedy?: string;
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
  /** How long the grant stands without a renewal, in milliseconds. */
  readonly ttl: number;
  /** Whether to wait in the queue, rather than try once. */
  readonly queue: boolean;
}

/** Hears what becomes of one ticket. Its methods never throw, and may call the ticket's. */
export interface TicketObserver {
  /**
   * The lock is granted, or renewed: nobody else can have it until `ttl` ms after `since`, a reading of
   * `performance.now()` from before the server began to count. The token grows with each grant of the key.
   */
  held(token: number, since: number, ttl: number): void;
  /** Others are ahead. A queueing request now waits for its turn; for any other this is the last word. */
  busy(): void;
  /** The server no longer has this grant, or this place in the queue, or it was revoked. The ticket is released next. */
  lost(reason?: 'revoked'): void;
  /**
   * The server didn't answer a request or a renewal, or refused it. A call that tries once ends here, so a disconnect that is
   * mended at the first attempt is not reported. `since` is the `performance.now()` at which the server went out of reach.
   */
  failed(error: BackendUnavailableError, since?: number): void;
  /**
   * The server has lost its data, and grants nothing for up to `ms` more. The strategy asks again by itself, also for a request
   * that tries once, and calls this again if it takes longer.
   */
  recovering?(ms: number): void;
  /** Whether the grant is still in use, and its holder believes in it at this moment. Only then may it be put back on a server. */
  holds?(): boolean;
  /** A limit that the error names has been reached, so the call ends at once, whatever its `wait`. The ticket is released next. */
  refused?(error: BackendUnavailableError): void;
}

/** One request for one key, from the queue to its release. */
export interface Ticket {
  /** Extends a grant, and answers with `held`, `lost` or `failed`. It never retakes a lock that has expired. */
  renew(): void;
  /**
   * Keeps a granted exclusive key taken for `ms` from now, through a release, a crash or `close()`. If the grant is gone,
   * it reports `lost` and resolves. Only called on a strategy that offers `holdAtLeast`.
   */
  keep(ms: number): Promise<void>;
  /**
   * Removes all that the request has or may yet get on the server, and wakes whoever is next. The observer hears nothing
   * more. After a rejection it is called again, until it resolves or the backend is closed. It may resolve to `'gone'` if
   * the grant had vanished or was somebody else's, and neither a lost reply nor a grace that is still running explains that.
   */
  release(): Promise<'gone' | void>;
}

/** Who holds a key, and how many wait for it. */
export interface LockState {
  readonly holders: readonly LockHolder[];
  readonly waiting: number;
}

/** A key that is held or waited for. */
export interface ListedLock extends LockState {
  readonly key: string;
}

/** One holder of a key. A field is missing where it isn't known, as for another lock library's client. */
export interface LockHolder {
  /** With `'holdAtLeast'` and `'lease'` the key is only kept taken: no process holds it, so there is no host or pid. */
  readonly kind?: LockRequest['kind'] | 'holdAtLeast' | 'lease';
  /** When it ends unless it is renewed, by the server's clock. */
  readonly expiresAt?: Date;
  readonly host?: string;
  readonly pid?: number;
  readonly since?: Date;
  readonly fencingToken?: number;
  /** Its process uses `callsPerTurn`. Its running call may have a later token, and calls that wait in there are not counted. */
  readonly turn?: true;
}
