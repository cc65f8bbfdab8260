import type { BackendUnavailableError } from '../../errors.js';
import type { LockRequest, Ticket, TicketObserver } from '../strategy.js';
import type { Attempt, Refusal } from './attempt.js';
import { graceAfter, pauseAfter } from './quorum.js';

const RETRY_DELAY = 250;
/** A request that doesn't queue gives up after this many split votes, or once it has met one obstacle this often. */
const MAX_SPLITS = 8;
const MAX_SIGHTINGS = 3;

/** What a ticket needs of its backend. */
export interface TicketHost {
  attempt(lock: string, ttl: number): Attempt;
  /** The ticket has given the lock back, or its place in the queue. Never rejects. */
  left(ticket: RedlockTicket): Promise<void> | undefined;
}

/** One request for one lock. If it queues, its room tells it when to try. */
export class RedlockTicket implements Ticket {
  state: 'asking' | 'refused' | 'granted' | 'released' = 'asking';
  #attempt: Attempt | undefined;
  #timer: NodeJS.Timeout | undefined;
  #keepUntil = 0;
  #kept = false;
  readonly #keeping = new Set<() => void>();

  constructor(
    private readonly host: TicketHost,
    readonly lock: string,
    /** Its place among all processes' requests: when it was made, by the nodes' clocks. */
    readonly rank: number,
    readonly request: LockRequest,
    readonly observer: TicketObserver,
  ) {}

  /** Tries for a majority, and takes its votes back if it gets none. Nothing is called once the ticket is released. */
  contend(grace: number, done: (refusal?: Refusal) => void, failed: (error: BackendUnavailableError) => void): void {
    const attempt = (this.#attempt = this.host.attempt(this.lock, this.request.ttl));
    const retreat = (): void => {
      this.#attempt = undefined;
      attempt.release().catch(() => {});
    };
    attempt.acquire(this.rank, grace).then(
      (refusal) => {
        if (this.state !== 'asking') return;
        if (refusal) retreat();
        else this.state = 'granted';
        done(refusal);
        if (this.state === 'granted') this.observer.held(attempt.token, attempt.since, this.request.ttl);
      },
      (error: BackendUnavailableError) => {
        if (this.state !== 'asking') return;
        retreat();
        failed(error);
      },
    );
  }

  /**
   * Asks without queueing. After a split vote nobody has the lock, so calling it busy would let every instance skip a
   * job. A rival takes its votes back, whereas a holder whose other nodes are out of reach is met again and again.
   */
  tryOnce(splits = 0, met: readonly string[] = [], sightings = 0): void {
    const again = (delay: number, next: () => void): void => void (this.#timer = setTimeout(next, delay));
    this.contend(
      graceAfter(sightings),
      (refusal) => {
        if (!refusal) return;
        const { obstacles, conclusive } = refusal;
        const seen = obstacles.some((obstacle) => met.includes(obstacle)) ? sightings + 1 : 1;
        if (!conclusive && seen < MAX_SIGHTINGS && splits < MAX_SPLITS) {
          return again(pauseAfter(splits + 1), () => this.tryOnce(splits + 1, obstacles, seen));
        }
        this.state = 'refused';
        this.observer.busy();
      },
      (error) => {
        again(RETRY_DELAY, () => this.tryOnce());
        this.observer.failed(error);
      },
    );
  }

  renew(): void {
    this.#extend().catch((error: BackendUnavailableError) => this.state === 'granted' && this.observer.failed(error));
  }

  async keep(ms: number): Promise<void> {
    this.#keepUntil = Math.max(this.#keepUntil, performance.now() + ms);
    await Promise.race([this.#extend(), new Promise<void>((resolve) => this.#keeping.add(resolve))]);
    this.#kept = this.state === 'granted' || this.#kept;
  }

  release(): Promise<void> {
    const released = this.#attempt?.release(this.#kept ? this.#keepUntil : 0);
    if (this.state === 'released') return released ?? Promise.resolve();
    this.stop();
    const left = this.host.left(this);
    return released ?? left ?? Promise.resolve();
  }

  /** Ends its timers and its news, and leaves the nodes as they are. */
  stop(): void {
    this.state = 'released';
    clearTimeout(this.#timer);
    for (const resolve of this.#keeping) resolve();
  }

  async #extend(): Promise<void> {
    if (this.state !== 'granted') return;
    const attempt = this.#attempt!;
    const { ttl } = this.request;
    const held = await attempt.extend(Math.max(ttl, Math.ceil(this.#keepUntil - performance.now())));
    if (this.state !== 'granted') return;
    if (held) this.observer.held(attempt.token, attempt.since, ttl);
    else this.observer.lost();
  }
}
