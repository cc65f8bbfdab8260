import type { BackendUnavailableError } from '../../errors.js';
import type { Place } from '../../line.js';
import type { LockRequest, Ticket, TicketObserver } from '../strategy.js';
import type { Step } from './link.js';
import type { Topology } from './topology.js';
import type { Waiter, WaitingRoom } from './waiting-room.js';

/** What a ticket needs of its backend. */
export interface TicketHost {
  readonly topology: Topology;
  readonly rooms: ReadonlyMap<string, WaitingRoom>;
  /** Whether replicas must confirm a grant. */
  readonly confirms: boolean;
  roomOf(lock: string): WaitingRoom;
  askLater(ticket: RedisTicket): void;
  forget(ticket: RedisTicket): void;
}

type AcquireReply = number | ['held' | 'queued' | 'joined', number] | ['busy' | 'again'];

/** One request for one lock in Redis. */
export class RedisTicket implements Ticket, Waiter {
  state: 'asking' | 'refused' | 'granted' | 'released' = 'asking';
  readonly #counter: string;
  readonly #helpers: readonly string[] | undefined;
  /** When it was first sent. That is before any grant, however late its message comes. */
  #firstSentAt: number | undefined;
  #asksInFlight = 0;
  #room: WaitingRoom | undefined;
  #place: Place<Waiter> | undefined;
  /** Whether it is known to have no place. A hand-over doesn't show that: it may have expired, and a repeat queued again. */
  #outOfQueue = false;
  #keepUntil = 0;
  #kept = false;
  #releaseAnswered = false;
  #releaseUntil: number | undefined;

  constructor(
    private readonly host: TicketHost,
    readonly id: number,
    readonly lock: string,
    private readonly request: LockRequest,
    private readonly observer: TicketObserver,
  ) {
    this.#counter = host.topology.counterOf(lock);
    this.#helpers = host.topology.helpersOf(lock);
  }

  ask(check = false): void {
    if (this.state === 'asking' && this.#asksInFlight === 0) this.#sendAcquire(check);
  }

  /** The server has handed the lock on to this ticket. */
  handedOver(token: number): void {
    if (this.state !== 'asking') return;
    // The message goes out before the replicas have the grant. Asking again writes it anew, with a WAIT behind it.
    if (this.host.confirms) this.#sendAcquire(false);
    else this.#granted(token, this.#firstSentAt!);
  }

  renew(): void {
    this.#extend().catch((error: BackendUnavailableError) => this.state === 'granted' && this.observer.failed(error));
  }

  async keep(ms: number): Promise<void> {
    this.#keepUntil = Math.max(this.#keepUntil, performance.now() + ms);
    await this.#extend();
    this.#kept = true;
  }

  release(): Promise<void> {
    this.state = 'released';
    this.#leaveRoom();
    this.host.forget(this);
    if (this.#firstSentAt === undefined) return Promise.resolve();
    return new Promise((resolve, reject) => this.#sendRelease(resolve, reject));
  }

  #sendAcquire(check: boolean): void {
    const { ttl, kind, limit, queue } = this.request;
    this.#asksInFlight++;
    this.#send({
      encode: () => {
        if (this.state !== 'asking') return undefined;
        this.#firstSentAt ??= performance.now();
        const seenFor = queue ? Math.min(ttl, this.host.rooms.get(this.lock)?.seenFor ?? ttl) : 0;
        const step = ['acquire', `${this.id}`, `${ttl}`, seenFor];
        return kind === 'exclusive' ? step : [...step, kind, `${limit}`];
      },
      answered: (reply, sentAt) => {
        this.#asksInFlight--;
        if (this.state === 'asking') return this.#acquired(reply as AcquireReply, sentAt, check);
        this.#tellRoom(Array.isArray(reply) && reply[0] === 'joined');
        // A request that had to be sent again can overtake its release.
        if (this.#releaseAnswered) this.#sendRelease(ignore, ignore);
      },
      failed: (error) => {
        this.#asksInFlight--;
        this.#tellRoom(false);
        if (this.state !== 'asking') return;
        this.host.askLater(this);
        this.observer.failed(error);
      },
    });
  }

  #acquired(reply: AcquireReply, sentAt: number, check: boolean): void {
    if (typeof reply === 'number') {
      this.#outOfQueue = this.#asksInFlight === 0;
      // The queue was empty, so whoever waits here isn't in it.
      this.#granted(reply, sentAt);
      return this.host.rooms.get(this.lock)?.rejoin();
    }
    const [status, figure] = reply;
    if (status === 'again') return this.ask();
    if (status === 'held') {
      const room = this.#room;
      this.#granted(figure, sentAt);
      if (!check) return;
      // Its message may have been lost, and others' with it.
      this.host.topology.linkOf(this.lock)?.checkSubscriber();
      return room?.line.first?.ask(true);
    }
    if (status === 'busy') this.state = 'refused';
    else this.#queued(figure!, status === 'joined');
    this.observer.busy();
  }

