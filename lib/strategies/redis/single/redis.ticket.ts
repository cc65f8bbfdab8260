import type { BackendUnavailableError } from '../../../core/errors.js';
import type { QueueItem } from '../../../core/linked-queue.js';
import type { LockRequest, TicketObserver } from '../../../core/strategy.js';
import { ignore } from '../connection/reconnecting-client.js';
import type { Step } from '../connection/server-connection.js';
import { TicketBase } from '../ticket-base.js';
import type { StepRunner } from './step-runner.js';
import type { Topology } from './topology.js';
import type { Waiter, WaitingRoom, WaitingRooms } from './waiting-room.js';

/** A result of more characters than this has a script to itself. */
const LARGE_RESULT = 8192;

/** What a ticket needs of its backend. */
export interface TicketHost {
  readonly topology: Topology;
  readonly rooms: WaitingRooms;
  readonly runner: StepRunner;
  /** Whether replicas must confirm a grant. */
  readonly confirms: boolean;
  askLater(ticket: RedisTicket): void;
  /** Goes on clearing dead waiters from a long queue, behind the score `from`. */
  sweep(lock: string, from: number): void;
  forget(ticket: RedisTicket): void;
}

type QueuedReply = [status: 'queued' | 'joined', nextLook: number, unheard: 0 | 1, sweepFrom: number];
type AcquireReply = number | ['held', number] | ['busy'] | ['again'] | QueuedReply;
type RenewReply = number | ['revoked' | 'lease'];

/** One request for one lock in Redis. */
export class RedisTicket extends TicketBase implements Waiter {
  #token = 0;
  /** When it was first sent. That is before any grant, however late its message comes. */
  #firstSentAt: number | undefined;
  #asksInFlight = 0;
  #room: WaitingRoom | undefined;
  #place: QueueItem<Waiter> | undefined;
  /** Whether it is known to have no place. A hand-over doesn't show that: it may have expired, and a repeat queued again. */
  #outOfQueue = false;
  #lease: 'asked' | 'confirmed' | undefined;
  #releaseAnswered = false;
  #releaseUntil: number | undefined;

  constructor(
    private readonly host: TicketHost,
    readonly id: number,
    lock: string,
    request: LockRequest,
    observer: TicketObserver,
  ) {
    super(lock, request, observer);
  }

  ask(isLook = false): void {
    if (this.state === 'asking' && this.#asksInFlight === 0) this.#sendAcquire(isLook);
  }

  askAgain(): void {
    if (this.state === 'asking' && this.#asksInFlight === 0) this.#sendAcquire(false, 'repeat');
  }

  /** The server has handed the lock on to this ticket. */
  handedOver(token: number): void {
    if (this.state !== 'asking') return;
    // The message goes out before the replicas have the grant. Asking again writes it anew, with a WAIT behind it.
    if (this.host.confirms) this.#sendAcquire(false);
    else this.#granted(token, this.#firstSentAt!);
  }

  /** The message may come before the grant itself, which travels on the other connection. */
  revoked(): void {
    this.observer.lost('revoked');
  }

  async storeResult(result: string, ms: number): Promise<boolean> {
    // As JSON it has no lone surrogate, which neither UTF-8 nor the script's JSON parser would take.
    const step = ['storeResult', `${this.id}`, JSON.stringify(result), Math.ceil(ms)];
    const traits = { priority: 'renewal', heavy: result.length > LARGE_RESULT } as const;
    return (await this.host.runner.onResult(this.lock, step, traits)) === 1;
  }

  async becomeLease(ms: number): Promise<boolean> {
    if (this.state !== 'granted') return this.#lease === 'confirmed';
    this.#lease ??= 'asked';
    const step = ['becomeLease', `${this.id}`, Math.ceil(ms)];
    const reply = await this.host.runner.onLock(this.lock, step, { priority: 'renewal' });
    // A release that came meanwhile ends the lease.
    if (reply === 1 && this.state === 'granted') this.#lease = 'confirmed';
    return reply === 1 && this.#lease === 'confirmed';
  }

  release(): Promise<void> {
    this.state = 'released';
    this.#leaveRoom();
    this.host.forget(this);
    if (this.#firstSentAt === undefined || this.#lease === 'confirmed') return Promise.resolve();
    const released = new Promise<void>((resolve, reject) => this.#sendRelease(resolve, reject));
    return this.#lease ? released.then(() => this.#endUnconfirmedLease()) : released;
  }

  protected extend(): Promise<void> {
    const { ttl, kind } = this.request;
    return new Promise((resolve, reject) => {
      this.#send({
        light: kind === 'exclusive' && !this.keepUntil,
        priority: 'renewal',
        encode: () => {
          if (this.state !== 'granted' || this.#lease === 'confirmed') return void resolve();
          const step = ['renew', `${this.id}`, `${ttl}`];
          return this.keepUntil ? [...step, this.keepFor] : step;
        },
        answered: (reply, sentAt) => {
          if (this.state === 'granted') this.#renewed(reply as RenewReply, sentAt);
          resolve();
        },
        failed: (error, since) => {
          this.outageSince = since;
          reject(error);
        },
      });
    });
  }

  #renewed(reply: RenewReply, sentAt: number): void {
    if (this.#lease === 'confirmed') return;
    if (reply === 0) this.observer.lost();
    else if (typeof reply === 'number') this.observer.held(reply, sentAt, this.request.ttl);
    else if (reply[0] === 'revoked') this.observer.lost('revoked');
  }

  #sendAcquire(isLook: boolean, priority?: 'repeat'): void {
    this.#asksInFlight++;
    this.#send({
      priority,
      encode: () => (this.state === 'asking' ? this.#acquireStep(isLook) : undefined),
      answered: (reply, sentAt) => {
        this.#asksInFlight--;
        this.#acquired(reply as AcquireReply, sentAt, isLook);
      },
      failed: (error, since) => {
        this.#asksInFlight--;
        if (this.state !== 'asking') return;
        this.host.askLater(this);
        this.observer.failed(error, since);
      },
    });
  }

  #acquireStep(isLook: boolean): (string | number)[] {
    const { ttl, kind, limit, queue } = this.request;
    this.#firstSentAt ??= performance.now();
    const seenFor = queue ? Math.max(ttl, this.#room?.seenFor ?? 0) : 0;
    const pollFor = queue ? this.host.rooms.pollFor(this.lock) : 0;
    const step = [isLook ? 'look' : 'acquire', `${this.id}`, `${ttl}`, seenFor];
    if (kind !== 'exclusive') step.push(pollFor, kind, `${limit}`);
    else if (pollFor > 0) step.push(pollFor);
    return step;
  }

  #acquired(reply: AcquireReply, sentAt: number, isLook: boolean): void {
    const { rooms } = this.host;
    if (typeof reply === 'number') {
      if (this.state === 'asking') {
        this.#outOfQueue = this.#asksInFlight === 0;
        this.#granted(reply, sentAt);
      } else this.#releaseAgain();
      // The queue was empty, so whoever waits here isn't in it.
      return rooms.find(this.lock)?.rejoin();
    }
    if (reply[0] === 'queued' || reply[0] === 'joined') return this.#queued(reply);
    if (this.state !== 'asking') return this.#releaseAgain();
    if (reply[0] === 'again') return this.ask();
    if (reply[0] === 'busy') {
      this.state = 'refused';
      return this.observer.busy();
    }
    this.#granted(reply[1], sentAt);
    if (!isLook) return;
    // Its message may have been lost, and others' with it.
    this.host.topology.serverOf(this.lock)?.checkSubscriber();
    if (this.request.kind !== 'exclusive') rooms.find(this.lock)?.lookFurther();
  }

