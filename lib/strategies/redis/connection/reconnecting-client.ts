import dns from 'node:dns';
import type { Redis } from 'ioredis';
import { ignore } from '../../../core/caught.js';
import { backOff } from '../../../core/server/back-off.js';
import type { BackendUnavailableError } from '../../../core/errors.js';
import { afterSilence, clearInterval, clearTimeout, setInterval, setTimeout } from '../../shared/real-time.js';
import {
  addressOf,
  hideFromTracing,
  ignoreErrorsAfterClose,
  hostNameOf,
  isOnLoopback,
  passwordOf,
  settingsFor,
} from './client-settings.js';
import { BAD_PASSWORD_FUNCTION, Failure, HUNG_UP, isRefusal, NO_ANSWER, NO_TLS, unavailable } from './failures.js';

/** We check for silence this often, and count only the checks, so that a pause of ours isn't held against the server. */
const CHECK_INTERVAL = 500;
/** How long a server may stay silent before its connection is given up for a new one. */
const SILENCE_TIMEOUT = 3000;
/** How long a password function, or the search through all Sentinels, may take. */
const SEARCH_TIMEOUT = 10_000;
/** When the system's resolver gives up, at its usual settings. */
const DNS_TIMEOUT = 30_000;
/** A reconnect that takes longer is an outage. This is short enough that a call that tries once still hears why. */
const RECONNECT_TIMEOUT = 900;

export interface ClientOptions {
  /** The longest pause between two attempts, in milliseconds. */
  readonly longestPause: number;
  /** The same for a server on this machine, if that is another. */
  readonly longestLocalPause?: number | undefined;
  /** Runs on each new connection before it counts as up. If it rejects, the attempt has failed. */
  prepare(client: Redis): Promise<unknown>;
  onUp(): void;
  /** It was up. What it hadn't answered may or may not have been applied. */
  onDrop(): void;
  /** An attempt to connect has failed, or is taking too long. It is called again for each attempt of one outage. */
  onOutage(hasJustBegun: boolean): void;
}

/** One connection of our own to the server of `template`. It is replaced whenever it fails, until it is closed. */
export class ReconnectingClient {
  /** The latest of ioredis's clients. Each serves one connection, so nothing is left over from the one before. */
  client: Redis;
  /** Whether it is logged in, on the right database, and prepared. */
  up = false;
  /** Why the server is out of reach. A reconnect is routine, and no problem, until an attempt fails or takes too long. */
  problem: BackendUnavailableError | undefined;
  /** Whether `problem` is the server's own answer. */
  refused = false;
  /** The `performance.now()` at which it was last known to be within reach. */
  downSince = performance.now();
  /** The present attempt to connect, also once it has succeeded. It has no client until it has a password. */
  #attempt: { client?: Redis } | undefined;
  #failures = 0;
  #upSince = -Infinity;
  #wasLocal = false;
  #bytesRead = 0;
  #silentFor = 0;
  #pause: NodeJS.Timeout | undefined;
  #stopReconnectTimer = ignore;
  #closed = false;
  readonly #silenceCheck = setInterval(() => this.#checkSilence(), CHECK_INTERVAL);

  constructor(
    private readonly template: Redis,
    private readonly options: ClientOptions,
  ) {
    this.client = template.duplicate({ ...settingsFor(template, undefined), lazyConnect: true } as object);
    hideFromTracing(this.client);
    this.client.disconnect(); // It only stands in, and rejects all commands, until there is a password.
    this.#startReconnectTimer();
    void this.#connect();
  }

  unavailable(cause?: unknown): BackendUnavailableError {
    return unavailable(addressOf(this.template.options), cause);
  }

  /** Replaces the connection, unless that is under way. */
  reconnect(cause?: unknown): void {
    if (this.up) this.#abandon(cause);
  }

