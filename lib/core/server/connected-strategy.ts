import { BackendUnavailableError, InvalidOptionsError, ShuttingDownError } from '../errors.js';
import { LinkedQueue } from '../linked-queue.js';
import { outageChannel } from '../lock/call-tracing.js';
import type { Backend, Capability, Strategy, StrategyContext } from '../strategy.js';
import type { Alarms } from './alarms.js';
import { TimeoutLog } from './timeout-log.js';
import { backOff, pause } from './back-off.js';
import { RecoveringError } from './recovery.js';
import { Scheduler, type Priority } from './scheduler.js';
import { UnreachedServer } from './unreached-server.js';

/** A key's waiters that ask within this many milliseconds of each other share one ping. Past so many keys, all do. */
const PING_SHARED_FOR = 250;
const MAX_PINGS = 100;
/** How long a request may wait for its turn, and then for its answer. */
const REQUEST_TIMEOUT = 5000;

/** One strategy as an application uses it: its connection, its scheduler, and what its locks share. */
export class ConnectedStrategy {
  /** Don't use it while `unreached` is set: it is then missing, or has been closed. */
  backend!: Backend;
  /** Takes the requests until the server has been reached. */
  unreached: UnreachedServer | undefined = new UnreachedServer();
  readonly scheduler: Scheduler;
  readonly timeouts: TimeoutLog;
  /** By key, the latest release that no caller waits for. */
  readonly releasesUnderWay = new Map<string, Promise<void>>();
  /** Each writes a record again when the server has lost its data, and never rejects. */
  readonly onDataLoss = new Set<() => Promise<void> | void>();
  /** Whether the server's last word was a failure. */
  failing = false;
  /** Fails each request of `ask` that has yet to settle. */
  readonly #asked = new LinkedQueue<(error: Error) => void>();
  readonly #pings = new Map<string, Promise<void>>();
  #pingedAt = -Infinity;
  #closed = false;

  constructor(
    /** Its name in `strategies`, or `'default'`. */
    readonly name: string,
    readonly definition: Strategy,
    backend: Backend | undefined,
    readonly alarms: Alarms,
    readonly logger: StrategyContext['logger'],
  ) {
    this.scheduler = new Scheduler(alarms);
    this.timeouts = new TimeoutLog((key) => this.ask('under way', key, (server) => server.inspect(key)), logger);
    if (backend) this.connected(backend);
  }

  /** Why a request was never sent. */
  get overload(): string {
    return (
      `The ${this.definition.name} server is not keeping up: this process has ${this.scheduler.limit} requests that it has ` +
      "yet to answer, which is the limit, and this one's turn did not come in time."
    );
  }

  /** The server has been reached. Those who waited for that ask it afresh. */
  connected(backend: Backend): void {
    const { unreached } = this;
    this.unreached = undefined;
    this.backend = backend;
    this.scheduler.limit = backend.maxUnanswered ?? Infinity;
    unreached?.reached();
  }

  /** Throws unless the strategy offers `capability`. */
  require(capability: Capability): void {
    if (this.definition.offers.includes(capability)) return;
    const remedy = ['shared', 'limit', 'holdAtLeast', 'turns'].includes(capability) ? 'Drop the option, or add' : 'Add';
    throw new InvalidOptionsError(
      `The ${this.definition.name} strategy doesn't offer ${capability === 'turns' ? 'callsPerTurn' : capability}. ${remedy} a strategy that does, such as redis() or ` +
        "postgres(), to the module's strategies, and choose it with the option strategy.",
    );
  }

