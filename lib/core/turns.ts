import type { BackendUnavailableError } from './errors.js';
import { LinkedQueue, type QueueItem } from './linked-queue.js';
import type { RequestSender } from './lock/lock.options.js';
import { Release } from './lock/release.js';
import type { ConnectedStrategy } from './server/connected-strategy.js';
import type { Backend, LockRequest, Ticket, TicketObserver } from './strategy.js';

/** No further call begins in a turn that is this many milliseconds old. */
const LONGEST_TURN = 25;

const lines = new WeakMap<Backend, Map<string, Line>>();

/**
 * Has a process's calls for one key share one place in the server's queue, and up to `size` of them one grant. To the lock it
 * looks like a server, so each call keeps its own wait, signal, watchdog and transaction. A call that tries once goes alone.
 */
export function inTurns(strategy: ConnectedStrategy, size: number): RequestSender {
  return (backend, request, observer) => {
    if (!request.queue) return backend.request(request, observer);
    if (!lines.has(backend)) lines.set(backend, new Map());
    const byKey = lines.get(backend)!;
    let line = byKey.get(request.key);
    if (!line) byKey.set(request.key, (line = new Line(strategy, () => byKey.delete(request.key))));
    return line.join(request, size, observer);
  };
}

type News = (observer: TicketObserver) => void;

const BUSY: News = (observer) => observer.busy();

/** One call's ticket. */
class Call implements Ticket {
  place: QueueItem<Call> | undefined;
  token = 0;
  turn: Turn | undefined;

  constructor(
    private readonly line: Line,
    readonly request: LockRequest,
    readonly size: number,
    readonly observer: TicketObserver,
  ) {}

  renew(): void {
    this.turn?.ticket!.renew();
  }

  keep(): Promise<void> {
    return Promise.reject(new TypeError('A turn has no holdAtLeast.'));
  }

  async release(): Promise<'gone' | void> {
    return this.line.leave(this);
  }
}

/** The calls of this process that wait for one key, in their order, and the turn that they wait for or use. */
class Line {
  readonly waiting = new LinkedQueue<Call>();
  #turn: Turn | undefined;
  /** What the server last said, which holds for every call in the line. */
  #news: News | undefined;

  constructor(
    readonly strategy: ConnectedStrategy,
    private readonly onEmpty: () => void,
  ) {}

