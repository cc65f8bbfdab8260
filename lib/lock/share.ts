import { Line, type Place } from '../line.js';
import type { Claim } from './claim.js';

/**
 * One call's part in a claim. A call that re-enters gets a share inside its caller's. Shares inside the same one take
 * turns, and the claim is released when the last share has ended.
 */
export class Share {
  hasTurn = true;
  #ended = false;
  #inner: Line<Share> | undefined;
  readonly #place: Place<Share> | undefined;

  constructor(
    readonly claim: Claim,
    readonly outer?: Share,
    readonly onTurn?: () => void,
  ) {
    if (!outer) return;
    outer.#inner ??= new Line();
    this.hasTurn = outer.#inner.size === 0 || claim.request.kind === 'shared';
    this.#place = outer.#inner.join(this);
  }

  /** Whether its call, or one inside it, is still going. */
  get open(): boolean {
    return !this.#ended || (this.#inner !== undefined && this.#inner.size > 0);
  }

  /** Call once. If that frees the claim, it returns the release. */
  end(): Promise<void> | undefined {
    this.#ended = true;
    return this.#closeIfDone();
  }

  #closeIfDone(): Promise<void> | undefined {
    if (this.open) return undefined;
    if (!this.outer) return this.claim.release();
    const line = this.outer.#inner!;
    line.leave(this.#place!);
    const next = line.first;
    if (next && !next.hasTurn) {
      next.hasTurn = true;
      next.onTurn?.();
    }
    return this.outer.#closeIfDone();
  }
}
