import { nearest, type Frame } from '../lock/call-chain.js';
import { pause } from '../server/back-off.js';

/** A handler that hangs, or that waits for the very call that has failed, holds up its transaction for no longer. */
const LONGEST_WAIT = 5000;

/**
 * The exactly-once handlers that are running in one transaction. It should not end before them, as it would at the first error
 * in a `Promise.all`: what they write afterwards may be in no transaction, and stay though their result is not stored.
 * @internal
 */
export class RunningHandlers {
  readonly #frames = new Set<Frame>();
  #waiting: { ended: Promise<void>; end: AbortController } | undefined;

  add(frame: Frame): void {
    this.#frames.add(frame);
  }

  delete(frame: Frame): void {
    this.#frames.delete(frame);
    if (this.#frames.size > 0) return;
    this.#waiting?.end.abort();
    this.#waiting = undefined;
  }

  /** Resolves once none is running. Code in `frame` doesn't wait if it is itself inside one of them. */
  ended(frame?: Frame): Promise<void> | undefined {
    if (this.#frames.size === 0 || nearest(frame, (each) => this.#frames.has(each))) return undefined;
    const end = new AbortController();
    return (this.#waiting ??= { ended: pause(LONGEST_WAIT, end.signal), end }).ended;
  }
}
