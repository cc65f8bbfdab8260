import type { BackendUnavailableError } from '../../../core/errors.js';
import { LinkedQueue } from '../../../core/linked-queue.js';
import type { StepArgs } from '../connection/step-queue.js';
import { pollInterval, recheckInterval, RecheckTimer, retryInterval } from '../rechecks.js';
import type { Node } from './node.js';
import { graceAfter, pauseAfter, type Quorum } from './quorum.js';
import type { RedlockTicket } from './redlock.ticket.js';

/** The nodes forget a waiting process that has missed this many rechecks. */
const MISSED_RECHECKS = 5;

type WaitStep = [name: 'wait', rank: string, waiters: number, rememberFor: number];
type WaitReply = [msUntilTurn: number, wasUnknown: 0 | 1];

/** Tells the nodes who waits in this process. */
interface Announcement {
  /** It is made when the first node is written to. Until then, the announcement takes in every change. */
  step?: WaitStep;
  /** The tickets that hear from its outcome why they wait. */
  readonly newcomers: RedlockTicket[];
  /** Resolves once a majority has answered, or can't. */
  settled?: Promise<void>;
}

/**
 * This process's queueing requests for one lock. Only the first contends, and only while none of them holds. The nodes
 * know its rank, and save a free lock for the process with the lowest, so a busy process can't starve the others.
 * All that decides only who tries when: no grant depends on it for its safety.
 */
export class LocalQueue {
  readonly #waiters = new LinkedQueue<RedlockTicket>();
  readonly #timer = new RecheckTimer();
  /** The ticket that is contending, or holds. */
  #active: RedlockTicket | undefined;
  #splits = 0;
  #outage = false;
  /** Whether the nodes may think that this process waits. */
  #announced = false;
  #latest: Announcement | undefined;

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
    ticket.place = this.#waiters.join(ticket);
    if (!this.#active && this.#waiters.size === 1) this.#contend();
    else this.#announce().newcomers.push(ticket);
  }

  /** If the nodes know of the waiter, it resolves once they have heard that it is gone. */
  leave(ticket: RedlockTicket): Promise<void> | undefined {
    const waited = ticket.place !== undefined;
    if (waited) this.#unqueue(ticket);
    const announcement = waited && this.#announced ? this.#announce() : undefined;
    if (ticket === this.#active) {
      this.#active = undefined;
      this.#contend();
    }
    if (!this.#active && this.#waiters.size === 0) this.#close();
    return announcement?.settled;
  }

  /** A node says that the lock is free for this process in `ms`. */
  offered(ms: number): void {
    if (ms === 0) this.#contend();
    else this.recheckWithin(ms + 1);
  }

  recheckWithin(ms: number): void {
    this.#within(ms, () => this.#announce(true));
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
        if (this.#announced || this.#waiters.size > 0) this.#announce();
        this.#tell(undefined, refusal ? [ticket] : []);
      },
      (error) => {
        this.#active = undefined;
        this.#failed(error, [ticket]);
      },
    );
  }

  /** Returns the announcement that tells the nodes of the present waiters. On a slow link its step may be made already. */
  #announce(isRecheck = false): Announcement {
    if (this.#latest && !this.#latest.step) return this.#latest;
    const announcement: Announcement = (this.#latest = { newcomers: [] });
    announcement.settled = new Promise((settle) => this.#send(announcement, isRecheck, settle));
    return announcement;
  }

  /** Sends an announcement to all nodes. Their answers say when the first waiter should try. */
  #send(announcement: Announcement, isRecheck: boolean, settle: () => void): void {
    const step = (): WaitStep => (announcement.step ??= this.#waitStep());
    const hasWaiters = (): boolean => step()[2] > 0;
    const encode = ({ server }: Node): StepArgs => (server.listener.working ? step() : [...step(), 'polls']);
    let told = false;
    this.quorum.poll<WaitReply>(
      { key: this.lock, helper: 'waiters', encode },
      (answers) => {
        settle();
        if (!hasWaiters()) return;
        if (announcement === this.#latest) this.#plan(answers, isRecheck);
        if (!told) this.#tell(undefined, announcement.newcomers);
        told = true;
      },
      (error) => {
        settle();
        if (hasWaiters()) this.#failed(error, announcement.newcomers);
      },
    );
  }

  #waitStep(): WaitStep {
    const { first, size } = this.#waiters;
    this.#announced = size > 0;
    return ['wait', `${first?.rank ?? 0}`, size, MISSED_RECHECKS * recheckInterval(this.queues.size)];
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
    else this.#within(pauseAfter(this.#splits), () => (this.#active ? this.#announce() : this.#contend()));
  }

  /** A process that can't get a majority steps aside, or the nodes that it does reach would save the lock for it. */
  #failed(error: BackendUnavailableError, untold: RedlockTicket[]): void {
    if (this.#announced) this.quorum.tell({ key: this.lock, helper: 'waiters', encode: () => ['wait', '0', 0] });
    this.#announced = false;
    this.recheckWithin(retryInterval(this.queues.size));
    this.#tell(error, untold);
  }

  /** Tells the `untold` tickets why they wait. When an outage begins or ends, it tells every waiter. */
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

  #unqueue(ticket: RedlockTicket): void {
    this.#waiters.leave(ticket.place!);
    ticket.place = undefined;
  }
}
