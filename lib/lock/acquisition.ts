import { InvalidOptionsError, LockLostError, type BackendUnavailableError } from '../errors.js';
import { Claim, type ClaimRegistry } from './claim.js';
import { quote } from './keys.js';
import { CallLock } from './lock.js';
import type { LockSettings } from './lock.options.js';
import { Share } from './share.js';
import type { Wait } from './wait.js';

/** Gathers one call's keys, all or none. Everyone takes keys in sorted order, so no two calls wait for each other. */
export class Acquisition {
  readonly #order: readonly string[];
  readonly #shares: Share[] = [];
  #keeping: { done: boolean } | undefined;

  constructor(
    private readonly keys: readonly string[],
    private readonly settings: LockSettings,
    private readonly wait: Wait,
    private readonly registry: ClaimRegistry,
  ) {
    this.#order = keys.length === 1 ? keys : keys.toSorted();
  }

  /**
   * Goes as far as it can without waiting. It returns the lock only if every key is held at this very moment, so the
   * handler must start before anything is awaited.
   */
  advance(inHandler: boolean): CallLock | undefined {
    const shares = this.#shares;
    const now = performance.now();
    for (;;) {
      this.wait.throwIfOver();
      const stuck = shares.findIndex(({ claim, hasTurn }) => !claim.isHeld(now) || !hasTurn);
      if (stuck >= 0 && shares[stuck]!.claim.state !== 'lost') return undefined;
      if (stuck >= 0) this.#backOff(stuck, now);
      else if (shares.length === this.#order.length) break;
      shares.push(this.#ask(this.#order[shares.length]!, now));
    }
    if (this.settings.holdAtLeast > 0 && !this.#kept(now)) return undefined;
    for (const { claim, outer } of shares) if (!outer && !claim.isFresh(now)) return undefined;

    const { server, maxHold } = this.settings;
    for (const { claim, outer } of shares) if (!outer) claim.begin(now, this.wait.startedAt, maxHold, inHandler);
    // An array that grew by `push` keeps room for 16 more, and its copy has none.
    return new CallLock(this.keys, server, shares.splice(0), this.wait.frame);
  }

  /** Leaves every queue, and gives back what was granted. */
  giveUp(): void {
    for (const share of this.#shares.splice(0)) void share.end();
  }

  #ask(key: string, now: number): Share {
    const { server, kind, limit, ttl, wait, reentrant } = this.settings;
    this.wait.asking(key, now);
    const outer = reentrant ? this.#heldByCaller(key) : undefined;
    if (!outer)
      return new Share(new Claim(server, { key, kind, limit, ttl, queue: wait > 0 }, this.wait, this.registry));

    const held = outer.claim.request.kind;
    if (held !== 'exclusive' && held !== kind) {
      throw new InvalidOptionsError(
        `This call holds ${quote(key)} as a ${held} lock, so asking for it as ${kind} would wait for itself. ` +
          'Take the exclusive lock on the outside.',
      );
    }
    const share = new Share(outer.claim, outer, () => this.wait.changed());
    if (!share.hasTurn) this.wait.busy();
    return share;
  }

  #heldByCaller(key: string): Share | undefined {
    for (let frame = this.wait.frame; frame; frame = frame.outer) {
      const share = frame instanceof CallLock ? frame.openShare(this.settings.server, key) : undefined;
      if (share) return share;
    }
    return undefined;
  }

  /** A key lapsed before the handler began. Those after it go too, or they would be held out of order. */
  #backOff(index: number, now: number): void {
    const { claim, outer } = this.#shares[index]!;
    // The caller's work relies on that very grant, and a new one would hide the gap.
    if (outer) throw new LockLostError(claim.loss!);
    for (const share of this.#shares.splice(index)) void share.end();
    this.#keeping = undefined;
    this.wait.retrying(now);
  }

  /** `holdAtLeast` is stored before the handler begins, so that it outlasts a crash. */
  #kept(now: number): boolean {
    if (this.#keeping) return this.#keeping.done;
    const keeping = { done: false };
    this.#keeping = keeping;
    this.wait.asking(this.#order[0]!, now);
    Promise.all(this.#shares.map(({ claim }) => claim.keep(this.settings.holdAtLeast))).then(
      () => {
        keeping.done = true;
        this.wait.changed();
      },
      (error: BackendUnavailableError) => this.#keeping === keeping && this.wait.cancel(() => error),
    );
    return false;
  }
}
