import { EventEmitter } from 'node:events';
import { setImmediate } from 'node:timers/promises';
import { BackendUnavailableError } from '../../../core/errors.js';
import { backOff } from '../../../core/server/back-off.js';
import type { Finding, StrategyContext } from '../../../core/strategy.js';
import { findingsOf } from '../../shared/findings.js';
import { afterSilence, clearTimeout, now, realTimer, setInterval, setTimeout } from '../../shared/real-time.js';
import type { Address, Settings } from '../options.js';
import type { Addresses } from './addresses.js';
import { Connection, type Ending, NO_AUTH, NO_NODE, NOWHERE, OK, type Reply } from './connection.js';
import type { Driver, SessionId } from './driver.js';
import { Lifetime, Renewals } from './lifetime.js';

/** Lists the members of an ensemble, and is empty on a single server. */
const MEMBERS = '/zookeeper/config';
/** A connection is never dropped sooner than this after a heartbeat that gets no answer. */
const LEAST_SILENCE = 750;
const CLOSE_TIMEOUT = 500;

/** What it takes to open a session. */
export interface SessionContext {
  readonly driver: Driver;
  readonly settings: Settings;
  readonly addresses: Addresses;
  /** The session timeout to ask for. */
  readonly timeout: number;
  readonly logger: StrategyContext['logger'];
  /** A sentence for the end of each error about an outage. */
  readonly advice?: string;
}

interface SessionEvents {
  /** There is a new connection. It has no watches, and requests on the last one may or may not have been applied. */
  connected: [Connection];
  /** Every server has been tried in vain, or the session was closed. A disconnect that ends sooner is not reported. */
  unreachable: [BackendUnavailableError];
  /** The session's nodes are gone. A new session follows. */
  expired: [];
  watched: [path: string, deleted: boolean];
}

interface Call {
  send(connection: Connection): void;
  reject(error: BackendUnavailableError): void;
}

/** Keeps a session connected: it resumes the session on any server, and replaces it when it has expired. */
export class Session extends EventEmitter<SessionEvents> {
  /** Why no server can be used, once that is known. */
  outage: BackendUnavailableError | undefined;
  /** Since when it has had no connection that is ready for use. */
  disconnectedAt: number | undefined = now();
  closed = false;
  readonly renewals = new Renewals();
  readonly #calls = new Set<Call>();
  #connection: Connection | undefined;
  #id: SessionId | undefined;
  /** The session timeout that the server granted, once there has been a session. */
  #granted: number | undefined;
  /** The addresses that are left to try in this round. */
  #untried: Address[];
  #failedRounds = 0;
  /** Why the last attempt to connect failed. */
  #cause: string | undefined;
  /** The pause before an attempt, or the heartbeat. */
  #timer: NodeJS.Timeout | undefined;
  /** Ends the watch for silence, on the handshake or on the heartbeats. */
  #stopWatching: (() => void) | undefined;

  constructor(readonly context: SessionContext) {
    super();
    this.#untried = context.addresses.known;
    if (this.#untried.length > 0) this.#dialNext();
    else void this.#beginRound();
  }

  /** The connection, while it is ready for use. */
  get connection(): Connection | undefined {
    return this.disconnectedAt === undefined && this.#connection!.open ? this.#connection : undefined;
  }

  /**
   * Makes a request that outlasts a short disconnect, and rejects in an outage. If its reply is lost, the next connection sends
   * it again, in its order among the others. One that isn't `repeatable` rejects then instead.
   */
  call<T extends unknown[] = []>(
    request: (connection: Connection, reply: Reply<T>) => void,
    repeatable = true,
  ): Promise<[code: number, ...T]> {
    return new Promise((resolve, reject) => {
      if (this.outage) return reject(this.outage);
      let sent = false;
      const send = (connection: Connection): void => {
        if (sent && !repeatable) {
          this.#calls.delete(call);
          return reject(this.unavailable('the connection was lost before it answered'));
        }
        sent = true;
        request(connection, (...reply) => {
          this.#calls.delete(call);
          resolve(reply);
        });
      };
      const call: Call = { send, reject };
      this.#calls.add(call);
      if (this.connection) send(this.connection);
    });
  }

  async ping(): Promise<void> {
    const [code] = await this.call((connection, reply) => connection.delete(NOWHERE, reply));
    if (code !== NO_NODE) throw this.refusal(code, NOWHERE);
  }

  /** Compares the session timeout that the server granted with the one that was asked for. */
  judgeTimeout(): Finding {
    const finding = findingsOf('session');
    const { timeout } = this.context;
    const granted = `ZooKeeper granted a session timeout of ${this.#granted} ms`;
    if (this.#granted === timeout) return finding('ok', `${granted}.`);
    const remedy = "Change sessionTimeout, or the server's minSessionTimeout and maxSessionTimeout.";
    return finding('warning', `${granted}, not ${timeout} ms. Locks go by the granted one.`, remedy);
  }

  /** By default it says why the last attempt to connect failed. */
  unavailable(cause = this.#cause ?? this.context.addresses.problem ?? 'no answer'): BackendUnavailableError {
    const { settings, advice } = this.context;
    const message = `ZooKeeper at ${settings.connect} is unavailable: ${cause}.`;
    return new BackendUnavailableError(advice ? `${message} ${advice}` : message);
  }

  refusal(code: number, path: string): BackendUnavailableError {
    const why = code === NO_AUTH ? "its ACL doesn't admit this client. Check the auth option" : `error ${code}`;
    const { connect } = this.context.settings;
    return new BackendUnavailableError(`ZooKeeper at ${connect} refused a request for ${path}: ${why}.`);
  }

  /** Ends the session if the server answers promptly, and otherwise leaves it to expire. */
  async close(): Promise<void> {
    const answered = this.#granted !== undefined && (await this.#answersPromptly());
    // We are still inside the driver's callback, where it would put the close off until our caller has moved on.
    await setImmediate();
    if (answered) this.#connection!.close();
    this.abandon();
  }

  /** Leaves the session to expire. Unlike `close`, this never blocks the event loop. */
  abandon(): void {
    if (this.closed) return;
    this.closed = true;
    this.#clearTimers();
    this.#connection?.drop();
    this.#giveUp(this.unavailable('the connection is closed'));
  }

  #answersPromptly(): Promise<boolean> {
    return new Promise((resolve) => {
      realTimer(CLOSE_TIMEOUT, () => resolve(false));
      this.ping().then(
        () => resolve(true),
        () => resolve(false),
      );
    });
  }

  async #beginRound(): Promise<void> {
    await this.context.addresses.refresh();
    this.#untried = this.context.addresses.known;
    this.#dialNext();
  }

