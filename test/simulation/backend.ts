import type {
  Backend,
  BackendUnavailableError,
  Leases,
  LockRequest,
  Operating,
  RecordChange,
  Results,
  Ticket,
  TicketObserver,
  TickRecords,
} from 'nestjs-distributed';
import type { Network } from './network.js';
import { EPOCH, type SimulatedProcess, type Timer } from './process.js';
import type { ModelServer, Owner, Standing } from './server.js';

/** The pause before a request that failed is sent again, and the longest between two polls of a waiter. */
const RETRY = 100;
const LONGEST_POLL = 1000;

/** What one application needs to reach the model server. */
export interface Route {
  readonly process: SimulatedProcess;
  readonly network: Network;
  readonly server: ModelServer;
  unavailable(): BackendUnavailableError;
}

/** The client of the model server. It uses the freedom that the contract leaves a strategy, as the seed decides. */
export class ModelBackend implements Backend {
  readonly #tickets = new Set<ModelTicket>();
  readonly #unanswered = new Set<() => void>();
  #closed = false;

  constructor(
    readonly route: Route,
    readonly maxUnanswered: number | undefined,
  ) {}

  request(request: LockRequest, observer: TicketObserver): Ticket {
    return new ModelTicket(this, request, observer, this.#tickets);
  }

  inspect = (key: string) => this.call((server) => server.inspect(key));
  ping = () => this.call(() => {});
  updateSlot = (slot: number, change: RecordChange) => this.#update(this.route.server.slots, slot, change, 'slotTime');

  readonly results: Results = {
    request: (request, observer) =>
      new ModelTicket(this, request, observer, this.#tickets, (result) => observer.found(result)),
    read: (holder) => (holder as ModelTicket).read(),
    store: (holder, result, ms, release) => (holder as ModelTicket).store(result, ms, release),
    forget: (key) => this.call((server) => server.forgetResult(key)),
    expiry: (key) =>
      this.call((server) => server.stored(key)).then((stored) => stored && new Date(EPOCH + stored.until)),
  };

  readonly leases: Leases = {
    make: (holder, secret, ms) => this.call((server) => server.makeLease(holder as ModelTicket, secret, ms)),
    change: (key, token, secret, ms) => this.call((server) => server.changeLease(key, token, secret, ms)),
  };

  readonly ticks: TickRecords = {
    update: (key, change) => this.#update(this.route.server.ticks, key, change, 'time'),
    list: () => this.call((server) => new Map(server.ticks)),
  };

  readonly operating: Operating = {
    list: (prefix, limit) => this.call((server) => server.list(prefix, limit)),
    revoke: (key, token) => this.call((server) => server.revoke(key, token)),
    check: async () => [],
  };

  async close() {
    this.#closed = true;
    for (const ticket of this.#tickets) ticket.silence();
    for (const fail of this.#unanswered) fail();
  }

  call<T>(operation: (server: ModelServer) => T) {
    const { process, network, server, unavailable } = this.route;
    return new Promise<T>((resolve, reject) => {
      const fail = () => (this.#unanswered.delete(fail), reject(unavailable()));
      if (this.#closed) return fail();
      this.#unanswered.add(fail);
      const answered = (answer: T) => (this.#unanswered.delete(fail), resolve(answer));
      network.send(process, () => operation(server), answered, fail);
    });
  }

  /** Reads a record, and writes the new one if the stored one is still the same. */
  async #update<Key>(records: Map<Key, string>, key: Key, change: RecordChange, clock: 'time' | 'slotTime') {
    for (;;) {
      const [stored, now] = await this.call((server) => [records.get(key), server[clock]] as const);
      const record = change(stored, now);
      if (record === undefined || (await this.call(() => records.get(key) === stored && records.set(key, record))))
        return;
    }
  }
}

class ModelTicket implements Ticket, Owner {
  #granted = false;
  #silent = false;
  #toldBusy = false;
  #released = false;
  #reads = 0;
  #timer: Timer | undefined;
  /** When the latest request was sent which found it waiting. A grant comes after that. */
  #waitingAt: number | undefined;

  constructor(
    private readonly backend: ModelBackend,
    readonly request: LockRequest,
    private readonly observer: TicketObserver,
    private readonly open: Set<ModelTicket>,
    /** Only a request for the result or the lock has it. */
    private readonly found?: (result: string) => void,
  ) {
    open.add(this);
    this.renew();
  }

  /** Also makes the request, and keeps its place. */
  renew() {
    const { process, network, server, unavailable } = this.backend.route;
    process.clearTimer(this.#timer);
    if (this.#silent) return;
    const [sentAt, granted] = [process.monotonic(), this.#granted];
    const failed = () => {
      if (this.#silent) return;
      if (!this.#granted) this.#askAfter(RETRY);
      this.#toldBusy = false;
      this.observer.failed(unavailable());
    };
    network.send(
      process,
      () => (this.found && !granted ? server.askUnlessStored(this) : server.ask(this)),
      (standing) => this.#hear(standing, sentAt),
      failed,
    );
  }

  /** Runs on the server. The client either takes its word for an old grant, or asks. */
  wake(standing: Standing) {
    const { process, network } = this.backend.route;
    network.wake(process, () => {
      if (standing === 'revoked') this.#hear(standing, 0);
      else if (this.#granted) return;
      else if (this.#waitingAt !== undefined && process.random.chance(0.7)) this.#hear(standing, this.#waitingAt);
      else this.renew();
    });
  }

  async keep(ms: number) {
    if (!(await this.backend.call((server) => server.keep(this, ms)))) this.#hear('lost', 0);
  }

  read() {
    const number = ++this.#reads;
    return this.backend.call((server) => server.readResult(this, number));
  }

  async store(result: string, ms: number, release: boolean) {
    const outcome = await this.backend.call((server) => server.storeResult(this, result, ms, release));
    this.#released ||= release;
    return outcome;
  }

  async release() {
    this.silence();
    if (!this.#released) await this.backend.call((server) => server.release(this));
  }

  silence() {
    this.#silent = true;
    this.open.delete(this);
    this.backend.route.process.clearTimer(this.#timer);
  }

  #hear(standing: Standing | { result: string }, since: number) {
    const { observer, request } = this;
    if (this.#silent) return;
    if (typeof standing === 'object' && 'result' in standing) {
      this.silence();
      this.#released = true;
      this.found!(standing.result);
    } else if (typeof standing === 'object') {
      this.#granted = true;
      this.backend.route.process.clearTimer(this.#timer);
      observer.held(standing.token, since, request.ttl);
    } else if (standing !== 'busy') {
      observer.lost(standing === 'revoked' ? standing : undefined);
    } else if (!this.#granted) {
      this.#waitingAt = since;
      if (request.queue) this.#askAfter(Math.min(request.ttl / 3, LONGEST_POLL));
      if (this.#toldBusy) return;
      this.#toldBusy = true;
      observer.busy();
    }
  }

  #askAfter(ms: number) {
    const { process } = this.backend.route;
    process.clearTimer(this.#timer);
    this.#timer = process.setTimer(() => this.renew(), ms);
  }
}
