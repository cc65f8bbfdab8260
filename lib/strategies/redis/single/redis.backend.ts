import type { Cluster, Redis } from 'ioredis';
import { ignore } from '../../../core/caught.js';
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
  Turns,
} from '../../../core/strategy.js';
import { clearTimeout, now, setTimeout } from '../../shared/real-time.js';
import type { ServerConnection, ServerOptions } from '../connection/server-connection.js';
import type { Names } from '../names.js';
import { pollForRevocations, retryInterval } from '../rechecks.js';
import { ClusterTopology } from './cluster.js';
import { EpochGate, type GateHost, type GateOptions } from './epoch-gate.js';
import { EPOCH_CHANGED } from './epoch.lua.js';
import { UNFINISHED } from './lock-steps.lua.js';
import { LOCK_SCRIPT } from './lock.lua.js';
import { OneEndpoint } from './one-endpoint.js';
import { Operations } from './operations.js';
import { RedisTicket, type TicketHost } from './redis.ticket.js';
import type { Topology, TopologyOptions } from './topology.js';
import { WaitingRooms } from './waiting-room.js';

const gateOf = (server: ServerConnection | undefined): EpochGate | undefined => server?.gate as EpochGate | undefined;

/** One application's locks and worker slots on a Redis master or Cluster. */
export class RedisBackend implements Backend, TicketHost, GateHost {
  readonly maxUnanswered = 1024;
  readonly topology: Topology;
  readonly rooms: WaitingRooms;
  readonly operating: Operations;
  started = false;
  epochs = 0;
  readonly #names: Names;
  /** The worker slot that this process wrote last. */
  #ownSlot: number | undefined;
  /** Released tickets whose keys are meant to stay taken, and until when. A server with old data may show them as held. */
  readonly #stayTaken = new Map<number, number>();
  /** By id. Not a Map, which would carry each short-lived ticket into the old generation. */
  readonly #tickets: Record<number, RedisTicket> = {};
  readonly #unanswered = new Set<RedisTicket>();
  #retry: NodeJS.Timeout | undefined;
  #retryDelay = retryInterval(0);
  readonly #stopPolling = pollForRevocations(() => this.#renewWithoutWakeUps());
  #lastId = 0;

