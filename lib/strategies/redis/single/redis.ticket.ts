import { ignore } from '../../../core/caught.js';
import type { QueueItem } from '../../../core/linked-queue.js';
import type { LockRequest, TicketObserver } from '../../../core/strategy.js';
import { setTimeout } from '../../shared/real-time.js';
import type { Step, StepArgs } from '../connection/step-queue.js';
import { TicketBase } from '../ticket-base.js';
import { NO_GRANT, UNFINISHED } from './lock-steps.lua.js';
import type { Topology } from './topology.js';
import type { AskReason, Waiter, WaitingRoom, WaitingRooms } from './waiting-room.js';

/** A result of more characters than this has a script to itself. */
const LARGE_RESULT = 8192;
/** How soon a request that tries once asks again while the holder is being asked whether it still holds. */
const STALE_HOLDER_PAUSE = 25;

/** What a ticket needs of its backend. */
export interface TicketHost {
  readonly topology: Topology;
  readonly rooms: WaitingRooms;
  /** Counts the changes of epoch that this process has seen. */
  readonly epochs: number;
  /** For how many more milliseconds the server of `lock` grants nothing, at most. */
  closedFor(lock: string): number;
  askLater(ticket: RedisTicket): void;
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
  #asksInFlight = 0;
  /** How many of the requests that it has sent may have left something on the server, which a release must remove. */
  #asksToUndo = 0;
  #room: WaitingRoom | undefined;
  #place: QueueItem<Waiter> | undefined;
  /** Whether it is known to be out of the server's queue. A hand-over doesn't show that: a repeat may have queued again. */
  #outOfQueue = false;
  /** Whether a step of its own may have ended the grant. If another step then finds no grant, that shows no loss. */
  #isGivingUp = false;
  #releaseAnswered = false;
  #onEnd: (() => void) | undefined;
  #lease: { readonly secret: string; confirmed: boolean } | undefined;
  /** The tokens that it has reserved, as the script stores them. */
  #turn: string | undefined;
  /** The host's count of epochs when it was made. */
  readonly #madeIn: number;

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

