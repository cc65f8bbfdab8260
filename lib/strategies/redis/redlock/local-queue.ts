import type { BackendUnavailableError } from '../../../core/errors.js';
import { LinkedQueue, type QueueItem } from '../../../core/linked-queue.js';
import { ignore } from '../connection/failures.js';
import { pollInterval, recheckInterval, RecheckTimer, retryInterval } from '../rechecks.js';
import type { Node } from './node.js';
import { graceAfter, pauseAfter, type Quorum } from './quorum.js';
import type { RedlockTicket } from './redlock.ticket.js';

/** The nodes forget a waiting process that has missed this many rechecks. */
const MISSED_RECHECKS = 5;

type WaitReply = [msUntilTurn: number, wasUnknown: 0 | 1];

/**
 * This process's queueing requests for one lock. Only the first contends, and only while none of them holds. The nodes
 * know its rank, and save a free lock for the process with the lowest, so a busy process can't starve the others.
 * All that decides only who tries when: no grant depends on it for its safety.
 */
export class LocalQueue {
  readonly #waiters = new LinkedQueue<RedlockTicket>();
  readonly #items = new Map<RedlockTicket, QueueItem<RedlockTicket>>();
  readonly #timer = new RecheckTimer();
  /** Those that have yet to hear why they wait. */
  #untold: RedlockTicket[] = [];
  /** The ticket that is contending, or holds. */
  #active: RedlockTicket | undefined;
  #splits = 0;
  #outage = false;
  /** Whether the nodes may think that this process waits. */
  #announced = false;
  /** The announcement that hasn't been written yet, and so will still take in any change. */
  #unsent: Promise<void> | undefined;
  #announcements = 0;

  /** It is in `queues`, by its lock, for as long as it has a waiter or a holder. */
  constructor(
    private readonly quorum: Quorum,
    private readonly lock: string,
    private readonly queues: Map<string, LocalQueue>,
  ) {
    queues.set(lock, this);
  }

  /** Whether a caller here waits because others are ahead, rather than for an outage to end. */
  get isContended(): boolean {
    return this.#announced && !this.#outage && this.#waiters.size > 0;
  }

