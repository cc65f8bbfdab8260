import { BackendUnavailableError } from '../errors.js';
import type { Ticket, TicketObserver } from '../strategy.js';

/** Has the requests for a server that has not been reached yet. Until `fail` is called, they wait for it in silence. */
export class UnreachedServer {
  readonly #since = performance.now();
  readonly #observers = new Set<TicketObserver>();
  readonly #firstNews: Promise<void>;
  #announce!: () => void;
  #failure: BackendUnavailableError | undefined;

  constructor() {
    this.#firstNews = new Promise((resolve) => (this.#announce = resolve));
  }

  /** From now on requests fail, for this reason. */
  fail(why: string): void {
    const error = (this.#failure = new BackendUnavailableError(why));
    this.#announce();
    for (const observer of this.#observers) observer.failed(error, this.#since);
  }

  /** Waiters are told that their places are gone, so they ask the server afresh, in their order. */
  reached(): void {
    this.#failure = undefined;
    this.#announce();
    for (const observer of this.#observers) observer.lost();
  }

  request(observer: TicketObserver): Ticket {
    this.#observers.add(observer);
    if (this.#failure) observer.failed(this.#failure, this.#since);
    return { renew() {}, async keep() {}, release: async () => void this.#observers.delete(observer) };
  }

  /** Resolves when the server is reached, unless a failure has been reported first. */
  async wait(): Promise<void> {
    await this.#firstNews;
    if (this.#failure) throw new BackendUnavailableError(this.#failure.message);
  }
}
