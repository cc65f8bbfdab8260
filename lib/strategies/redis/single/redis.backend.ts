import type { Cluster, Redis } from 'ioredis';
import type {
  Backend,
  Leases,
  LockRequest,
  LockState,
  RecordChange,
  Results,
  Ticket,
  TicketObserver,
  TickRecords,
} from '../../../core/strategy.js';
import { clearTimeout, setTimeout } from '../../shared/real-time.js';
import { failureOfRehearsal, ignore, type Rehearsal } from '../connection/failures.js';
import type { ServerConnection, ServerOptions } from '../connection/server-connection.js';
import { processName, type Names } from '../names.js';
import { CHANNEL } from '../prelude.lua.js';
import { pollForRevocations, retryInterval } from '../rechecks.js';
import { ClusterTopology } from './cluster.js';
import { LOCK_SCRIPT } from './lock.lua.js';
import { OneEndpoint } from './one-endpoint.js';
import { Operations } from './operations.js';
import { RedisTicket, type TicketHost } from './redis.ticket.js';
import { StepRunner } from './step-runner.js';
import type { Topology } from './topology.js';
import { WaitingRooms } from './waiting-room.js';

/** How many keys start-up tries, to reach every shard. */
const SHARD_SAMPLES = 32;

/** One application's locks and worker slots on a Redis master or Cluster. */
export class RedisBackend implements Backend, TicketHost {
  readonly maxUnanswered = 1024;
  readonly topology: Topology;
  readonly rooms: WaitingRooms;
  readonly runner: StepRunner;
  readonly confirms: boolean;
  readonly operating: Operations;
  /** By id. Not a Map, which would carry each short-lived ticket into the old generation. */
  readonly #tickets: Record<number, RedisTicket> = {};
  readonly #unanswered = new Set<RedisTicket>();
  #retry: NodeJS.Timeout | undefined;
  #retryDelay = retryInterval(0);
  readonly #stopPolling = pollForRevocations(() => this.#renewWithoutWakeUps());
  #lastId = 0;

  readonly results: Results = {
    request: (request, observer) => this.request(request, observer, (result) => observer.found(result)),
    read: (holder) => (holder as RedisTicket).readResult(),
    store: (holder, result, ms, release) => (holder as RedisTicket).store(result, ms, release),
    forget: async (key) => (await this.runner.runOnResult(this.names.lock(key), ['forget'])) === 1,
    expiry: async (key) => {
      const time = await this.runner.runOnResult<number>(this.names.lock(key), ['resultExpiry'], { unconfirmed: true });
      return time > 0 ? new Date(time) : undefined;
    },
  };

  readonly leases: Leases = {
    make: (holder, secret, ms) => (holder as RedisTicket).makeLease(secret, ms),
    change: async (key, token, secret, ms) => {
      const step = ['changeLease', `${token}`, secret ?? '', Math.ceil(ms)];
      return (await this.runner.run(this.names.lock(key), step, { priority: 'renewal', unconfirmed: ms === 0 })) === 1;
    },
  };

