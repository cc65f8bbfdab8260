import { InvalidOptionsError, LockLostError, type BackendUnavailableError } from '../errors.js';
import type { CallTracer } from './call-tracing.js';
import { JointRequest } from './joint-request.js';
import { KeyLock, type KeyLockListener, type KeyLockRegistry } from './key-lock.js';
import { quote } from './keys.js';
import { LockEntry } from './lock-entry.js';
import { entryHeldBy, type LockKeeper } from './lock-keeper.js';
import { CallLock } from './lock.js';
import type { LockSettings } from './lock.options.js';
import { totalSuspension } from '../server/suspension.js';
import type { Wait } from './wait.js';

/** How often a call asks for all its remaining keys together. Under more contention than that, it goes one by one. */
const JOINT_REQUESTS = 3;

/** Gathers one call's keys, all or none. Everyone waits for keys in sorted order, so no two calls wait for each other. */
export class Acquisition {
  readonly #order: readonly string[];
  readonly #entries: LockEntry[] = [];
  #joint: JointRequest | undefined;
  #jointRequests = 0;
  /** The request that stores `holdAtLeast` for the present grants. */
  #minimumHold: { stored: boolean } | undefined;

  readonly #settings: LockSettings;
  /** The transaction that keeps this call's keys. */
  readonly #keeper: LockKeeper | undefined;

  constructor(
    private readonly wait: Wait,
    private readonly registry: KeyLockRegistry,
  ) {
    this.#settings = wait.settings;
    this.#keeper = wait.settings.transaction ? wait.keeper : undefined;
    this.#order = wait.keys.length === 1 ? wait.keys : wait.keys.toSorted();
  }

