import { BackendUnavailableError } from '../core/errors.js';
import { MemoryBackend } from '../strategies/memory/memory.backend.js';
import type {
  Backend,
  Leases,
  LockRequest,
  LockState,
  Operating,
  RecordChange,
  Results,
  Ticket,
  TicketObserver,
  TickRecords,
  Turns,
} from '../core/strategy.js';

/** One request, as the test's controls see it. */
interface Entry extends Ticket {
  readonly key: string;
  readonly observer: TicketObserver;
  state: 'waiting' | 'holding' | 'done';
  /** Missing until the request has reached the server. */
  ticket?: Ticket;
}

const DEAF: TicketObserver = { held() {}, busy() {}, lost() {}, failed() {} };

const outage = (): BackendUnavailableError => new BackendUnavailableError('The test made the backend unavailable.');

/** `memory()`, with faults on demand. It answers without a timer, so fake timers don't hold it up. */
export class TestBackend implements Backend {
  readonly #server = new MemoryBackend();
  readonly #entries = new Set<Entry>();
  readonly #rivals = new Map<string, Ticket>();
  /** During an outage: what the server will get once it is back. */
  #backlog: (() => void)[] | undefined;

  /** Has a rival queue for `key` and keep it, or let it go. */
  setBusy(key: string, busy: boolean): void {
    if (busy && !this.#rivals.has(key)) {
      const rival: TicketObserver = { ...DEAF, lost: () => this.setBusy(key, false) };
      this.#rivals.set(key, this.#server.request({ key, kind: 'exclusive', limit: 1, ttl: 0, queue: true }, rival));
    } else if (!busy) {
      const rival = this.#rivals.get(key);
      this.#rivals.delete(key);
      this.#send(() => void rival?.release());
    }
  }

  setAvailable(available: boolean): void {
    const backlog = this.#backlog ?? [];
    this.#backlog = available ? undefined : backlog;
    if (available) for (const step of backlog) step();
    else for (const { observer, state } of this.#entries) if (state === 'waiting') observer.failed(outage());
  }

  /** Takes `key`, or every key, from its holders, and returns how many there were. */
  revoke(key?: string): number {
    const holders = [...this.#entries].filter((entry) => entry.state === 'holding' && (key ?? entry.key) === entry.key);
    for (const { observer } of holders) observer.lost();
    return holders.length;
  }

  readonly results: Results = {
    request: (request, observer) =>
      this.#enter(request.key, observer, (relay) =>
        this.#server.results.request(request, { ...relay, found: (result) => observer.found(result) }),
      ),
    read: (holder: Entry) => this.#ask(() => this.#server.results.read(holder.ticket!)),
    store: (holder: Entry, result, ms, release) =>
      this.#ask(() => {
        if (release) holder.state = 'done';
        return this.#server.results.store(holder.ticket!, result, ms, release);
      }),
    forget: this.#whileAvailable(this.#server.results.forget),
    expiry: this.#whileAvailable(this.#server.results.expiry),
  };

  readonly leases: Leases = {
    make: (holder: Entry, secret, ms) => this.#ask(() => this.#server.leases.make(holder.ticket!, secret, ms)),
    change: this.#whileAvailable(this.#server.leases.change),
  };

  readonly ticks: TickRecords = {
    update: this.#whileAvailable(this.#server.ticks.update),
    list: this.#whileAvailable(this.#server.ticks.list),
  };

  readonly turns: Turns = {
    reserve: (holder: Entry, count) => this.#ask(() => this.#server.turns.reserve(holder.ticket!, count)),
  };

  readonly operating: Operating = {
    list: this.#whileAvailable(this.#server.operating.list),
    revoke: this.#whileAvailable(this.#server.operating.revoke),
    check: this.#whileAvailable(this.#server.operating.check),
  };

  request(request: LockRequest, observer: TicketObserver): Ticket {
    return this.#enter(request.key, observer, (relay) => this.#server.request(request, relay));
  }

  inspect(key: string): Promise<LockState> {
    return this.#ask(() => this.#server.inspect(key));
  }

  ping(): Promise<void> {
    return this.#ask(() => this.#server.ping());
  }

  updateSlot(slot: number, change: RecordChange): Promise<void> {
    return this.#ask(() => this.#server.updateSlot(slot, change));
  }

  /** Nobody else shares this server, so there is nothing to hand on. */
  async close(): Promise<void> {}

  /** Has `request` reach the server, now or after the outage, and lets the test's controls see it. */
  #enter(key: string, observer: TicketObserver, request: (relay: TicketObserver) => Ticket): Ticket {
    const entry: Entry = {
      key,
      observer,
      state: 'waiting',
      renew: () => (this.#backlog ? observer.failed(outage()) : entry.ticket!.renew()),
      keep: (ms) => this.#ask(() => entry.ticket!.keep(ms)),
      // It resolves even in an outage: retries would outlive a test that never ends the outage.
      release: async () => {
        if (this.#entries.delete(entry)) this.#send(() => void entry.ticket?.release());
      },
    };
    const relay: TicketObserver = {
      ...DEAF,
      busy: () => observer.busy(),
      lost: (reason) => this.#entries.has(entry) && observer.lost(reason),
      held: (...grant) => {
        if (!this.#entries.has(entry)) return;
        entry.state = 'holding';
        observer.held(...grant);
      },
    };
    this.#entries.add(entry);
    this.#send(() => this.#entries.has(entry) && (entry.ticket = request(relay)));
    if (this.#backlog) observer.failed(outage());
    return entry;
  }

  #whileAvailable<Args extends unknown[], T>(method: (...args: Args) => Promise<T>): (...args: Args) => Promise<T> {
    return (...args) => this.#ask(() => method(...args));
  }

  #send(step: () => void): void {
    if (this.#backlog) this.#backlog.push(step);
    else step();
  }

  #ask<T>(question: () => Promise<T>): Promise<T> {
    return this.#backlog ? Promise.reject(outage()) : question();
  }
}
