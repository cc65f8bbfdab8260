import type { Channel } from 'node:diagnostics_channel';
import type { BackendUnavailableError } from '../errors.js';
import type { Line, Place } from '../line.js';
import type { LockRequest, Ticket, TicketObserver } from '../strategies/strategy.js';
import type { Alarm } from './alarms.js';
import { detached } from './call-chain.js';
import { quote } from './keys.js';
import { channels, type LockEvent } from './lock.events.js';
import type { Server } from './server.js';

/** How long a caller waits for its release to be confirmed. After that the release goes on in the background. */
const RELEASE_PATIENCE = 1000;

/** Covers a server clock that runs up to 2% fast, and a timer that fires a little late. */
const margin = (lease: number): number => lease * 0.02 + 50;

/** Hears about a claim until its handler begins. */
export interface ClaimListener {
  /** The claim was granted, renewed or lost. */
  changed(): void;
  busy(): void;
  failed(error: BackendUnavailableError): void;
}

/** Knows which claims still have business with a server. */
export type ClaimRegistry = Pick<Line<Claim>, 'join' | 'leave'>;

/**
 * The life of one lock on one key, with its watchdog:
 *
 *     waiting ──> held ──> released
 *        └──────────┴────> lost
 *
 * It is held only until a local deadline, which lies before the server's and moves only with a confirmed renewal.
 * `lost` and `released` are final: whoever queues again does so with a new claim.
 */
export class Claim implements TicketObserver, Alarm {
  dueAt = 0;
  slot = -1;
  state: 'waiting' | 'held' | 'lost' | 'released' = 'waiting';
  token = 0;
  /** Why it was lost, as a sentence. */
  loss: string | undefined;
  /** Called on a loss. Only locks whose `signal` was read are here. */
  watchers: Set<() => void> | undefined;

  readonly #ticket: Ticket;
  #listener: ClaimListener | undefined;
  #place: Place<Claim> | undefined;
  #lease = 0;
  #leaseEnd = -Infinity;
  #holdEnd = Infinity;
  #waited = 0;
  #begunAt = 0;
  #inHandler = false;
  #releases = 0;
  #released: (() => void) | undefined;

  constructor(
    readonly server: Server,
    readonly request: LockRequest,
    listener: ClaimListener,
    private readonly registry: ClaimRegistry,
  ) {
    this.#listener = listener;
    this.#ticket = server.backend.request(request, this);
    this.#place = registry.join(this);
    // A strategy may answer before `request` returns, when there is no ticket to release yet.
    if (this.state === 'lost') this.#sendRelease();
  }