  /** What it tells of the lock holds for this process's other waiters, even if its own caller has left since. */
  #queued([status, nextLook, unheard, sweepFrom]: QueuedReply): void {
    const { rooms } = this.host;
    const waits = this.state === 'asking';
    const room = waits ? (this.#room ??= rooms.open(this.lock)) : rooms.find(this.lock);
    if (sweepFrom >= 0) this.host.sweep(this.lock, sweepFrom);
    if (room) {
      if (status === 'joined') room.rejoin();
      if (waits) room.seenFor = Math.max(room.seenFor, this.request.ttl);
      room.unheard = unheard === 1;
      room.lookWithin(nextLook);
    }
    if (!waits) return this.#releaseAgain();
    this.#place ??= room!.line.join(this);
    this.observer.busy();
  }

  #granted(token: number, since: number): void {
    this.state = 'granted';
    this.#token = token;
    this.#leaveRoom();
    this.observer.held(token, since, this.request.ttl);
  }

  #leaveRoom(): void {
    if (!this.#room) return;
    this.#room.line.leave(this.#place!);
    this.#room.closeIfEmpty();
    this.#room = undefined;
  }

  /** A request that had to be sent again can overtake its release. */
  #releaseAgain(): void {
    if (this.#releaseAnswered) this.#sendRelease(ignore, ignore);
  }

  #sendRelease(done: () => void, failed: (error: BackendUnavailableError) => void): void {
    const { ttl, kind, limit } = this.request;
    this.#send({
      unconfirmed: true,
      priority: 'release',
      encode: () => {
        if (this.#outOfQueue && !this.kept) return ['release', `${this.id}`];
        return ['release', `${this.id}`, this.kept ? this.keepFor : 0, `${ttl}`, kind, `${limit}`];
      },
      answered: (unfinished) => {
        this.#releaseAnswered = true;
        if (unfinished) this.#sendRelease(done, failed);
        else done();
      },
      failed: (error) => (this.#isWorthRepeating() ? failed(error) : done()),
    });
  }

  /** Nobody was given that lease, so nobody else would end it. */
  async #endUnconfirmedLease(): Promise<void> {
    try {
      await this.host.runner.onLock(this.lock, ['changeLease', `${this.#token}`, 0], { unconfirmed: true });
    } catch (error) {
      if (this.#isWorthRepeating()) throw error;
    }
  }

  /** A refusal can be for good. In time the lease runs out by itself, and a place is given back at its turn. */
  #isWorthRepeating(): boolean {
    const now = performance.now();
    this.#releaseUntil ??= Math.max(now + this.request.ttl, this.keepUntil);
    return now < this.#releaseUntil;
  }

  #send(step: Omit<Step, 'key' | 'counter'>): void {
    const { encode, answered, failed, priority, light = false, unconfirmed = false } = step;
    const { topology } = this.host;
    const key = this.lock;
    const counter = topology.counterOf(key);
    const helpers = topology.helpersOf(key);
    topology.send({ key, counter, helpers, light, priority, unconfirmed, encode, answered, failed });
  }
}
