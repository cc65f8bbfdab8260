import type { BackendUnavailableError } from '../../core/errors.js';
import type { LockRequest, Results, Ticket, TicketObserver } from '../../core/strategy.js';
import { now } from '../shared/real-time.js';
import { GONE, LEASED, REVOKED, type Action } from './batch.js';
import { fromHex, toHex } from './encoding.js';
import type { Lane, Step, StepQueue } from './step-queue.js';

/** What a ticket needs from its backend. */
export interface TicketOwner {
  readonly steps: StepQueue;
  /** By number, the tickets that have yet to be released. */
  readonly tickets: Map<number, PostgresTicket>;
  /** Those that the server has put in a queue, in the order in which they asked. */
  readonly waiters: Set<PostgresTicket>;
  /** The highest token that this process has been given. */
  highestToken: number;
  /** A ticket has begun to wait or to hold. */
  watch(): void;
}

/** With `found`, the request takes nothing if its key has a result. */
export type Observer = TicketObserver & { found?(result: string): void };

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

  constructor(
    readonly id: number,
    /** In hex digits, with its namespace. */
    private readonly key: string,
    private readonly request: LockRequest,
    private readonly observer: Observer,
    private readonly owner: TicketOwner,
    private readonly action: 'ask' | 'ask unless result',
  ) {
    owner.tickets.set(id, this);
    this.#ask('requests');
  }

  renew(): void {
    if (this.#state !== 'granted' || this.#pending) return;
    this.#extend('holders', 'safe', { action: 'renew' });
  }

  /** Puts the grant back on a server that may have lost it. A holder that is storing its result needs the grant for that. */
  reclaim(): void {
    if (this.#state !== 'granted') return;
    if (!this.#handedOn && !this.observer.holds?.()) return this.observer.lost();
    if (this.#pending) this.owner.steps.withdraw(this.#pending);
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
    return (await this.#asHolder({ action: 'make lease', secret, ms })) !== null;
  }

  async reserve(count: number): Promise<number | undefined> {
    const first = await this.#asHolder({ action: 'reserve', count });
    if (first === null) return undefined;
    this.#lastToken = Number(first) + count - 1;
    this.owner.highestToken = Math.max(this.owner.highestToken, this.#lastToken);
    return Number(first);
  }

  async readResult(): Promise<string | undefined> {
    const result = await this.owner.steps.run('holders', { action: 'read result', key: this.key, request: this.id });
    return result === null ? undefined : fromHex(result);
  }

  store(result: string, ms: number, release: boolean): ReturnType<Results['store']> {
    this.#handedOn ||= release;
    return new Promise((resolve, failed) =>
      this.owner.steps.add('holders', {
        action: { action: 'store result', key: this.key, request: this.id, ms, value: toHex(result), release },
        repeat: 'safe',
        answered: (outcome) => {
          // This can't wait for the promise: a renewal in the same round trip would report the grant as lost.
          if (release) {
            this.#end();
            this.#mayBeOnServer = false;
          }
          resolve((outcome as 'stored' | 'forgotten' | null) ?? 'lost');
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
    return (await this.owner.steps.run<number | null>('holders', action)) === GONE ? 'gone' : undefined;
  }

  /** The server has granted it, for a ttl that began after `since`. It may be told so more than once. */
  granted(token: number, since: number): void {
    if (this.#state !== 'asking') return;
    this.#enter('granted');
    this.#token = token;
    this.owner.highestToken = Math.max(this.owner.highestToken, token);
    this.#mayBeOnServer = true;
    this.owner.watch();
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

  /** The server has been asked whether this waiter still has its place. If not, it was granted the key, or lost its place
   * in a crash or a long pause of ours. Asking again deals with both. */
  confirmPlace(present: boolean): void {
    if (this.#pending) return;
    if (!present) this.#ask('repairs');
    else if (this.#inOutage) this.#busy();
  }

  #ask(lane: Lane): void {
    const { kind, limit, ttl, queue } = this.request;
    this.#pending = {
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
        if (answer !== null) return this.granted(Number(answer), sentAt);
        if (queue) {
          this.owner.waiters.add(this);
          this.owner.watch();
        } else this.#enter('over');
        this.#busy();
      },
      failed: (error) => this.outage(error),
    };
    this.owner.steps.add(lane, this.#pending);
  }

  #extend(lane: Lane, repeat: Step['repeat'], action: Action): void {
    this.#pending = {
      action: { ...action, key: this.key, request: this.id, ms: this.request.ttl },
      repeat,
      answered: (answer, sentAt) => {
        this.#pending = undefined;
        if (answer === null) this.observer.lost();
        else if (Number(answer) === REVOKED) this.revoked();
        else if (Number(answer) !== LEASED) this.observer.held(Number(answer), sentAt, this.request.ttl);
      },
      failed: (error, since) => {
        if (repeat !== 'persistent') this.#pending = undefined;
        this.observer.failed(error, since);
      },
    };
    this.owner.steps.add(lane, this.#pending);
  }

  #busy(): void {
    this.#inOutage = false;
    this.observer.busy();
  }

  #end(): void {
    this.#enter('over');
    this.owner.tickets.delete(this.id);
  }

  #enter(state: 'granted' | 'over'): void {
    this.#state = state;
    this.owner.waiters.delete(this);
    if (!this.#pending) return;
    if (this.#pending.sent) this.#mayBeOnServer = true;
    this.owner.steps.withdraw(this.#pending);
    this.#pending = undefined;
  }

  async #asHolder(action: Action): Promise<string | null> {
    if (this.#state !== 'granted') return null;
    return this.owner.steps.run('holders', { ...action, key: this.key, request: this.id });
  }
}
