/// <reference lib="esnext.disposable" preserve="true" />
import { InvalidLockKeyError, LockLostError } from '../errors.js';
import { live, Milestone, type Frame } from './call-chain.js';
import { quote } from './keys.js';
import type { ConnectedStrategy } from '../server/connected-strategy.js';
import type { CallTracer } from './call-tracing.js';
import type { KeyLock } from './key-lock.js';
import type { LockSettings } from './lock.options.js';
import type { LockEntry } from './lock-entry.js';

/** A lock that has been granted, on one key or several. */
export interface Lock {
  /** In the order that they were given. */
  readonly keys: readonly string[];
  /** The first key's token. It grows with each grant, so storage can refuse the writes of an earlier holder. */
  readonly fencingToken: number;
  /** Aborts, with a `LockLostError`, when the lock is lost. */
  readonly signal: AbortSignal;
  /** Checks its expiry against the clock on every read. Once false, it stays false. */
  readonly held: boolean;
  /** The token of any of its keys. */
  fencingTokenOf(key: string): number;
  /** Throws `LockLostError` unless the lock is held. For the line before a commit. */
  assertHeld(): void;
  /** Gives the lock up. Safe to repeat, and never rejects. */
  release(): Promise<void>;
  [Symbol.asyncDispose](): Promise<void>;
}

/** What the errors of one call say about it. @internal */
export interface Call {
  readonly keys: readonly string[];
  /** Whether it was made inside a locked handler. */
  readonly nested: boolean;
}

/** One call's view of its keys. While its handler runs it is also a frame of the call chain. @internal */
export class CallLock implements Lock, Frame {
  #outer: Frame | undefined;
  readonly keys: readonly string[];
  readonly #nested: boolean;
  readonly #settings: LockSettings;
  readonly #tracer: CallTracer | undefined;
  readonly #entries: readonly LockEntry[];
  #running = true;
  #handlerEnd: Milestone | undefined;
  #ended = false;
  #ending: Promise<unknown> | undefined;
  #loss: string | undefined;
  #controller: AbortController | undefined;
  #watcher: (() => void) | undefined;

  constructor(
    { keys, nested }: Call,
    settings: LockSettings,
    entries: readonly LockEntry[],
    outer: Frame | undefined,
    tracer: CallTracer | undefined,
  ) {
    this.keys = keys;
    this.#nested = nested;
    this.#settings = settings;
    this.#tracer = tracer;
    this.#entries = entries;
    this.#outer = outer;
  }

  get fencingToken(): number {
    return this.fencingTokenOf(this.keys[0]!);
  }

  fencingTokenOf(key: string): number {
    return this.keyLockOf(key).token;
  }

  get call(): Call {
    return { keys: this.keys, nested: this.#nested };
  }

  keyLockOf(key: string): KeyLock {
    const entry = this.#entryOf(key);
    if (!entry) throw new InvalidLockKeyError(`${quote(key)} is not one of this lock's keys.`);
    return entry.keyLock;
  }

  get held(): boolean {
    return this.loss === undefined && !this.#ended;
  }

  assertHeld(): void {
    if (!this.held)
      throw new LockLostError(this.loss ?? `The lock ${quote(this.keys[0])} has been released.`, this.call);
  }

  /** Made on first use: a signal costs more than the rest of a lock. */
  get signal(): AbortSignal {
    if (!this.#controller) {
      const controller = (this.#controller = new AbortController());
      const abort = (): void => controller.abort(new LockLostError(this.loss!, this.call));
      if (this.loss !== undefined) abort();
      else if (!this.#ended) {
        this.#watcher = abort;
        for (const { keyLock } of this.#entries) (keyLock.watchers ??= new Set()).add(abort);
      }
    }
    return this.#controller.signal;
  }

  async release(): Promise<void> {
    await this.#end();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.release();
  }

  /** Why the lock was lost before its release, if it was. */
  get loss(): string | undefined {
    if (this.#loss !== undefined) return this.#loss;
    if (this.#ended) return this.#entries.find(({ keyLock }) => keyLock.lossAtRelease)?.keyLock.loss;
    const now = performance.now();
    for (const { keyLock } of this.#entries) if (!keyLock.isHeld(now)) return (this.#loss ??= keyLock.loss);
    return undefined;
  }

  get outer(): Frame | undefined {
    // We drop the frames that are over. Otherwise the chain would grow without end when each call starts the next.
    return (this.#outer = live(this.#outer));
  }

  get over(): boolean {
    return !this.#running && !this.#entries.some((entry) => entry.open);
  }

  /** Made on first use, since few calls wait for it. */
  get handlerEnd(): Milestone {
    this.#handlerEnd ??= new Milestone();
    if (!this.#running) this.#handlerEnd.pass();
    return this.#handlerEnd;
  }

  /** Whether a call has re-entered one of its keys, and is still going. */
  get hasNestedCalls(): boolean {
    return this.#entries.some((entry) => entry.entered);
  }

  /** Whether its end would free `key`, since no call around it or inside it has that key too. */
  isSoleHolder(key: string): boolean {
    const entry = this.#entryOf(key)!;
    return this.held && !entry.outer && !entry.entered;
  }

  /** Whether its handler is still going, on one of `strategies`. */
  runsOn(strategies: ReadonlyMap<string, ConnectedStrategy>): boolean {
    const { strategy } = this.#settings;
    return this.#running && strategies.get(strategy.name) === strategy;
  }

  /** The entry that a nested call on `key` would enter. */
  openEntry(strategy: ConnectedStrategy, key: string): LockEntry | undefined {
    const entry = strategy === this.#settings.strategy ? this.#entryOf(key) : undefined;
    return entry?.open ? entry : undefined;
  }

  /** Aborts the signal while the lock stays held. */
  interrupt(reason: Error): void {
    if (!this.signal.aborted) this.#controller!.abort(reason);
  }

  /** The handler has settled. */
  finish(): Promise<unknown> | undefined {
    this.#running = false;
    this.#handlerEnd?.pass();
    this.#outer = live(this.#outer);
    return this.#end();
  }

  #end(): Promise<unknown> | undefined {
    if (this.#ended) return this.#ending;
    this.#loss = this.loss;
    if (this.#ended) return this.#ending; // Finding a loss runs the signal's listeners, and one may have released.
    this.#ended = true;
    this.#tracer?.released(this.#loss !== undefined);
    const entries = this.#entries;
    const { awaitRelease } = this.#settings;
    if (this.#watcher) for (const { keyLock } of entries) keyLock.watchers!.delete(this.#watcher);
    return (this.#ending =
      entries.length === 1
        ? entries[0]!.end(awaitRelease)
        : Promise.all(entries.map((entry) => entry.end(awaitRelease))));
  }

  #entryOf(key: string): LockEntry | undefined {
    return this.#entries.find(({ keyLock }) => keyLock.request.key === key);
  }
}
