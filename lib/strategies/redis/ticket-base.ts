import { ignore } from '../../core/caught.js';
import type { LockRequest, Ticket, TicketObserver } from '../../core/strategy.js';

/** What a ticket does alike on one Redis and on a majority of them: its renewals, and `holdAtLeast`. */
export abstract class TicketBase implements Ticket {
  state: 'asking' | 'denied' | 'granted' | 'released' = 'asking';
  /** The `performance.now()` until which the key is to stay taken, or 0. */
  protected keepUntil = 0;
  /** Whether the server has confirmed that. Only then does a release leave the key taken. */
  protected kept = false;
  #releaseUntil: number | undefined;

  constructor(
    readonly lock: string,
    readonly request: LockRequest,
    readonly observer: TicketObserver,
  ) {}

  renew(): void {
    this.extend(ignore, (error, since) => {
      if (this.state === 'granted') this.observer.failed(error, since);
    });
  }

  async keep(ms: number): Promise<void> {
    this.keepUntil = Math.max(this.keepUntil, performance.now() + ms);
    await new Promise<void>((resolve, reject) => this.extend(resolve, reject));
    this.kept ||= this.state === 'granted';
  }

  abstract release(): Promise<'gone' | void>;

  /** Has a granted key last for its ttl or `keepFor`, and reports `held` or `lost`. It is also `done` if released meanwhile. */
  protected abstract extend(done: () => void, failed: TicketObserver['failed']): void;

  /**
   * The server may refuse a release for good, so we give up once the grant has expired anyway. A place in the queue that is
   * left behind does no harm: when its turn comes, the grant is given back.
   */
  protected isReleaseWorthRepeating(): boolean {
    const now = performance.now();
    return now < (this.#releaseUntil ??= Math.max(now + this.request.ttl, this.keepUntil));
  }

  /** For how many more milliseconds the key is to stay taken. */
  protected get keepFor(): number {
    return this.keepUntil && Math.max(0, Math.ceil(this.keepUntil - performance.now()));
  }
}
