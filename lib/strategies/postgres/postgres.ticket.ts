import { ignore } from '../../core/caught.js';
import type { BackendUnavailableError } from '../../core/errors.js';
import type { LockRequest, Results, Ticket, TicketObserver } from '../../core/strategy.js';
import { now } from '../shared/real-time.js';
import { GONE, LEASED, REVOKED, type Action } from './batch.js';
import { fromHex, toHex } from './encoding.js';
import type { Lane, Step, StepQueue } from './step-queue.js';

/** A process learns of an epoch's opening by a check, so callers are told to wait this much longer than it is closed. */
const OPENING_MARGIN = 500;

/** With `'ask unless result'`, the request takes nothing if its key has a result, and calls `found`. */
type Ask = 'ask' | 'ask unless result';
type Observer = TicketObserver & { found?(result: string): void };

/** All the requests of one process. */
export class Tickets {
  /** By number, the tickets that have yet to be released. */
  readonly open = new Map<number, PostgresTicket>();
  /** Those that the server has put in a queue, in the order in which they asked. */
  readonly waiters = new Set<PostgresTicket>();
  lastRequest = 0;
  /** The highest token that this process has been given. */
  highestToken = 0;
  /** Called when a ticket begins to wait or to hold. */
  onActive: () => void = ignore;
  /** Until when callers were told to wait for a closed epoch, as a reading of `now()`. */
  #announcedEnd = -Infinity;

  constructor(readonly steps: StepQueue) {
    steps.onGranted = (request, token, since) => this.open.get(request)?.granted(token, since);
    steps.onOutage = (error, since) => {
      // If the epoch is still closed after the outage, callers need to hear that again.
      this.#announcedEnd = -Infinity;
      for (const ticket of this.open.values()) ticket.outage(error, since);
    };
  }

  /** `key` is in hex digits, with its namespace. */
  create(key: string, request: LockRequest, observer: Observer, ask: Ask): Ticket {
    const ticket = new PostgresTicket(++this.lastRequest, key, request, observer, this, ask);
    if (this.#announcedEnd > -Infinity) ticket.recovering(Math.max(this.#announcedEnd - now(), OPENING_MARGIN));
    const { outage } = this.steps;
    // A request that tries once is not told, since it would end here though the server may be back. It hears of the next attempt.
    if (outage && request.queue) ticket.outage(outage.failure, outage.since);
    return ticket;
  }

  /** Tells the callers how long the epoch stays closed, unless what they have been told is long enough. */
  announce(closedFor: number): void {
    if (closedFor === 0) this.#announcedEnd = -Infinity;
    else if (now() + closedFor + OPENING_MARGIN / 2 > this.#announcedEnd) {
      this.#announcedEnd = now() + closedFor + OPENING_MARGIN;
      for (const ticket of this.open.values()) ticket.recovering(closedFor + OPENING_MARGIN);
    }
  }
}

/** One request. On the server it is a row of `lock_waiters` or of `lock_holders`, under its process's id and its number. */
export class PostgresTicket implements Ticket {
  #state: 'asking' | 'granted' | 'over' = 'asking';
  /** The request or the renewal that has yet to be answered. */
  #pending: Step | undefined;
  #mayBeOnServer = false;
  #inOutage = false;
  /** Whether a step was sent that lets the grant's row end before the release. */
  #handedOn = false;
  /** Whether the server has lost its data since this was asked for, so that a notification may come from before that. */
  #doubted = false;
  /** What a reclaim puts back: the token, the last one that was reserved, and the end of `keep` as a reading of `now()`. */
  #token = 0;
  #lastToken: number | undefined;
  #keptUntil: number | undefined;
  /** Set while the check-in waits for this ticket's release. */
  #onReleased: (() => void) | undefined;

  constructor(
    readonly id: number,
    private readonly key: string,
    private readonly request: LockRequest,
    private readonly observer: Observer,
    private readonly tickets: Tickets,
    private readonly action: Ask,
  ) {
    tickets.open.set(id, this);
    this.#ask('requests');
  }

