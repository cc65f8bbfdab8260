import { backOff } from '../../../core/server/back-off.js';
import type { Finding, StrategyContext } from '../../../core/strategy.js';
import { findingsOf } from '../../shared/findings.js';
import { afterSilence, clearTimeout, now, setInterval, setTimeout } from '../../shared/real-time.js';
import type { Address, Settings } from '../options.js';
import type { Addresses } from './addresses.js';
import { Connection, type Ending, NO_NODE, NOWHERE, OK } from './connection.js';
import type { Driver, SessionId } from './driver.js';
import { Lifetime } from './lifetime.js';

/** Lists the members of an ensemble, and is empty on a single server. */
const MEMBERS = '/zookeeper/config';
/** A connection is never dropped sooner than this after a heartbeat that gets no answer. */
const LEAST_SILENCE = 750;

/** What it takes to open a session. */
export interface ClientContext {
  readonly driver: Driver;
  readonly settings: Settings;
  readonly addresses: Addresses;
  /** The session timeout to ask for. */
  readonly timeout: number;
  readonly logger: StrategyContext['logger'];
  /** A sentence for the end of each error about an outage. */
  readonly advice?: string;
}

export interface ConnectorListener {
  /** There is a new connection. It has no watches, and requests on the last one may or may not have been applied. */
  connected(connection: Connection, lifetime: Lifetime): void;
  beat(): void;
  /** If the session has `expired`, its nodes are gone, and a new session follows. */
  disconnected(expired: boolean): void;
  /** Every server has been tried in vain. */
  unreachable(): void;
  watched(path: string, deleted: boolean): void;
}

/** Keeps a session connected: it resumes the session on any server, and replaces it when it has expired. */
export class Connector {
  /** The latest connection that was ready for use. */
  ready: Connection | undefined;
  /** The session timeout that the server granted, once there has been a session. */
  granted: number | undefined;
  #connection: Connection | undefined;
  #id: SessionId | undefined;
  /** The addresses that are left to try in this round. */
  #untried: Address[];
  #failedRounds = 0;
  #cause: string | undefined;
  #stopped = false;
  /** The pause before an attempt, or the heartbeat. */
  #timer: NodeJS.Timeout | undefined;
  /** Ends the watch for silence, on the handshake or on the heartbeats. */
  #stopWatching: (() => void) | undefined;

  constructor(
    private readonly context: ClientContext,
    private readonly listener: ConnectorListener,
  ) {
    this.#untried = context.addresses.known;
    if (this.#untried.length > 0) this.#dialNext();
    else void this.#beginRound();
  }

  /** Why the last attempt to connect failed. */
  get cause(): string {
    const { known, problem } = this.context.addresses;
    return this.#cause ?? (known.length === 0 ? problem : undefined) ?? 'no answer';
  }

  /** Compares the session timeout that the server granted with the one that was asked for. */
  judgeTimeout(): Finding {
    const [finding, { timeout }] = [findingsOf('session'), this.context];
    const granted = `ZooKeeper granted a session timeout of ${this.granted} ms`;
    if (this.granted === timeout) return finding('ok', `${granted}.`);
    const remedy = "Change sessionTimeout, or the server's minSessionTimeout and maxSessionTimeout.";
    return finding('warning', `${granted}, not ${timeout} ms. Locks go by the granted one.`, remedy);
  }

  /** With `endSession` it blocks until the server answers. Otherwise the session is left to expire. */
  stop(endSession: boolean): void {
    this.#stopped = true;
    this.#clearTimers();
    if (endSession) this.#connection?.close();
    else this.#connection?.drop();
  }

  async #beginRound(): Promise<void> {
    await this.context.addresses.refresh();
    this.#untried = this.context.addresses.known;
    this.#dialNext();
  }

  #dialNext(): void {
    if (this.#stopped) return;
    const address = this.#untried.shift();
    if (address) return this.#dial(address);
    const { minDelay, maxDelay } = this.context.settings;
    this.#timer = setTimeout(() => void this.#beginRound(), backOff(++this.#failedRounds, minDelay, maxDelay));
    this.listener.unreachable();
  }

  #dial(address: Address): void {
    const { driver, settings, timeout } = this.context;
    const dialled = now();
    const connection: Connection = new Connection(driver, {
      address,
      timeout,
      resume: this.#id,
      credentials: settings.credentials,
      watched: (path, deleted) => this.listener.watched(path, deleted),
      ended: (how) => this.#ended(address, how, connection === this.ready),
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
      if (code === NO_NODE) this.#connected(connection, new Lifetime(connection.timeout, standalone, dialled), dialled);
      else connection.drop();
    });
  }

  #connected(connection: Connection, lifetime: Lifetime, dialled: number): void {
    const changed = this.granted !== connection.timeout;
    this.granted = connection.timeout;
    const { status, message, remedy } = this.judgeTimeout();
    if (changed && status !== 'ok') this.context.logger.warn(`${message} ${remedy}`);
    this.#failedRounds = 0;
    this.ready = connection;
    lifetime.writeAnswered(dialled);
    this.#clearTimers();
    this.#startHeartbeat(connection, lifetime, now() - dialled);
    this.listener.connected(connection, lifetime);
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
      this.listener.beat();
    }, lifetime.beat);
  }

  #clearTimers(): void {
    clearTimeout(this.#timer);
    this.#stopWatching?.();
  }

  #ended(address: Address, how: Ending, wasReady: boolean): void {
    if (this.#stopped) return;
    this.#clearTimers();
    const { host, port } = address;
    if (wasReady) {
      // The first round needs no name server, and tries the other servers before the one that has just failed.
      const others = this.context.addresses.known.filter((other) => other.host !== host || other.port !== port);
      this.#untried = [...others, address];
    }
    const expired = how === 'expired' && this.#id !== undefined;
    if (expired || how === 'forked') this.#untried.unshift(address);
    else this.#cause = `${host}:${port} ${how === 'refused' ? 'refused the login' : 'does not answer'}`;
    if (expired) this.#id = undefined;
    // A timer, so that a server which fails at once can't keep the event loop to itself.
    this.#timer = setTimeout(() => this.#dialNext(), Math.random() * 10);
    this.listener.disconnected(expired);
  }
}
