import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { isIPv6 } from 'node:net';
import type { Address } from '../options.js';
import type { AclEntry, Callback, Driver, Handle, SessionId, Stat } from './driver.js';
import { soon } from '../../shared/real-time.js';

// The only file that calls the native driver. The driver closes a failed socket while libuv still polls it, which can
// hang or crash the process once that descriptor is reused. So a driver handle serves one TCP connection here, and is
// closed in the very call or callback that shows the failure, before any other code runs.

export const OK = 0;
export const NO_NODE = -101;
export const BAD_VERSION = -103;
export const NODE_EXISTS = -110;
export const NO_AUTH = -102;

export const PERSISTENT = 0;
export const EPHEMERAL_SEQUENTIAL = 3;
export const CONTAINER = 4;

/** Deleting this changes nothing, and fails before any ACL is read. It still goes through the quorum, as every write. */
export const NOWHERE = '/zookeeper/no/such/node';

const ANY_VERSION = -1;
const CONNECTION_LOSS = -4;
const EXPIRED = -112;
const AUTH_FAILED = -115;
/** Codes that are about the connection rather than the request: system errors, expired, auth failed, closing, moved. */
const isFatal = (code: number): boolean => (code < 0 && code > -100) || [-112, -115, -116, -118].includes(code);
const CONNECTED_STATE = 3;
const WRITE_FAILED_STATE = 999;

/** The server's answer to one request. The values are there when `code` is `OK`. */
export type Reply<T extends unknown[] = []> = (code: number, ...values: T) => void;

/** `forked` says nothing about the server: this process dropped the connection to start a child process. */
export type Ending = 'lost' | 'expired' | 'refused' | 'forked';

export interface ConnectionOptions {
  /** Its host is an IP address: the driver would look a name up on the event loop, again after every reply. */
  readonly address: Address;
  readonly timeout: number;
  readonly resume: SessionId | undefined;
  readonly credentials: string | undefined;
  /** A watch has fired, and is spent. */
  watched(path: string, deleted: boolean): void;
  /** Called once, in a microtask of its own, unless the end came through `close`. */
  ended(how: Ending): void;
}

/**
 * One TCP connection to one server. Requests take effect, and are answered, in the order in which they are made. Once it
 * has ended, no reply is delivered and further requests are ignored.
 */
export class Connection {
  /** How many replies have come. */
  replies = 0;
  #open = true;
  readonly #handle: Handle;
  readonly #options: ConnectionOptions;

  /** Make a request at once: the driver reports a failure to connect in no other way than by failing that request. */
  constructor(driver: Driver, options: ConnectionOptions) {
    const { address, timeout, resume, credentials } = options;
    this.#options = options;
    const handle = (this.#handle = new driver().native);
    handle.emit = (event, _, detail) => this.#hear(event, detail);
    // A child process would inherit the socket. Its copy would keep the socket in our event loop's poll set after we
    // closed it, spinning the loop and firing on whichever socket gets that descriptor next.
    subscribe('child_process', this.#forked);
    const started = handle.init({
      connect: `${address.host}:${address.port}`,
      timeout,
      debug_level: 0,
      // Or the driver reads /dev/urandom after every reply, to shuffle this one address.
      host_order_deterministic: true,
      // Past this many partial reads in a row, as of a long listing, the driver would report an expiry.
      response_counter_limit: 2 ** 31 - 1,
      ...resume,
    });
    if (started !== handle || handle.state === 0) this.drop();
    else if (credentials) this.#send(() => handle.add_auth('digest', credentials, this.#callback()));
  }

  get address(): Address {
    return this.#options.address;
  }

  get open(): boolean {
    return this.#open;
  }

  /** The session timeout that the server granted. Like `session`, it is known from the first reply on. */
  get timeout(): number {
    return this.#handle.timeout;
  }

  get session(): SessionId {
    return { client_id: this.#handle.client_id, client_password: this.#handle.client_password };
  }

  create(path: string, data: string, mode: number, reply?: Reply<[path: string]>): void {
    this.#send(() => this.#handle.a_create(path, data, mode, this.#callback(reply)));
  }

  delete(path: string, reply?: Reply, version = ANY_VERSION): void {
    this.#send(() => this.#handle.a_delete_(path, version, this.#callback(reply)));
  }

  stat(path: string, reply: Reply<[Stat]>): void {
    this.#send(() => this.#handle.a_exists(path, false, this.#callback(reply)));
  }

  /** The one way to set a watch that leaks nothing, in the driver or (for a missing node) on the server. */
  get(path: string, watch: boolean, reply: Reply<[Stat, data: Buffer | null]>): void {
    this.#send(() => this.#handle.a_get(path, watch, this.#callback(reply)));
  }

  list(path: string, reply: Reply<[names: string[], Stat]>): void {
    this.#send(() => this.#handle.a_get_children2(path, false, this.#callback(reply)));
  }

  set(path: string, data: string, version: number | undefined, reply: Reply<[Stat]>): void {
    this.#send(() => this.#handle.a_set(path, data, version ?? ANY_VERSION, this.#callback(reply)));
  }

  /** Sets a node's ACL, unless it was set before. The driver creates every node open. */
  restrict(path: string, acl: readonly AclEntry[], reply: Reply): void {
    this.#send(() => this.#handle.a_set_acl(path, 0, acl, this.#callback(reply)));
  }

  /** Ends the connection at once, and leaves the session alive. */
  readonly drop = (): void => this.#end(CONNECTION_LOSS);

  /** Ends the session. This blocks until the server answers, up to 1.5 s, so see first that it does. */
  close(): void {
    if (this.#finish()) this.#handle.close();
  }

  readonly #forked = (): void => this.#end(CONNECTION_LOSS, false, 'forked');

  #send(request: () => number): void {
    if (!this.#open) return;
    if (request() !== OK || this.#handle.state === WRITE_FAILED_STATE) this.drop();
  }

  #callback<T extends unknown[]>(reply?: Reply<T>): Callback<T> {
    return (code, _, ...values) => {
      if (isFatal(code)) this.#end(code);
      if (!this.#open) return;
      this.replies++;
      reply?.(code, ...values);
    };
  }

  #hear(event: string, detail: string | number): void {
    if (event === 'connecting') this.#end(CONNECTION_LOSS, true);
    else if (event === 'close') this.#end(detail as number);
    else if (this.#open && (event === 'deleted' || event === 'changed')) {
      this.#options.watched(detail as string, event === 'deleted');
    }
  }

  #end(code: number, socketShut = false, otherwise: Ending = 'lost'): void {
    if (!this.#finish()) return;
    // Told that its server's host is no longer on the list, the driver shuts the socket. Closing then neither blocks nor
    // ends the session, and comes before the driver could dial the new address.
    const { host, port } = this.#options.address;
    const elsewhere = (isIPv6(host) ? ['::1', '::'] : ['127.0.0.1', '127.0.0.2']).find((other) => other !== host);
    if (!socketShut) this.#handle.set_servers(`${elsewhere}:${port}`);
    // Should that have failed, closing does end the session, and its holders have to know.
    const expired = code === EXPIRED || (!socketShut && this.#handle.state === CONNECTED_STATE);
    this.#handle.close();
    soon(() => this.#options.ended(expired ? 'expired' : code === AUTH_FAILED ? 'refused' : otherwise));
  }

  #finish(): boolean {
    if (!this.#open) return false;
    this.#open = false;
    // Not at once: the channel may be in the middle of its list of subscribers, and would skip the next.
    soon(() => unsubscribe('child_process', this.#forked));
    return true;
  }
}
