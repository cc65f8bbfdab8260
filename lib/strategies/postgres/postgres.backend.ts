import { Recovery } from '../../core/server/recovery.js';
import type {
  Backend,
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
import { clearTimeout, realTimer, setTimeout } from '../shared/real-time.js';
import { CommandConnection } from './command-connection.js';
import type { Connection, Driver } from './connection.js';
import { fromHex, PAST_ALL, toHex } from './encoding.js';
import { Epochs } from './epochs.js';
import { serverFindings, type ServerFacts } from './findings.js';
import { Listener } from './listener.js';
import { inspect, list } from './operating.js';
import type { Settings } from './options.js';
import { Poller } from './poller.js';
import { Tickets, type PostgresTicket } from './postgres.ticket.js';
import { StepQueue, type Lane } from './step-queue.js';

/** A sweep also keeps the command connection in use, and finds out if it has been dropped. */
const SWEEP_EVERY = 5000;

/** One application's two connections: one for its steps, and one that listens for wake-ups. */
export class PostgresBackend implements Backend {
  readonly maxUnanswered = 512;
  readonly steps: StepQueue;
  readonly listener: Listener;
  readonly #tickets: Tickets;
  readonly #poller: Poller;
  /** The worker slots that this process has written. */
  readonly #slots = new Set<number>();
  /** What each stored key begins with, in hex digits. */
  readonly #namespace: string;
  #sweepTimer: NodeJS.Timeout | undefined;
  #closed = false;

  readonly results: Results = {
    request: (request, observer) =>
      this.#tickets.create(this.#stored(request.key), { ...request, queue: false }, observer, 'ask unless result'),
    read: (holder) => (holder as PostgresTicket).readResult(),
    store: (holder, result, ms, release) => (holder as PostgresTicket).store(result, ms, release),
    forget: async (key) =>
      (await this.steps.run('holders', { action: 'forget result', key: this.#stored(key) })) === true,
    expiry: async (key) => {
      const expiry = await this.steps.run<number | null>('reads', {
        action: 'result expiry',
        target: this.#stored(key),
      });
      return expiry === null ? undefined : new Date(expiry);
    },
  };

  readonly leases: Leases = {
    make: (holder, secret, ms) => (holder as PostgresTicket).makeLease(secret, ms),
    change: (key, token, secret, ms) =>
      this.steps.run('holders', { action: 'change lease', key: this.#stored(key), token, secret, ms }),
  };

  readonly ticks: TickRecords = {
    update: async (key, change) => void (await this.#updateRecord('tick', key, change)),
    list: async () => {
      const action = { action: 'list ticks', low: this.#namespace, high: this.#namespace + PAST_ALL };
      const records = await this.steps.run<[string, string][]>('reads', action);
      return new Map(records.map(([key, record]) => [fromHex(key.slice(this.#namespace.length)), fromHex(record)]));
    },
  };

  readonly turns: Turns = { reserve: (holder, count) => (holder as PostgresTicket).reserve(count) };

  readonly operating: Operating = {
    list: (prefix, limit) => list(this.steps, this.#namespace, toHex(prefix), limit),
    revoke: (key, token) => this.steps.run('holders', { action: 'revoke', key: this.#stored(key), token }, 'unsafe'),
    check: async () => {
      const polling = await this.listener.findings();
      const facts = await this.steps.run<ServerFacts>('reads', { action: 'server' });
      return [...polling, ...serverFindings(facts, this.steps.recovery !== undefined)];
    },
  };

  constructor(driver: Driver, connection: Connection, settings: Settings, context: StrategyContext) {
    this.#namespace = toHex(`${context.namespace ?? ''}/`);
    this.steps = new StepQueue(new CommandConnection(driver, connection, settings));
    this.#tickets = new Tickets(this.steps);
    this.#poller = new Poller(this.#tickets);
    this.listener = new Listener(driver, settings, this.#tickets, this.#poller, context.logger);
    this.#sweepIn(SWEEP_EVERY);
    if (settings.grace > 0) {
      const epochs = new Epochs(this.#tickets, this.#slots, this.listener, settings.grace);
      this.steps.recovery = new Recovery(epochs, context.restoreRecords, realTimer);
      this.steps.recovery.doubt();
    }
  }

  get polling(): boolean {
    return this.listener.polling;
  }

  request(request: LockRequest, observer: TicketObserver): Ticket {
    return this.#tickets.create(this.#stored(request.key), request, observer, 'ask');
  }

  inspect(key: string): Promise<LockState> {
    return inspect(this.steps, this.#stored(key));
  }

  async ping(): Promise<void> {
    await this.steps.run('reads', { action: 'ping' });
    await this.steps.recovery?.opened();
  }

  async updateSlot(slot: number, change: RecordChange): Promise<void> {
    // After a loss of data, a slot that seems free may be in use by a process that has yet to write it again.
    const isNew = slot >= 0 && !this.#slots.has(slot);
    if (isNew && this.steps.recovery?.verified) await this.steps.recovery.opened();
    const written = await this.#updateRecord('slot', `${slot}`, change, isNew ? 'requests' : undefined);
    if (written && isNew) this.#slots.add(slot);
  }

  async close(): Promise<void> {
    this.#closed = true;
    clearTimeout(this.#sweepTimer);
    this.steps.recovery?.close();
    this.#poller.close();
    this.listener.close();
    this.steps.close();
  }

  #stored(key: string): string {
    return this.#namespace + toHex(key);
  }

  /** Resolves to whether it wrote the record. */
  async #updateRecord(kind: 'slot' | 'tick', name: string, change: RecordChange, lane?: Lane): Promise<boolean> {
    const key = this.#stored(name);
    for (;;) {
      const read = { action: `read ${kind}`, target: key };
      const [stored, now] = await this.steps.run<[string | null, number]>(lane ?? 'reads', read);
      const record = change(stored === null ? undefined : fromHex(stored), Math.floor(now));
      if (record === undefined) return false;
      const replace = { action: `replace ${kind}`, key, expected: stored ?? undefined, value: toHex(record) };
      if (await this.steps.run(lane ?? 'holders', replace, 'unsafe')) return true;
    }
  }

  #sweepIn(delay: number): void {
    if (this.#closed) return;
    this.#sweepTimer = setTimeout(async () => {
      // A check tells the server that this process polls.
      if (this.polling) this.steps.recovery?.check();
      const more = await this.steps.run<boolean>('reads', { action: 'sweep' }).catch(() => false);
      this.#sweepIn(more ? 20 : SWEEP_EVERY);
    }, delay);
  }
}
