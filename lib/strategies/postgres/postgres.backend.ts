import type { BackendUnavailableError } from '../../core/errors.js';
import type { Recovery } from '../../core/server/recovery.js';
import type {
  Backend,
  Finding,
  Leases,
  LockRequest,
  LockState,
  Operating,
  RecordChange,
  Results,
  StrategyContext,
  Ticket,
  TicketObserver,
  TickRecords,
  Turns,
} from '../../core/strategy.js';
import { clearTimeout, setTimeout, soon } from '../shared/real-time.js';
import { CommandConnection, type CommandOwner } from './command-connection.js';
import { Connection, type Driver } from './connection.js';
import { fromHex, PAST_ALL, randomId, toHex } from './encoding.js';
import { Epochs, type EpochsOwner, type StoredEpoch } from './epochs.js';
import { notListeningFinding, serverFindings, undeliveredFinding, type ServerFacts } from './findings.js';
import { Listener } from './listener.js';
import { inspect, list } from './operating.js';
import type { Settings } from './options.js';
import { Poller } from './poller.js';
import { PostgresTicket, type Observer } from './postgres.ticket.js';
import { enrolment } from './sql/epoch.sql.js';
import { CHANNEL } from './sql/tables.sql.js';
import { StepQueue, type Lane, type StepQueueOwner } from './step-queue.js';

/** A sweep also keeps the command connection in use, and finds out if it has been dropped. */
const SWEEP_EVERY = 5000;

/** One application's two connections: one for its steps, and one that listens for wake-ups. */
export class PostgresBackend implements Backend, EpochsOwner, StepQueueOwner, CommandOwner {
  readonly maxUnanswered = 512;
  readonly process = randomId();
  readonly tickets = new Map<number, PostgresTicket>();
  readonly waiters = new Set<PostgresTicket>();
  readonly slots = new Set<number>();
  readonly steps: StepQueue;
  readonly listener: Listener;
  lastRequest = 0;
  highestToken = 0;
  readonly #poller = new Poller(this);
  /** What each stored key begins with, in hex digits. */
  readonly #namespace: string;
  readonly #epochs: Epochs | undefined;
  #sweepTimer: NodeJS.Timeout | undefined;
  #closed = false;

