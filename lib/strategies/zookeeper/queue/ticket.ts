import { ignore } from '../../../core/caught.js';
import type { BackendUnavailableError } from '../../../core/errors.js';
import type { QueueItem } from '../../../core/linked-queue.js';
import type { LockRequest, Ticket, TicketObserver } from '../../../core/strategy.js';
import { onGlobalClock } from '../../shared/real-time.js';
import type { Connection } from '../client/connection.js';
import type { Renewable } from '../client/lifetime.js';
import type { Session } from '../client/session.js';
import type { Grant, Holds } from '../holds.js';
import { describeHold, type LockNode } from '../names.js';

/**
 * A ticket waits in its key's `backlog` until a session takes it, and is then `asking`. It is `blocked` once it has heard `busy`
 * and waits on, and `answered` once it is granted or has tried once. It is `leaving` until its node is `gone` for good.
 */
export type Phase = 'backlog' | 'asking' | 'blocked' | 'answered' | 'leaving' | 'gone';

/** What a ticket needs of the admission that it went through. */
export interface TicketAdmission {
  move(ticket: ZooKeeperTicket, phase: Phase): void;
  failed(error: BackendUnavailableError, since: number | undefined): void;
}

/** What a ticket needs of the queue that it is in. */
export interface TicketQueue {
  readonly path: string;
  readonly session: Session;
  readonly holds: Holds;
  /** Has the queue listed again before the next grant. */
  distrust(): void;
  leave(ticket: ZooKeeperTicket): Promise<'gone' | void>;
}

/** The wait for a node's deletion. */
export class Departure {
  resolve!: (outcome: 'gone' | undefined) => void;
  reject!: (error: BackendUnavailableError) => void;
  readonly done = new Promise<'gone' | void>((resolve, reject) => {
    this.resolve = resolve;
    this.reject = reject;
  });
}

/** One request, which is one ephemeral node once it is admitted. It lasts as long as its session. */
export class ZooKeeperTicket implements Ticket, Renewable {
  phase: Phase = 'backlog';
  backlogItem: QueueItem<ZooKeeperTicket> | undefined;
  queue: TicketQueue | undefined;
  /** Its node's name without the sequence number. One session's stems sort in the order of its requests. */
  stem = '';
  /** Whether its create has been sent and not answered, so that its node may exist. */
  creating = false;
  node: LockNode | undefined;
  granted = false;
  /** The node's `czxid`. */
  token = 0;
  since = -Infinity;
  departure: Departure | undefined;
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
    if (!this.granted || !this.observer) return;
    const { session } = this.queue!;
    session.renewals.renew(this);
    if (session.outage) this.fail(session.outage, session.disconnectedAt);
  }

  async keep(ms: number): Promise<void> {
    await this.keepWith(async (grant) => !!(await this.queue!.holds.add(grant, ms, describeHold(grant.token))));
  }

  /**
   * Runs `makeHold`, and has a release wait for it, so that the node stays meanwhile. A second call waits for the first, and is
   * `repeated`. It resolves to false if the grant is gone, which `makeHold` reports in the same way.
   */
  async keepWith(makeHold: (grant: Grant, repeated: boolean) => Promise<boolean>): Promise<boolean> {
    if (!this.granted || !this.observer) return false;
    const queue = this.queue!;
    const grant = { lock: queue.path, node: this.node!, token: this.token };
    const made = this.#keeping ? this.#keeping.then(() => makeHold(grant, true)) : makeHold(grant, false);
    // Only a listing shows the new hold to our own waiters.
    const kept = made.finally(() => queue.distrust());
    this.#keeping = kept.catch(ignore);
    if (!(await kept)) this.lose();
    return kept;
  }

  release(): Promise<'gone' | void> {
    this.#silence();
    const { queue } = this;
    if (!queue) return Promise.resolve(this.moveTo('gone'));
    return this.#keeping ? this.#keeping.then(() => queue.leave(this)) : queue.leave(this);
  }

  moveTo(phase: Phase): void {
    this.admission.move(this, phase);
  }

  /** The observer hears of the grant once the session is known to live. */
  grant(): void {
    this.granted = true;
    this.moveTo('answered');
    this.queue!.session.renewals.renew(this);
  }

  renewed(since: number, duration: number): void {
    this.since = since;
    // This tells the admission that an outage is over.
    this.moveTo('answered');
    this.observer?.held(this.token, onGlobalClock(since), duration);
  }

  busy(): void {
    if (this.queue) this.moveTo(this.request.queue ? 'blocked' : 'answered');
    else if (!this.request.queue) this.moveTo('gone');
    this.observer?.busy();
  }

  fail(error: BackendUnavailableError, since?: number): void {
    if (!this.observer) return;
    if (this.queue) this.admission.failed(error, since);
    this.observer.failed(error, since === undefined ? undefined : onGlobalClock(since));
  }

  refuse(error: BackendUnavailableError): void {
    const { observer } = this;
    this.moveTo('gone');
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
