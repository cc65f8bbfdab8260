import { AsyncResource } from 'node:async_hooks';
import type { Channel } from 'node:diagnostics_channel';
import type { BackendUnavailableError } from '../errors.js';
import type { LinkedQueue, QueueItem } from '../linked-queue.js';
import type { LockRequest, Ticket, TicketObserver } from '../strategy.js';
import type { Alarm } from '../server/alarms.js';
import { detached } from './call-chain.js';
import type { ConnectedStrategy } from '../server/connected-strategy.js';
import { quote } from './keys.js';
import { channels, type LockEvent } from './lock.events.js';
import type { RequestSender } from './lock.options.js';
import { Release } from './release.js';
import { suspensionSince, totalSuspension } from '../server/suspension.js';

/** Covers a server clock that runs up to 2% fast, and a timer that fires a little late. */
const margin = (ttl: number): number => ttl * 0.02 + 50;

/** Hears about a key's lock until its handler begins. */
export interface KeyLockListener {
  /** Whether the call has given up, so that nothing more need be sent for it. */
  readonly over: boolean;
  /** The lock was granted, renewed or lost. */
  changed(): void;
  /** The request waits in this process, since the server has too many to answer. */
  heldBack(): void;
  /** The request has gone to the server after all, or a grant has to be confirmed by it. */
  asking(key: string, now: number): void;
  busy(): void;
  failed(error: BackendUnavailableError, since?: number): void;
  /** The server has lost its data, and grants nothing for up to `ms`. */
  recovering(ms: number): void;
  /** The request can't be made, or can't be repeated. */
  refused(error: BackendUnavailableError): void;
  cancel(verdict: () => unknown): void;
}

/** The locks that are asked for, held or being released. A shutdown waits for them. */
export type KeyLockRegistry = Pick<LinkedQueue<KeyLock>, 'join' | 'leave'>;

/**
 * The life of one lock on one key, with its watchdog:
 *
 *     waiting ──> held ──> released
 *        └──────────┴────> lost
 *
 * It is held only until a local deadline, which lies before the server's and moves only with a confirmed renewal.
 * `lost` and `released` are final: whoever queues again does so with a new `KeyLock`.
 */
export class KeyLock implements TicketObserver, Alarm {
  dueAt = 0;
  heapIndex = -1;
  state: 'waiting' | 'held' | 'lost' | 'released' = 'waiting';
  token = 0;
  /** What the server last said instead of granting it. */
  refusal: 'busy' | 'failed' | undefined;
  /** Why it was lost, as a sentence. */
  loss: string | undefined;
  /** Called on a loss. Only locks whose `signal` was read are here. */
  watchers: Set<() => void> | undefined;
  /** Whether a handler or a transaction has it, rather than a caller of `acquire`. */
  inHandler = false;

  #ticket: Ticket | undefined;
  /** Its permit from the scheduler, until the server's first answer. */
  #permit = -1;
  #registration: QueueItem<KeyLock> | undefined;
  #release: Release | undefined;
  #ttl = 0;
  #expiry = -Infinity;
  #holdEnd = Infinity;
  #suspended = 0;
  /** Whether the server has been asked to keep the key taken for `holdAtLeast`. */
  #hasMinimumHold = false;
  /** Its holder has stopped holding, but its last request, which may still wait in the scheduler, needs the grant. */
  #finishing = false;
  #begunAt = 0;
  /** The async context of its caller. A timer or a socket has that of whichever call happened to create it. */
  #context: AsyncResource | undefined;

