import { setImmediate } from 'node:timers/promises';
import { BackendUnavailableError } from '../../../core/errors.js';
import type { Finding } from '../../../core/strategy.js';
import { type Connection, NO_AUTH, NO_NODE, NOWHERE, type Reply } from './connection.js';
import { type ClientContext, Connector } from './connector.js';
import { type Lifetime, Renewals } from './lifetime.js';
import { clearTimeout, now, setTimeout } from '../../shared/real-time.js';

const CLOSE_TIMEOUT = 500;

export interface SessionListener {
  /** There is a new connection. It has no watches, and requests on the last one may or may not have been applied. */
  connected(connection: Connection): void;
  /** Every server has been tried in vain. A disconnect that ends sooner is not reported. */
  unreachable(error: BackendUnavailableError): void;
  /** The session's nodes are gone. A new session follows. */
  expired(): void;
  watched(path: string, deleted: boolean): void;
}

interface Call {
  send(connection: Connection): void;
  reject(error: BackendUnavailableError): void;
  readonly repeatable: boolean;
  sent: boolean;
}

/** A session as its users see it: requests that outlast a short disconnect, and errors that say what is wrong. */
export class Session {
  /** Why no server can be used, once that is known. */
  outage: BackendUnavailableError | undefined;
  /** Since when it has had no connection. */
  disconnectedAt: number | undefined = now();
  readonly renewals = new Renewals();
  readonly #connector: Connector;
  readonly #calls = new Set<Call>();
  #closed = false;

  constructor(
    readonly context: ClientContext,
    private readonly listener: SessionListener,
  ) {
    this.#connector = new Connector(context, {
      connected: (connection, lifetime) => this.#connected(connection, lifetime),
      beat: () => this.renewals.prove(),
      disconnected: (expired) => this.#disconnected(expired),
      unreachable: () => this.#unreachable(),
      watched: (path, deleted) => listener.watched(path, deleted),
    });
  }

  /** The connection, while it is ready for use. */
  get connection(): Connection | undefined {
    const { ready } = this.#connector;
    return ready?.open ? ready : undefined;
  }

  judgeTimeout(): Finding {
    return this.#connector.judgeTimeout();
  }

  /** By default it says why the last attempt to connect failed. */
  unavailable(cause = this.#connector.cause): BackendUnavailableError {
    const { settings, advice } = this.context;
    const message = `ZooKeeper at ${settings.connect} is unavailable: ${cause}.`;
    return new BackendUnavailableError(advice ? `${message} ${advice}` : message);
  }

  refusal(code: number, path: string): BackendUnavailableError {
    const why = code === NO_AUTH ? "its ACL doesn't admit this client. Check the auth option" : `error ${code}`;
    const { connect } = this.context.settings;
    return new BackendUnavailableError(`ZooKeeper at ${connect} refused a request for ${path}: ${why}.`);
  }

  /** Makes a request that outlasts a short disconnect. If its reply is lost, it is made again if `repeatable`. */
  call<T extends unknown[] = []>(
    request: (connection: Connection, reply: Reply<T>) => void,
    repeatable = true,
  ): Promise<[code: number, ...T]> {
    return new Promise((resolve, reject) => {
      if (this.outage) return reject(this.outage);
      const send = (connection: Connection): void => {
        call.sent = true;
        request(connection, (...reply) => {
          this.#calls.delete(call);
          resolve(reply);
        });
      };
      const call: Call = { send, reject, repeatable, sent: false };
      this.#calls.add(call);
      if (this.connection) send(this.connection);
    });
  }

  async ping(): Promise<void> {
    const [code] = await this.call((connection, reply) => connection.delete(NOWHERE, reply));
    if (code !== NO_NODE) throw this.refusal(code, NOWHERE);
  }

  /** Ends the session if the server answers promptly, and otherwise leaves it to expire. */
  async close(): Promise<void> {
    let timer: NodeJS.Timeout | undefined;
    const answered =
      this.#connector.granted !== undefined &&
      (await new Promise<boolean>((resolve) => {
        timer = setTimeout(resolve, CLOSE_TIMEOUT, false);
        this.ping().then(
          () => resolve(true),
          () => resolve(false),
        );
      }));
    clearTimeout(timer);
    // We are still inside the driver's callback, where it would put the close off until our caller has moved on.
    await setImmediate();
    this.#stop(answered);
  }

  /** Leaves the session to expire. Unlike `close`, this never blocks the event loop. */
  abandon(): void {
    this.#stop(false);
  }

  #stop(endSession: boolean): void {
    if (this.#closed) return;
    this.#closed = true;
    this.#connector.stop(endSession);
    this.#giveUp(this.unavailable('the connection is closed'));
  }

  #connected(connection: Connection, lifetime: Lifetime): void {
    if (this.outage) this.context.logger.log(`Connected to ZooKeeper at ${this.context.settings.connect}.`);
    this.outage = this.disconnectedAt = undefined;
    this.renewals.connected(connection, lifetime);
    const calls = [...this.#calls];
    this.listener.connected(connection);
    for (const call of calls) call.send(connection);
  }

  #disconnected(expired: boolean): void {
    this.disconnectedAt ??= now();
    for (const call of this.#calls) {
      if (!call.sent || call.repeatable) continue;
      this.#calls.delete(call);
      call.reject(this.unavailable('the connection was lost before it answered'));
    }
    if (!expired) return;
    this.context.logger.warn('The ZooKeeper session has expired, and its locks with it. Opening a new one.');
    this.listener.expired();
  }

  #unreachable(): void {
    const error = this.unavailable();
    if (!this.outage && this.#connector.granted) this.context.logger.warn(`${error.message} Trying again.`);
    this.#giveUp(error);
  }

  #giveUp(error: BackendUnavailableError): void {
    const known = this.outage !== undefined;
    this.outage = error;
    for (const call of this.#calls) call.reject(error);
    this.#calls.clear();
    if (!known || this.#closed) this.listener.unreachable(error);
  }
}
