import type {
  Backend,
  Leases,
  LockRequest,
  Operating,
  RecordChange,
  Results,
  Ticket,
  TicketObserver,
  TickRecords,
  Turns,
} from 'nestjs-distributed';
import type { Epoch } from '../../lib/core/server/recovery.js';
import { ModelConnection, type Recoverable, type Route } from './connection.js';
import { EPOCH, type Timer } from './process.js';
import type { ModelServer, Owner, Standing } from './server.js';

/** The pause before a request that failed is sent again, and the longest between two polls of a waiter. */
const RETRY = 100;
const LONGEST_POLL = 1000;
/** A process learns of the opening by a check, so its callers are told to wait this much longer than the epoch is closed. */
const OPENING_MARGIN = 500;

/** The client of the model server. It uses the freedom that the contract leaves a strategy, as the seed decides. */
export class ModelBackend implements Backend {
  readonly connection: ModelConnection;
  #ownSlot: number | undefined;

  constructor(
    readonly route: Route,
    readonly maxUnanswered: number | undefined,
  ) {
    this.connection = new ModelConnection(route);
  }

  request(request: LockRequest, observer: TicketObserver): Ticket {
    return new ModelTicket(this, request, observer);
  }

  inspect = (key: string) => this.call((server) => server.inspect(key));
  ping = () => this.call(() => {});
  updateSlot = async (slot: number, change: RecordChange) => {
    const isNew = slot >= 0 && slot !== this.#ownSlot;
    if ((await this.#update(this.route.server.slots, slot, change, 'slotTime', isNew)) && isNew) this.#ownSlot = slot;
  };

  readonly results: Results = {
    request: (request, observer) => new ModelTicket(this, request, observer, (result) => observer.found(result)),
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
    update: async (key, change) => void (await this.#update(this.route.server.ticks, key, change, 'time')),
    list: () => this.call((server) => new Map(server.ticks)),
  };

  readonly turns: Turns = {
    reserve: (holder, count) => this.call((server) => server.reserve(holder as ModelTicket, count)),
  };

  readonly operating: Operating = {
    list: (prefix, limit) => this.call((server) => server.list(prefix, limit)),
    revoke: (key, token) => this.call((server) => server.revoke(key, token)),
    check: async () => [],
  };

  async close() {
    for (const ticket of this.connection.tickets) (ticket as ModelTicket).silence();
    this.connection.close();
  }

  call<T>(operation: (server: ModelServer) => T) {
    return this.connection.call(operation);
  }

  /** Reads a record, and writes the new one if the stored one is still the same. It resolves to whether it wrote. */
  async #update<Key>(
    records: Map<Key, string>,
    key: Key,
    change: RecordChange,
    clock: 'time' | 'slotTime',
    onlyIfOpen = false,
  ) {
    for (;;) {
      const [stored, now] = await this.call((server) => [records.get(key), server[clock]] as const);
      const record = change(stored, now);
      if (record === undefined) return false;
      const outcome = await this.call(({ epochs }) => {
        if (onlyIfOpen && !epochs.open) return 'closed';
        return records.get(key) === stored && records.set(key, record) && 'written';
      });
      if (outcome === 'written') return true;
      if (outcome === 'closed') await this.connection.recovery.opened();
    }
  }
}

class ModelTicket implements Ticket, Owner, Recoverable {
  #token = 0;
  /** Until when the server has promised the grant. */
  #expiry = 0;
  /** Its holder has stopped holding, but storing its result still needs the grant. */
  #storing = false;
  #awaitsOpening = false;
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
    /** Only a request for the result or the lock has it. */
    private readonly found?: (result: string) => void,
  ) {
    backend.connection.tickets.add(this);
    this.renew();
  }

  get granted() {
    return this.#token > 0;
  }

  /** Also makes the request, and keeps its place. */
  renew() {
    const { process, server, unavailable } = this.backend.route;
    process.clearTimer(this.#timer);
    if (this.#silent) return;
    const [sentAt, granted] = [process.monotonic(), this.granted];
    const failed = () => {
      if (this.#silent) return;
      if (!this.granted) this.#askAfter(RETRY);
      this.#toldBusy = false;
      this.observer.failed(unavailable());
    };
    this.backend.connection.send(
      () => (this.found && !granted ? server.askUnlessStored(this) : server.ask(this)),
      (standing) => this.#hear(standing, sentAt),
      failed,
    );
  }

  /** Runs on the server. The client either takes its word for an old grant, or asks. */
  wake(standing: Standing) {
    const { process, network, server } = this.backend.route;
    const { id } = server.epochs;
    network.wake(process, () => {
      if (standing === 'revoked') this.#hear(standing, 0);
      else if (this.granted) return;
      else if (!this.backend.connection.trustedEpochs.has(id)) this.renew();
      else if (this.#waitingAt !== undefined && process.random.chance(0.7)) this.#hear(standing, this.#waitingAt);
      else this.renew();
    });
  }

  reclaim() {
    if (!this.granted) return undefined;
    const { connection, route } = this.backend;
    const inUse = this.#storing ? route.process.monotonic() < this.#expiry : this.observer.holds!();
    if (!inUse) return void this.#hear('lost', 0);
    const { id } = connection.recovery.epoch!;
    // If the server has lost its data again, the next epoch has its own reclaim.
    return connection
      .callAhead((server) => server.epochs.id !== id || server.reclaim(this, this.#token))
      .then((stands) => void (stands || this.#hear('lost', 0)));
  }

  resume({ closedFor }: Epoch) {
    if (!this.#awaitsOpening) return;
    if (closedFor > 0) return this.observer.recovering?.(closedFor + OPENING_MARGIN);
    this.#awaitsOpening = false;
    this.renew();
  }

  async keep(ms: number) {
    if (!(await this.backend.call((server) => server.keep(this, ms)))) this.#hear('lost', 0);
  }

  read() {
    const number = ++this.#reads;
    return this.backend.call((server) => server.readResult(this, number));
  }

  async store(result: string, ms: number, release: boolean) {
    this.#storing ||= release;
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
    this.backend.connection.tickets.delete(this);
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
      this.#token = standing.token;
      this.#expiry = Math.max(this.#expiry, since + request.ttl);
      this.backend.route.process.clearTimer(this.#timer);
      observer.held(standing.token, since, request.ttl);
    } else if (standing === 'closed') {
      this.#awaitsOpening = true;
      observer.recovering?.(this.backend.connection.recovery.epoch!.closedFor + OPENING_MARGIN);
    } else if (standing !== 'busy') {
      observer.lost(standing === 'revoked' ? standing : undefined);
    } else if (!this.granted) {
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