  constructor(
    readonly strategy: ConnectedStrategy,
    readonly request: LockRequest,
    /** When its call was made. */
    readonly askedAt: number,
    public listener: KeyLockListener | undefined,
    private readonly registry: KeyLockRegistry,
    private readonly sender: RequestSender | undefined,
  ) {
    this.#registration = registry.join(this);
    // A request that tries once would find the key taken by this process's own last call.
    const release = request.queue ? undefined : strategy.releasesUnderWay.get(request.key);
    if (release) void release.then(() => this.#submit(true));
    else this.#submit(false);
  }

  /** There is one from the grant on. */
  get ticket(): Ticket {
    return this.#ticket!;
  }

  /** Whether it has been handed to its user. */
  get begun(): boolean {
    return this.listener === undefined;
  }

  /** Why it was lost, if that came to light only at its release. */
  get lossAtRelease(): string | undefined {
    return this.state === 'released' ? this.loss : undefined;
  }

  get over(): boolean {
    return this.state === 'lost' || this.state === 'released';
  }

  /** Reads the clock, so the answer is right even straight after a pause, before any timer has run. */
  isHeld(now: number): boolean {
    if (this.state !== 'held') return false;
    if (this.#suspended !== totalSuspension(now)) this.#countSuspension(now);
    if (now >= this.#holdEnd) this.#lose('It was held for longer than maxHold.');
    else if (now < this.#expiry) return true;
    // A new request would wait for this call's own `holdAtLeast`. The handler has not begun, so a renewal may confirm the grant.
    else if (this.#hasMinimumHold && this.listener) {
      this.state = 'waiting';
      this.#watch(now + 1);
    } else this.#lose('No renewal was confirmed in time: the server was out of reach, or this process paused.');
    return false;
  }

  /** Whether at least half of the ttl is left. If not, a renewal is already due. */
  isFresh(now: number): boolean {
    return this.state === 'held' && this.#expiry - now >= this.#ttl / 2;
  }

  /** The lock is handed to its user. From here on a loss is reported, instead of queueing again. */
  begin(now: number, maxHold: number, inHandler: boolean): void {
    this.listener = undefined;
    this.#context = new AsyncResource('DistributedLock');
    this.#begunAt = now;
    this.inHandler = inHandler;
    this.#holdEnd = now + maxHold;
    if (this.#holdEnd < this.dueAt) this.#watch(this.#holdEnd);
    this.#publish(channels.acquired);
  }

  holdAtLeast(ms: number): Promise<void> {
    this.#hasMinimumHold = true;
    const send = async (): Promise<void> => (this.over ? undefined : this.ticket.keep(ms));
    return this.strategy.ask('holder', this.request.key, send, Infinity);
  }

  /** If it is to be `awaited`, it resolves when the server has confirmed, has failed to, or has taken too long. */
  release(awaited: boolean): Promise<void> | undefined {
    if (this.over) return undefined;
    this.state = 'released';
    if (!this.listener) this.#publish(channels.released);
    this.#sendRelease(awaited);
    return awaited ? this.#release?.settled : undefined;
  }

  /**
   * Stops holding, and then makes a `lastRequest` that may itself hand the key on. That request is given the moment until which
   * the grant stands without a renewal. The release follows it, in case it has not freed the key.
   */
  async releaseWith<T>(lastRequest: (expiry: number) => Promise<T>): Promise<T> {
    this.state = 'released';
    this.#finishing = true;
    this.strategy.alarms.clear(this);
    this.#publish(channels.released);
    try {
      return await lastRequest(this.#expiry);
    } finally {
      this.#expiry = -Infinity;
      this.#sendRelease(false);
    }
  }

  /** Ends the lock at shutdown. A running handler may still write, so its grant is left to expire. */
  abandon(): void {
    this.#lose('The application closed before the work was done: raise shutdownTimeout.', this.inHandler);
  }

  held(token: number, since: number, ttl: number): void {
    const now = performance.now();
    this.#answered();
    // A renewal that is confirmed after the deadline comes too late: the holder may have been told already.
    this.isHeld(now);
    if (this.over) return this.#release?.hurry();
    if ((this.state === 'held' || this.#hasMinimumHold) && token !== this.token) return this.lost();
    const first = this.#ttl === 0;
    this.#countSuspension(now);
    since -= suspensionSince(since);
    this.token = token;
    this.#ttl = ttl;
    this.#expiry = Math.max(this.#expiry, since + ttl - margin(ttl));
    // A grant that is too old to trust may still stand on the server. The renewal, which is due at once, will tell.
    if (now < this.#expiry) this.state = 'held';
    // Renewals fall on a grid, so that those of many locks travel together.
    const step = ttl / 30;
    this.#watch(Math.max(Math.floor(since / step + 10) * step, now + 1));
    if (first && !this.isFresh(now)) this.listener?.asking(this.request.key, now);
    this.listener?.changed();
  }

  busy(): void {
    this.#answered();
    this.refusal = 'busy';
    if (this.state === 'waiting') this.listener?.busy();
  }

  lost(reason?: 'revoked'): void {
    this.#lose(
      reason
        ? 'It was revoked.'
        : 'The server no longer has it: it expired, was deleted or revoked, or went missing in a restart or failover.',
    );
  }

  failed(error: BackendUnavailableError, since?: number): void {
    if (this.over) return;
    this.#returnPermit();
    this.strategy.noteFailure();
    const now = performance.now();
    if (this.#ttl > 0) this.#watch(now + Math.min(this.#ttl / 10, 500));
    if (this.isFresh(now)) return;
    this.refusal = 'failed';
    this.listener?.failed(error, since);
  }

  recovering(ms: number): void {
    if (this.state !== 'waiting') return;
    this.#answered();
    this.listener?.recovering(ms);
  }

  holds(): boolean {
    const now = performance.now();
    if (!this.#finishing) return this.isHeld(now);
    this.#countSuspension(now);
    return now < this.#expiry;
  }

  refused(error: BackendUnavailableError): void {
    if (this.state !== 'waiting') return;
    this.#returnPermit();
    this.refusal = 'failed';
    this.listener?.refused(error);
  }

  ring(now: number): void {
    this.isHeld(now);
    if (this.over) return;
    // Set first: a renewal that hangs must not delay the deadline.
    this.#watch(now + this.#ttl / 3);
    this.ticket.renew();
  }

  #submit(late: boolean): void {
    const { scheduler } = this.strategy;
    if (this.over) return;
    if (scheduler.room('under way') > 0) return this.#send(late);
    this.listener!.heldBack();
    scheduler.submit('under way', this.request.key, { send: () => this.#send(true) });
  }

  #send(late: boolean): void {
    const { listener, strategy, request, sender } = this;
    if (this.over || listener!.over) return;
    if (late) listener!.asking(request.key, performance.now());
    this.#permit = strategy.scheduler.take('under way');
    try {
      const { backend, unreached } = strategy;
      this.#ticket = unreached?.request(this) ?? sender?.(backend, request, this) ?? backend.request(request, this);
    } catch (error) {
      listener!.cancel(() => error);
    }
    // A strategy may answer before `request` returns, when there is no ticket to release yet.
    if (this.state === 'lost') this.#sendRelease(false);
  }

  #answered(): void {
    this.#returnPermit();
    this.strategy.failing = false;
  }

  #returnPermit(): void {
    if (this.#permit >= 0) this.strategy.scheduler.giveBack('under way', this.#permit);
    this.#permit = -1;
  }

  /** Time in which the machine was suspended has passed on the server, so the deadlines and the renewal come that much sooner. */
  #countSuspension(now: number): void {
    const missed = totalSuspension(now) - this.#suspended;
    this.#suspended += missed;
    this.#expiry -= missed;
    this.#holdEnd -= missed;
    if (missed > 0 && this.state === 'held') this.#watch(now + 1);
  }

  #watch(at: number): void {
    this.strategy.alarms.set(this, this.state === 'held' ? Math.min(at, this.#expiry, this.#holdEnd) : at);
  }

  /** Tells the holder first, and only then lets the server give the key to someone else. */
  #lose(why: string, leaveToExpire = false): void {
    if (this.over) return;
    this.state = 'lost';
    const loss = (this.loss = `The lock ${quote(this.request.key)} was lost. ${why}`);
    this.strategy.alarms.clear(this);
    if (this.listener) this.listener.changed();
    else {
      this.#asCaller(() => {
        this.watchers?.forEach((watcher) => watcher());
        this.strategy.logger.warn(loss);
      });
      this.#publish(channels.lost);
    }
    if (leaveToExpire) this.#signOff();
    else this.#sendRelease(false);
  }

  #sendRelease(awaited: boolean): void {
    const { strategy, request } = this;
    if (!this.#ticket) return this.#signOff();
    const release = (this.#release = new Release(strategy, request.key, this.#ticket, this.#ttl > 0, (answer) => {
      if (answer === 'gone') this.#robbed();
      this.#signOff();
    }));
    strategy.alarms.clear(this);
    if (!awaited && (request.queue || this.refusal !== 'busy')) strategy.noteRelease(request.key, release.settled);
  }

  /** The release found no grant. If that came too late, the grant may simply have expired after its work was done. */
  #robbed(): void {
    if (this.state !== 'released' || !this.begun || performance.now() >= this.#expiry) return;
    const loss =
      (this.loss = `The lock ${quote(this.request.key)} was lost. At its release the server no longer had it: it was deleted or evicted, or went missing in a restart or failover.`);
    this.#asCaller(() => this.strategy.logger.warn(loss));
  }

  /** A request that gave up before its answer keeps its permit until its release is through. */
  #signOff(): void {
    this.#returnPermit();
    if (this.#registration) this.registry.leave(this.#registration);
    this.#registration = undefined;
  }

  #publish(channel: Channel): void {
    if (!channel.hasSubscribers) return;
    const event: LockEvent = {
      key: this.request.key,
      strategy: this.strategy.name,
      fencingToken: this.token,
      waitMs: this.#begunAt - this.askedAt,
      ...(this.over && { holdMs: performance.now() - this.#begunAt }),
    };
    this.#asCaller(() => channel.publish(event));
  }

  #asCaller(work: () => void): void {
    this.#context!.runInAsyncScope(detached, undefined, work);
  }
}
