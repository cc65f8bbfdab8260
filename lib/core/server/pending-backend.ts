import { BackendUnavailableError } from '../errors.js';
import type { Backend, LockRequest, LockState, Ticket, TicketObserver } from '../strategy.js';

/** Stands in for a server that has not been reached yet. Until `fail` is called, requests wait for it in silence. */
export class PendingBackend implements Backend {
  readonly #since = performance.now();
  readonly #observers = new Set<TicketObserver>();
  readonly #firstNews: Promise<void>;
  #announce!: () => void;
  #failure: BackendUnavailableError | undefined;
  #backend: Backend | undefined;

  constructor() {
    this.#firstNews = new Promise((resolve) => (this.#announce = resolve));
  }

  /** From now on requests fail, for this reason. */
  fail(why: string): void {
    const error = (this.#failure = new BackendUnavailableError(why));
    this.#announce();
    for (const observer of this.#observers) observer.failed(error, this.#since);
  }

  /** The server has been reached. Waiters are told that their places are gone, so they ask it afresh, in their order. */
  handOver(backend: Backend): void {
    this.#backend = backend;
    this.#announce();
    for (const observer of this.#observers) observer.lost();
  }

  request(_request: LockRequest, observer: TicketObserver): Ticket {
    this.#observers.add(observer);
    if (this.#failure) observer.failed(this.#failure, this.#since);
    return { renew() {}, async keep() {}, release: async () => void this.#observers.delete(observer) };
  }

  async inspect(key: string): Promise<LockState> {
    return (await this.reached()).inspect(key);
  }

  async ping(key?: string): Promise<void> {
    return (await this.reached()).ping(key);
  }

  async updateSlot(...step: Parameters<Backend['updateSlot']>): Promise<void> {
    return (await this.reached()).updateSlot(...step);
  }

  async close(): Promise<void> {
    this.fail('The application closed before its server was reached.');
  }

  /** The real backend, once there is one. */
  async reached(): Promise<Backend> {
    await this.#firstNews;
    if (!this.#backend) throw new BackendUnavailableError(this.#failure!.message);
    return this.#backend;
  }
}