  /** Cuts the pause before the next attempt short. */
  hurry(): void {
    if (this.#pause) void this.#connect();
  }

  close(): void {
    this.#closed = true;
    this.up = false;
    this.problem = this.unavailable(new Failure('the application has closed its connection'));
    this.#stopReconnectTimer();
    clearInterval(this.#silenceCheck);
    clearTimeout(this.#pause);
    this.#attempt?.client?.disconnect();
    this.#attempt = this.#pause = undefined;
  }

  async #connect(): Promise<void> {
    if (this.#closed) return;
    clearTimeout(this.#pause);
    this.#pause = undefined;
    this.#silentFor = this.#bytesRead = 0;
    const attempt: { client?: Redis } = (this.#attempt = {});
    // What the client of an earlier attempt still reports is ignored.
    const fail = (cause?: unknown): void => void (this.#attempt === attempt && this.#abandon(cause));
    try {
      const password = await passwordOf(this.template);
      if (this.#attempt !== attempt) return;
      const settings = { ...settingsFor(this.template, this.client), password };
      const client = (this.client = attempt.client = this.template.duplicate(settings as object));
      hideFromTracing(ignoreErrorsAfterClose(client));
      this.#silentFor = 0;
      client.on('error', fail).on('end', () => fail(new Failure('the connection was closed', HUNG_UP)));
      await new Promise((ready) => client.once('ready', ready));
      await this.#prepare(client);
    } catch (error) {
      return fail(error);
    }
    if (this.#attempt !== attempt) return;
    this.#stopReconnectTimer();
    this.up = true;
    this.problem = undefined;
    this.#failures = 0;
    this.#upSince = performance.now();
    this.#wasLocal = isOnLoopback(this.client);
    this.options.onUp();
  }

  async #prepare(client: Redis): Promise<void> {
    const { connectionName, db } = this.template.options;
    if (connectionName) client.client('SETNAME', connectionName).catch(ignore);
    // If ioredis fails to select the database it carries on in database 0, where our locks would exclude nobody.
    if (db) await client.select(db);
    await this.options.prepare(client);
  }

  #checkSilence(): void {
    if (!this.#attempt) return;
    const { client } = this.#attempt;
    const bytesRead = client?.stream?.bytesRead ?? 0;
    const idle = this.up && client!.commandQueue.length === 0 && client!.status === 'ready';
    this.#silentFor = idle || bytesRead !== this.#bytesRead ? 0 : this.#silentFor + CHECK_INTERVAL;
    this.#bytesRead = bytesRead;
    const searching = !client || (client.options.sentinels && !client.stream);
    if (this.#silentFor < (searching ? SEARCH_TIMEOUT : SILENCE_TIMEOUT)) return;
    this.#abandon(this.#silence());
  }

  #abandon(cause: unknown): void {
    const { client } = this.#attempt!;
    const stuckName = client?.stream?.connecting && this.#silentFor >= SILENCE_TIMEOUT && hostNameOf(client.options);
    this.#attempt = undefined;
    // Even a client that has ended keeps its connections to the Sentinels until it is told this.
    client?.disconnect();
    client?.stream?.destroy();
    if (this.up) return this.#dropped();
    const { longestPause, longestLocalPause } = this.options;
    const pause = backOff(++this.#failures, 50, (this.#wasLocal && longestLocalPause) || longestPause);
    // The look-up of the name may hang, and can't be cancelled. More of them would queue in Node's thread pool, ahead of the
    // application's own. So the next attempt waits until one more look-up has ended.
    if (stuckName) dns.lookup(stuckName, () => this.hurry());
    this.#connectIn(stuckName ? DNS_TIMEOUT : pause);
    this.#outage(cause);
  }

  #dropped(): void {
    const now = performance.now();
    this.up = false;
    this.downSince = now - this.#silentFor;
    this.#startReconnectTimer();
    // A server that closes each connection at once must not be asked in a tight loop.
    this.#connectIn(now - this.#upSince < RECONNECT_TIMEOUT ? backOff(1, 50, 50) : 0);
    this.options.onDrop();
  }

  #connectIn(ms: number): void {
    if (!this.#closed) this.#pause = setTimeout(() => void this.#connect(), ms);
  }

  #startReconnectTimer(): void {
    this.#stopReconnectTimer = afterSilence(RECONNECT_TIMEOUT, () => this.#outage(this.#silence()));
  }

  #outage(cause: unknown): void {
    const hasJustBegun = !this.problem;
    this.#stopReconnectTimer();
    this.problem = this.unavailable(cause);
    this.refused = isRefusal(cause);
    this.options.onOutage(hasJustBegun);
  }

  #silence(): Failure {
    if (this.#attempt && !this.#attempt.client)
      return new Failure('the password function gave no answer', BAD_PASSWORD_FUNCTION);
    const { stream, options } = this.client;
    return options.tls && stream && !stream.connecting && this.client.status === 'connecting'
      ? new Failure('no answer to the TLS handshake', NO_TLS)
      : new Failure('no answer', NO_ANSWER);
  }
}
