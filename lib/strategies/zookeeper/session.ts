import { lookup } from 'node:dns/promises';
import { setImmediate } from 'node:timers/promises';
import { BackendUnavailableError } from '../../errors.js';
import type { StrategyContext } from '../strategy.js';
import {
  Connection,
  type Driver,
  type Ending,
  NO_AUTH,
  NO_NODE,
  OK,
  type Reply,
  type SessionId,
} from './connection.js';
import { Lease } from './lease.js';
import type { Address, Settings } from './options.js';

/** Deleting this changes nothing, and fails before any ACL is read. It still goes through the quorum, as every write. */
const NOWHERE = '/zookeeper/no/such/node';
/** Lists the members of an ensemble, and is empty on a single server. */
const MEMBERS = '/zookeeper/config';
const FAREWELL_TIMEOUT = 500;

export interface SessionListener {
  /** There is a new connection. It has no watches, and requests on the last one may or may not have been applied. */
  connected(connection: Connection): void;
  /** Every server has been tried in vain. A disconnect that ends sooner is not reported. */
  unreachable(error: BackendUnavailableError): void;
  /** The session's nodes are gone. A new session follows. */
  expired(): void;
  watched(path: string, deleted: boolean): void;
}

/** Someone who needs to know that the session lives. */
export interface Tenant {
  /** The last `since` that it was told. */
  readonly since: number;
  leased(since: number, duration: number): void;
}

interface Call {
  send(connection: Connection): void;
  reject(error: BackendUnavailableError): void;
  readonly repeatable: boolean;
  sent: boolean;
}

/** Keeps a session: connects, resumes it on any server, replaces it when it expires, and proves that it lives. */
export class Session {
  /** Why no server can be used, once that is known. */
  outage: BackendUnavailableError | undefined;
  #connection: Connection | undefined;
  /** Set while the connection is ready for use. */
  #lease: Lease | undefined;
  #id: SessionId | undefined;
  #granted: number | undefined;
  /** The servers' addresses in random order, and those of them that are left to try in this round. */
  #known: Address[] = [];
  #untried: Address[] = [];
  #failedRounds = 0;
  #cause = 'no answer';
  #proving = false;
  #closed = false;
  /** Whichever is due: the next attempt, the end of this one, or the next heartbeat. */
  #timer: NodeJS.Timeout | undefined;
  readonly #calls = new Set<Call>();
  readonly #tenants = new Set<Tenant>();

  constructor(
    private readonly driver: Driver,
    private readonly settings: Settings,
    /** The session timeout to ask for. */
    readonly timeout: number,
    private readonly logger: StrategyContext['logger'],
    private readonly listener: SessionListener,
  ) {
    void this.#beginRound();
  }

  /** The connection, while it is ready for use. */
  get connection(): Connection | undefined {
    return this.#lease && this.#connection?.open ? this.#connection : undefined;
  }

  /** Says why the last attempt to connect failed. */
  unavailable(cause = this.#cause): BackendUnavailableError {
    return new BackendUnavailableError(`ZooKeeper at ${this.settings.connect} is unavailable: ${cause}.`);
  }

  refusal(code: number, path: string): BackendUnavailableError {
    const why = code === NO_AUTH ? "its ACL doesn't admit this client. Check the auth option" : `error ${code}`;
    return new BackendUnavailableError(`ZooKeeper at ${this.settings.connect} refused a request for ${path}: ${why}.`);
  }

