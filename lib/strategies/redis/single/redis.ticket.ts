import type { BackendUnavailableError } from '../../../core/errors.js';
import type { QueueItem } from '../../../core/linked-queue.js';
import type { LockRequest, TicketObserver } from '../../../core/strategy.js';
import { setTimeout } from '../../shared/real-time.js';
import { ignore } from '../connection/failures.js';
import { TicketBase } from '../ticket-base.js';
import { NO_GRANT, UNFINISHED } from './lock-steps.lua.js';
import type { StepRunner } from './step-runner.js';
import type { Topology } from './topology.js';
import type { Waiter, WaitingRoom, WaitingRooms } from './waiting-room.js';

/** A result of more characters than this has a script to itself. */
const LARGE_RESULT = 8192;
/** How soon a request that tries once asks again while the holder is being asked whether it still holds. */
const STALE_HOLDER_PAUSE = 25;

/** What a ticket needs of its backend. */
export interface TicketHost {
  readonly topology: Topology;
  readonly rooms: WaitingRooms;
  readonly runner: StepRunner;
  /** Whether replicas must confirm a grant. */
  readonly confirms: boolean;
  /** Counts the changes of epoch that this process has seen. */
  readonly epochs: number;
  /** For how many more milliseconds the server of `lock` grants nothing, at most. */
  closedFor(lock: string): number;
  askLater(ticket: RedisTicket): void;
  /** Goes on clearing dead waiters from a long queue, behind the score `from`. */
  sweep(lock: string, from: number): void;
  /** The key is meant to outlast the ticket by `takenFor` ms. */
  untrack(ticket: RedisTicket, takenFor: number): void;
}

type QueuedReply = [status: 'queued' | 'joined', nextRecheck: number, unheard: 0 | 1, sweepFrom: number];
type AcquireReply =
  number | ['held', number] | ['busy'] | ['again'] | ['soon'] | ['closed'] | ['found', string] | QueuedReply;
type RenewReply = number | ['revoked'];
type StoreReply = [outcome: 'stored' | 'forgotten' | 'lost', released?: number];

const isFound = (reply: unknown): boolean => (reply as unknown[])[0] === 'found';

/** One request for one lock in Redis. */
export class RedisTicket extends TicketBase implements Waiter {
  #token = 0;
  /** When it was first sent. That is before any grant, however late its message comes. */
  #firstSentAt: number | undefined;
  #timesSent = 0;
  #asksInFlight = 0;
  /** Whether the server may have something of this ticket, which a release must remove. */
  #needsRelease = false;
  #room: WaitingRoom | undefined;
  #place: QueueItem<Waiter> | undefined;
  /** Whether it is known to have no place. A hand-over doesn't show that: it may have expired, and a repeat queued again. */
  #outOfQueue = false;
  /** Whether a step may have ended the grant on purpose. That step's own reply tells of a loss, so a renewal doesn't. */
  #isGivingUp = false;
  #lease: { readonly secret: string; confirmed: boolean } | undefined;
  #releaseAnswered = false;
  #releaseSent = false;
  /** The host's count of epochs when it was made. */
  readonly #madeIn: number;
  /** Until when the server has promised the grant. */
  #expiry = 0;
  /** The tokens that it has reserved, as the script stores them. */
  #turn: string | undefined;

  constructor(
    private readonly host: TicketHost,
    readonly id: number,
    lock: string,
    request: LockRequest,
    observer: TicketObserver,
    /** If it is given, a stored result goes to it, and no lock is taken. */
    private readonly found: ((result: string) => void) | undefined,
  ) {
    super(lock, request, observer);
    this.#madeIn = host.epochs;
  }

