import { BackendUnavailableError, InvalidOptionsError } from '../errors.js';
import type { Backend, Capability, Strategy, StrategyContext } from '../strategy.js';
import type { Alarms } from './alarms.js';
import { outageChannel } from '../lock/call-tracing.js';
import { Throttle } from './scheduler.js';

/** A key's waiters that ask within this many milliseconds of each other share one ping. Past so many keys, all do. */
const PING_SHARED_FOR = 250;
const MAX_PINGS = 100;
/** How long a request that belongs to no lock may go unanswered. */
const PATIENCE = 5000;

/** One strategy as an application uses it: its connection, and what its locks share. */
export class ConnectedStrategy {
  readonly requests: Throttle;
  readonly releases: Throttle;
  /** By key, the latest release that no caller waits for. */
  readonly releasesUnderWay = new Map<string, Promise<void>>();
  /** Since when the server has failed, if its last word was a failure. */
  outageSince: number | undefined;
  #backend!: Backend;
  readonly #pings = new Map<string, Promise<void>>();
  #pingedAt = -Infinity;

  constructor(
    /** Its name in `strategies`, or `'default'`. */
    readonly name: string,
    readonly definition: Strategy,
    backend: Backend,
    readonly alarms: Alarms,
    readonly logger: StrategyContext['logger'],
  ) {
    this.requests = new Throttle(alarms);
    this.releases = new Throttle(alarms);
    this.backend = backend;
  }

  /** Read it for each request: a strategy that connects in the background has a stand-in until then. */
  get backend(): Backend {
    return this.#backend;
  }

  set backend(backend: Backend) {
    this.#backend = backend;
    this.requests.limit = this.releases.limit = backend.maxUnanswered ?? Infinity;
  }

  /** Throws unless the strategy offers `capability`. */
  require(capability: Capability): void {
    if (this.definition.offers.includes(capability)) return;
    const remedy = ['shared', 'limit', 'holdAtLeast'].includes(capability) ? 'Drop the option, or add' : 'Add';
    throw new InvalidOptionsError(
      `The ${this.definition.name} strategy doesn't offer ${capability}. ${remedy} a strategy that does, such as redis() or ` +
        "postgres(), to the module's strategies, and choose it with the option strategy.",
    );
  }

  /** Makes a request about `key` in its turn, and rejects if it has no answer after `patience` ms in which we listened. */
  ask<T>(key: string, send: (backend: Backend) => Promise<T>, patience = PATIENCE): Promise<T> {
    const { alarms, requests } = this;
    return new Promise((resolve, reject) => {
      let paused = alarms.paused;
      let givenUp = false;
      const expire = (): void => {
        const missed = Math.min(alarms.paused - paused, patience);
        paused = alarms.paused;
        if (missed > 0) return void (alarm = alarms.after(missed / 2, expire));
        givenUp = true;
        reject(new BackendUnavailableError(`The ${this.definition.name} server gave no answer in time.`));
      };
      let alarm = alarms.after(patience, expire);
      const job = async (): Promise<void> => {
        if (givenUp) return;
        const permit = requests.take();
        try {
          resolve(await send(this.backend));
          this.outageSince = undefined;
        } catch (error) {
          if (error instanceof BackendUnavailableError) this.noteFailure();
          reject(error);
        }
        requests.giveBack(permit);
        alarms.clear(alarm);
      };
      if (requests.room > 0) void job();
      else requests.enqueue(key, false, job);
    });
  }

  ping(key: string, now: number): Promise<void> {
    if (now - this.#pingedAt > PING_SHARED_FOR) {
      this.#pingedAt = now;
      this.#pings.clear();
    }
    if (this.#pings.size >= MAX_PINGS && !this.#pings.has(key)) return this.#pings.values().next().value!;
    if (!this.#pings.has(key)) this.#pings.set(key, this.backend.ping(key));
    return this.#pings.get(key)!;
  }

  noteRelease(key: string, settled: Promise<void>): void {
    this.releasesUnderWay.set(key, settled);
    void settled.then(() => this.releasesUnderWay.get(key) === settled && this.releasesUnderWay.delete(key));
  }

  noteFailure(since = performance.now()): void {
    if (this.outageSince === undefined) outageChannel.publish({ strategy: this.name });
    this.outageSince = Math.min(since, this.outageSince ?? since);
  }

  close(): Promise<void> {
    this.requests.stop();
    this.releases.stop();
    return this.backend.close();
  }
}
