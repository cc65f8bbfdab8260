import { Line } from '../../line.js';

/** What the room needs of a waiter. */
export interface Waiter {
  /** Repeats its request. A `check` is the periodic one, which doesn't expect news. */
  ask(check?: boolean): void;
}

/**
 * This process's waiters for one lock. Only the first of them asks the server now and then. That covers expiry and lost
 * messages for all, and shows the server that the process lives.
 */
export class WaitingRoom {
  readonly line = new Line<Waiter>();
  /** How long the server waits to hear from this process: the shortest ttl among those who came. */
  seenFor = Infinity;
  #timer: NodeJS.Timeout | undefined;
  #dueAt = Infinity;

  constructor(private readonly onEmpty: () => void) {}

  lookWithin(ms: number): void {
    const delay = Math.min(ms, this.seenFor / 3);
    const dueAt = performance.now() + delay;
    if (dueAt >= this.#dueAt) return;
    clearTimeout(this.#timer);
    this.#dueAt = dueAt;
    this.#timer = setTimeout(() => this.#look(), delay).unref();
  }

  /** The server had dropped this process from the queue, so everyone joins again, in order. */
  rejoin(): void {
    for (const waiter of this.line.toArray()) waiter.ask();
  }

  closeIfEmpty(): void {
    if (this.line.size > 0) return;
    clearTimeout(this.#timer);
    this.onEmpty();
  }

  #look(): void {
    this.#dueAt = Infinity;
    if (!this.line.first) return this.closeIfEmpty();
    this.lookWithin(Infinity);
    this.line.first.ask(true);
  }
}