  ask(isRecheck = false): void {
    if (this.state === 'asking' && this.#asksInFlight === 0) this.#sendAcquire(isRecheck);
  }

  askAgain(): void {
    if (this.state === 'asking' && this.#asksInFlight === 0) this.#sendAcquire(false, 'repeat');
  }

  /** Asks the server what has become of it. */
  refresh(): void {
    if (this.state === 'granted') this.renew();
    else this.askAgain();
  }

  /** The epoch is closed for up to `ms`, or has opened if that is 0. */
  waitForOpening(ms: number): void {
    if (this.state !== 'asking') return;
    if (ms > 0) this.observer.recovering?.(ms);
    else this.ask();
  }

  /** Puts its grant back on a server that has lost its data. */
  reclaim(): Promise<void> | undefined {
    if (this.state !== 'granted' || this.#lease?.confirmed) return undefined;
    // A holder that is storing its result has stopped holding, but that step still needs the grant.
    const isInUse = (): boolean =>
      performance.now() < this.#expiry && (this.#isGivingUp || (this.observer.holds?.() ?? true));
    if (!isInUse()) return void (this.#isGivingUp || this.observer.lost());
    const { ttl, kind, limit } = this.request;
    const step = ['reclaim', `${this.id}`, `${ttl}`, kind, `${limit}`, `${this.#token}`];
    return new Promise((resolve, failed) =>
      this.host.runner.send(this.lock, {
        priority: 'reclaim',
        // It moves no deadline of the holder's, so the replicas can confirm the next renewal instead.
        unconfirmed: true,
        encode: () => (this.state === 'granted' ? [...step, ...this.#renewalArguments()] : void resolve()),
        answered: (reply) => {
          if (reply !== this.#token && this.state === 'granted')
            this.#renewed(typeof reply === 'number' ? 0 : (reply as RenewReply), 0);
          resolve();
        },
        failed,
      }),
    );
  }

  /** The server has handed the lock on to this ticket. */
  handedOver(token: number): void {
    if (this.state !== 'asking') return;
    // The message goes out before the replicas have the grant. Asking again writes it anew, with a WAIT behind it.
    // And a message from before a loss of data tells of a grant that the server may no longer have.
    if (this.host.confirms || this.#madeIn !== this.host.epochs) this.#sendAcquire(false);
    else this.#granted(token, this.#firstSentAt!);
  }

  /** The message may come before the grant itself, which travels on the other connection. */
  revoked(): void {
    this.observer.lost('revoked');
  }

  async readResult(): Promise<string | undefined> {
    const traits = { priority: 'renewal', unconfirmed: true } as const;
    const [stored] = await this.host.runner.runOnResult<[string?]>(this.lock, ['readResult', `${this.id}`], traits);
    return stored && JSON.parse(stored);
  }

  store(result: string, ms: number, release: boolean): Promise<StoreReply[0]> {
    // As JSON it has no lone surrogate, which neither UTF-8 nor the script's JSON parser would take.
    const step = ['storeResult', `${this.id}`, JSON.stringify(result), Math.ceil(ms)];
    this.#isGivingUp ||= release;
    return new Promise((resolve, failed) =>
      this.host.runner.send(this.lock, {
        priority: 'release',
        heavy: result.length > LARGE_RESULT,
        helpers: this.host.runner.withResult(this.lock),
        grantsNothing: (reply) => (reply as StoreReply)[0] !== 'stored',
        encode: () => (release ? [...step, ...this.#releaseArguments()] : step),
        answered: (reply) => {
          const [outcome, released = 0] = reply as StoreReply;
          if (release) {
            this.#end();
            this.#releaseAnswered = true;
            this.#needsRelease = false;
            if (released & UNFINISHED) this.#releaseAgain();
          }
          resolve(outcome);
        },
        failed,
      }),
    );
  }

  async makeLease(secret: string, ms: number): Promise<boolean> {
    if (this.state !== 'granted') return this.#lease?.confirmed ?? false;
    const lease = (this.#lease ??= { secret, confirmed: false });
    this.#isGivingUp = true;
    const step = ['makeLease', `${this.id}`, lease.secret, Math.ceil(ms)];
    const made = (await this.host.runner.run(this.lock, step, { priority: 'renewal' })) === 1;
    // A release that came meanwhile ends the lease.
    if (this.state !== 'granted') return made && lease.confirmed;
    if (made) lease.confirmed = true;
    else if (!lease.confirmed) this.observer.lost();
    return made;
  }

  async reserve(count: number): Promise<number | undefined> {
    const step = ['reserve', `${this.id}`, count];
    const first = await this.host.runner.run<number>(this.lock, step, { priority: 'renewal' });
    if (first === 0) return undefined;
    this.#turn = `${this.#token} ${first} ${first + count - 1}`;
    return first;
  }

  release(): Promise<'gone' | void> {
    this.#end();
    if (!this.#needsRelease || this.#lease?.confirmed) return Promise.resolve();
    const released = new Promise<'gone' | void>((resolve, reject) => this.#sendRelease(resolve, reject));
    return this.#lease ? released.then(() => this.#endUnconfirmedLease()) : released;
  }

  protected extend(): Promise<void> {
    const { ttl, kind } = this.request;
    return new Promise((resolve, reject) => {
      this.host.runner.send(this.lock, {
        light: kind === 'exclusive' && !this.keepUntil,
        priority: 'renewal',
        encode: () => {
          if (this.state !== 'granted' || this.#lease?.confirmed) return void resolve();
          return ['renew', `${this.id}`, `${ttl}`, ...this.#renewalArguments()];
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

  #renewalArguments(): (string | number)[] {
    if (this.#turn) return [0, this.#turn];
    return this.keepUntil ? [this.keepFor] : [];
  }

  #held(token: number, since: number): void {
    this.#token = token;
    this.#expiry = Math.max(this.#expiry, since + this.request.ttl);
    this.observer.held(token, since, this.request.ttl);
  }

  #renewed(reply: RenewReply, sentAt: number): void {
    if (typeof reply !== 'number') this.observer.lost('revoked');
    else if (reply > 0) this.#held(reply, sentAt);
    else if (!this.#isGivingUp) this.observer.lost();
  }

  #end(): void {
    this.state = 'released';
    this.#leaveRoom();
    this.host.untrack(this, this.#lease ? Infinity : this.kept ? this.keepFor : 0);
  }

  #sendAcquire(isRecheck: boolean, priority?: 'repeat'): void {
    this.#asksInFlight++;
    let sentIn = 0;
    this.host.runner.send(this.lock, {
      priority,
      helpers: this.found && this.host.runner.withResult(this.lock),
      grantsNothing: this.found && isFound,
      encode: () => {
        sentIn = this.host.epochs;
        return this.state === 'asking' ? this.#acquireStep(isRecheck) : undefined;
      },
      answered: (reply, sentAt) => {
        this.#asksInFlight--;
        // The answer may be that of a master that has been replaced since.
        if (sentIn !== this.host.epochs && this.state === 'asking') this.ask();
        else this.#acquired(reply as AcquireReply, sentAt, isRecheck);
      },
      failed: (error, since) => {
        this.#asksInFlight--;
        if (this.state !== 'asking') return;
        this.host.askLater(this);
        this.observer.failed(error, since);
      },
    });
  }

  #acquireStep(isRecheck: boolean): (string | number)[] {
    const { ttl, kind, limit, queue } = this.request;
    this.#firstSentAt ??= performance.now();
    this.#timesSent++;
    this.#needsRelease = true;
    if (this.found) return ['resultOrLock', `${this.id}`, `${ttl}`];
    const seenFor = queue ? Math.max(ttl, this.#room?.seenFor ?? 0) : 0;
    const pollFor = queue ? this.host.rooms.pollFor(this.lock) : 0;
    const step = [isRecheck ? 'recheck' : 'acquire', `${this.id}`, `${ttl}`, seenFor];
    if (kind !== 'exclusive') step.push(pollFor, kind, `${limit}`);
    else if (pollFor > 0) step.push(pollFor);
    return step;
  }

  #acquired(reply: AcquireReply, sentAt: number, isRecheck: boolean): void {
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
    if (reply[0] === 'soon') return void setTimeout(() => this.ask(), STALE_HOLDER_PAUSE);
    if (reply[0] === 'closed') return this.waitForOpening(this.host.closedFor(this.lock));
    if (reply[0] === 'busy' || reply[0] === 'found') {
      this.state = 'denied';
      // A copy that was sent on an earlier connection may yet be granted.
      this.#needsRelease = this.#timesSent > 1;
      return reply[0] === 'found' ? this.found!(JSON.parse(reply[1])) : this.observer.busy();
    }
    this.#granted(reply[1], sentAt);
    if (!isRecheck) return;
    // A recheck has found the grant, so its message may have been lost, and those of other waiters too.
    this.host.topology.serverOf(this.lock)?.checkListener();
    if (this.request.kind !== 'exclusive') rooms.find(this.lock)?.recheckFurther();
  }

  /** What it tells of the lock holds for this process's other waiters, even if its own caller has left since. */
  #queued([status, nextRecheck, unheard, sweepFrom]: QueuedReply): void {
    const { rooms } = this.host;
    const waits = this.state === 'asking';
    const room = waits ? (this.#room ??= rooms.open(this.lock)) : rooms.find(this.lock);
    if (sweepFrom >= 0) this.host.sweep(this.lock, sweepFrom);
    if (room) {
      if (status === 'joined') room.rejoin();
      if (waits) room.seenFor = Math.max(room.seenFor, this.request.ttl);
      room.unheard = unheard === 1;
      room.recheckWithin(nextRecheck);
    }
    if (!waits) return this.#releaseAgain();
    this.#place ??= room!.line.join(this);
    this.observer.busy();
  }

  #granted(token: number, since: number): void {
    this.state = 'granted';
    this.#leaveRoom();
    this.#held(token, since);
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

  #sendRelease(done: (answer?: 'gone') => void, failed: (error: BackendUnavailableError) => void): void {
    const isFirst = !this.#releaseSent;
    this.#releaseSent = true;
    this.host.runner.send(this.lock, {
      unconfirmed: true,
      priority: 'release',
      encode: () => {
        const step = [this.#turn ? 'endTurn' : 'release', `${this.id}`];
        return this.#outOfQueue && !this.kept ? step : [...step, ...this.#releaseArguments()];
      },
      answered: (reply, _, repeated) => {
        this.#releaseAnswered = true;
        const isGone = (reply as number) & NO_GRANT && isFirst && !repeated && this.#token > 0 && !this.#isGivingUp;
        const answer = isGone ? 'gone' : undefined;
        if ((reply as number) & UNFINISHED) this.#sendRelease(() => done(answer), failed);
        else done(answer);
      },
      failed: (error) => (this.isReleaseWorthRepeating() ? failed(error) : done()),
    });
  }

  #releaseArguments(): (string | number)[] {
    const { ttl, kind, limit } = this.request;
    return [this.kept ? this.keepFor : 0, `${ttl}`, kind, `${limit}`];
  }

  /** Nobody was given that lease, so nobody else would end it. */
  async #endUnconfirmedLease(): Promise<void> {
    try {
      await this.host.runner.run(this.lock, ['changeLease', `${this.#token}`, this.#lease!.secret, 0], {
        unconfirmed: true,
      });
    } catch (error) {
      if (this.isReleaseWorthRepeating()) throw error;
    }
  }
}
