import { LinkedQueue, type QueueItem } from '../linked-queue.js';
import type { KeyLock } from './key-lock.js';

/**
 * One call's part in the lock on one key. A call that re-enters gets an entry inside its caller's. Entries inside the same one take
 * turns, and the key is released when the last entry has ended.
 */
export class LockEntry {
  #hasTurn = true;
  #ended = false;
  #inner: LinkedQueue<LockEntry> | undefined;
  readonly #item: QueueItem<LockEntry> | undefined;

  constructor(
    readonly keyLock: KeyLock,
    readonly outer?: LockEntry,
    readonly onTurn?: () => void,
  ) {
    if (!outer) return;
    outer.#inner ??= new LinkedQueue();
    this.#hasTurn = outer.#inner.size === 0 || (keyLock.request.kind === 'shared' && keyLock.begun);
    this.#item = outer.#inner.join(this);
  }

  /** A transaction's entry has no call of its own, so calls enter it before its turn has come. */
  get hasTurn(): boolean {
    return this.#hasTurn && (this.outer?.hasTurn ?? true);
  }

  /** Whether its call, or one inside it, is still going. */
  get open(): boolean {
    return !this.#ended || this.entered;
  }

  /** Whether a call inside it is still going. */
  get entered(): boolean {
    return this.#inner !== undefined && this.#inner.size > 0;
  }

  /** The request for the key has been given up. Every call that has entered it meanwhile is woken, to ask for itself. */
  wakeAll(): void {
    if (this.outer) return this.outer.wakeAll();
    const entries: LockEntry[] = [this];
    for (const entry of entries) {
      entry.onTurn?.();
      for (const inner of entry.#inner?.toArray() ?? []) entries.push(inner);
    }
  }

  /** Call once. If that frees the key, it returns the release, unless that isn't to be `awaited`. */
  end(awaited: boolean): Promise<void> | undefined {
    this.#ended = true;
    return this.#closeIfDone(awaited);
  }

  #closeIfDone(awaited: boolean): Promise<void> | undefined {
    if (this.open) return undefined;
    if (!this.outer) return this.keyLock.release(awaited);
    const siblings = this.outer.#inner!;
    siblings.leave(this.#item!);
    const next = siblings.first;
    if (next && !next.#hasTurn) {
      next.#hasTurn = true;
      for (let entry: LockEntry | undefined = next; entry; entry = entry.#inner?.first) entry.onTurn?.();
    }
    return this.outer.#closeIfDone(awaited);
  }
}
