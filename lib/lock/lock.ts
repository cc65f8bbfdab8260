/// <reference lib="esnext.disposable" preserve="true" />
import { InvalidLockKeyError, LockLostError } from '../errors.js';
import { live, type Frame } from './call-chain.js';
import { quote } from './keys.js';
import type { Server } from './server.js';
import type { Share } from './share.js';

/** A lock that has been granted, on one key or several. */
export interface Lock {
  readonly keys: readonly string[];
  /** The first key's token. It grows with each grant, so storage can refuse the writes of an earlier holder. */
  readonly fencingToken: number;
  /** Aborts, with a `LockLostError`, when the lock is lost. */
  readonly signal: AbortSignal;
  /** Checks the lease against the clock on every read. Once false, it stays false. */
  readonly held: boolean;
  fencingTokenOf(key: string): number;
  /** Throws `LockLostError` unless the lock is held. For the line before a commit. */
  assertHeld(): void;
  /** Gives the lock up. Safe to repeat, and never rejects. */
  release(): Promise<void>;
  [Symbol.asyncDispose](): Promise<void>;
}

/** One call's view of its keys. While its handler runs it is also a frame of the call chain. @internal */
export class CallLock implements Lock, Frame {
  #outer: Frame | undefined;
  readonly #server: Server;
  readonly #shares: readonly Share[];
  #running = true;
  #ended = false;
  #ending: Promise<unknown> | undefined;
  #loss: string | undefined;
  #controller: AbortController | undefined;
  #watcher: (() => void) | undefined;

  constructor(
    readonly keys: readonly string[],
    server: Server,
    shares: readonly Share[],
    outer: Frame | undefined,
  ) {
    this.#server = server;
    this.#shares = shares;
    this.#outer = outer;
  }

  get fencingToken(): number {
    return this.fencingTokenOf(this.keys[0]!);
  }

  fencingTokenOf(key: string): number {
    const share = this.#shareOf(key);
    if (!share) throw new InvalidLockKeyError(`${quote(key)} is not one of this lock's keys.`);
    return share.claim.token;
  }

  get held(): boolean {
    return this.loss === undefined && !this.#ended;
  }

  assertHeld(): void {
    if (!this.held) throw new LockLostError(this.loss ?? `The lock ${quote(this.keys[0])} has been released.`);
  }

  /** Made on first use: a signal costs more than the rest of a lock. */
  get signal(): AbortSignal {
    if (!this.#controller) {
      const controller = (this.#controller = new AbortController());
      const abort = (): void => controller.abort(new LockLostError(this.loss!));
      if (this.loss !== undefined) abort();
      else if (!this.#ended) {
        this.#watcher = abort;
        for (const { claim } of this.#shares) (claim.watchers ??= new Set()).add(abort);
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
    if (this.#ended || this.#loss !== undefined) return this.#loss;
    const now = performance.now();
    for (const { claim } of this.#shares) if (!claim.isHeld(now)) return (this.#loss ??= claim.loss);
    return undefined;
  }

  get outer(): Frame | undefined {
    // Skipping dead links keeps a loop of calls that each start the next from growing the chain.
    return (this.#outer = live(this.#outer));
  }

  get over(): boolean {
    return !this.#running && !this.#shares.some((share) => share.open);
  }

  /** Whether its handler is still going, on one of `servers`. */
  runsOn(servers: ReadonlyMap<string, Server>): boolean {
    return this.#running && servers.get(this.#server.name) === this.#server;
  }

  /** The share that a nested call on `key` would enter. */
  openShare(server: Server, key: string): Share | undefined {
    const share = server === this.#server ? this.#shareOf(key) : undefined;
    return share?.open ? share : undefined;
  }

  /** Aborts the signal while the lock stays held. */
  interrupt(reason: Error): void {
    if (!this.signal.aborted) this.#controller!.abort(reason);
  }

  /** The handler has settled. */
  finish(): Promise<unknown> | undefined {
    this.#running = false;
    this.#outer = live(this.#outer);
    return this.#end();
  }

  #end(): Promise<unknown> | undefined {
    if (this.#ended) return this.#ending;
    this.#loss = this.loss;
    if (this.#ended) return this.#ending; // Finding a loss runs the signal's listeners, and one may have released.
    this.#ended = true;
    const shares = this.#shares;
    if (this.#watcher) for (const { claim } of shares) claim.watchers!.delete(this.#watcher);
    return (this.#ending = shares.length === 1 ? shares[0]!.end() : Promise.all(shares.map((share) => share.end())));
  }

  #shareOf(key: string): Share | undefined {
    return this.#shares.find(({ claim }) => claim.request.key === key);
  }
}
