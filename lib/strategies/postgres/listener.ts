import { backOff } from '../../core/server/back-off.js';
import type { Connection } from './connection.js';
import { randomId } from './random-id.js';
import { afterSilence, clearTimeout, setTimeout } from './timers.js';

/** What the listener needs from the rest of the backend. */
export interface ListenerOwner {
  /** Sends a notification from the command connection. One to oneself arrives even through a pooler, and proves nothing. */
  notify(payload: string): Promise<unknown>;
  notified(payload: string): void;
  /** Wake-ups have begun to arrive, or have stopped. */
  changed(): void;
  /** The server is there, but a test notification did not arrive. */
  undelivered(): void;
}

const PATIENCE = 2000;
const DELIVERY_TIME = 1000;
/** A connection that only listens would be dropped by a NAT without a word. */
const PING_EVERY = 2000;
const FEATURE_NOT_SUPPORTED = '0A000';

/** The listening connection. It is only relied on once a notification has arrived, and is replaced when it falls silent. */
export class Listener {
  /** The advisory lock that the connection holds as this process's sign of life, while wake-ups arrive. */
  id: number | undefined;
  #connection: Connection | undefined;
  #timer: NodeJS.Timeout | undefined;
  #stopWaiting: (() => void) | undefined;
  #failures = 0;
  #undelivered = 0;
  #closed = false;

  constructor(
    private readonly open: () => Connection,
    private readonly channel: string,
    private readonly owner: ListenerOwner,
  ) {}

  get server(): string | undefined {
    return this.#connection?.server;
  }

  /** Resolves once the test notification is sent. It rejects if that fails, but goes on trying until it is closed. */
  async start(patience = PATIENCE * Math.min(this.#failures + 1, 3)): Promise<void> {
    let connection: Connection | undefined;
    try {
      connection = this.#connection = this.open();
      connection.onEnd = () => this.#ended();
      await connection.connect(patience);
      await connection.query(`LISTEN "${this.channel}"`, patience);
      await this.#test(connection);
    } catch (error) {
      if (connection?.failure?.code === FEATURE_NOT_SUPPORTED) return;
      if (connection) connection.close();
      else this.#ended();
      throw error;
    }
  }

  close(): void {
    this.#closed = true;
    clearTimeout(this.#timer);
    this.#connection?.close();
  }

  async #test(connection: Connection): Promise<void> {
    const id = randomId();
    let arrived = false;
    connection.onNotification = (payload) => {
      if (payload !== `test ${id}`) return this.owner.notified(payload);
      arrived = true;
      this.#stopWaiting?.();
      void this.#serve(connection, id);
    };
    await this.owner.notify(`test ${id}`);
    if (arrived || connection.failure) return;
    this.#stopWaiting = afterSilence(DELIVERY_TIME, () => {
      this.#noteUndelivered();
      connection.close();
    });
  }

  /** The lock is only taken now: behind a pooler it would stay on a connection that isn't ours. */
  async #serve(connection: Connection, id: number): Promise<void> {
    const ping = (): void => {
      if (connection.failure) return;
      this.#timer = setTimeout(() => connection.query('SELECT 1', PATIENCE).then(ping, ignore), PING_EVERY);
    };
    await connection.query(`SELECT pg_advisory_lock(${id})`, PATIENCE).catch(ignore);
    if (connection.failure) return;
    this.id = id;
    this.#failures = this.#undelivered = 0;
    this.owner.changed();
    ping();
  }

  #noteUndelivered(): void {
    this.#undelivered++;
    this.owner.undelivered();
  }

  #ended(): void {
    clearTimeout(this.#timer);
    this.#stopWaiting?.();
    if (this.#closed) return;
    if (this.#connection?.failure?.code === FEATURE_NOT_SUPPORTED) this.#noteUndelivered();
    const delay =
      this.#undelivered > 0 ? backOff(this.#undelivered, 4000, 300_000) : backOff(++this.#failures, 10, 1000);
    this.#timer = setTimeout(() => this.start().catch(ignore), delay);
    if (this.id === undefined) return;
    this.id = undefined;
    this.owner.changed();
  }
}

/** A failure has ended the connection, and that is dealt with. */
function ignore(): void {}