  join(request: LockRequest, size: number, observer: TicketObserver): Call {
    const call = new Call(this, request, size, observer);
    call.place = this.waiting.join(call);
    this.#news?.(observer);
    if (this.#turn) this.#turn.prepareForNext();
    else this.#askForTurn();
    return call;
  }

  leave(call: Call): Promise<'gone' | void> | undefined {
    const { place, turn } = call;
    call.place = call.turn = undefined;
    if (place) this.waiting.leave(place);
    if (turn) turn.running = undefined;
    return place || turn ? this.advance() : undefined;
  }

  /** Lets the next call in, or ends the turn. In that case it resolves as the server's release does. */
  advance(): Promise<'gone' | void> | undefined {
    const turn = this.#turn;
    if (!turn || turn.running || turn.serve(this.waiting.first)) return undefined;
    this.#turn = undefined;
    const released = turn.end();
    // A strategy that answers at once may have had a call join meanwhile.
    if (!this.#turn) this.#askForTurn();
    return released;
  }

  /** That the key is still taken is no news. Telling every call at every turn would cost the square of a long line. */
  tell(news: News, except?: Call): void {
    if (news === this.#news) return;
    this.#news = news;
    for (const call of this.waiting.toArray()) if (call !== except && call.place) news(call.observer);
  }

  #askForTurn(): void {
    const { first } = this.waiting;
    if (!first) return this.onEmpty();
    this.#turn = new Turn(this, first.request, first.size);
    this.#turn.ask();
  }
}

/** One request to the server, and the calls that its grant serves. */
class Turn implements TicketObserver {
  ticket: Ticket | undefined;
  running: Call | undefined;
  #state: 'asking' | 'granted' | 'over' = 'asking';
  #grantedAt = 0;
  #grantToken: number | undefined;
  #since = 0;
  #ttl = 0;
  #served = 0;
  /** The next call's token. The first has that of the grant, and the others need tokens that the server has set aside. */
  #token = 0;
  #reserving = false;
  #reserved = false;

  constructor(
    private readonly line: Line,
    private readonly request: LockRequest,
    private readonly size: number,
  ) {}

  ask(): void {
    this.ticket = this.line.strategy.backend.request(this.request, this);
    // A strategy may answer before `request` returns, when there was no ticket to use.
    if (this.#state !== 'asking') void this.line.advance();
  }

  prepareForNext(): void {
    if (this.running && this.#goesOn) this.#reserveTokens();
  }

  /** Whether the turn goes on, with `call` in it or waiting for it. */
  serve(call: Call | undefined): boolean {
    if (!this.ticket) return true;
    if (!call || this.#state === 'over') return false;
    if (this.#state === 'asking') return true;
    if (this.#served > 0 && !this.#goesOn) return false;
    if (call.request.ttl !== this.request.ttl || call.size <= this.#served) return false;
    if (this.line.waiting.size > 1 || this.#served > 0) this.#reserveTokens();
    if (this.#served > 0 && !this.#reserved) return true;
    this.line.waiting.leave(call.place!);
    call.place = undefined;
    call.turn = this;
    call.token = this.#token++;
    this.#served++;
    this.running = call;
    call.observer.held(call.token, this.#since, this.#ttl);
    return true;
  }

  end(): Promise<'gone' | void> {
    const granted = this.#grantedAt > 0;
    this.#state = 'over';
    // The last call's release has had its turn in the scheduler, so only a repeat needs one.
    return this.ticket!.release().catch(
      () => void new Release(this.line.strategy, this.request.key, this.ticket!, granted, () => {}),
    );
  }

  held(token: number, since: number, ttl: number): void {
    if (this.#state === 'over') return;
    // The grant lapsed unused, and the server has made another. Others may have held the key in between.
    if (token !== (this.#grantToken ??= token)) return this.lost();
    [this.#since, this.#ttl] = [since, ttl];
    if (this.running) return this.running.observer.held(this.running.token, since, ttl);
    if (this.#state === 'granted') return;
    [this.#state, this.#grantedAt, this.#token] = ['granted', performance.now(), token];
    this.#tell(BUSY, this.line.waiting.first);
    if (this.ticket) void this.line.advance();
  }

  holds(): boolean {
    return this.running?.observer.holds?.() ?? false;
  }

  busy(): void {
    if (this.#state !== 'asking') return;
    const { first } = this.line.waiting;
    this.#tell(BUSY, first);
    first?.observer.busy();
  }

  lost(reason?: 'revoked'): void {
    if (this.#state === 'over') return;
    this.#state = 'over';
    if (this.running) this.running.observer.lost(reason);
    else void this.line.advance();
  }

  failed(error: BackendUnavailableError, since?: number): void {
    if (this.running) this.running.observer.failed(error, since);
    else this.#tell((observer) => observer.failed(error, since));
  }

  recovering(ms: number): void {
    const until = performance.now() + ms;
    this.#tell((observer) => observer.recovering?.(Math.max(0, until - performance.now())));
  }

  refused(error: BackendUnavailableError): void {
    this.#tell((observer) => observer.refused?.(error));
  }

  get #goesOn(): boolean {
    return this.#state === 'granted' && this.#served < this.size && performance.now() - this.#grantedAt < LONGEST_TURN;
  }

  /** It travels while the first call runs. */
  #reserveTokens(): void {
    if (this.#reserving) return;
    this.#reserving = true;
    const reserved = (first: number | undefined): void => {
      if (this.#state === 'over') return;
      if (first === undefined) this.#served = this.size;
      else [this.#token, this.#reserved] = [first, true];
      void this.line.advance();
    };
    this.line.strategy
      .ask('holder', this.request.key, ({ turns }) => turns!.reserve(this.ticket!, this.size - 1))
      .then(reserved, () => reserved(undefined));
  }

  #tell(news: News, except?: Call): void {
    if (this.#state !== 'over') this.line.tell(news, except);
  }
}
