import type { KeyLock, KeyLockListener } from './key-lock.js';
import type { Wait } from './wait.js';

/**
 * Asks for several keys in one round trip, without queueing for any. Its caller takes the grants in sorted order, and at the
 * first refusal gives the rest back: it must never hold a later key while it waits for an earlier one.
 */
export class JointRequest implements KeyLockListener {
  /** In sorted order, those that the caller has yet to take. */
  readonly keyLocks: KeyLock[] = [];

  constructor(
    private readonly wait: Wait,
    readonly sentAt: number,
  ) {}

  get over(): boolean {
    return this.wait.over;
  }

  /** Hands the first key's lock over to the caller's own wait. */
  takeFirst(): KeyLock {
    const keyLock = this.keyLocks.shift()!;
    keyLock.listener = this.wait;
    return keyLock;
  }

  giveBack(): void {
    for (const keyLock of this.keyLocks.splice(0)) void keyLock.release(false);
  }

  changed(): void {
    this.wait.changed();
  }

  busy(): void {
    this.wait.changed();
  }

  failed(): void {
    this.wait.changed();
  }

  refused(): void {
    this.wait.changed();
  }

  recovering(ms: number): void {
    this.wait.recovering(ms);
  }

  heldBack(): void {}

  asking(): void {}

  cancel(verdict: () => unknown): void {
    this.wait.cancel(verdict);
  }
}