  /** Reads the clock, so the answer is right even straight after a pause, before any timer has run. */
  isHeld(now: number): boolean {
    if (this.state !== 'held') return false;
    if (now >= this.#holdEnd) this.#lose('It was held for longer than maxHold.');
    else if (now >= this.#leaseEnd)
      this.#lose('No renewal was confirmed in time: the server was out of reach, or this process paused.');
    return this.state === 'held';
  }

  /** Whether half of the lease is still ahead. If not, a renewal is already due. */
  isFresh(now: number): boolean {
    return this.state === 'held' && this.#leaseEnd - now >= this.#lease / 2;
  }

  /** The lock is handed to its user. From here on a loss is reported, instead of queueing again. */
  begin(now: number, askedAt: number, maxHold: number, inHandler: boolean): void {
    this.#listener = undefined;
    this.#waited = now - askedAt;
    this.#begunAt = now;
    this.#inHandler = inHandler;
    this.#holdEnd = now + maxHold;
    if (this.#holdEnd < this.dueAt) this.#watch(this.#holdEnd);
    this.#publish(channels.acquired);
  }

  keep(ms: number): Promise<void> {
    return this.#ticket.keep(ms);
  }

  /** Resolves when the server has confirmed, has failed to, or has taken too long. Never rejects. */
  release(): Promise<void> | undefined {
    if (this.#over) return undefined;
    this.state = 'released';
    if (!this.#listener) this.#publish(channels.released);
    return new Promise((resolve) => {
      this.#released = resolve;
      this.#sendRelease();
    });
  }

  /** Ends the claim at shutdown. A running handler may still write, so its lease is left to run out. */
  abandon(): void {
    this.#lose('The application closed before the work was done: raise shutdownTimeout.', this.#inHandler);
  }

  held(token: number, since: number, lease: number): void {
    const now = performance.now();
    // A renewal that is confirmed after the deadline comes too late: the holder may have been told already.
    if (this.state !== 'waiting' && !this.isHeld(now)) return;
    if (this.state === 'held' && token !== this.token) return this.lost();
    this.token = token;
    this.#lease = lease;
    this.#leaseEnd = Math.max(this.#leaseEnd, since + lease - margin(lease));
    // A grant that is too old to trust may still stand on the server. The renewal, which is due at once, will tell.
    if (now < this.#leaseEnd) this.state = 'held';
    // Renewals fall on a grid, so that those of many locks travel together.
    const step = lease / 30;
    this.#watch(Math.max(Math.floor(since / step + 10) * step, now + 1));
    this.#listener?.changed();
  }

  busy(): void {
    if (this.state === 'waiting') this.#listener?.busy();
  }

  lost(): void {
    this.#lose('The server no longer has it: it expired, was deleted, or went missing in a restart or failover.');
  }

  failed(error: BackendUnavailableError): void {
    if (this.#over) return;
    if (this.#lease > 0) this.#watch(performance.now() + Math.min(this.#lease / 10, 500));
    if (!this.isFresh(performance.now())) this.#listener?.failed(error);
  }

  ring(now: number): void {
    if (this.#releases > 0) return this.#released ? this.#stopWaitingForRelease() : this.#sendRelease();
    if (this.state === 'held' && !this.isHeld(now)) return;
    // Set first: a renewal that hangs must not delay the deadline.
    this.#watch(now + this.#lease / 3);
    this.#ticket.renew();
  }

  get #over(): boolean {
    return this.state === 'lost' || this.state === 'released';
  }

  #watch(at: number): void {
    this.server.alarms.set(this, this.state === 'held' ? Math.min(at, this.#leaseEnd, this.#holdEnd) : at);
  }

  /** Tells the holder first, and only then lets the server give the key to someone else. */
  #lose(why: string, keepLease = false): void {
    if (this.#over) return;
    this.state = 'lost';
    this.loss = `The lock ${quote(this.request.key)} was lost. ${why}`;
    this.server.alarms.clear(this);
    if (this.#listener) this.#listener.changed();
    else {
      detached(() => this.watchers?.forEach((watcher) => watcher()));
      this.server.logger.warn(this.loss);
      this.#publish(channels.lost);
    }
    if (keepLease) this.#signOff();
    else if (this.#ticket) this.#sendRelease();
  }

  #sendRelease(): void {
    const { alarms } = this.server;
    if (this.#releases++ === 0) {
      this.#released ??= () => {};
      alarms.set(this, performance.now() + RELEASE_PATIENCE);
    }
    this.#ticket.release().then(
      () => {
        alarms.clear(this);
        this.#stopWaitingForRelease();
      },
      () => {
        alarms.set(this, performance.now() + Math.min(50 * 2 ** this.#releases, 1000));
        this.#stopWaitingForRelease();
      },
    );
  }

  #stopWaitingForRelease(): void {
    this.#released?.();
    this.#released = undefined;
    this.#signOff();
  }

  #signOff(): void {
    if (this.#place) this.registry.leave(this.#place);
    this.#place = undefined;
  }

  #publish(channel: Channel): void {
    if (!channel.hasSubscribers) return;
    const event: LockEvent = {
      key: this.request.key,
      strategy: this.server.name,
      fencingToken: this.token,
      waitMs: this.#waited,
      ...(this.#over && { holdMs: performance.now() - this.#begunAt }),
    };
    detached(() => channel.publish(event));
  }
}