  /**
   * Makes a request about `key` in its turn. It rejects if its turn doesn't come within five seconds, if no answer follows
   * within `timeout` ms, or if the application closes first.
   */
  ask<T>(
    priority: Priority,
    key: string,
    send: (backend: Backend) => Promise<T>,
    timeout = REQUEST_TIMEOUT,
  ): Promise<T> {
    const { alarms, scheduler } = this;
    if (this.#closed) return Promise.reject(new ShuttingDownError('The application has closed.'));
    return new Promise((resolve, reject) => {
      let settled = false;
      let stopClock: (() => void) | undefined;
      const settle = (): void => {
        if (!settled) this.#asked.leave(item);
        settled = true;
        stopClock?.();
      };
      const fail = (error: unknown): void => (settle(), reject(error));
      const failAfter = (ms: number, why: () => string): void => {
        stopClock?.();
        stopClock = alarms.afterListening(ms, () => fail(new BackendUnavailableError(why())));
      };
      const item = this.#asked.join(fail);
      const job = async (): Promise<void> => {
        if (settled) return;
        const permit = scheduler.take(priority);
        failAfter(timeout, () => `The ${this.definition.name} server gave no answer in time.`);
        try {
          if (this.unreached) await this.unreached.wait();
          // If it has failed during that wait, its caller has been told that it was not sent.
          if (!settled) {
            resolve(await send(this.backend));
            this.failing = false;
            settle();
          }
        } catch (error) {
          if (error instanceof BackendUnavailableError && !(error instanceof RecoveringError)) this.noteFailure();
          fail(error);
        }
        scheduler.giveBack(priority, permit);
      };
      if (scheduler.room(priority) <= 0) failAfter(REQUEST_TIMEOUT, () => `${this.overload} Shed load.`);
      scheduler.submit(priority, key, { send: job });
    });
  }

  /** As `ask`, for a request that is safe to repeat. It does so through an outage, for as long as `goOn` says. */
  async insist<T>(
    priority: Priority,
    key: string,
    send: (backend: Backend) => Promise<T>,
    goOn: () => boolean,
  ): Promise<T> {
    for (let failures = 1; ; failures++) {
      try {
        return await this.ask(priority, key, send);
      } catch (error) {
        if (!(error instanceof BackendUnavailableError) || !goOn()) throw error;
        await pause(backOff(failures, 20, 500));
      }
    }
  }

  /** As `ask`, for a user's request to change something. Its error says whether the change, `what`, may have been made. */
  async change<T>(
    priority: Priority,
    call: { keys: readonly string[]; nested: boolean },
    what: string,
    send: (backend: Backend) => Promise<T>,
  ): Promise<T> {
    let sent = false;
    try {
      return await this.ask(priority, call.keys[0]!, (backend) => ((sent = true), send(backend)));
    } catch (cause) {
      const fate = sent ? 'may or may not have taken effect, and is safe to repeat' : 'was not sent';
      const message = `The request to ${what} ${fate}. ${(cause as Error).message}`;
      if (cause instanceof BackendUnavailableError) throw new BackendUnavailableError(message, { cause, ...call });
      throw cause instanceof ShuttingDownError ? new ShuttingDownError(message) : cause;
    }
  }

  /** Whether the server could grant `key` now. Its caller has a deadline of its own. */
  ping(key: string, now: number): Promise<void> {
    if (now - this.#pingedAt > PING_SHARED_FOR) {
      this.#pingedAt = now;
      this.#pings.clear();
    }
    if (this.#pings.size >= MAX_PINGS && !this.#pings.has(key)) return this.#pings.values().next().value!;
    const ping = this.#pings.get(key) ?? this.ask('holder', key, (backend) => backend.ping(key), Infinity);
    this.#pings.set(key, ping);
    return ping;
  }

  noteRelease(key: string, settled: Promise<void>): void {
    this.releasesUnderWay.set(key, settled);
    void settled.then(() => this.releasesUnderWay.get(key) === settled && this.releasesUnderWay.delete(key));
  }

  noteFailure(): void {
    if (!this.failing) outageChannel.publish({ strategy: this.name });
    this.failing = true;
  }

  /** Takes requests again after `close`. They wait until it is `connected` again. */
  reopen(): void {
    this.#closed = false;
    this.unreached = new UnreachedServer();
  }

  /** Rejects every request that is queued or unanswered, and disconnects. */
  async close(): Promise<void> {
    this.#closed = true;
    this.scheduler.clear();
    const closed = new ShuttingDownError('The application has closed.');
    for (const fail of this.#asked.toArray()) fail(closed);
    if (this.unreached) this.unreached.fail('The application closed before its server was reached.');
    else await this.backend.close();
  }
}
