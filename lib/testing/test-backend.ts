import { ignore } from '../core/caught.js';
import { BackendUnavailableError } from '../core/errors.js';
import { ConnectedStrategy } from '../core/server/connected-strategy.js';
import type { Priority } from '../core/server/scheduler.js';
import { UnreachedServer } from '../core/server/unreached-server.js';
import type { Backend, LockRequest, Ticket, TicketObserver } from '../core/strategy.js';
import { MemoryBackend } from '../strategies/memory/memory.backend.js';
import type { MemoryTicket } from '../strategies/memory/memory.ticket.js';

const OUTAGE = 'The test made the backend unavailable.';

/** `memory()`, with faults on demand. It answers without a timer, so fake timers don't hold it up. */
export class TestBackend extends MemoryBackend {
  /** Set during an outage. It fails the requests of `once`, and has them made again when the outage ends. */
  outage: UnreachedServer | undefined;
  readonly #rivals = new Map<string, Ticket>();

  constructor() {
    super();
    const { request } = this.results;
    this.results.request = (wanted, observer) => this.outage?.request(observer) ?? request(wanted, observer);
  }

  /** Has a rival queue for `key` and keep it, or let it go. */
  setBusy(key: string, busy: boolean): void {
    const rival = this.#rivals.get(key);
    if (!busy) {
      this.#rivals.delete(key);
      void rival?.release();
    } else if (!rival) {
      const observer = { held: ignore, busy: ignore, failed: ignore, lost: () => this.setBusy(key, false) };
      const waiters = this.#ticketsFor(key).filter((ticket) => !ticket.observer.holds?.());
      this.#rivals.set(key, super.request({ key, kind: 'exclusive', limit: 1, ttl: 0, queue: true }, observer));
      // In an outage a waiter may have been granted the key unawares. So the waiters queue again, behind the rival.
      if (this.outage) for (const waiter of waiters) waiter.observer.lost();
    }
  }

  /** Waiters hear of it at once, and holders at their next renewal. */
  beginOutage(): void {
    this.outage = new UnreachedServer();
    this.outage.fail(OUTAGE);
    const waiters = [...this.tickets].filter(({ stands }) => !stands);
    for (const { observer } of waiters) observer.failed(new BackendUnavailableError(OUTAGE));
  }

  /** Each ticket hears what has become of it, since a waiter may have been granted its key meanwhile. */
  endOutage(): void {
    const { outage } = this;
    this.outage = undefined;
    for (const ticket of this.tickets) {
      if (ticket.stands) ticket.renew();
      else ticket.observer.busy();
    }
    outage?.reached();
  }

  /** Takes `key` from its holders, and returns how many there were. */
  revoke(key: string): number {
    const holders = this.#ticketsFor(key).filter(({ observer }) => observer.holds?.());
    for (const { observer } of holders) observer.lost();
    return holders.length;
  }

  /** In an outage a request still takes its place in the queue, but each answer reaches the observer as a failure. */
  override request(request: LockRequest, observer: TicketObserver): Ticket {
    const fail = (): void => observer.failed(new BackendUnavailableError(OUTAGE));
    return super.request(request, {
      held: (...grant) => (this.outage ? fail() : observer.held(...grant)),
      busy: () => (this.outage ? fail() : observer.busy()),
      lost: (reason) => observer.lost(reason),
      failed: (error) => observer.failed(error),
      holds: () => observer.holds?.() ?? false,
    });
  }

  /** Nobody else shares this server, so there is nothing to hand on. */
  override async close(): Promise<void> {}

  #ticketsFor(key: string): MemoryTicket[] {
    return [...this.tickets].filter((ticket) => ticket.key === key);
  }
}

/** The core sends every request that has no ticket through `ask`, so this is where an outage fails those. */
export class TestStrategy extends ConnectedStrategy {
  declare backend: TestBackend;

  override ask<T>(priority: Priority, key: string, send: (backend: Backend) => Promise<T>, timeout?: number) {
    const sendOrFail = (): Promise<T> =>
      this.backend.outage ? Promise.reject(new BackendUnavailableError(OUTAGE)) : send(this.backend);
    return super.ask(priority, key, sendOrFail, timeout);
  }
}