  #dialNext(): void {
    if (this.closed) return;
    const address = this.#untried.shift();
    if (address) return this.#dial(address);
    const { minDelay, maxDelay } = this.context.settings;
    this.#timer = setTimeout(() => void this.#beginRound(), backOff(++this.#failedRounds, minDelay, maxDelay));
    const error = this.unavailable();
    if (!this.outage && this.#granted) this.context.logger.warn(`${error.message} Trying again.`);
    this.#giveUp(error);
  }

  #dial(address: Address): void {
    const { driver, settings, timeout } = this.context;
    const dialled = now();
    const connection = new Connection(driver, {
      address,
      timeout,
      resume: this.#id,
      credentials: settings.credentials,
      watched: (path, deleted) => this.emit('watched', path, deleted),
      ended: (how) => this.#ended(address, how),
    });
    this.#connection = connection;
    // The first rounds have a short timeout, so that one silent server doesn't hold up the rest.
    const handshakeTimeout = Math.min(1000 * 2 ** this.#failedRounds, Math.max(1000, timeout / 3));
    this.#stopWatching = afterSilence(handshakeTimeout, connection.drop);

    let standalone = false;
    connection.get(MEMBERS, false, (code, _, members) => {
      standalone = code === OK && !members?.length;
      this.#id = connection.session;
    });
    // This server may lag behind the last one. By its answer to a write, it has applied all that this session ever did.
    connection.delete(NOWHERE, (code) => {
      if (code === NO_NODE) this.#connected(connection, standalone, dialled);
      else connection.drop();
    });
  }

  #connected(connection: Connection, standalone: boolean, dialled: number): void {
    const { logger, settings } = this.context;
    const changed = this.#granted !== connection.timeout;
    this.#granted = connection.timeout;
    const { status, message, remedy } = this.judgeTimeout();
    if (changed && status !== 'ok') logger.warn(`${message} ${remedy}`);
    if (this.outage) logger.log(`Connected to ZooKeeper at ${settings.connect}.`);
    this.outage = this.disconnectedAt = undefined;
    this.#failedRounds = 0;
    const lifetime = new Lifetime(connection.timeout, standalone, dialled);
    this.#clearTimers();
    this.#startHeartbeat(connection, lifetime, now() - dialled);
    this.renewals.connected(connection, lifetime);
    // A listener may make calls of its own, which are sent at once.
    const calls = [...this.#calls];
    this.emit('connected', connection);
    for (const call of calls) call.send(connection);
  }

  /**
   * Keeps the session alive, and drops a connection that has gone silent. It runs on the event loop, so a frozen process loses
   * its session. A server that took long over the `handshake` is slow or far away, and gets longer for its answers too.
   */
  #startHeartbeat(connection: Connection, lifetime: Lifetime, handshake: number): void {
    const tolerated = Math.max(LEAST_SILENCE, Math.min(3 * handshake, connection.timeout / 6));
    this.#stopWatching = afterSilence(lifetime.beat + tolerated, connection.drop, () => connection.replies);
    this.#timer = setInterval(() => {
      const sent = now();
      connection.stat('/', () => lifetime.heartbeatAnswered(sent, now()));
      this.renewals.prove();
    }, lifetime.beat);
  }

  #clearTimers(): void {
    clearTimeout(this.#timer);
    this.#stopWatching?.();
  }

  #ended(address: Address, how: Ending): void {
    if (this.closed) return;
    this.#clearTimers();
    const { host, port } = address;
    if (this.disconnectedAt === undefined) {
      this.disconnectedAt = now();
      // The first round needs no name server, and tries the other servers before the one that has just failed.
      const others = this.context.addresses.known.filter((other) => other.host !== host || other.port !== port);
      this.#untried = [...others, address];
    }
    const expired = how === 'expired' && this.#id !== undefined;
    if (expired || how === 'forked') this.#untried.unshift(address);
    else this.#cause = `${host}:${port} ${how === 'refused' ? 'refused the login' : 'does not answer'}`;
    // A timer, so that a server which fails at once can't keep the event loop to itself.
    this.#timer = setTimeout(() => this.#dialNext(), Math.random() * 10);
    if (!expired) return;
    this.#id = undefined;
    this.context.logger.warn('The ZooKeeper session has expired, and its locks with it. Opening a new one.');
    this.emit('expired');
  }

  #giveUp(error: BackendUnavailableError): void {
    const known = this.outage !== undefined;
    this.outage = error;
    for (const call of this.#calls) call.reject(error);
    this.#calls.clear();
    if (!known || this.closed) this.emit('unreachable', error);
  }
}
