import type { Backend, LockRequest, LockState, Strategy, Ticket, TicketObserver } from 'nestjs-distributed';
import { onCleanup } from '../../support/cleanup.js';

/** Longer than any sequence, so that nothing runs out unless an operation says so. */
export const TTL = 60_000;
/** The second has all that a strategy must encode, and the first for its prefix. */
export const KEYS = ['key', 'key/{ä} %*'];
export const PROCESSES = 3;

/** A ticket with what it has heard. As in the core, it is released once it is lost or refused. */
export class Request implements TicketObserver {
  state: 'asked' | 'waits' | 'holds' | 'refused' | 'lost' | 'released' | `found ${string}` = 'asked';
  token: number | undefined;
  renewals = 0;
  kept = false;
  readonly ticket: Ticket;

  constructor(
    readonly backend: Backend,
    readonly request: LockRequest,
    private readonly trouble: (what: string) => void,
    orResult: boolean,
  ) {
    this.ticket = (orResult ? backend.results! : backend).request(request, this);
  }

  held(token: number) {
    if (this.state === 'released') return this.trouble('A ticket was granted after its release.');
    if ((this.token ??= token) !== token) this.trouble("A ticket's token changed.");
    this.state = 'holds';
    this.renewals++;
  }

  busy() {
    if (this.state === 'holds') this.trouble('A holder was told that its key is busy.');
    else if (this.request.queue) this.state = 'waits';
    else this.#end('refused');
  }

  found(result: string) {
    this.#end(`found ${result}`);
  }

  lost() {
    this.#end('lost');
  }

  failed(error: Error) {
    this.trouble(error.message);
  }

  keep(ms: number) {
    this.kept = true;
    return this.ticket.keep(ms);
  }

  release() {
    this.state = 'released';
    return this.ticket.release();
  }

  /** The observer may be called before there is a ticket. */
  #end(state: Request['state']) {
    void Promise.resolve()
      .then(() => this.ticket.release())
      .then(() => (this.state = state), this.failed.bind(this));
  }
}

/** One strategy's side of a comparison: a few processes in a namespace of their own, and all their requests in order. */
export class Side {
  readonly requests: Request[] = [];
  readonly #troubles: string[] = [];

  private constructor(readonly backends: Backend[]) {}

  static async open(strategy: Strategy, namespace: string) {
    const backends: Backend[] = [];
    while (backends.length < PROCESSES) {
      const logger = { log() {}, warn() {} };
      const backend = await strategy.connect({ namespace, ttl: TTL, signal: AbortSignal.timeout(TTL), logger });
      onCleanup(() => backend.close());
      backends.push(backend);
    }
    return new Side(backends);
  }

  /** With `orResult` it asks for the key's result, and for the lock only if there is none. */
  ask(process: number, request: LockRequest, orResult = false) {
    this.requests.push(new Request(this.backends[process]!, request, (what) => this.#troubles.push(what), orResult));
  }

  /** Tokens differ between strategies, so each is told by the number of its request. */
  numberOf(key: string, token: number | undefined) {
    return this.requests.findIndex((each) => each.request.key === key && each.token === token);
  }

  describe(key: string, { holders, waiting }: LockState) {
    const names = holders.map(({ fencingToken, kind }) => `${this.numberOf(key, fencingToken)} ${kind}`);
    return { key, holders: names.sort(), waiting };
  }

  /** What each ticket has heard, and what the server shows. */
  async view() {
    const keys = await Promise.all(KEYS.map(async (key) => this.describe(key, await this.backends[0]!.inspect(key))));
    return { tickets: this.requests.map(({ state }, number) => `${number} ${state}`), keys, troubles: this.#troubles };
  }
}
