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
} from '../../core/strategy.js';
import { MemoryTicket, wakeAfter, type Queue } from './memory.ticket.js';

/** What a server would keep for one namespace. */
export class MemoryStore {
  readonly queues = new Map<string, Queue>();
  readonly slots = new Map<number, string>();
  readonly ticks = new Map<string, string>();
  readonly #results = new Map<string, { text: string; until: number; timer?: NodeJS.Timeout }>();

  /** The result of `key`, unless its time is up. `until` is a reading of `performance.now()`. */
  resultOf(key: string): { text: string; until: number } | undefined {
    const result = this.#results.get(key);
    return result && performance.now() < result.until ? result : undefined;
  }

  storeResult(key: string, text: string, ms: number): void {
    this.deleteResult(key);
    this.#results.set(key, { text, until: performance.now() + ms });
    this.#freeWhenDue(key);
  }

  deleteResult(key: string): void {
    clearTimeout(this.#results.get(key)?.timer);
    this.#results.delete(key);
  }

  #freeWhenDue(key: string): void {
    const result = this.#results.get(key)!;
    const left = result.until - performance.now();
    if (left > 0) result.timer = wakeAfter(left, () => this.#freeWhenDue(key)).unref();
    else this.#results.delete(key);
  }
}

export class MemoryBackend implements Backend {
  /** Those that its application has yet to release. */
  protected readonly tickets = new Set<MemoryTicket>();

  constructor(private readonly store = new MemoryStore()) {}

  readonly results: Results = {
    request: (request, observer) => {
      const result = this.store.resultOf(request.key);
      if (!result) return this.request({ ...request, queue: false }, observer);
      observer.found(result.text);
      return { renew() {}, async keep() {}, async release() {} };
    },
    read: async (holder: MemoryTicket) => {
      holder.forgotten = false;
      return this.store.resultOf(holder.key)?.text;
    },
    store: async (holder: MemoryTicket, result, ms, release) => {
      if (this.store.resultOf(holder.key)?.text !== result) {
        if (!holder.stands) return 'lost';
        if (!holder.forgotten) this.store.storeResult(holder.key, result, ms);
      }
      if (release) void holder.release();
      return holder.forgotten ? 'forgotten' : 'stored';
    },
    forget: async (key) => {
      const existed = this.store.resultOf(key) !== undefined;
      this.store.deleteResult(key);
      for (const holder of this.#holdersOf(key)) holder.forgotten = true;
      return existed;
    },
    expiry: async (key) => {
      const result = this.store.resultOf(key);
      return result && new Date(Date.now() + result.until - performance.now());
    },
  };

  readonly leases: Leases = {
    make: async (holder: MemoryTicket, secret, ms) => holder.makeLease(secret, ms),
    change: async (key, token, secret, ms) => {
      const [holder] = this.#holdersOf(key);
      return holder?.token === token && holder.changeLease(secret, ms);
    },
  };

  readonly ticks: TickRecords = {
    update: async (key, change) => update(this.store.ticks, key, change),
    list: async () => new Map(this.store.ticks),
  };

  readonly turns: Turns = { reserve: async (holder: MemoryTicket, count) => holder.reserve(count) };

  readonly operating: Operating = {
    list: async (prefix, limit) =>
      [...this.store.queues.keys()]
        .filter((key) => key.startsWith(prefix) && this.#queueOf(key))
        .map((key) => ({ key, ...this.#stateOf(key) }))
        .sort((a, b) => b.waiting - a.waiting)
        .slice(0, limit),
    revoke: async (key, token) => {
      const holders = this.#holdersOf(key).filter((each) => token === undefined || each.hasToken(token));
      for (const holder of holders) holder.revoke();
      return holders.map((holder) => holder.token);
    },
    check: async () => [],
  };

  request(request: LockRequest, observer: TicketObserver): Ticket {
    this.#queueOf(request.key);
    return new MemoryTicket(request, observer, this.store.queues, this.tickets);
  }

  async inspect(key: string): Promise<LockState> {
    return this.#stateOf(key);
  }

  async ping(): Promise<void> {}

  async updateSlot(slot: number, change: RecordChange): Promise<void> {
    update(this.store.slots, slot, change);
  }

  async close(): Promise<void> {
    for (const ticket of this.tickets) ticket.abandon();
  }

  /** A timer may be late, so this first frees a key whose time is up. */
  #queueOf(key: string): Queue | undefined {
    for (const ticket of this.store.queues.get(key)?.timers.keys() ?? []) ticket.leaveIfDue();
    return this.store.queues.get(key);
  }

  #holdersOf(key: string): MemoryTicket[] {
    return [...(this.#queueOf(key)?.holders ?? [])];
  }

  #stateOf(key: string): LockState {
    return {
      holders: this.#holdersOf(key).map((holder) => holder.describe()),
      waiting: this.store.queues.get(key)?.waiters.size ?? 0,
    };
  }
}

function update<Key>(records: Map<Key, string>, key: Key, change: RecordChange): void {
  const record = change(records.get(key), Date.now());
  if (record !== undefined) records.set(key, record);
}