  ask(reason?: AskReason): void {
    if (this.state === 'asking' && this.#asksInFlight === 0) this.#sendAcquire(reason);
  }

  /** Asks the server what has become of it. */
  refresh(): void {
    if (this.state === 'granted') this.renew();
    else this.ask('repeat');
  }

  /** The epoch is closed for up to `ms`, or has opened if that is 0. */
  waitForOpening(ms: number): void {
    if (this.state !== 'asking') return;
    if (ms > 0) this.observer.recovering?.(ms);
    else this.ask();
  }

  /** Puts its grant back on a server that has lost its data. This process checks in once all of these have resolved. */
  async reclaim(): Promise<void> {
    if (!this.#hasGrant) return;
    if (!this.observer.holds?.()) return this.#giveUpGrant();
    const { ttl, kind, limit } = this.request;
    const step = ['reclaim', `${this.id}`, `${ttl}`, kind, `${limit}`, `${this.#token}`];
    await new Promise<void>((done, failed) =>
      this.host.topology.send({
        key: this.lock,
        priority: 'reclaim',
        // It moves no deadline of the holder's, so the replicas can confirm the next renewal instead.
        unconfirmed: true,
        encode: () => (this.#hasGrant ? [...step, ...this.#renewalArguments()] : void done()),
        answered: (reply: RenewReply) => {
          if (reply !== this.#token) this.#lost(reply);
          done();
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
    if (this.host.topology.confirms || this.#madeIn !== this.host.epochs) this.#sendAcquire(undefined);
    else this.#granted(token, this.#firstSentAt!);
  }

  async readResult(): Promise<string | undefined> {
    const traits = { priority: 'renewal', unconfirmed: true, helper: 'result' } as const;
    const [stored] = await this.host.topology.run<[string?]>(this.lock, ['readResult', `${this.id}`], traits);
    return stored && JSON.parse(stored);
  }

  store(result: string, ms: number, release: boolean): Promise<StoreReply[0]> {
    // As JSON it has no lone surrogate, which neither UTF-8 nor the script's JSON parser would take.
    const step = ['storeResult', `${this.id}`, JSON.stringify(result), Math.ceil(ms)];
    this.#isGivingUp ||= release;
    return new Promise((resolve, failed) =>
      this.host.topology.send({
        key: this.lock,
        helper: 'result',
        priority: 'release',
        heavy: result.length > LARGE_RESULT,
        grantsNothing: (reply) => (reply as StoreReply)[0] !== 'stored',
        encode: () => (release ? [...step, ...this.#releaseArguments()] : step),
        answered: ([outcome, released = 0]: StoreReply) => {
          if (release) {
            this.#end();
            this.#asksToUndo = 0;
            this.#released(released, ignore, ignore);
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
    const made = (await this.host.topology.run(this.lock, step, { priority: 'renewal' })) === 1;
    // If a release came meanwhile, it ends the lease, so the lease stays unconfirmed.
    if (this.#hasGrant) {
      if (made) lease.confirmed = true;
      else this.observer.lost();
    }
    return made && lease.confirmed;
  }

  async reserve(count: number): Promise<number | undefined> {
    const step = ['reserve', `${this.id}`, count];
    const first = await this.host.topology.run<number>(this.lock, step, { priority: 'renewal' });
    if (first === 0) return undefined;
    this.#turn = `${this.#token} ${first} ${first + count - 1}`;
    return first;
  }

  release(): Promise<'gone' | void> {
    this.#end();
    if (this.#asksToUndo === 0 || this.#lease?.confirmed) return Promise.resolve();
    const released = new Promise<'gone' | void>((resolve, reject) => this.#sendRelease(resolve, reject));
    return this.#lease ? released.then(() => this.#endUnconfirmedLease()) : released;
  }

  protected extend(done: () => void, failed: Step['failed']): void {
    const { ttl, kind } = this.request;
    this.host.topology.send({
      key: this.lock,
      light: kind === 'exclusive' && !this.keepUntil,
      priority: 'renewal',
      encode: () => (this.#hasGrant ? ['renew', `${this.id}`, `${ttl}`, ...this.#renewalArguments()] : void done()),
      answered: (reply: RenewReply, sentAt) => {
        if (typeof reply !== 'number' || reply === 0) this.#lost(reply);
        else if (this.state === 'granted') this.#granted(reply, sentAt);
        done();
      },
      failed,
    });
  }

  /** Whether it has a grant to renew. A lease is no longer its own. */
  get #hasGrant(): boolean {
    return this.state === 'granted' && !this.#lease?.confirmed;
  }

  #sendAcquire(reason: AskReason | undefined): void {
    const isRecheck = reason === 'recheck';
    let sentIn = 0;
    this.#asksInFlight++;
    this.host.topology.send({
      key: this.lock,
      helper: this.found && 'result',
      priority: reason === 'repeat' ? reason : 'usual',
      grantsNothing: this.found && isFound,
      encode: () => {
        sentIn = this.host.epochs;
        return this.state === 'asking' ? this.#acquireStep(isRecheck) : undefined;
      },
      answered: (reply: AcquireReply, sentAt) => {
        this.#asksInFlight--;
        // The answer may be that of a master that has been replaced since.
        if (sentIn !== this.host.epochs && this.state === 'asking') this.ask();
        else this.#acquired(reply, sentAt, isRecheck);
      },
      failed: (error, since) => {
        this.#asksInFlight--;
        if (this.state !== 'asking') return;
        this.host.askLater(this);
        this.observer.failed(error, since);
      },
    });
  }

  #acquireStep(isRecheck: boolean): StepArgs {
    const { ttl, kind, limit, queue } = this.request;
    this.#firstSentAt ??= performance.now();
    this.#asksToUndo++;
    if (this.found) return ['resultOrLock', `${this.id}`, `${ttl}`];
    const seenFor = queue ? Math.max(ttl, this.#room?.seenFor ?? 0) : 0;
    const pollFor = queue ? this.host.rooms.pollFor(this.lock) : 0;
    const step = [isRecheck ? 'recheck' : 'acquire', `${this.id}`, `${ttl}`, seenFor];
    if (kind !== 'exclusive') step.push(pollFor, kind, `${limit}`);
    else if (pollFor > 0) step.push(pollFor);
    return step;
  }

  #acquired(reply: AcquireReply, sentAt: number, isRecheck: boolean): void {
    const { rooms, topology } = this.host;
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
      // This request has left nothing, but a copy that was sent on an earlier connection may yet be granted.
      this.#asksToUndo--;
      return reply[0] === 'found' ? this.found!(JSON.parse(reply[1])) : this.observer.busy();
    }
    this.#granted(reply[1], sentAt);
    if (!isRecheck) return;
    // A recheck has found the grant, so its message may have been lost, and those of other waiters too.
    topology.serverOf(this.lock)?.listener.suspect();
    if (this.request.kind !== 'exclusive') rooms.find(this.lock)?.recheckFurther();
  }

  /** The reply also tells this process's other waiters about the lock, even if this ticket's caller has left since. */
  #queued([status, nextRecheck, unheard, sweepFrom]: QueuedReply): void {
    const { rooms } = this.host;
    const waits = this.state === 'asking';
    const room = waits ? (this.#room ??= rooms.open(this.lock)) : rooms.find(this.lock);
    this.#sweep(sweepFrom);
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

  /** Goes on clearing dead waiters from a long queue, behind the score `from`, which is -1 at its end. */
  #sweep(from: number): void {
    if (from < 0) return;
    const swept = this.host.topology.run<number>(this.lock, ['sweep', from], { unconfirmed: true });
    swept.then((onward) => this.#sweep(onward), ignore);
  }

  /** The lock is granted, or renewed. */
  #granted(token: number, since: number): void {
    this.state = 'granted';
    this.#token = token;
    this.#leaveRoom();
    this.observer.held(token, since, this.request.ttl);
  }

  #lost(reply: RenewReply = 0): void {
    if (this.state !== 'granted') return;
    if (typeof reply !== 'number') this.observer.lost('revoked');
    else if (!this.#isGivingUp) this.observer.lost();
  }

  /**
   * Resolves when the ticket is released. A holder that has finished may have its release waiting in the core's scheduler.
   * If the epoch opened before that release, it would find no grant, and the holder would be told that it had lost its lock.
   */
  async #giveUpGrant(): Promise<void> {
    this.#lost();
    if (this.state === 'granted') await new Promise<void>((resolve) => (this.#onEnd = resolve));
  }

  #end(): void {
    this.state = 'released';
    this.#onEnd?.();
    this.#leaveRoom();
    const keptFor = this.kept ? this.keepFor : 0;
    this.host.untrack(this, this.#lease ? Infinity : keptFor);
  }

  #leaveRoom(): void {
    this.#room?.leave(this.#place!);
    this.#room = undefined;
  }

  /** A request that had to be sent again can overtake its release. */
  #releaseAgain(): void {
    if (this.#releaseAnswered) this.#sendRelease(ignore, ignore);
  }

  #sendRelease(done: (answer?: 'gone') => void, failed: Step['failed']): void {
    const expectsGrant = this.#token > 0 && !this.#isGivingUp;
    this.#isGivingUp = true;
    this.host.topology.send({
      key: this.lock,
      unconfirmed: true,
      priority: 'release',
      encode: () => {
        const step = [this.#turn ? 'endTurn' : 'release', `${this.id}`];
        return this.#outOfQueue && !this.kept ? step : [...step, ...this.#releaseArguments()];
      },
      answered: (reply: number, _, repeated) => {
        const isGone = expectsGrant && !repeated && reply & NO_GRANT;
        this.#released(reply, isGone ? () => done('gone') : done, failed);
      },
      failed: (error) => (this.isReleaseWorthRepeating() ? failed(error) : done()),
    });
  }

  /** A release that has stopped to let other scripts in is sent again, until it has handed the lock on. */
  #released(reply: number, done: () => void, failed: Step['failed']): void {
    this.#releaseAnswered = true;
    if (reply & UNFINISHED) this.#sendRelease(done, failed);
    else done();
  }

  /** Nobody was given that lease, so nobody else would end it. */
  async #endUnconfirmedLease(): Promise<void> {
    const step = ['changeLease', `${this.#token}`, this.#lease!.secret, 0];
    await this.host.topology.run(this.lock, step, { unconfirmed: true }).catch((error: unknown) => {
      if (this.isReleaseWorthRepeating()) throw error;
    });
  }

  #renewalArguments(): StepArgs {
    if (this.#turn) return [0, this.#turn];
    return this.keepUntil ? [this.keepFor] : [];
  }

  #releaseArguments(): StepArgs {
    const { ttl, kind, limit } = this.request;
    return [this.kept ? this.keepFor : 0, `${ttl}`, kind, `${limit}`];
  }
}