  join(ticket: RedlockTicket): void {
    this.#items.set(ticket, this.#waiters.join(ticket));
    if (!this.#active && this.#waiters.size === 1) return this.#contend();
    this.#untold.push(ticket);
    void this.#announce();
  }

  leave(ticket: RedlockTicket): Promise<void> | undefined {
    const waited = this.#unqueue(ticket);
    const announced = waited && this.#announced ? this.#announce() : undefined;
    if (ticket === this.#active) {
      this.#active = undefined;
      this.#contend();
    }
    if (!this.#active && this.#waiters.size === 0) this.#close();
    return announced;
  }

  /** A node says that the lock is free for this process in `ms`. */
  offered(ms: number): void {
    if (ms === 0) this.#contend();
    else this.recheckWithin(ms + 1);
  }

  recheckWithin(ms: number): void {
    this.#within(ms, () => void this.#announce(true));
  }

  /** The backend is closing. */
  stop(): void {
    for (const ticket of this.#waiters.toArray()) ticket.stop();
    this.#close();
  }

  #close(): void {
    this.#timer.clear();
    this.queues.delete(this.lock);
  }

  #contend(): void {
    const ticket = this.#waiters.first;
    if (this.#active || ticket?.state !== 'asking') return;
    this.#active = ticket;
    ticket.contend(
      graceAfter(this.#splits),
      (refusal) => {
        this.#splits = refusal && !refusal.conclusive ? this.#splits + 1 : 0;
        if (refusal) this.#active = undefined;
        else this.#unqueue(ticket);
        if (this.#announced || this.#waiters.size > 0) void this.#announce();
        this.#tell(undefined, refusal ? [ticket] : []);
      },
      (error) => {
        this.#active = undefined;
        this.#failed(error, [ticket]);
      },
    );
  }

  /** Tells the nodes who waits here, and learns when to try. Resolves once a majority has answered, or can't. */
  #announce(isRecheck = false): Promise<void> {
    if (this.#unsent) return this.#unsent;
    const { quorum } = this;
    const number = ++this.#announcements;
    let step: (string | number)[] | undefined;
    let told: RedlockTicket[] = [];
    const settleStep = (): (string | number)[] => {
      if (step) return step;
      this.#unsent = undefined;
      this.#announced = this.#waiters.size > 0;
      [told, this.#untold] = [this.#untold, []];
      const rememberFor = MISSED_RECHECKS * recheckInterval(this.queues.size);
      return (step = ['wait', `${this.#waiters.first?.rank ?? 0}`, this.#waiters.size, rememberFor]);
    };
    const encode = ({ server }: Node): (string | number)[] =>
      server.wakeUps ? settleStep() : [...settleStep(), 'polls'];
    return (this.#unsent = new Promise((resolve) => {
      let decided = false;
      quorum.poll<WaitReply>({ key: this.lock, withWaiters: true, encode }, ({ answers, errors }) => {
        const failed = errors.length > quorum.spare;
        if (!failed && answers.length < quorum.majority) return;
        const waiting = settleStep()[2] !== 0;
        if (waiting && !failed && number === this.#announcements) this.#plan(answers, isRecheck);
        if (decided) return;
        decided = true;
        resolve();
        if (waiting && failed) this.#failed(quorum.outage(errors), told);
        else if (waiting) this.#tell(undefined, told);
      });
    }));
  }

  /** Each answer is the time until that node could grant the lock. Late ones may bring a majority nearer. */
  #plan(answers: WaitReply[], isRecheck: boolean): void {
    const { quorum } = this;
    const delay = answers.map(([ms]) => ms).toSorted((a, b) => a - b)[quorum.majority - 1]!;
    const interval = (quorum.polling ? pollInterval : recheckInterval)(this.queues.size);
    if (this.#active) return this.recheckWithin(interval);
    // An offer may have been lost with a connection that only looks alive. Rare rechecks wouldn't show that in time.
    if (isRecheck && (delay === 0 || answers.some(([, wasUnknown]) => wasUnknown) || interval > recheckInterval(1)))
      quorum.checkListeners();
    if (delay > 0) this.recheckWithin(Math.min(delay, interval));
    else if (this.#splits === 0) this.#contend();
    else this.#within(pauseAfter(this.#splits), () => (this.#active ? void this.#announce() : this.#contend()));
  }

  /** A process that can't get a majority steps aside, or the nodes that it does reach would save the lock for it. */
  #failed(error: BackendUnavailableError, untold: RedlockTicket[]): void {
    if (this.#announced)
      this.quorum.poll({ key: this.lock, withWaiters: true, encode: () => ['wait', '0', 0] }, ignore);
    this.#announced = false;
    this.recheckWithin(retryInterval(this.queues.size));
    this.#tell(error, untold);
  }

  /** Everyone hears when an outage begins or ends. */
  #tell(error: BackendUnavailableError | undefined, untold: RedlockTicket[]): void {
    const changed = this.#outage !== (error !== undefined);
    const since = error && this.quorum.outageSince;
    this.#outage = error !== undefined;
    for (const { state, observer } of changed ? this.#waiters.toArray() : untold) {
      if (state !== 'asking') continue;
      if (error) observer.failed(error, since);
      else observer.busy();
    }
  }

  #within(ms: number, action: () => void): void {
    if (this.#waiters.size > 0) this.#timer.within(ms, () => this.#waiters.first?.state === 'asking' && action());
  }

  #unqueue(ticket: RedlockTicket): boolean {
    const item = this.#items.get(ticket);
    if (item) this.#waiters.leave(item);
    return this.#items.delete(ticket);
  }
}
