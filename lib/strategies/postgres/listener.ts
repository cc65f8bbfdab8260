import { backOff } from '../../core/server/back-off.js';
import { clearTimeout, setTimeout } from '../shared/real-time.js';
import { WakeUpProbe } from '../shared/wake-up-probe.js';
import { SILENCE_TIMEOUT, silenceTimeout, type Connection } from './connection.js';
import { randomId } from './encoding.js';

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

/** A connection that only listens would be dropped by a NAT without a word. */
const PING_EVERY = 2000;
const FEATURE_NOT_SUPPORTED = '0A000';

/** The listening connection. It is only relied on once a notification has arrived, and is replaced when it falls silent. */
export class Listener {
  /** The advisory lock that the connection holds as this process's sign of life, while wake-ups arrive. */
  id: number | undefined;
  /** Whether the first attempt has shown if wake-ups arrive. */
  tested = false;
  /** How many test notifications in a row have not arrived. */
  undelivered = 0;
  readonly #probe = new WakeUpProbe();
  #connection: Connection | undefined;
  #spare: Connection | undefined;
  #timer: NodeJS.Timeout | undefined;
  #failures = 0;
  #closed = false;

  constructor(
    private readonly open: () => Connection,
    private readonly channel: string,
    /** SQL to run once wake-ups are known to arrive. */
    private readonly enrolment: string,
    private readonly owner: ListenerOwner,
  ) {}

  get server(): string | undefined {
    return this.#connection?.server;
  }

  /** Resolves once the test notification is sent. It rejects if that fails, but goes on trying until it is closed. */
  async start(timeout = silenceTimeout(this.#failures)): Promise<void> {
    const spare = this.#spare;
    this.#spare = this.#connection = undefined;
    let connection: Connection | undefined;
    try {
      const opened = (connection = this.#connection = spare && !spare.failure ? spare : this.open());
      opened.onEnd = () => this.#ended();
      opened.onNotification = (payload) => void (this.#probe.takes(payload) || this.owner.notified(payload));
      if (opened !== spare) await opened.connect(timeout);
      await opened.query(`LISTEN "${this.channel}"`, timeout);
      await this.#probe.start(this.owner.notify, (arrived) => {
        if (arrived) return void this.#serve(opened).catch(() => opened.close());
        this.#noteUndelivered();
        opened.close();
      });
      // The probe is cancelled without an error if the connection ends first.
      if (opened.failure) throw opened.failure;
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
    this.#spare?.close();
  }

  /** The lock is only taken now: behind a pooler it would stay on a connection that isn't ours. */
  async #serve(connection: Connection): Promise<void> {
    const id = randomId();
    const replacement = {
      open: this.open,
      ready: (spare: Connection) => void (this.#spare = spare),
      failed: () => this.#rely(undefined),
    };
    await connection.query(`SELECT pg_advisory_lock(${id}); ${this.enrolment}`, SILENCE_TIMEOUT);
    this.#failures = this.undelivered = 0;
    while (!connection.failure) {
      this.#rely(id);
      await new Promise((resolve) => (this.#timer = setTimeout(resolve, PING_EVERY)));
      await connection.query('SELECT 1', SILENCE_TIMEOUT, undefined, replacement);
    }
  }

  #rely(id: number | undefined): void {
    this.tested = true;
    if (id === this.id) return;
    this.id = id;
    this.owner.changed();
  }

  #noteUndelivered(): void {
    this.undelivered++;
    this.owner.undelivered();
  }

  #ended(): void {
    clearTimeout(this.#timer);
    this.#probe.cancel();
    if (this.#closed) return;
    if (this.#connection?.failure?.code === FEATURE_NOT_SUPPORTED) this.#noteUndelivered();
    const delay = this.undelivered > 0 ? backOff(this.undelivered, 4000, 300_000) : backOff(++this.#failures, 10, 1000);
    // A failure of the attempt ends its connection, and so leads here again.
    this.#timer = setTimeout(() => this.start().catch(() => {}), delay);
    this.#rely(undefined);
  }
}
