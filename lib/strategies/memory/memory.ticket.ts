import { hostname } from 'node:os';
import { LinkedQueue, type QueueItem } from '../../core/linked-queue.js';
import type { LockHolder, LockRequest, Ticket, TicketObserver } from '../../core/strategy.js';

/** The holders and waiters of one key. */
export interface Queue {
  readonly holders: Set<MemoryTicket>;
  readonly waiters: LinkedQueue<MemoryTicket>;
  /** The kind that all its holders are of. */
  kind: LockRequest['kind'];
  /** A timer for each holder that no application will release. It keeps the process alive only while somebody waits. */
  readonly timers: Map<MemoryTicket, NodeJS.Timeout>;
}

let lastToken = 0;

/** Node runs a timer of more than 24.8 days at once. This one runs after 24.8 days, so `wake` must check the time. */
export const wakeAfter = (ms: number, wake: () => void): NodeJS.Timeout =>
  setTimeout(wake, Math.min(Math.ceil(ms), 2 ** 31 - 1));

/** One request for one key. Its grant needs no expiry while its application lives, since the core releases a lock that it loses. */
export class MemoryTicket implements Ticket {
  token = 0;
  /** Whether the key's result was forgotten during this grant, which must then store none. */
  forgotten = false;
  /** The last of the tokens that are set aside for its turn, if it is one. */
  #lastReserved: number | undefined;
  #grantedAt = 0;
  /** Until when its application may believe that it holds. */
  #heldUntil = 0;
  #keptUntil = 0;
  /** Set once the grant has become a lease. */
  #secret: string | undefined;
  #revoked = false;
  #place: QueueItem<MemoryTicket> | undefined;
  readonly #queue: Queue;

  constructor(
    private readonly request: LockRequest,
    readonly observer: TicketObserver,
    private readonly queues: Map<string, Queue>,
    /** The tickets that its application has yet to release. */
    private readonly open: Set<MemoryTicket>,
  ) {
    const { key, kind } = request;
    this.#queue = queues.get(key) ?? { holders: new Set(), waiters: new LinkedQueue(), kind, timers: new Map() };
    queues.set(key, this.#queue);
    open.add(this);
    if (this.#queue.waiters.size === 0 && this.#allowed()) this.#grant();
    else {
      if (request.queue) this.#place = this.#queue.waiters.join(this);
      this.#refTimers();
      observer.busy();
    }
  }

  get key(): string {
    return this.request.key;
  }

  /** Whether its application still holds this grant. */
  get stands(): boolean {
    return !this.#revoked && this.open.has(this) && this.#queue.holders.has(this);
  }

  renew(): void {
    if (!this.open.has(this)) return;
    if (this.#revoked) return this.observer.lost('revoked');
    const now = performance.now();
    this.#heldUntil = now + this.request.ttl;
    this.observer.held(this.token, now, this.request.ttl);
  }

  async keep(ms: number): Promise<void> {
    if (this.stands) this.#keptUntil = Math.max(this.#keptUntil, performance.now() + ms);
  }

  reserve(count: number): number | undefined {
    if (!this.stands) return undefined;
    this.#lastReserved = lastToken += count;
    return lastToken - count + 1;
  }

  hasToken(token: number): boolean {
    return token >= this.token && token <= (this.#lastReserved ?? this.token);
  }

  makeLease(secret: string, ms: number): boolean {
    if (this.#secret !== undefined) return this.#queue.holders.has(this);
    if (!this.stands) return false;
    this.#secret = secret;
    this.#heldUntil = 0;
    this.open.delete(this);
    return this.changeLease(secret, ms);
  }

  changeLease(secret: string | undefined, ms: number): boolean {
    if (secret === undefined || secret !== this.#secret) return false;
    this.#keptUntil = performance.now() + ms;
    this.leaveIfDue();
    return true;
  }

  async release(): Promise<void> {
    this.#heldUntil = 0;
    this.abandon();
  }

  /** Its application is gone, so the key passes on when its time is up. */
  abandon(): void {
    if (this.open.delete(this)) this.leaveIfDue();
  }

  revoke(): void {
    this.#revoked = true;
    this.#keptUntil = 0;
    if (this.open.has(this)) this.observer.lost('revoked');
    else this.leaveIfDue();
  }

  describe(): LockHolder {
    const now = performance.now();
    const kept = !this.open.has(this) && this.#heldUntil <= now;
    const keptAs = this.#secret === undefined ? 'holdAtLeast' : 'lease';
    return {
      ...(kept ? { kind: keptAs } : { kind: this.request.kind, host: hostname(), pid: process.pid }),
      since: new Date(this.#grantedAt),
      expiresAt: new Date(Date.now() + this.#end - now),
      fencingToken: this.token,
      ...(this.#lastReserved !== undefined && { turn: true }),
    };
  }

  /** Leaves the queue now, or sets a timer for when it may. */
  leaveIfDue(): void {
    const { holders, waiters, timers } = this.#queue;
    clearTimeout(timers.get(this));
    const left = this.#end - performance.now();
    if (left > 0) {
      timers.set(
        this,
        wakeAfter(left, () => this.leaveIfDue()),
      );
      return this.#refTimers();
    }

    timers.delete(this);
    if (!holders.delete(this) && !this.#place) return;
    this.#stopWaiting();
    while (waiters.first && waiters.first.#allowed()) waiters.first.#grant();
    // An observer may have released its grant at once and asked again. The key then has a new queue, which must stay.
    if (holders.size === 0 && this.queues.get(this.key) === this.#queue) this.queues.delete(this.key);
  }

  get #end(): number {
    return Math.max(this.#heldUntil, this.#keptUntil);
  }

  #allowed(): boolean {
    const { holders, kind } = this.#queue;
    return (
      holders.size === 0 || (kind === this.request.kind && (kind === 'shared' || holders.size < this.request.limit))
    );
  }

  #grant(): void {
    this.#stopWaiting();
    this.#queue.holders.add(this);
    this.#queue.kind = this.request.kind;
    this.#grantedAt = Date.now();
    // Following the clock keeps tokens growing across a restart of the process.
    this.token = lastToken = Math.max(lastToken + 1, this.#grantedAt * 1000);
    this.renew();
  }

  #stopWaiting(): void {
    if (!this.#place) return;
    this.#queue.waiters.leave(this.#place);
    this.#place = undefined;
    this.#refTimers();
  }

  #refTimers(): void {
    const { timers, waiters } = this.#queue;
    for (const timer of timers.values()) timer[waiters.size > 0 ? 'ref' : 'unref']();
  }
}
