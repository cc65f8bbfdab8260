import type { BackendUnavailableError } from '../../../core/errors.js';
import type { QueueItem } from '../../../core/linked-queue.js';
import type { LockRequest, Ticket, TicketObserver } from '../../../core/strategy.js';
import { onGlobalClock } from '../../shared/real-time.js';
import type { Connection } from '../client/connection.js';
import type { Renewable } from '../client/lifetime.js';
import type { Session } from '../client/session.js';
import type { Grant, Holds } from '../holds.js';
import { describeHold, type LockNode } from '../names.js';

/** How a ticket counts among its key's tickets. In the `backlog` it has no queue yet; one that is `blocked` heard `busy`. */
export type Phase = 'backlog' | 'asking' | 'blocked' | 'answered' | 'leaving' | 'gone';

/** What a ticket needs of the admission that it went through. */
export interface TicketAdmission {
  moved(ticket: ZooKeeperTicket, phase: Phase): void;
  failed(error: BackendUnavailableError, since: number | undefined): void;
}

/** What a ticket needs of the queue that it is in. */
export interface TicketQueue {
  readonly session: Session;
  holds(): Holds;
  keep(ticket: ZooKeeperTicket, makeHold: (grant: Grant) => Promise<boolean>): Promise<boolean>;
  leave(ticket: ZooKeeperTicket): Promise<'gone' | void>;
}

/** One request, which is one ephemeral node once it is admitted. It lasts as long as its session. */
export class ZooKeeperTicket implements Ticket, Renewable {
  phase: Phase = 'backlog';
  backlogItem: QueueItem<ZooKeeperTicket> | undefined;
  queue: TicketQueue | undefined;
  /** Orders the requests of one session. */
  number = 0;
  stem = '';
  /** `sent` means that the node may exist. `gone` means that it doesn't, and never will. */
  state: 'unsent' | 'sent' | 'placed' | 'granted' | 'gone' = 'unsent';
  node: LockNode | undefined;
  /** The node's `czxid`. */
  token = 0;
  since = -Infinity;
  /** Who waits for its node to be deleted. */
  departure:
    | { done: Promise<'gone' | void>; resolve(outcome?: 'gone'): void; reject(error: BackendUnavailableError): void }
    | undefined;
  /** The first connection on which its node's delete was sent. If that one ends, the delete may have been applied. */
  deletedOn: Connection | undefined;
  /** Set if its granted node went missing, and no delete of ours can explain that. */
  outcome: 'gone' | undefined;
  /** Holds that are being made. The node has to stay until they are there. */
  #keeping: Promise<unknown> | undefined;

  constructor(
    readonly request: LockRequest,
    /** What its node adds to the transaction that ends the session. */
    readonly bytes: number,
    private readonly admission: TicketAdmission,
    /** Unset once the ticket is released or lost. */
    private observer: TicketObserver | undefined,
  ) {}

  /** Whether its node is to be deleted. */
  get leaving(): boolean {
    return this.phase === 'leaving' || this.phase === 'gone';
  }

  renew(): void {
    if (this.state !== 'granted' || !this.observer) return;
    const { session } = this.queue!;
    session.renewals.renew(this);
    if (session.outage) this.fail(session.outage, session.disconnectedAt);
  }

  async keep(ms: number): Promise<void> {
    await this.keepWith(async (grant) => !!(await this.queue!.holds().add(grant, ms, describeHold(grant.token))));
  }

  /** Runs `makeHold` while the node is still there, after any earlier one. False, from either, means that the grant is gone. */
  async keepWith(makeHold: (grant: Grant) => Promise<boolean>): Promise<boolean> {
    if (this.state !== 'granted' || !this.observer) return false;
    const keep = (): Promise<boolean> => this.queue!.keep(this, makeHold);
    const kept = this.#keeping ? this.#keeping.then(keep) : keep();
    this.#keeping = kept.catch(() => {});
    if (!(await kept)) this.lose();
    return kept;
  }

  release(): Promise<'gone' | void> {
    this.#silence();
    const { queue } = this;
    if (!queue) return Promise.resolve(this.enter('gone'));
    return this.#keeping ? this.#keeping.then(() => queue.leave(this)) : queue.leave(this);
  }

  enter(phase: Phase): void {
    this.admission.moved(this, phase);
  }

  grant(): void {
    this.state = 'granted';
    this.enter('answered');
    this.queue!.session.renewals.renew(this);
  }

  renewed(since: number, duration: number): void {
    this.since = since;
    this.enter('answered');
    this.observer?.held(this.token, onGlobalClock(since), duration);
  }

  busy(): void {
    if (this.queue) this.enter(this.request.queue ? 'blocked' : 'answered');
    else if (!this.request.queue) this.enter('gone');
    this.observer?.busy();
  }

  fail(error: BackendUnavailableError, since?: number): void {
    if (!this.observer) return;
    if (this.queue) this.admission.failed(error, since);
    this.observer.failed(error, since === undefined ? undefined : onGlobalClock(since));
  }

  refuse(error: BackendUnavailableError): void {
    const { observer } = this;
    this.enter('gone');
    if (observer?.refused) observer.refused(error);
    else observer?.failed(error);
  }

  lose(reason?: 'revoked'): void {
    const { observer } = this;
    this.#silence();
    observer?.lost(reason);
  }

  #silence(): void {
    this.observer = undefined;
    this.queue?.session.renewals.cancel(this);
  }
}
