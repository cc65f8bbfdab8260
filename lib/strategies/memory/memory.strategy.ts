import { hostname } from 'node:os';
import { Line, type Place } from '../../line.js';
import type { Backend, LockRequest, LockState, Strategy, Ticket, TicketObserver } from '../strategy.js';

/** Locks and worker slots within this process. Applications that are given the same value exclude each other. */
export function memory(): Strategy {
  const stores = new Map<string | undefined, Store>();
  return {
    name: 'memory',
    offers: ['shared', 'limit', 'holdAtLeast'],
    async connect({ namespace }) {
      if (!stores.has(namespace)) stores.set(namespace, { queues: new Map(), slots: new Map() });
      return new MemoryBackend(stores.get(namespace)!);
    },
  };
}

interface Store {
  readonly queues: Map<string, Queue>;
  readonly slots: Map<number, string>;
}

interface Queue {
  readonly holders: Set<MemoryTicket>;
  readonly waiters: Line<MemoryTicket>;
  /** The kind that all its holders are of. */
  kind: LockRequest['kind'];
  /** Frees a key that is kept past its release. It keeps the process alive only for a waiter. */
  timer?: NodeJS.Timeout;
}

let lastToken = 0;

/** @internal */
export class MemoryBackend implements Backend {
  readonly tickets = new Set<MemoryTicket>();

  constructor(readonly store: Store) {}

  request(request: LockRequest, observer: TicketObserver): Ticket {
    return new MemoryTicket(this, request, observer);
  }

  async inspect(key: string): Promise<LockState> {
    const queue = this.store.queues.get(key);
    const holders = [...(queue?.holders ?? [])].map(({ token, grantedAt }) => ({
      host: hostname(),
      pid: process.pid,
      since: new Date(grantedAt),
      fencingToken: token,
    }));
    return { holders, waiting: queue?.waiters.size ?? 0 };
  }

  async ping(): Promise<void> {}

  async updateSlot(
    slot: number,
    change: (stored: string | undefined, now: number) => string | undefined,
  ): Promise<void> {
    const record = change(this.store.slots.get(slot), Date.now());
    if (record !== undefined) this.store.slots.set(slot, record);
  }

  async close(): Promise<void> {
    for (const ticket of this.tickets) ticket.leaveAt(ticket.leaseEnd);
  }
}

/** A lease needs no timer while its application lives, since that releases whatever it loses. */
class MemoryTicket implements Ticket {
  token = 0;
  grantedAt = 0;
  leaseEnd = 0;
  #keptUntil = 0;
  #place: Place<MemoryTicket> | undefined;
  readonly #queue: Queue;

  constructor(
    private readonly backend: MemoryBackend,
    readonly request: LockRequest,
    private readonly observer: TicketObserver,
  ) {
    const { queues } = backend.store;
    this.#queue = queues.get(request.key) ?? { holders: new Set(), waiters: new Line(), kind: request.kind };
    queues.set(request.key, this.#queue);
    backend.tickets.add(this);
    if (this.#queue.waiters.size === 0 && this.#allowed()) this.#grant();
    else {
      if (request.queue) {
        this.#place = this.#queue.waiters.join(this);
        this.#queue.timer?.ref();
      }
      observer.busy();
    }
  }

  renew(): void {
    const now = performance.now();
    this.leaseEnd = now + this.request.ttl;
    this.observer.held(this.token, now, this.request.ttl);
  }

  async keep(ms: number): Promise<void> {
    this.#keptUntil = Math.max(this.#keptUntil, performance.now() + ms);
  }

  async release(): Promise<void> {
    this.leaveAt(0);
  }

  leaveAt(moment: number): void {
    this.backend.tickets.delete(this);
    const left = Math.max(moment, this.#keptUntil) - performance.now();
    const { holders, waiters } = this.#queue;
    if (left > 0) {
      this.#queue.timer?.unref();
      this.#queue.timer = setTimeout(() => this.leaveAt(moment), Math.ceil(left));
      if (waiters.size === 0) this.#queue.timer.unref();
      return;
    }

    if (!holders.delete(this) && !this.#place) return;
    this.#leaveLine();
    while (waiters.first && waiters.first.#allowed()) waiters.first.#grant();
    if (holders.size === 0) this.backend.store.queues.delete(this.request.key);
  }

  #allowed(): boolean {
    const { holders, kind } = this.#queue;
    return (
      holders.size === 0 || (kind === this.request.kind && (kind === 'shared' || holders.size < this.request.limit))
    );
  }

  #grant(): void {
    this.#leaveLine();
    this.#queue.holders.add(this);
    this.#queue.kind = this.request.kind;
    this.grantedAt = Date.now();
    // Following the clock keeps tokens growing across a restart of the process.
    this.token = lastToken = Math.max(lastToken + 1, this.grantedAt * 1000);
    this.renew();
  }

  #leaveLine(): void {
    if (this.#place) this.#queue.waiters.leave(this.#place);
    this.#place = undefined;
    if (this.#queue.waiters.size === 0) this.#queue.timer?.unref();
  }
}