  readonly results: Results = {
    request: (request, observer) => this.#ticket({ ...request, queue: false }, observer, 'ask unless result'),
    read: (holder) => (holder as PostgresTicket).readResult(),
    store: (holder, result, ms, release) => (holder as PostgresTicket).store(result, ms, release),
    forget: async (key) =>
      (await this.steps.run('holders', { action: 'forget result', key: this.#stored(key) })) !== null,
    expiry: async (key) => {
      const expiry = await this.steps.run<number | null>('reads', { action: 'result expiry', key: this.#stored(key) });
      return expiry === null ? undefined : new Date(expiry);
    },
  };

  readonly leases: Leases = {
    make: (holder, secret, ms) => (holder as PostgresTicket).makeLease(secret, ms),
    change: async (key, token, secret, ms) =>
      (await this.steps.run('holders', { action: 'change lease', key: this.#stored(key), token, secret, ms })) !== null,
  };

  readonly ticks: TickRecords = {
    update: async (key, change) => void (await this.#updateRecord('tick', key, change)),
    list: async () => {
      const action = { action: 'list ticks', key: this.#namespace, high: this.#namespace + PAST_ALL };
      const records = await this.steps.run<[string, string][]>('reads', action);
      return new Map(records.map(([key, record]) => [fromHex(key.slice(this.#namespace.length)), fromHex(record)]));
    },
  };

  readonly turns: Turns = { reserve: (holder, count) => (holder as PostgresTicket).reserve(count) };

  readonly operating: Operating = {
    list: (prefix, limit) => list(this.steps, this.#namespace, toHex(prefix), limit),
    revoke: async (key, token) => {
      const tokens = await this.steps.run('holders', { action: 'revoke', key: this.#stored(key), token }, 'unsafe');
      return tokens?.split(' ').map(Number) ?? [];
    },
    check: () => this.#check(),
  };

  constructor(driver: Driver, connection: Connection, settings: Settings, context: StrategyContext) {
    const { namespace, logger } = context;
    const { schema, grace } = settings;
    this.#namespace = toHex(`${namespace ?? ''}/`);
    this.steps = new StepQueue(new CommandConnection(driver, connection, settings, this), this);
    if (grace > 0) this.#epochs = new Epochs(this, grace, context.restoreRecords);
    let warned = false;
    const open = (): Connection => new Connection(driver, settings.direct ?? settings.commands);
    this.listener = new Listener(open, CHANNEL + this.process, grace > 0 ? enrolment(schema, this.process) : '', {
      notify: (payload) => this.steps.run('reads', { action: 'notify', payload }),
      notified: (payload) => this.#notified(payload),
      changed: () => {
        this.steps.repeatReleases();
        this.recovery?.check();
        if (this.tickets.size > 0) this.#poller.pollNow();
      },
      undelivered: () => {
        const { message, remedy } = undeliveredFinding(`${this.listener.server}`);
        if (!warned) logger.warn(`${message} ${remedy}`);
        warned = true;
        soon(() => this.recovery?.check());
      },
    });
    this.#sweepIn(SWEEP_EVERY);
    this.recovery?.doubt();
  }

  get recovery(): Recovery<StoredEpoch> | undefined {
    return this.#epochs?.recovery;
  }

  get listenerId(): number | undefined {
    return this.listener.id;
  }

  get polling(): boolean {
    return this.listener.tested && this.listener.id === undefined;
  }

  request(request: LockRequest, observer: TicketObserver): Ticket {
    const ticket = this.#ticket(request, observer, 'ask');
    const { outage } = this.steps;
    // A request that tries once would end here, though the server may be back. It hears how the next attempt goes.
    if (outage && request.queue) ticket.outage(outage.failure.toError(), outage.since);
    return ticket;
  }

  inspect(key: string): Promise<LockState> {
    return inspect(this.steps, this.#stored(key));
  }

  async ping(): Promise<void> {
    await this.steps.run('reads', { action: 'ping' });
    await this.recovery?.opened();
  }

  async updateSlot(slot: number, change: RecordChange): Promise<void> {
    // After a loss of data, a slot that seems free may be in use by a process that has yet to write it again.
    const isNew = slot >= 0 && !this.slots.has(slot);
    if (isNew && this.recovery?.verified) await this.recovery.opened();
    const written = await this.#updateRecord('slot', `${slot}`, change, isNew ? 'requests' : undefined);
    if (written && isNew) this.slots.add(slot);
  }

  async close(): Promise<void> {
    this.#closed = true;
    clearTimeout(this.#sweepTimer);
    this.recovery?.close();
    this.#poller.close();
    this.listener.close();
    this.steps.close();
  }

  watch(): void {
    this.#poller.watch();
  }

  granted(request: number, token: number, since: number): void {
    this.tickets.get(request)?.granted(token, since);
  }

  outage(error: BackendUnavailableError, since?: number): void {
    this.#epochs?.forgetAnnouncement();
    for (const ticket of this.tickets.values()) ticket.outage(error, since);
  }

  #stored(key: string): string {
    return this.#namespace + toHex(key);
  }

  #ticket(request: LockRequest, observer: Observer, action: 'ask' | 'ask unless result'): PostgresTicket {
    const ticket = new PostgresTicket(++this.lastRequest, this.#stored(request.key), request, observer, this, action);
    this.#epochs?.announce(ticket);
    return ticket;
  }

  /** Resolves to whether it wrote the record. */
  async #updateRecord(kind: 'slot' | 'tick', name: string, change: RecordChange, lane?: Lane): Promise<boolean> {
    const key = this.#stored(name);
    for (;;) {
      const [stored, now] = await this.steps.run<[string | null, number]>(lane ?? 'reads', {
        action: `read ${kind}`,
        key,
      });
      const record = change(stored === null ? undefined : fromHex(stored), Math.floor(now));
      if (record === undefined) return false;
      const action = { action: `replace ${kind}`, key, expected: stored ?? undefined, value: toHex(record) };
      if (await this.steps.run(lane ?? 'holders', action, 'unsafe')) return true;
    }
  }

  async #check(): Promise<Finding[]> {
    const { listener } = this;
    while (!listener.tested && !this.#closed) await new Promise((resolve) => setTimeout(resolve, 20));
    const findings = serverFindings(
      await this.steps.run<ServerFacts>('reads', { action: 'server' }),
      this.recovery !== undefined,
    );
    if (!this.polling) return findings;
    return [(listener.undelivered > 0 ? undeliveredFinding : notListeningFinding)(`${listener.server}`), ...findings];
  }

  #notified(payload: string): void {
    const [news, request, token, grantedAt] = payload.split(' ');
    if (news === 'revoked') this.tickets.get(Number(request))?.revoked();
    if (news === 'epoch') this.recovery?.check();
    if (news === 'granted')
      this.tickets.get(Number(request))?.notified(Number(token), this.steps.localTimeBefore(Number(grantedAt)));
  }

  #sweepIn(delay: number): void {
    if (this.#closed) return;
    this.#sweepTimer = setTimeout(async () => {
      // A check tells the server that this process polls.
      if (this.polling) this.recovery?.check();
      const more = await this.steps.run<boolean>('reads', { action: 'sweep' }).catch(() => false);
      this.#sweepIn(more ? 20 : SWEEP_EVERY);
    }, delay);
  }
}
