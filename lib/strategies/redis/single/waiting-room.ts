import { LinkedQueue, type QueueItem } from '../../../core/linked-queue.js';
import { pollInterval, recheckInterval, RecheckTimer } from '../rechecks.js';
import { POLL_GRACE } from './lock-steps.lua.js';
import type { Topology } from './topology.js';

/**
 * Why a request is sent again. A `recheck` is the periodic one, which doesn't expect news. A `repeat` comes along with many
 * others, and so goes behind the requests of new calls.
 */
export type AskReason = 'recheck' | 'repeat';

/** What the room needs of a waiter. */
export interface Waiter {
  ask(reason: AskReason): void;
}

/** The rooms of all locks that this process waits for. */
export class WaitingRooms {
  readonly byLock = new Map<string, WaitingRoom>();

  constructor(readonly topology: Topology) {}

  /** Most of the time there is no room at all, which spares hashing the name. */
  find(lock: string): WaitingRoom | undefined {
    return this.byLock.size > 0 ? this.byLock.get(lock) : undefined;
  }

  open(lock: string): WaitingRoom {
    let room = this.byLock.get(lock);
    if (!room) this.byLock.set(lock, (room = new WaitingRoom(this, lock)));
    return room;
  }

  /** For how long the server is to keep this process's turn on `lock` until it polls, or 0 if it can be woken. */
  pollFor(lock: string): number {
    const polls = this.topology.serverOf(lock)?.listener.working === false || this.find(lock)?.unheard;
    return polls ? Math.ceil(Math.max(POLL_GRACE, 3 * pollInterval(this.byLock.size))) : 0;
  }

  close(): void {
    for (const room of this.byLock.values()) room.close();
  }
}

/**
 * This process's waiters for one lock. Only the first of them asks the server now and then. That covers expiry and lost
 * messages for all, and shows the server that the process lives.
 */
export class WaitingRoom {
  readonly line = new LinkedQueue<Waiter>();
  /** How long the server waits to hear from this process: the longest ttl among those who came. */
  seenFor = 0;
  /** Whether the lock's shard can't see this process listen. */
  unheard = false;
  readonly #timer = new RecheckTimer();
  /** How many waiters the next recheck asks for. */
  #nextAskers = 1;

  constructor(
    private readonly rooms: WaitingRooms,
    private readonly lock: string,
  ) {}

  recheckWithin(ms: number): void {
    const locks = this.rooms.byLock.size;
    const interval = this.rooms.pollFor(this.lock) > 0 ? pollInterval(locks) : recheckInterval(locks);
    this.#timer.within(Math.min(ms, interval, this.seenFor / 3 || Infinity), this.#recheck);
  }

  /** A recheck has found a share that no message told of. Two more waiters ask for each such find, so the number doubles. */
  recheckFurther(): void {
    this.#nextAskers += 2;
    this.recheckWithin(0);
  }

  /** The server had dropped this process from the queue, so everyone joins again, in order. */
  rejoin(): void {
    for (const waiter of this.line.toArray()) waiter.ask('repeat');
  }

  leave(place: QueueItem<Waiter>): void {
    this.line.leave(place);
    if (this.line.size === 0) this.close();
  }

  close(): void {
    this.#timer.clear();
    this.rooms.byLock.delete(this.lock);
  }

  readonly #recheck = (): void => {
    if (!this.line.first) return this.close();
    this.recheckWithin(Infinity);
    for (const waiter of this.#nextAskers > 1 ? this.line.toArray().slice(0, this.#nextAskers) : [this.line.first])
      waiter.ask('recheck');
    this.#nextAskers = 1;
    // With this many rooms, rechecks are too far apart to make up for a dead listener, so we test the listener.
    const { byLock, topology } = this.rooms;
    if (recheckInterval(byLock.size) > recheckInterval(1)) topology.serverOf(this.lock)?.listener.suspect();
  };
}
