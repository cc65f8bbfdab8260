import type { Redis } from 'ioredis';
import { CHANNEL } from '../redis/lock.lua.js';
import { Names, processName } from '../redis/names.js';
import type { Backend, LockRequest, LockState, StrategyContext, Ticket, TicketObserver } from '../strategy.js';
import { Attempt } from './attempt.js';
import { inspect } from './inspect.js';
import { Membership } from './membership.js';
import { Node, type NodeOptions } from './node.js';
import { Quorum } from './quorum.js';
import { REDLOCK_SCRIPT } from './redlock.lua.js';
import { RedlockTicket, type TicketHost } from './redlock.ticket.js';
import { Room } from './room.js';
import { Slots } from './slots.js';
import { Tokens } from './tokens.js';

export interface RedlockSettings extends Pick<StrategyContext, 'namespace' | 'logger'> {
  readonly keyPrefix: string;
  readonly prefix: string | undefined;
  readonly maxTtl: number;
}

/** One application's locks and worker slots on a majority of independent Redis servers. */
export class RedlockBackend implements Backend, TicketHost {
  readonly quorum: Quorum;
  readonly membership: Membership;
  readonly #names: Names;
  readonly #slots: Slots;
  readonly #tokens = new Tokens();
  readonly #rooms = new Map<string, Room>();
  readonly #tickets = new Set<RedlockTicket>();
  #attempts = 0;

  constructor(templates: readonly Redis[], { keyPrefix, namespace, prefix, maxTtl, logger }: RedlockSettings) {
    const names = (this.#names = new Names(keyPrefix, namespace, prefix));
    const name = processName();
    // Outside the namespace: a new application on servers that are in use is no new set.
    const marker = `${keyPrefix}{redlock}:node`;
    const options: NodeOptions = {
      script: REDLOCK_SCRIPT,
      args: [name, ...names.around, marker, `${maxTtl}`],
      channel: CHANNEL + name,
      counter: names.counter,
      onMessage: (message) => {
        const [, ms, lock = ''] = /^(\d+) (.*)$/s.exec(message) ?? [];
        this.#rooms.get(lock)?.offered(Number(ms));
      },
      onChange: () => {
        void this.membership.survey();
        for (const room of this.#rooms.values()) room.lookWithin(0);
      },
      onUndecided: () => this.membership.surveySoon(),
    };
    const nodes = templates.map((template) => new Node(template, options));
    this.quorum = new Quorum(nodes);
    this.membership = new Membership(nodes, this.#tokens, marker, logger, () => this.#recheck());
    this.#slots = new Slots(this.quorum, `${names.workers}:redlock`);
  }

  request(request: LockRequest, observer: TicketObserver): Ticket {
    const lock = this.#names.lock(request.key);
    const rank = request.queue ? this.#tokens.now() : Number.MAX_SAFE_INTEGER;
    const ticket = new RedlockTicket(this, lock, rank, request, observer);
    this.#tickets.add(ticket);
    if (request.queue) this.#roomOf(lock).join(ticket);
    else ticket.tryOnce();
    return ticket;
  }

  inspect(key: string): Promise<LockState> {
    return inspect(this.quorum, this.#names.lock(key));
  }

  async ping(): Promise<void> {
    await this.quorum.agrees(this.#names.counter, () => ['ping'], 0);
  }

  updateSlot(slot: number, change: Parameters<Backend['updateSlot']>[1]): Promise<void> {
    return this.#slots.update(slot, change);
  }

  async close(): Promise<void> {
    for (const ticket of this.#tickets) ticket.stop();
    for (const room of this.#rooms.values()) room.close();
    this.membership.close();
    for (const node of this.quorum.nodes) node.link.close();
  }

  attempt(lock: string, ttl: number): Attempt {
    return new Attempt(this.quorum, this.#tokens, `${++this.#attempts}`, lock, ttl);
  }

  left(ticket: RedlockTicket): Promise<void> | undefined {
    this.#tickets.delete(ticket);
    const room = this.#rooms.get(ticket.lock);
    if (ticket.request.queue) return room?.leave(ticket);
    room?.lookWithin(0);
    return undefined;
  }

  #roomOf(lock: string): Room {
    let room = this.#rooms.get(lock);
    if (!room) this.#rooms.set(lock, (room = new Room(this.quorum, lock, () => this.#rooms.delete(lock))));
    return room;
  }

  /** A node is back, and may have lost locks or waiters. */
  #recheck(): void {
    for (const ticket of this.#tickets) if (ticket.state === 'granted') ticket.renew();
    for (const room of this.#rooms.values()) room.lookWithin(0);
  }
}
