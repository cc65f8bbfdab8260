import type { BackendUnavailableError } from '../../errors.js';
import type { Ticket, TicketObserver } from '../strategy.js';
import type { LockNode } from './names.js';
import type { Session, Tenant } from './session.js';

/** What a ticket needs of the queue that it is in. */
export interface TicketQueue {
  keep(ticket: ZooKeeperTicket, ms: number): Promise<void>;
  leave(ticket: ZooKeeperTicket): Promise<void>;
}

/** One request, which is one ephemeral node. Its lease is the session's. */
export class ZooKeeperTicket implements Ticket, Tenant {
  /** `sent` means that the node may exist. `gone` means that it doesn't, and never will. */
  state: 'unsent' | 'sent' | 'placed' | 'granted' | 'gone' = 'unsent';
  node: LockNode | undefined;
  /** The node's `czxid`. */
  token = 0;
  since = -Infinity;
  /** Whether its node is to be deleted, and who waits for that. */
  leaving = false;
  departure: { done: Promise<void>; resolve(): void; reject(error: BackendUnavailableError): void } | undefined;
  /** Holds that are being made. The node has to stay until they are there. */
  #keeping: Promise<unknown> | undefined;

  constructor(
    private readonly queue: TicketQueue,
    private readonly session: Session,
    /** Orders the requests of one backend. */
    readonly number: number,
    readonly stem: string,
    readonly waits: boolean,
    /** Unset once the ticket is released or lost. */
    public observer: TicketObserver | undefined,
  ) {}

  renew(): void {
    if (this.state !== 'granted' || !this.observer) return;
    this.session.extend(this);
    if (this.session.outage) this.fail(this.session.outage);
  }

  keep(ms: number): Promise<void> {
    if (this.state !== 'granted' || !this.observer) return Promise.resolve();
    const kept = this.queue.keep(this, ms);
    this.#keeping = Promise.allSettled([this.#keeping, kept]);
    return kept;
  }

  release(): Promise<void> {
    this.#silence();
    return this.#keeping ? this.#keeping.then(() => this.queue.leave(this)) : this.queue.leave(this);
  }

  leased(since: number, duration: number): void {
    this.since = since;
    this.observer?.held(this.token, since, duration);
  }

  fail(error: BackendUnavailableError): void {
    this.observer?.failed(error);
  }

  lose(): void {
    const { observer } = this;
    this.#silence();
    observer?.lost();
  }

  #silence(): void {
    this.observer = undefined;
    this.session.forget(this);
  }
}
