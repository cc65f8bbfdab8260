import type { BackendUnavailableError } from '../../errors.js';
import { Line, type Place } from '../../line.js';
import { ignore } from '../redis/connection.js';
import { graceAfter, pauseAfter, type Quorum } from './quorum.js';
import type { RedlockTicket } from './redlock.ticket.js';

const RETRY_DELAY = 250;
/** The nodes forget a waiting process after ten seconds. */
const REMINDER = 3000;

/**
 * This process's queueing requests for one lock. Only the first contends, and only while none of them holds. The nodes
 * know its rank, and save a free lock for the process with the lowest, so a busy process can't starve the others.
 * All that decides only who tries when: no grant depends on it for its safety.
 */
export class Room {
  readonly #line = new Line<RedlockTicket>();
  readonly #places = new Map<RedlockTicket, Place<RedlockTicket>>();
  /** Those that have yet to hear why they wait. */
  #untold: RedlockTicket[] = [];
  /** The ticket that is contending, or holds. */
  #active: RedlockTicket | undefined;
  #splits = 0;
  #outage = false;
  /** Whether the nodes may think that this process waits. */
  #listed = false;
  /** The announcement that hasn't been written yet, and so will still take in any change. */
  #unsent: Promise<void> | undefined;
  #announcements = 0;
  #timer: NodeJS.Timeout | undefined;
  #dueAt = Infinity;

  constructor(
    private readonly quorum: Quorum,
    private readonly lock: string,
    private readonly onEmpty: () => void,
  ) {}

  join(ticket: RedlockTicket): void {
    this.#places.set(ticket, this.#line.join(ticket));
    if (!this.#active && this.#line.size === 1) return this.#contend();
    this.#untold.push(ticket);
    void this.#announce();
  }

  leave(ticket: RedlockTicket): Promise<void> | undefined {
    const waited = this.#unqueue(ticket);
    const announced = waited && this.#listed ? this.#announce() : undefined;
    if (ticket === this.#active) {
      this.#active = undefined;
      this.#contend();
    }
    if (!this.#active && this.#line.size === 0) this.close();
    return announced;
  }

  /** A node says that the lock is free for this process in `ms`. */
  offered(ms: number): void {
    if (ms === 0) this.#contend();
    else this.lookWithin(ms + 1);
  }

  lookWithin(ms: number): void {
    this.#schedule(ms, () => void this.#announce(true));
  }

  close(): void {
    clearTimeout(this.#timer);
    this.onEmpty();
  }

  #contend(): void {
    const ticket = this.#line.first;
    if (this.#active || ticket?.state !== 'asking') return;
    this.#active = ticket;
    ticket.contend(
      graceAfter(this.#splits),
      (refusal) => {
        this.#splits = refusal && !refusal.conclusive ? this.#splits + 1 : 0;
        if (refusal) this.#active = undefined;
        else this.#unqueue(ticket);
        if (this.#listed || this.#line.size > 0) void this.#announce();
        this.#tell(undefined, refusal ? [ticket] : []);
      },
      (error) => {
        this.#active = undefined;
        this.#failed(error, [ticket]);
      },
    );
  }

  /** Tells the nodes who waits here, and learns when to try. Resolves once a majority has answered, or can't. */
  #announce(unprompted = false): Promise<void> {
    if (this.#unsent) return this.#unsent;
    const { quorum } = this;
    const number = ++this.#announcements;
    let step: (string | number)[] | undefined;
    let told: RedlockTicket[] = [];
    const encode = (): (string | number)[] => {
      if (step) return step;
      this.#unsent = undefined;
      this.#listed = this.#line.size > 0;
      [told, this.#untold] = [this.#untold, []];
      return (step = ['wait', `${this.#line.first?.rank ?? 0}`, this.#line.size]);
    };
    return (this.#unsent = new Promise((resolve) => {
      let decided = false;
      quorum.poll<number>(this.lock, encode, ({ answers, errors }) => {
        const failed = errors.length > quorum.spare;
        if (!failed && answers.length < quorum.majority) return;
        const waiting = encode()[2] !== 0;
        if (waiting && !failed && number === this.#announcements) this.#plan(answers, unprompted);
        if (decided) return;
        decided = true;
        resolve();
        if (waiting && failed) this.#failed(quorum.outage(errors), told);
        else if (waiting) this.#tell(undefined, told);
      });
    }));
  }

  /** Each answer is the time until that node could grant the lock. Late ones may bring a majority nearer. */
  #plan(answers: number[], unprompted: boolean): void {
    const delay = answers.toSorted((a, b) => a - b)[this.quorum.majority - 1]!;
    if (this.#active) return this.lookWithin(REMINDER);
    if (delay > 0) return this.lookWithin(Math.min(delay, REMINDER, this.#line.first?.request.ttl ?? REMINDER));
    // The offer may have been lost with a connection that only looks alive.
    if (unprompted) for (const { link } of this.quorum.nodes) link.checkSubscriber();
    if (this.#splits === 0) this.#contend();
    else this.#schedule(pauseAfter(this.#splits), () => (this.#active ? void this.#announce() : this.#contend()));
  }

  /** A process that can't get a majority steps aside, or the nodes that it does reach would save the lock for it. */
  #failed(error: BackendUnavailableError, untold: RedlockTicket[]): void {
    if (this.#listed) this.quorum.poll(this.lock, () => ['wait', '0', 0], ignore);
    this.#listed = false;
    this.lookWithin(RETRY_DELAY);
    this.#tell(error, untold);
  }

  /** Everyone hears when an outage begins or ends. */
  #tell(error: BackendUnavailableError | undefined, untold: RedlockTicket[]): void {
    const changed = this.#outage !== (error !== undefined);
    this.#outage = error !== undefined;
    for (const { state, observer } of changed ? this.#line.toArray() : untold) {
      if (state !== 'asking') continue;
      if (error) observer.failed(error);
      else observer.busy();
    }
  }

  #schedule(ms: number, action: () => void): void {
    const dueAt = performance.now() + ms;
    if (dueAt >= this.#dueAt || this.#line.size === 0) return;
    clearTimeout(this.#timer);
    this.#dueAt = dueAt;
    this.#timer = setTimeout(() => {
      this.#dueAt = Infinity;
      if (this.#line.first?.state === 'asking') action();
    }, ms).unref();
  }

  #unqueue(ticket: RedlockTicket): boolean {
    const place = this.#places.get(ticket);
    if (place) this.#line.leave(place);
    return this.#places.delete(ticket);
  }
}
