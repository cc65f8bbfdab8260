import { now } from '../../shared/real-time.js';
import { type Connection, NO_NODE, NOWHERE } from './connection.js';

const LONGEST_BEAT = 250;

/**
 * How long a session is known to live. Times are readings of the monotonic clock.
 *
 * A write that is answered shows that a quorum still knew the session, which a read does not. On a single server the
 * write has also restarted the session's timeout. In an ensemble it may not have: only the leader expires sessions, and a
 * follower tells it of its clients' requests separately, every half tick, which is at most a quarter of the timeout.
 * Writes and those reports share one ordered link, so a write vouches for the requests answered that long before it.
 * With a heartbeat at least every twelfth of the timeout, one of those is at most a third old, which leaves two thirds.
 */
export class Lifetime {
  /** The session lives for `duration` from here. */
  since: number;
  readonly duration: number;
  /** The time between heartbeats. */
  readonly beat: number;
  readonly #relay: number;
  readonly #lag: number;
  /** When the last request that the leader is known to have counted was sent. */
  #counted: number;
  readonly #heartbeats: { sent: number; answered: number }[] = [];

  /** One for each connection. `dialled` is from before its handshake, which the leader itself counts. */
  constructor(timeout: number, standalone: boolean, dialled: number) {
    this.#relay = timeout / 4;
    this.#lag = standalone ? 0 : Math.ceil(timeout / 3);
    this.beat = Math.min(timeout / 12, LONGEST_BEAT);
    this.duration = timeout - this.#lag;
    this.since = this.#counted = dialled;
  }

  heartbeatAnswered(sent: number, answered: number): void {
    // Dropping an old heartbeat can only make `since` earlier, which is safe.
    if (this.#heartbeats.push({ sent, answered }) > (2 * this.duration) / this.beat) this.#heartbeats.shift();
  }

  writeAnswered(sent: number): void {
    while (this.#heartbeats[0] && this.#heartbeats[0].answered + this.#relay <= sent) {
      this.#counted = this.#heartbeats.shift()!.sent;
    }
    this.since = this.#lag === 0 ? sent : Math.min(sent, this.#counted + this.#lag);
  }
}

/** A holder, which needs to know that its session lives. */
export interface Renewable {
  /** The last `since` that it was told. */
  readonly since: number;
  renewed(since: number, duration: number): void;
}

/** Proves that a session lives. One write serves all its holders. */
export class Renewals {
  #current: { connection: Connection; lifetime: Lifetime } | undefined;
  #proving = false;
  readonly #due = new Set<Renewable>();

  connected(connection: Connection, lifetime: Lifetime): void {
    this.#current = { connection, lifetime };
    this.#proving = false;
    this.prove();
  }

  /** Notes that a write which was sent at that time has succeeded. */
  wrote(sent: number): void {
    this.#current?.lifetime.writeAnswered(sent);
  }

  /** Tells the holder of a later lifetime than it knows, as soon as there is one. */
  renew(holder: Renewable): void {
    const lifetime = this.#current?.connection.open ? this.#current.lifetime : undefined;
    if (lifetime && lifetime.since > holder.since && now() - lifetime.since < lifetime.duration / 6) {
      this.#due.delete(holder);
      holder.renewed(lifetime.since, lifetime.duration);
    } else {
      this.#due.add(holder);
      this.prove();
    }
  }

  cancel(holder: Renewable): void {
    this.#due.delete(holder);
  }

  prove(): void {
    if (!this.#current || this.#proving || this.#due.size === 0) return;
    const { connection, lifetime } = this.#current;
    this.#proving = true;
    const sent = now();
    connection.delete(NOWHERE, (code) => {
      if (code === NO_NODE) lifetime.writeAnswered(sent);
      const served = [...this.#due].filter((holder) => lifetime.since > holder.since);
      this.#proving = false;
      // A holder for whom this proved nothing new gets another proof with the next heartbeat.
      for (const holder of served) if (this.#due.delete(holder)) holder.renewed(lifetime.since, lifetime.duration);
    });
  }
}
