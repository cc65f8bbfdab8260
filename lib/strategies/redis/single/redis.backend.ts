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
  Turns,
} from '../../../core/strategy.js';
import type { Grace } from '../../../core/server/recovery.js';
import { clearTimeout, now, setTimeout } from '../../shared/real-time.js';
import { failureOf, failureOfRehearsal, ignore, type Rehearsal } from '../connection/failures.js';
import { Script } from '../connection/script.js';
import type { ServerConnection, ServerOptions } from '../connection/server-connection.js';
import { processName, type Names } from '../names.js';
import { CHANNEL } from '../prelude.lua.js';
import { pollForRevocations, retryInterval } from '../rechecks.js';
import { ClusterTopology } from './cluster.js';
import { EpochGate, type GateHost } from './epoch-gate.js';
import { EPOCH_CHANGED } from './epoch.lua.js';
import { UNFINISHED } from './lock-steps.lua.js';
import { LOCK_SCRIPT } from './lock.lua.js';
import { OneEndpoint } from './one-endpoint.js';
import { Operations } from './operations.js';
import { RedisTicket, type TicketHost } from './redis.ticket.js';
import { StepRunner } from './step-runner.js';
import type { Topology, TopologyOptions } from './topology.js';
import { WaitingRooms } from './waiting-room.js';

/** How many keys start-up tries, to reach every shard. */
const SHARD_SAMPLES = 32;

const gateOf = (server: ServerConnection | undefined): EpochGate | undefined => server?.gate as EpochGate | undefined;

export interface BackendOptions extends Pick<ServerOptions, 'minReplicas' | 'onNoWakeUps'> {
  readonly grace: Grace;
  readonly restoreRecords: (() => Promise<void>) | undefined;
}

/** One application's locks and worker slots on a Redis master or Cluster. */
export class RedisBackend implements Backend, TicketHost, GateHost {
  readonly maxUnanswered = 1024;
  readonly topology: Topology;
  readonly rooms: WaitingRooms;
  readonly runner: StepRunner;
  readonly confirms: boolean;
  readonly operating: Operations;
  readonly grace: Grace;
  readonly epochArgs: readonly string[];
  readonly restoreRecords: BackendOptions['restoreRecords'];
  started = false;
  epochs = 0;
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

  readonly turns: Turns = { reserve: (holder, count) => (holder as RedisTicket).reserve(count) };

  /** Keys and records are stored as JSON strings, which have no lone surrogate and are never empty. */
  readonly ticks: TickRecords = {
    update: async (key, change) =>
      void (await this.#updateRecord(this.names.ticks, JSON.stringify(key), (stored, time) =>
        JSON.stringify(change(stored && JSON.parse(stored), time)),
      )),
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
    { minReplicas, onNoWakeUps, grace, restoreRecords }: BackendOptions,
  ) {
    const name = processName();
    const audiences = names.audiencesIn(Number((template as Redis).options.db ?? 0));
    this.grace = grace;
    this.epochArgs = [name, ...names.around, ...audiences];
    this.restoreRecords = restoreRecords;
    const options: TopologyOptions = {
      ...(grace.ms > 0 && {
        commonChannels: audiences.map((audience) => CHANNEL + audience),
        gateFor: (server) => new EpochGate(this, server),
      }),
      onRearranged: (server, resharded) => gateOf(server)?.rearranged(resharded),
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

  /** Rejects if the server grants nothing, scripts may not run some of the commands that locks need, or a key isn't served. */
  async rehearse(): Promise<void> {
    const { scratch } = this.names;
    await this.ping().catch(async (error: unknown) => {
      throw (failureOf(error).remedy.final && (await this.#missingCommands())) || error;
    });
    const reply = await this.runner.run<Rehearsal>(scratch, ['rehearse'], { unconfirmed: true });
    if (reply !== 1) throw this.topology.serverOf(scratch)!.commands.unavailable(failureOfRehearsal(reply));
    // One node of a Cluster may have served every key so far by chance.
    const spread = Array.from({ length: SHARD_SAMPLES }, (_, index) => `${scratch}-${index}`);
    await Promise.all(spread.map((lock) => this.runner.run(lock, ['inspect', -1, ''], { unconfirmed: true })));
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
    const { workers } = this.names;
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

  untrack({ id, request }: RedisTicket, takenFor: number): void {
    delete this.#tickets[id];
    if (takenFor === 0) return;
    for (const [old, until] of this.#stayTaken) if (until > now() || !this.#stayTaken.delete(old)) break;
    this.#stayTaken.set(id, now() + Math.min(takenFor, request.ttl));
  }

  *ticketsOn(server: ServerConnection): Iterable<RedisTicket> {
    for (const ticket of Object.values(this.#tickets)) if (this.topology.serverOf(ticket.lock) === server) yield ticket;
  }

  closedFor(lock: string): number {
    return gateOf(this.topology.serverOf(lock))?.closedFor ?? 0;
  }

  /** Names all the commands that are missing. It goes past the check of the epoch, which may have failed for want of one. */
  async #missingCommands(): Promise<Error | undefined> {
    const { names, topology } = this;
    const commands = topology.serverOf(names.scratch)?.commands;
    const keys = [topology.counterOf(names.scratch), names.scratch, ...names.helpers(names.scratch)];
    const rehearsal =
      commands && new Script(LOCK_SCRIPT, ['', ...names.around]).run(commands.client, keys, [['rehearse']]);
    const [reply] = ((await rehearsal?.catch(ignore)) ?? []) as unknown[];
    return Array.isArray(reply) ? commands!.unavailable(failureOfRehearsal(reply as [string, string])) : undefined;
  }

  /** Resolves to false if the step was refused because the epoch is closed. */
  async #updateRecord(hash: string, field: string, change: RecordChange, step = 'swap'): Promise<boolean> {
    const swap = (...args: string[]): Promise<0 | 1 | [time: number, stored: string]> =>
      this.runner.run(hash, [step, field, ...args], { priority: 'renewal', helpers: [] });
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
    if (message.startsWith('revoked ')) return this.#tickets[Number(message.slice('revoked '.length))]?.revoked();
    const [, id, figure, lock] = /^(\d+) (\d+) (.*)$/s.exec(message) ?? [];
    if (!id || !lock) return;
    const ticket = this.#tickets[Number(id)];
    if (ticket) return ticket.handedOver(Number(figure));
    // A Cluster repeats each message on every node.
    if (server !== this.topology.serverOf(lock)) return;
    if (id === '0') return this.rooms.open(lock).recheckWithin(Number(figure) + 1);
    // The request reached the server after its release, or a server with old data has brought the grant back. If this fails too, the grant expires.
    const giveBack = (): unknown =>
      this.runner
        .run<number>(lock, ['release', id], { priority: 'release', unconfirmed: true })
        .then((reply) => reply & UNFINISHED && giveBack(), ignore);
    const takenFor = (this.#stayTaken.get(Number(id)) ?? 0) - now();
    if (takenFor > 0) setTimeout(giveBack, takenFor).unref();
    else giveBack();
  }

  /** The server may have lost or moved locks while a connection was down. If it is still down, the tickets hear so this way. */
  #askAgainOn(server: ServerConnection): void {
    this.#retryDelay = retryInterval(0);
    for (const ticket of this.ticketsOn(server)) ticket.refresh();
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
