import { ignore } from '../../../core/caught.js';
import type { BackendUnavailableError } from '../../../core/errors.js';
import type { QueueItem } from '../../../core/linked-queue.js';
import type { LockRequest, TicketObserver } from '../../../core/strategy.js';
import { clearTimeout, setTimeout } from '../../shared/real-time.js';
import { retryInterval } from '../rechecks.js';
import { TicketBase } from '../ticket-base.js';
import type { Attempt, Refusal } from './attempt.js';
import { graceAfter, pauseAfter, type Quorum } from './quorum.js';

/** A request that doesn't queue gives up after this many split votes, or once it has met one obstacle this often. */
const MAX_SPLITS = 8;
const MAX_SIGHTINGS = 3;

/** What a ticket needs of its backend. */
export interface TicketHost {
  readonly quorum: Quorum;
  /** A new attempt, whose revocation the ticket hears of until `untrack`. */
  attemptFor(ticket: RedlockTicket): Attempt;
  untrack(attempt: Attempt): void;
  /** The ticket has given back its place in the queue, and its `attempt` if it had one. Never rejects. */
  left(ticket: RedlockTicket, attempt: Attempt | undefined): Promise<void> | undefined;
}

/** One request for one lock. If it queues, its local queue tells it when to try. */
export class RedlockTicket extends TicketBase {
  /** Its place in its local queue, while it waits. */
  place: QueueItem<RedlockTicket> | undefined;
  #attempt: Attempt | undefined;
  #timer: NodeJS.Timeout | undefined;

  constructor(
    private readonly host: TicketHost,
    lock: string,
    /** Its place among all processes' requests: when it was made, by the nodes' clocks. */
    readonly rank: number,
    request: LockRequest,
    observer: TicketObserver,
  ) {
    super(lock, request, observer);
  }

  /** Tries for a majority, and takes its votes back if it gets none. Nothing is called once the ticket is released. */
  contend(grace: number, done: (refusal?: Refusal) => void, failed: (error: BackendUnavailableError) => void): void {
    const attempt = (this.#attempt = this.host.attemptFor(this));
    attempt.acquire(this.rank, grace).then(
      (refusal) => {
        if (this.state !== 'asking') return;
        if (refusal) this.#retreat(attempt);
        else this.state = 'granted';
        done(refusal);
        if (this.state === 'granted') this.observer.held(attempt.token, attempt.since, this.request.ttl);
      },
      (error: BackendUnavailableError) => {
        if (this.state !== 'asking') return;
        this.#retreat(attempt);
        failed(error);
      },
    );
  }

  /**
   * Asks without queueing. After a split vote nobody has the lock, so calling it busy would let every instance skip a
   * job. A rival takes its votes back, whereas a holder whose other nodes are out of reach is met again and again.
   */
  tryOnce(splits = 0, met: readonly string[] = [], sightings = 0): void {
    this.contend(
      graceAfter(sightings),
      (refusal) => {
        if (!refusal) return;
        const { obstacles, conclusive } = refusal;
        const seen = obstacles.some((obstacle) => met.includes(obstacle)) ? sightings + 1 : 1;
        if (conclusive || seen === MAX_SIGHTINGS || splits === MAX_SPLITS) return this.deny();
        this.#timer = setTimeout(() => this.tryOnce(splits + 1, obstacles, seen), pauseAfter(splits + 1));
      },
      (error) => {
        this.#timer = setTimeout(() => this.tryOnce(), retryInterval(1));
        this.observer.failed(error, this.host.quorum.outageSince);
      },
    );
  }

  deny(): void {
    this.state = 'denied';
    this.observer.busy();
  }

  /** A revocation also ends its `holdAtLeast`. */
  revoked(): void {
    this.keepUntil = 0;
    this.observer.lost('revoked');
  }

  async release(): Promise<'gone' | void> {
    const released = this.#attempt?.release(this.kept ? this.keepUntil : 0, this.state === 'granted');
    const isRepeat = this.state === 'released';
    this.stop();
    const left = isRepeat ? undefined : this.host.left(this, this.#attempt);
    try {
      const wasGone = await (released ?? left);
      if (wasGone) return 'gone';
    } catch (error) {
      if (this.isReleaseWorthRepeating()) throw error;
    }
  }

  /** Stops its timers and its reports to the observer, and leaves the nodes as they are. */
  stop(): void {
    this.state = 'released';
    clearTimeout(this.#timer);
  }

  protected extend(done: () => void, failed: TicketObserver['failed']): void {
    this.#renew().then(done, (error: BackendUnavailableError) => {
      // A release makes the renewals that it withdraws fail, which is no outage.
      if (this.state === 'granted') failed(error, this.host.quorum.outageSince);
      else done();
    });
  }

  async #renew(): Promise<void> {
    if (this.state !== 'granted') return;
    const attempt = this.#attempt!;
    const { ttl } = this.request;
    const outcome = await attempt.extend(Math.max(ttl, this.keepFor));
    if (this.state !== 'granted') return;
    if (outcome === 'held') this.observer.held(attempt.token, attempt.since, ttl);
    else if (outcome === 'revoked') this.revoked();
    else this.observer.lost();
  }

  #retreat(attempt: Attempt): void {
    this.#attempt = undefined;
    this.host.untrack(attempt);
    attempt.release().catch(ignore);
  }
}