  /** Keys and records are stored as JSON strings, which have no lone surrogate and are never empty. */
  readonly ticks: TickRecords = {
    update: (key, change) =>
      this.#updateRecord(this.names.ticks, JSON.stringify(key), (stored, now) =>
        JSON.stringify(change(stored && JSON.parse(stored), now)),
      ),
    list: async () => {
      const records = new Map<string, string>();
      for (let cursor: string | undefined; cursor !== '0';) {
        const step = ['records', cursor ?? '0'];
        const [next, page]: [string, string[]] = await this.runner.run(this.names.ticks, step, {
          unconfirmed: true,
          helpers: [],
        });
        for (let at = 0; at < page.length; at += 2) records.set(JSON.parse(page[at]!), JSON.parse(page[at + 1]!));
        cursor = next;
      }
      return records;
    },
  };

  constructor(
    template: Redis | Cluster,
    private readonly names: Names,
    minReplicas: number,
    onNoWakeUps: ServerOptions['onNoWakeUps'],
  ) {
    const name = processName();
    const options: ServerOptions = {
      script: LOCK_SCRIPT,
      args: [name, ...names.around],
      channel: CHANNEL + name,
      minReplicas,
      onNoWakeUps,
      onMessage: (message, server) => this.#onMessage(message, server),
      onChange: (server) => this.#askAgainOn(server),
    };
    this.confirms = minReplicas > 0;
    this.topology = template.isCluster
      ? new ClusterTopology(template as Cluster, names, options)
      : new OneEndpoint(template as Redis, names, options);
    this.rooms = new WaitingRooms(this.topology);
    this.runner = new StepRunner(this.topology, names);
    this.operating = new Operations(this.topology, names, this.runner, this.confirms);
  }

  get polling(): boolean {
    return this.topology.masters.some(({ wakeUps }) => !wakeUps);
  }

  request(request: LockRequest, observer: TicketObserver, found?: (result: string) => void): Ticket {
    const ticket = new RedisTicket(this, ++this.#lastId, this.names.lock(request.key), request, observer, found);
    this.#tickets[ticket.id] = ticket;
    ticket.ask();
    return ticket;
  }

  inspect(key: string): Promise<LockState> {
    return this.operating.inspect(key);
  }

  async ping(key = 'ping'): Promise<void> {
    const lock = this.names.lock(key);
    this.topology.serverOf(lock)?.checkListener();
    await this.runner.run(lock, ['ping']);
  }

  /** Rejects if scripts may not run some of the commands that locks need, or the server doesn't serve every key. */
  async rehearse(): Promise<void> {
    const { scratch } = this.names;
    const reply = await this.runner.run<Rehearsal>(scratch, ['rehearse'], { unconfirmed: true });
    if (reply !== 1) throw this.topology.serverOf(scratch)!.commands.unavailable(failureOfRehearsal(reply));
    // One node of a Cluster may have served every key so far by chance.
    const spread = Array.from({ length: SHARD_SAMPLES }, (_, index) => `${scratch}-${index}`);
    await Promise.all(spread.map((lock) => this.runner.run(lock, ['inspect', -1, ''], { unconfirmed: true })));
  }

  updateSlot(slot: number, change: RecordChange): Promise<void> {
    return this.#updateRecord(this.names.workers, `${slot}`, change);
  }

  async close(): Promise<void> {
    for (const ticket of Object.values(this.#tickets)) ticket.state = 'released';
    clearTimeout(this.#retry);
    this.#stopPolling();
    this.rooms.close();
    this.topology.close();
  }

  askLater(ticket: RedisTicket): void {
    this.#unanswered.add(ticket);
    this.#retry ??= setTimeout(() => {
      this.#retry = undefined;
      const tickets = [...this.#unanswered];
      this.#unanswered.clear();
      this.#retryDelay = retryInterval(tickets.length);
      for (const each of tickets) each.askAgain();
    }, this.#retryDelay);
  }

  sweep(lock: string, from: number): void {
    this.runner
      .run<number>(lock, ['sweep', from], { unconfirmed: true })
      .then((onward) => onward >= 0 && this.sweep(lock, onward), ignore);
  }

  untrack(ticket: RedisTicket): void {
    delete this.#tickets[ticket.id];
  }

  async #updateRecord(hash: string, field: string, change: RecordChange): Promise<void> {
    const swap = (...args: string[]): Promise<1 | [now: number, stored: string]> =>
      this.runner.run(hash, ['swap', field, ...args], { priority: 'renewal', helpers: [] });
    for (let reply = await swap(); reply !== 1;) {
      const [now, stored] = reply;
      const record = change(stored || undefined, now);
      if (record === undefined) return;
      reply = await swap(stored, record);
    }
  }

  #onMessage(message: string, server: ServerConnection): void {
    if (message.startsWith('revoked ')) return this.#tickets[Number(message.slice('revoked '.length))]?.revoked();
    const [, id, figure, lock] = /^(\d+) (\d+) (.*)$/s.exec(message) ?? [];
    if (!id || !lock) return;
    const ticket = this.#tickets[Number(id)];
    if (ticket) return ticket.handedOver(Number(figure));
    // A Cluster repeats each message on every node.
    if (server !== this.topology.serverOf(lock)) return;
    if (id === '0') return this.rooms.open(lock).recheckWithin(Number(figure) + 1);
    // The request reached the server after its release. If this fails too, the grant expires.
    const giveBack = (): unknown =>
      this.runner
        .run(lock, ['release', id], { priority: 'release', unconfirmed: true })
        .then((unfinished) => unfinished && giveBack(), ignore);
    giveBack();
  }

  /** The server may have lost or moved locks while a connection was down. If it is still down, the tickets hear so this way. */
  #askAgainOn(server: ServerConnection): void {
    this.#retryDelay = retryInterval(0);
    for (const ticket of Object.values(this.#tickets)) {
      if (this.topology.serverOf(ticket.lock) !== server) continue;
      if (ticket.state === 'granted') ticket.renew();
      else ticket.askAgain();
    }
  }

  /** Returns how many holders no message would reach. */
  #renewWithoutWakeUps(): number {
    const isDeaf = (server: ServerConnection | undefined): boolean => !!server?.reachable && !server.wakeUps;
    if (![...this.topology.servers].some(isDeaf)) return 0;
    const holders = Object.values(this.#tickets).filter(
      ({ state, lock }) => state === 'granted' && isDeaf(this.topology.serverOf(lock)),
    );
    for (const holder of holders) holder.renew();
    return holders.length;
  }
}