  /** The pause before the next try, after so many failures. */
  backOff(failures: number): number {
    const { minDelay, maxDelay } = this.settings;
    return Math.min(maxDelay, minDelay * 2 ** (failures - 1)) * (0.5 + Math.random() / 2);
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

  /** Notes that a write which was sent at that time has succeeded. */
  wrote(sent: number): void {
    this.#lease?.writeAnswered(sent);
  }

  /** Tells the tenant of a later lease than it knows, as soon as there is one. One proof serves all tenants. */
  extend(tenant: Tenant): void {
    const lease = this.connection && this.#lease;
    if (lease && lease.since > tenant.since && performance.now() - lease.since < lease.duration / 6) {
      this.#tenants.delete(tenant);
      tenant.leased(lease.since, lease.duration);
    } else {
      this.#tenants.add(tenant);
      this.#prove();
    }
  }

  forget(tenant: Tenant): void {
    this.#tenants.delete(tenant);
  }

  /** Ends the session if the server answers promptly, and otherwise leaves it to expire. */
  async close(): Promise<void> {
    if (this.#closed) return;
    let timer: NodeJS.Timeout | undefined;
    const answered =
      this.#id !== undefined &&
      (await new Promise<boolean>((resolve) => {
        timer = setTimeout(resolve, FAREWELL_TIMEOUT, false);
        this.ping().then(
          () => resolve(true),
          () => resolve(false),
        );
      }));
    clearTimeout(timer);
    // We are still inside the driver's callback, where it would put the close off until our caller has moved on.
    await setImmediate();
    this.#closed = true;
    clearTimeout(this.#timer);
    if (answered) this.#connection?.close();
    else this.#connection?.drop();
    this.#tenants.clear();
    this.#giveUp(this.unavailable('the connection is closed'));
  }

  /** Looks every name up afresh, since servers move, and then tries the addresses in random order. */
  async #beginRound(): Promise<void> {
    const found = await Promise.all(
      this.settings.servers.map(({ host, port }) =>
        lookup(host, { all: true }).then(
          (addresses) => addresses.map(({ address }) => ({ host: address, port, rank: Math.random() })),
          (error: Error) => ((this.#cause = error.message), []),
        ),
      ),
    );
    if (found.flat().length > 0) this.#known = found.flat().sort((a, b) => a.rank - b.rank);
    this.#untried = [...this.#known];
    this.#dialNext();
  }

  #dialNext(): void {
    if (this.#closed) return;
    const address = this.#untried.shift();
    if (address) return this.#dial(address);
    if (!this.outage && this.#granted) this.logger.warn(`${this.unavailable().message} Trying again.`);
    this.#timer = setTimeout(() => void this.#beginRound(), this.backOff(++this.#failedRounds));
    this.#giveUp(this.unavailable());
  }

  #giveUp(error: BackendUnavailableError): void {
    const known = this.outage !== undefined;
    this.outage = error;
    for (const call of this.#calls) call.reject(error);
    this.#calls.clear();
    if (!known || this.#closed) this.listener.unreachable(error);
  }

  #dial(address: Address): void {
    const dialled = performance.now();
    const connection = (this.#connection = new Connection(this.driver, {
      address,
      timeout: this.timeout,
      resume: this.#id,
      credentials: this.settings.credentials,
      watched: (path, deleted) => this.listener.watched(path, deleted),
      ended: (how) => this.#ended(address, how),
    }));
    // Impatient at first, so that one silent server doesn't hold up the rest.
    const patience = Math.min(1000 * 2 ** this.#failedRounds, Math.max(1000, this.timeout / 3));
    this.#timer = setTimeout(connection.drop, patience);

    let standalone = false;
    connection.get(MEMBERS, false, (code, _, members) => {
      standalone = code === OK && !members?.length;
      this.#id = connection.session;
    });
    // This server may lag behind the last one. By its answer to a write, it has applied all that this session ever did.
    connection.delete(NOWHERE, (code) => {
      if (code !== NO_NODE) return connection.drop();
      if (connection.timeout !== (this.#granted ?? this.timeout)) {
        this.logger.warn(
          `ZooKeeper granted a session timeout of ${connection.timeout} ms, not ${this.timeout} ms. Locks go by the ` +
            "granted one. Change sessionTimeout, or the server's minSessionTimeout and maxSessionTimeout.",
        );
      }
      this.#granted = connection.timeout;
      this.#ready(connection, new Lease(connection.timeout, standalone, dialled), dialled);
    });
  }

  #ready(connection: Connection, lease: Lease, dialled: number): void {
    if (this.outage) this.logger.log(`Connected to ZooKeeper at ${this.settings.connect}.`);
    this.outage = undefined;
    this.#failedRounds = 0;
    this.#proving = false;
    this.#lease = lease;
    lease.writeAnswered(dialled);
    clearTimeout(this.#timer);
    this.#timer = this.#heartbeat(connection, lease);
    this.#prove();
    const calls = [...this.#calls];
    this.listener.connected(connection);
    for (const call of calls) call.send(connection);
  }

  /** Runs on the event loop, so a frozen process loses its session. */
  #heartbeat(connection: Connection, lease: Lease): NodeJS.Timeout {
    // Silence is counted in beats, so a pause of this process isn't taken for one of the server.
    const tolerated = Math.max(2, 500 / lease.beat);
    let [replies, silent] = [-1, 0];
    return setInterval(() => {
      silent = connection.replies === replies ? silent + 1 : 0;
      replies = connection.replies;
      if (silent >= tolerated) return connection.drop();
      const sent = performance.now();
      connection.stat('/', () => lease.heartbeatAnswered(sent, performance.now()));
      this.#prove();
    }, lease.beat);
  }

  #prove(): void {
    const [connection, lease] = [this.connection, this.#lease];
    if (!connection || !lease || this.#proving || this.#tenants.size === 0) return;
    this.#proving = true;
    const sent = performance.now();
    connection.delete(NOWHERE, (code) => {
      if (code === NO_NODE) lease.writeAnswered(sent);
      const served = [...this.#tenants].filter((tenant) => lease.since > tenant.since);
      this.#proving = false;
      // The others get another proof with the next heartbeat.
      for (const tenant of served) if (this.#tenants.delete(tenant)) tenant.leased(lease.since, lease.duration);
    });
  }

  #ended(address: Address, how: Ending): void {
    if (this.#closed) return;
    // The first round needs no name server, and tries the other servers before the one that has just failed.
    if (this.#lease) this.#untried = [...this.#known.filter((other) => other !== address), address];
    this.#connection = this.#lease = undefined;
    clearTimeout(this.#timer);
    this.#cause = `${address.host}:${address.port} ${how === 'refused' ? 'refused the login' : 'does not answer'}`;
    for (const call of this.#calls) {
      if (!call.sent || call.repeatable) continue;
      this.#calls.delete(call);
      call.reject(this.unavailable('the connection was lost before it answered'));
    }
    if (how === 'expired' && this.#id) {
      this.#id = undefined;
      this.#untried.unshift(address);
      this.logger.warn('The ZooKeeper session has expired, and its locks with it. Opening a new one.');
      this.listener.expired();
    }
    // A timer, so that a server which fails at once can't keep the event loop to itself.
    this.#timer = setTimeout(() => this.#dialNext(), Math.random() * 10);
  }
}