  /**
   * Goes as far as it can without waiting. It returns the lock only if every key is held at this very moment, so the
   * handler must start before anything is awaited.
   */
  advance(inHandler: boolean, tracer: CallTracer | undefined): CallLock | undefined {
    const { wait } = this;
    const settings = this.#settings;
    const entries = this.#entries;
    const now = performance.now();
    // Notice a suspension of the machine now. If we noticed it after a request, it would shorten that request's ttl.
    totalSuspension(now);
    for (;;) {
      wait.throwIfOver();
      const stuck = entries.findIndex(({ keyLock, hasTurn }) => !keyLock.isHeld(now) || !hasTurn);
      if (stuck >= 0 && !entries[stuck]!.keyLock.over) return undefined;
      if (stuck >= 0) this.#retreat(stuck, now);
      else if (entries.length === this.#order.length) break;
      else if (!this.#joint) this.#askForNext(now);
      else if (!this.#readJointRequest(this.#joint, now)) return undefined;
    }
    if (settings.holdAtLeast > 0 && !this.#storeMinimumHold(now)) return undefined;
    for (const { keyLock } of entries) if (!keyLock.begun && !keyLock.isFresh(now)) return undefined;

    for (const { keyLock, outer } of entries)
      if (!keyLock.begun) keyLock.begin(now, settings.maxHold, inHandler || outer !== undefined);
    this.#keeper?.granted();
    // An array that grew by `push` keeps room for 16 more, and its copy has none.
    return new CallLock(wait, settings, entries.splice(0), wait.frame, tracer);
  }

  /** Leaves every queue, and gives back what was granted. */
  giveUp(): void {
    this.#giveBackFrom(0);
  }

  #askForNext(now: number): void {
    const order = this.#order;
    const next = this.#entries.length;
    const left = order.length - next;
    const together =
      left > 1 &&
      !this.#keeper &&
      this.#jointRequests < JOINT_REQUESTS &&
      this.#settings.strategy.scheduler.room('under way') >= left &&
      !order.slice(next).some((key) => this.#heldByCaller(key));
    if (!together) return this.#ask(order[next]!, now);
    this.#jointRequests++;
    this.wait.asking(order[next]!, now);
    const joint = (this.#joint = new JointRequest(this.wait, now));
    for (const key of order.slice(next)) joint.keyLocks.push(this.#request(key, false, joint));
  }

  /** Deals with the answers in sorted order. False while the next one has yet to come. */
  #readJointRequest(joint: JointRequest, now: number): boolean {
    const { wait } = this;
    while (joint.keyLocks[0]?.isHeld(now)) this.#entries.push(new LockEntry(joint.takeFirst()));
    const [next] = joint.keyLocks;
    if (next) wait.key = next.request.key;
    if (next?.state === 'waiting' && !next.refusal) return false;
    this.#joint = undefined;
    if (!next) return true;
    joint.giveBack();
    if (next.refusal === 'busy' && !wait.queues) {
      if (this.#entries.length === 0 || now === joint.sentAt) return (wait.busy(), true);
      // A rival whom we beat to an earlier key may have this one, and is giving it back. Wait for that, or neither would run.
      wait.allowUntil(now + 2 * (now - joint.sentAt) + 100);
    }
    this.#ask(wait.key, now);
    return true;
  }

  #ask(key: string, now: number): void {
    const { wait } = this;
    wait.asking(key, now);
    const outer = this.#heldByCaller(key);
    const [held, wanted] = [outer?.keyLock.request.kind ?? 'exclusive', this.#settings.kind];
    if (held !== 'exclusive' && held !== wanted) {
      throw new InvalidOptionsError(
        `This call, or its transaction, holds ${quote(key)} as a ${held} lock, so asking for it as ${wanted} would wait for itself. ` +
          'Take the exclusive lock on the outside.',
      );
    }
    const keyLock = outer?.keyLock ?? this.#request(key, wait.queues, wait);
    const entry = new LockEntry(keyLock, this.#keptBy(this.#keeper, keyLock, outer), outer && (() => wait.changed()));
    this.#entries.push(entry);
    if (!entry.hasTurn) wait.busy();
  }

  /** Has a transaction and its heirs keep the key, unless it is held inside them already. It returns the entry to enter. */
  #keptBy(keeper: LockKeeper | undefined, keyLock: KeyLock, outer: LockEntry | undefined): LockEntry | undefined {
    if (!keeper || entryHeldBy(this.wait.frame, this.#settings, keyLock.request.key, keeper)) return outer;
    return keeper.keep(keyLock, this.#keptBy(keeper.heir, keyLock, outer));
  }

  #request(key: string, queue: boolean, listener: KeyLockListener): KeyLock {
    const { strategy, kind, limit, ttl, sender } = this.#settings;
    return new KeyLock(
      strategy,
      { key, kind, limit, ttl, queue },
      this.wait.startedAt,
      listener,
      this.registry,
      sender,
    );
  }

  #heldByCaller(key: string): LockEntry | undefined {
    return entryHeldBy(this.wait.frame, this.#settings, key);
  }

  /** A grant expired before the handler began. We give the later keys back too, since keys must be taken in order. */
  #retreat(index: number, now: number): void {
    const { keyLock } = this.#entries[index]!;
    // An outer call is working under that grant. Taking the key again would hide that others may have had it meanwhile.
    if (keyLock.begun) throw new LockLostError(keyLock.loss!, this.wait);
    this.#giveBackFrom(index);
    this.#minimumHold = undefined;
    this.wait.retrying(now);
  }

  #giveBackFrom(index: number): void {
    this.#joint?.giveBack();
    this.#joint = undefined;
    for (const entry of this.#entries.splice(index)) {
      // A transaction keeps only what has been handed to a handler.
      if (entry.outer && entry.keyLock.listener === this.wait) {
        void entry.keyLock.release(false);
        entry.wakeAll();
      }
      void entry.end(false);
    }
  }

  /** `holdAtLeast` is stored before the handler begins, so that it outlasts a crash. True once it is. */
  #storeMinimumHold(now: number): boolean {
    if (this.#minimumHold) return this.#minimumHold.stored;
    const hold = (this.#minimumHold = { stored: false as boolean });
    this.wait.asking(this.#order[0]!, now);
    Promise.all(this.#entries.map(({ keyLock }) => keyLock.holdAtLeast(this.#settings.holdAtLeast))).then(
      () => {
        hold.stored = true;
        this.wait.changed();
      },
      (error: BackendUnavailableError) => this.#minimumHold === hold && this.wait.refused(error),
    );
    return false;
  }
}