  renew(): void {
    if (this.#state !== 'granted' || this.#pending) return;
    this.#extend('holders', 'safe', { action: 'renew' });
  }

  /**
   * Puts the grant back on a server that may have lost it. A holder that is storing its result needs the grant for that. If the
   * holder has finished, this resolves once its release is in the queue: in an open epoch, that release would report a lost lock.
   */
  async reclaim(): Promise<void> {
    if (this.#state !== 'granted') return;
    if (!this.#handedOn && !this.observer.holds?.()) {
      return new Promise((resolve) => {
        this.#onReleased = resolve;
        this.observer.lost();
      });
    }
    if (this.#pending) this.tickets.steps.withdraw(this.#pending);
    this.#extend('reclaims', 'persistent', {
      action: 'reclaim',
      kind: this.request.kind,
      token: this.#token,
      last_token: this.#lastToken,
      kept_ms: this.#keptUntil && this.#keptUntil - now(),
    });
  }

  /** The server may have lost this waiter's place, or a grant that is still on its way here. */
  doubt(): void {
    if (this.#state !== 'asking') return;
    this.#doubted = true;
    this.confirmPlace(false);
  }

  recovering(ms: number): void {
    if (this.#state !== 'asking') return;
    this.#inOutage = false;
    this.observer.recovering?.(ms);
  }

  /** A notification says that the key was handed to this waiter. */
  notified(token: number, since: number): void {
    if (!this.#doubted) this.granted(token, since);
    else if (this.#state === 'asking') this.confirmPlace(false);
  }

  async keep(ms: number): Promise<void> {
    this.#keptUntil = Math.max(this.#keptUntil ?? 0, now() + ms);
    if (!(await this.#asHolder({ action: 'keep', ms })) && this.#state !== 'over') this.observer.lost();
  }

  async makeLease(secret: string, ms: number): Promise<boolean> {
    this.#handedOn = true;
    return (await this.#asHolder({ action: 'make lease', secret, ms })) === true;
  }

  async reserve(count: number): Promise<number | undefined> {
    const first = await this.#asHolder<number | null>({ action: 'reserve', count });
    if (first === null) return undefined;
    this.#lastToken = first + count - 1;
    this.tickets.highestToken = Math.max(this.tickets.highestToken, this.#lastToken);
    return first;
  }

  async readResult(): Promise<string | undefined> {
    const action = { action: 'read result', key: this.key, request: this.id };
    const result = await this.tickets.steps.run<string | null>('holders', action);
    return result === null ? undefined : fromHex(result);
  }

  store(result: string, ms: number, release: boolean): ReturnType<Results['store']> {
    this.#handedOn ||= release;
    return new Promise((resolve, failed) =>
      this.tickets.steps.add({
        lane: 'holders',
        action: { action: 'store result', key: this.key, request: this.id, ms, value: toHex(result), release },
        repeat: 'safe',
        answered: (outcome) => {
          // This can't wait for the promise: a renewal in the same round trip would report the grant as lost.
          if (release) {
            this.#end();
            this.#mayBeOnServer = false;
          }
          resolve(outcome as 'stored' | 'forgotten' | 'lost');
        },
        failed,
      }),
    );
  }

  async release(): Promise<'gone' | void> {
    const held = this.#state === 'granted' && !this.#handedOn;
    this.#end();
    if (!this.#mayBeOnServer) return undefined;
    const action = { action: 'release', key: this.key, request: this.id, held };
    return (await this.tickets.steps.run<number | null>('holders', action)) === GONE ? 'gone' : undefined;
  }

  /** The server has granted it, for a ttl that began after `since`. It may be told so more than once. */
  granted(token: number, since: number): void {
    if (this.#state !== 'asking') return;
    this.#enter('granted');
    this.#token = token;
    this.tickets.highestToken = Math.max(this.tickets.highestToken, token);
    this.#mayBeOnServer = true;
    this.tickets.onActive();
    this.observer.held(token, since, this.request.ttl);
  }

  revoked(): void {
    if (this.#state !== 'over') this.observer.lost('revoked');
  }

  outage(error: BackendUnavailableError, since?: number): void {
    if (this.#state !== 'asking' || this.#inOutage) return;
    this.#inOutage = true;
    this.observer.failed(error, since);
  }

  /** A waiter without a place was granted the key, or lost its place in a crash or a pause. Asking again deals with both. */
  confirmPlace(present: boolean): void {
    if (this.#pending) return;
    if (!present) this.#ask('repairs');
    else if (this.#inOutage) this.#busy();
  }

  #ask(lane: Lane): void {
    const { kind, limit, ttl, queue } = this.request;
    this.#pending = {
      lane,
      action: { action: this.action, key: this.key, request: this.id, ms: ttl, kind, max_holders: limit, queue },
      repeat: 'persistent',
      sent: this.#mayBeOnServer,
      answered: (answer, sentAt) => {
        this.#pending = undefined;
        this.#mayBeOnServer = queue || typeof answer === 'number';
        if (typeof answer === 'string') {
          this.#end();
          return this.observer.found?.(fromHex(answer));
        }
        if (answer === REVOKED) return this.revoked();
        if (typeof answer === 'number') return this.granted(answer, sentAt);
        if (queue) {
          this.tickets.waiters.add(this);
          this.tickets.onActive();
        } else this.#enter('over');
        this.#busy();
      },
      failed: (error) => this.outage(error),
    };
    this.tickets.steps.add(this.#pending);
  }

  #extend(lane: Lane, repeat: Step['repeat'], action: Action): void {
    this.#pending = {
      lane,
      action: { ...action, key: this.key, request: this.id, ms: this.request.ttl },
      repeat,
      answered: (answer, sentAt) => {
        this.#pending = undefined;
        if (answer === null) this.observer.lost();
        else if (answer === REVOKED) this.revoked();
        else if (answer !== LEASED) this.observer.held(answer as number, sentAt, this.request.ttl);
      },
      failed: (error, since) => {
        if (repeat !== 'persistent') this.#pending = undefined;
        this.observer.failed(error, since);
      },
    };
    this.tickets.steps.add(this.#pending);
  }

  #busy(): void {
    this.#inOutage = false;
    this.observer.busy();
  }

  #end(): void {
    this.#enter('over');
    this.tickets.open.delete(this.id);
    this.#onReleased?.();
  }

  #enter(state: 'granted' | 'over'): void {
    this.#state = state;
    this.tickets.waiters.delete(this);
    if (!this.#pending) return;
    if (this.#pending.sent) this.#mayBeOnServer = true;
    this.tickets.steps.withdraw(this.#pending);
    this.#pending = undefined;
  }

  async #asHolder<Answer = boolean>(action: Action): Promise<Answer | null> {
    if (this.#state !== 'granted') return null;
    return this.tickets.steps.run<Answer>('holders', { ...action, key: this.key, request: this.id });
  }
}