  readonly results: Results = {
    request: (request, observer) => this.request(request, observer, (result) => observer.found(result)),
    read: (holder: RedisTicket) => holder.readResult(),
    store: (holder: RedisTicket, result, ms, release) => holder.store(result, ms, release),
    forget: async (key) => (await this.topology.run(this.#names.lock(key), ['forget'], { helper: 'result' })) === 1,
    expiry: async (key) => {
      const traits = { helper: 'result', unconfirmed: true } as const;
      const time = await this.topology.run<number>(this.#names.lock(key), ['resultExpiry'], traits);
      return time > 0 ? new Date(time) : undefined;
    },
  };

  readonly leases: Leases = {
    make: (holder: RedisTicket, secret, ms) => holder.makeLease(secret, ms),
    change: async (key, token, secret, ms) => {
      const step = ['changeLease', `${token}`, secret ?? '', Math.ceil(ms)];
      const traits = { priority: 'renewal', unconfirmed: ms === 0 } as const;
      return (await this.topology.run(this.#names.lock(key), step, traits)) === 1;
    },
  };

  readonly turns: Turns = { reserve: (holder: RedisTicket, count) => holder.reserve(count) };

  /** Keys and records are stored as JSON strings, which have no lone surrogate and are never empty. */
  readonly ticks: TickRecords = {
    update: async (key, change) => {
      const changeAsJson: RecordChange = (stored, time) => JSON.stringify(change(stored && JSON.parse(stored), time));
      await this.#updateRecord(this.#names.ticks, JSON.stringify(key), changeAsJson, 'swap');
    },
    list: async () => {
      const records = new Map<string, string>();
      for (let cursor: string | undefined; cursor !== '0';) {
        const step = ['records', cursor ?? '0'];
        const [next, page] = await this.topology.run<[string, string[]]>(this.#names.ticks, step, {
          unconfirmed: true,
        });
        for (let at = 0; at < page.length; at += 2) records.set(JSON.parse(page[at]!), JSON.parse(page[at + 1]!));
        cursor = next;
      }
      return records;
    },
  };

  constructor(template: Redis | Cluster, given: GateOptions & Pick<ServerOptions, 'minReplicas' | 'onNoWakeUps'>) {
    this.#names = given.names;
    const options: TopologyOptions = {
      ...given,
      ...(given.grace.ms > 0 && {
        audiences: given.names.audiences,
        gateFor: (server) => new EpochGate(this, server, given),
      }),
      script: LOCK_SCRIPT,
      onMessage: (message, server) => this.#onMessage(message, server),
      onChange: (server) => this.#askAgainOn(server),
      onRearranged: (server, resharded) => gateOf(server)?.rearranged(resharded),
    };
    this.topology = template.isCluster
      ? new ClusterTopology(template as Cluster, options)
      : new OneEndpoint(template as Redis, options);
    this.rooms = new WaitingRooms(this.topology);
    this.operating = new Operations(this.topology);
  }

  get polling(): boolean {
    return this.topology.masters.some(({ listener }) => !listener.working);
  }

  request(request: LockRequest, observer: TicketObserver, found?: (result: string) => void): Ticket {
    const ticket = new RedisTicket(this, ++this.#lastId, this.#names.lock(request.key), request, observer, found);
    this.#tickets[ticket.id] = ticket;
    ticket.ask();
    return ticket;
  }

  inspect(key: string): Promise<LockState> {
    return this.operating.inspect(key);
  }

  async ping(key = 'ping'): Promise<void> {
    const lock = this.#names.lock(key);
    this.topology.serverOf(lock)?.listener.suspect();
    await this.topology.run(lock, ['ping']);
  }

  /** Ends start-up. It waits briefly for the epochs to open, which is enough for a new server on this machine. */
  async start(signal: AbortSignal): Promise<void> {
    const openings = this.topology.masters.map(async (master) => {
      const recovery = gateOf(master)?.recovery;
      recovery?.check();
      for (let waits = 0; waits < 2 && !signal.aborted; waits++) await recovery?.opened().catch(ignore);
    });
    await Promise.all(openings);
    this.started = true;
  }

  async updateSlot(slot: number, change: RecordChange): Promise<void> {
    const { workers } = this.#names;
    let written: string | undefined;
    const noted: RecordChange = (stored, time) => (written = change(stored, time));
    const step = slot < 0 || slot === this.#ownSlot ? 'swap' : 'swapIfOpen';
    while (!(await this.#updateRecord(workers, `${slot}`, noted, step)))
      await gateOf(this.topology.serverOf(workers))?.recovery.opened();
    if (written && slot >= 0) this.#ownSlot = slot;
  }

  async close(): Promise<void> {
    for (const ticket of Object.values(this.#tickets)) ticket.state = 'released';
    clearTimeout(this.#retry);
    this.#stopPolling();
    this.rooms.close();
    this.topology.close();
  }

  /** The requests that have failed are repeated together. The more they were last time, the longer the pause. */
  askLater(ticket: RedisTicket): void {
    this.#unanswered.add(ticket);
    this.#retry ??= setTimeout(() => {
      this.#retry = undefined;
      const tickets = [...this.#unanswered];
      this.#unanswered.clear();
      this.#retryDelay = retryInterval(tickets.length);
      for (const each of tickets) each.ask('repeat');
    }, this.#retryDelay);
  }

  untrack({ id, request }: RedisTicket, takenFor: number): void {
    delete this.#tickets[id];
    if (takenFor === 0) return;
    for (const [old, until] of this.#stayTaken) {
      if (until > now()) break;
      this.#stayTaken.delete(old);
    }
    this.#stayTaken.set(id, now() + Math.min(takenFor, request.ttl));
  }

  *ticketsOn(server: ServerConnection): Iterable<RedisTicket> {
    for (const ticket of Object.values(this.#tickets)) if (this.topology.serverOf(ticket.lock) === server) yield ticket;
  }

  closedFor(lock: string): number {
    return gateOf(this.topology.serverOf(lock))?.closedFor ?? 0;
  }

  /** Resolves to false if the step was refused because the epoch is closed. */
  async #updateRecord(hash: string, field: string, change: RecordChange, step: string): Promise<boolean> {
    const swap = (...args: string[]): Promise<0 | 1 | [time: number, stored: string]> =>
      this.topology.run(hash, [step, field, ...args], { priority: 'renewal' });
    let reply = await swap();
    while (typeof reply !== 'number') {
      const [time, stored] = reply;
      const record = change(stored || undefined, time);
      if (record === undefined) return true;
      reply = await swap(stored, record);
    }
    return reply === 1;
  }

  #onMessage(message: string, server: ServerConnection): void {
    if (message === EPOCH_CHANGED) {
      this.topology.refresh();
      return gateOf(server)?.notified();
    }
    // A revocation may come before the grant itself, which travels on the other connection.
    if (message.startsWith('revoked '))
      return this.#tickets[Number(message.slice('revoked '.length))]?.observer.lost('revoked');
    const [, id, figure, lock] = /^(\d+) (\d+) (.*)$/s.exec(message) ?? [];
    if (!id || !lock) return;
    const ticket = this.#tickets[Number(id)];
    if (ticket) return ticket.handedOver(Number(figure));
    // A Cluster repeats each message on every node.
    if (server !== this.topology.serverOf(lock)) return;
    if (id === '0') return this.rooms.open(lock).recheckWithin(Number(figure) + 1);
    const takenFor = (this.#stayTaken.get(Number(id)) ?? 0) - now();
    if (takenFor > 0) setTimeout(() => this.#giveBack(lock, id), takenFor).unref();
    else this.#giveBack(lock, id);
  }

  /**
   * Releases a grant that has no ticket. Its request reached the server after its release, or a server with old data has
   * brought it back. If this fails too, the grant expires.
   */
  #giveBack(lock: string, id: string): void {
    this.topology
      .run<number>(lock, ['release', id], { priority: 'release', unconfirmed: true })
      .then((reply) => reply & UNFINISHED && this.#giveBack(lock, id), ignore);
  }

  /** The server may have lost or moved locks while a connection was down. If it is still down, each ticket's step fails. */
  #askAgainOn(server: ServerConnection): void {
    this.#retryDelay = retryInterval(0);
    for (const ticket of this.ticketsOn(server)) ticket.refresh();
  }

  /** Returns how many holders no message would reach. */
  #renewWithoutWakeUps(): number {
    const isDeaf = (server: ServerConnection | undefined): boolean => !!server?.reachable && !server.listener.working;
    if (!this.topology.masters.some(isDeaf)) return 0;
    const holders = Object.values(this.#tickets).filter(
      ({ state, lock }) => state === 'granted' && isDeaf(this.topology.serverOf(lock)),
    );
    for (const holder of holders) holder.renew();
    return holders.length;
  }
}