  #queued(nextLook: number, joined: boolean): void {
    const room = (this.#room ??= this.host.roomOf(this.lock));
    this.#tellRoom(joined, nextLook);
    this.#place ??= room.line.join(this);
  }

  /** A request sets how long the server keeps all of this process's places, even if its own caller has left since. */
  #tellRoom(joined: boolean, nextLook = Infinity): void {
    const room = this.host.rooms.get(this.lock);
    if (!room || !this.request.queue) return;
    if (joined) room.rejoin();
    room.seenFor = Math.min(room.seenFor, this.request.ttl);
    room.lookWithin(nextLook);
  }

  #granted(token: number, since: number): void {
    this.state = 'granted';
    this.#leaveRoom();
    this.observer.held(token, since, this.request.ttl);
  }

  #leaveRoom(): void {
    if (!this.#room) return;
    this.#room.line.leave(this.#place!);
    this.#room.closeIfEmpty();
    this.#room = undefined;
  }

  #extend(): Promise<void> {
    const { ttl } = this.request;
    return new Promise((resolve, failed) => {
      this.#send({
        light: this.request.kind === 'exclusive',
        encode: () =>
          this.state === 'granted' ? ['renew', `${this.id}`, `${Math.max(ttl, this.#keepFor())}`] : void resolve(),
        answered: (token, sentAt) => {
          resolve();
          if (this.state !== 'granted') return;
          if (token === 0) this.observer.lost();
          else this.observer.held(token as number, sentAt, ttl);
        },
        failed,
      });
    });
  }

  #sendRelease(done: () => void, failed: (error: BackendUnavailableError) => void): void {
    const { ttl, kind, limit } = this.request;
    this.#send({
      unconfirmed: true,
      encode: () => {
        if (this.#outOfQueue && !this.#kept) return ['release', `${this.id}`];
        return ['release', `${this.id}`, this.#kept ? this.#keepFor() : 0, `${ttl}`, kind, `${limit}`];
      },
      answered: (unfinished) => {
        this.#releaseAnswered = true;
        if (unfinished) this.#sendRelease(done, failed);
        else done();
      },
      failed: (error) => {
        // A refusal can be for good. In time the lease runs out by itself, and a place is given back at its turn.
        const now = performance.now();
        this.#releaseUntil ??= Math.max(now + ttl, this.#keepUntil);
        if (now < this.#releaseUntil) failed(error);
        else done();
      },
    });
  }

  #keepFor(): number {
    return this.#keepUntil && Math.max(0, Math.ceil(this.#keepUntil - performance.now()));
  }

  #send({ encode, answered, failed, light = false, unconfirmed = false }: Omit<Step, 'key' | 'counter'>): void {
    this.host.topology.send({
      key: this.lock,
      counter: this.#counter,
      helpers: this.#helpers,
      light,
      unconfirmed,
      encode,
      answered,
      failed,
    });
  }
}

function ignore(): void {}
