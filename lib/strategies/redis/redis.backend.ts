import type { Cluster, Redis } from 'ioredis';
import type { Backend, LockRequest, LockState, Ticket, TicketObserver } from '../strategy.js';
import { ClusterTopology } from './cluster.js';
import { ignore } from './connection.js';
import type { Link, LinkOptions } from './link.js';
import { CHANNEL, LOCK_SCRIPT } from './lock.lua.js';
import { holderOf, processName, type Names } from './names.js';
import { RedisTicket, type TicketHost } from './redis.ticket.js';
import { OneMaster, type Topology } from './topology.js';
import { WaitingRoom } from './waiting-room.js';

const RETRY_DELAY = 250;

/** One application's locks and worker slots on a Redis master or Cluster. */
export class RedisBackend implements Backend, TicketHost {
  readonly topology: Topology;
  readonly rooms = new Map<string, WaitingRoom>();
  readonly confirms: boolean;
  /** By id. Not a Map, which would carry each short-lived ticket into the old generation. */
  readonly #tickets: Record<number, RedisTicket> = {};
  readonly #unanswered = new Set<RedisTicket>();
  #retry: NodeJS.Timeout | undefined;
  #lastId = 0;

  constructor(
    template: Redis | Cluster,
    private readonly names: Names,
    minReplicas: number,
  ) {
    const name = processName();
    const options: LinkOptions = {
      script: LOCK_SCRIPT,
      args: [name, ...names.around],
      channel: CHANNEL + name,
      minReplicas,
      onMessage: (message, link) => this.#onMessage(message, link),
      onChange: (link) => this.#recheck(link),
    };
    this.confirms = minReplicas > 0;
    this.topology = template.isCluster
      ? new ClusterTopology(template as Cluster, names, options)
      : new OneMaster(template as Redis, names, options);
  }

  request(request: LockRequest, observer: TicketObserver): Ticket {
    const ticket = new RedisTicket(this, ++this.#lastId, this.names.lock(request.key), request, observer);
    this.#tickets[ticket.id] = ticket;
    ticket.ask();
    return ticket;
  }

  async inspect(key: string): Promise<LockState> {
    const [waiting, ...holders] = (await this.#onLock(this.names.lock(key), ['inspect'], true)) as [
      number,
      ...string[],
    ];
    return { holders: holders.map(holderOf), waiting };
  }

  async ping(key = 'ping'): Promise<void> {
    await this.#onLock(this.names.lock(key), ['ping']);
  }

  async updateSlot(
    slot: number,
    change: (stored: string | undefined, now: number) => string | undefined,
  ): Promise<void> {
    const swap = (...args: string[]): Promise<unknown> =>
      this.#call(this.names.workers, undefined, ['swap', `${slot}`, ...args]);
    for (let reply = await swap(); reply !== 1;) {
      const [now, stored] = reply as [number, string];
      const record = change(stored || undefined, now);
      if (record === undefined) return;
      reply = await swap(stored, record);
    }
  }

  async close(): Promise<void> {
    for (const ticket of Object.values(this.#tickets)) ticket.state = 'released';
    clearTimeout(this.#retry);
    this.topology.close();
  }

  roomOf(lock: string): WaitingRoom {
    let room = this.rooms.get(lock);
    if (!room) this.rooms.set(lock, (room = new WaitingRoom(() => this.rooms.delete(lock))));
    return room;
  }

  askLater(ticket: RedisTicket): void {
    this.#unanswered.add(ticket);
    this.#retry ??= setTimeout(() => {
      this.#retry = undefined;
      const tickets = [...this.#unanswered];
      this.#unanswered.clear();
      for (const each of tickets) each.ask();
    }, RETRY_DELAY);
  }

  forget(ticket: RedisTicket): void {
    delete this.#tickets[ticket.id];
  }

  #onMessage(message: string, link: Link): void {
    const [, id, figure, lock] = /^(\d+) (\d+) (.*)$/s.exec(message) ?? [];
    if (!id || !lock) return;
    const ticket = this.#tickets[Number(id)];
    if (ticket) return ticket.handedOver(Number(figure));
    // A Cluster repeats each message on every node.
    if (link !== this.topology.linkOf(lock)) return;
    if (id === '0') return this.roomOf(lock).lookWithin(Number(figure) + 1);
    // The request reached the server after its release. If this fails too, the lease runs out.
    const giveBack = (): unknown =>
      this.#onLock(lock, ['release', id], true).then((unfinished) => unfinished && giveBack(), ignore);
    giveBack();
  }

  /** The server may have lost or moved things while a connection was down. If it still is, this tells the tickets. */
  #recheck(link: Link): void {
    for (const ticket of Object.values(this.#tickets)) {
      if (this.topology.linkOf(ticket.lock) !== link) continue;
      if (ticket.state === 'granted') ticket.renew();
      else ticket.ask();
    }
  }

  #onLock(lock: string, args: (string | number)[], unconfirmed = false): Promise<unknown> {
    return this.#call(lock, this.topology.helpersOf(lock), args, unconfirmed);
  }

  #call(
    key: string,
    helpers: readonly string[] | undefined,
    args: (string | number)[],
    unconfirmed = false,
  ): Promise<unknown> {
    const counter = this.topology.counterOf(key);
    return new Promise((answered, failed) =>
      this.topology.send({ key, counter, helpers, light: false, unconfirmed, encode: () => args, answered, failed }),
    );
  }
}
