import { ignore } from '../../core/caught.js';
import { backOff } from '../../core/server/back-off.js';
import type { Finding, StrategyContext } from '../../core/strategy.js';
import { clearTimeout, setTimeout, sleep, soon } from '../shared/real-time.js';
import { WakeUpProbe } from '../shared/wake-up-probe.js';
import { Connection, SILENCE_TIMEOUT, silenceTimeout, type Driver } from './connection.js';
import { randomId } from './encoding.js';
import { notListeningFinding, undeliveredFinding } from './findings.js';
import type { Settings } from './options.js';
import type { Poller } from './poller.js';
import type { Tickets } from './postgres.ticket.js';
import { enrolment } from './sql/epoch.sql.js';
import { CHANNEL } from './sql/tables.sql.js';

/** A connection that only listens would be dropped by a NAT without a word. */
const PING_EVERY = 2000;
const FEATURE_NOT_SUPPORTED = '0A000';

/** The listening connection. It is only relied on once a notification has arrived, and is replaced when it falls silent. */
export class Listener {
  readonly #probe = new WakeUpProbe();
  #connection: Connection | undefined;
  #spare: Connection | undefined;
  #timer: NodeJS.Timeout | undefined;
  /** Whether the first attempt has shown if wake-ups arrive. */
  #tested = false;
  /** How many test notifications in a row have not arrived. */
  #undelivered = 0;
  #failures = 0;
  #warned = false;
  #closed = false;

  constructor(
    private readonly driver: Driver,
    private readonly settings: Settings,
    private readonly tickets: Tickets,
    private readonly poller: Poller,
    private readonly logger: StrategyContext['logger'],
  ) {}

  get server(): string | undefined {
    return this.#connection?.server;
  }

  get polling(): boolean {
    return this.#tested && this.tickets.steps.connection.listenerLock === undefined;
  }

  /** Resolves once the test notification is sent. It rejects if that fails, but goes on trying until it is closed. */
  async start(timeout = silenceTimeout(this.#failures)): Promise<void> {
    const { steps } = this.tickets;
    const spare = this.#spare;
    this.#spare = this.#connection = undefined;
    let connection: Connection | undefined;
    try {
      const opened = (connection = this.#connection = spare && !spare.failure ? spare : this.#open());
      opened.onEnd = () => this.#ended();
      opened.onNotification = (payload) => void (this.#probe.takes(payload) || this.#notified(payload));
      if (opened !== spare) await opened.connect(timeout);
      await opened.query(`LISTEN "${CHANNEL}${steps.connection.process}"`, timeout);
      // The command connection sends the test. A notification to oneself arrives even through a pooler, and proves nothing.
      await this.#probe.start(
        (payload) => steps.run('reads', { action: 'notify', payload }),
        (arrived) => {
          if (arrived) return void this.#serve(opened).catch(() => opened.close());
          this.#noteUndelivered();
          opened.close();
        },
      );
      // The probe is cancelled without an error if the connection ends first.
      if (opened.failure) throw opened.failure;
    } catch (error) {
      if (connection?.failure?.driverCode === FEATURE_NOT_SUPPORTED) return;
      if (connection) connection.close();
      else this.#ended();
      throw error;
    }
  }

  /** Waits for the first test, and tells why waiters poll, if they do. */
  async findings(): Promise<Finding[]> {
    while (!this.#tested && !this.#closed) await sleep(20);
    if (!this.polling) return [];
    return [(this.#undelivered > 0 ? undeliveredFinding : notListeningFinding)(`${this.server}`)];
  }

  close(): void {
    this.#closed = true;
    clearTimeout(this.#timer);
    this.#connection?.close();
    this.#spare?.close();
  }

  #open(): Connection {
    return new Connection(this.driver, this.settings.direct ?? this.settings.commands);
  }

  /**
   * Takes the advisory lock, and pings until the connection ends. The lock has to wait for a test that has passed: behind a
   * pooler it would stay on a connection that isn't ours.
   */
  async #serve(connection: Connection): Promise<void> {
    const id = randomId();
    const replacement = {
      open: () => this.#open(),
      ready: (spare: Connection) => void (this.#spare = spare),
      failed: () => this.#setLock(undefined),
    };
    const { schema, grace } = this.settings;
    const enrol = grace > 0 ? enrolment(schema, this.tickets.steps.connection.process) : '';
    await connection.query(`SELECT pg_advisory_lock(${id}); ${enrol}`, SILENCE_TIMEOUT);
    this.#failures = this.#undelivered = 0;
    while (!connection.failure) {
      this.#setLock(id);
      await new Promise((resolve) => (this.#timer = setTimeout(resolve, PING_EVERY)));
      await connection.query('SELECT 1', SILENCE_TIMEOUT, replacement);
    }
  }

  #notified(payload: string): void {
    const { open, steps } = this.tickets;
    const [news, request, token, grantedAt] = payload.split(' ');
    const ticket = open.get(Number(request));
    if (news === 'granted') ticket?.notified(Number(token), steps.localTimeBefore(Number(grantedAt)));
    if (news === 'revoked') ticket?.revoked();
    if (news === 'epoch') steps.recovery?.check();
  }

  /** Says whether wake-ups arrive. If they do, `id` is the advisory lock that the connection holds. */
  #setLock(id: number | undefined): void {
    const { steps } = this.tickets;
    this.#tested = true;
    if (id === steps.connection.listenerLock) return;
    steps.connection.listenerLock = id;
    // The server may have crashed, and notifications may have been missed.
    steps.repeatReleases();
    steps.recovery?.check();
    this.poller.pollNow();
  }

  #noteUndelivered(): void {
    const { message, remedy } = undeliveredFinding(`${this.server}`);
    if (!this.#warned) this.logger.warn(`${message} ${remedy}`);
    this.#warned = true;
    this.#undelivered++;
    // Once the connection has ended, a check tells the server that this process polls.
    soon(() => this.tickets.steps.recovery?.check());
  }

  #ended(): void {
    clearTimeout(this.#timer);
    this.#probe.cancel();
    if (this.#closed) return;
    if (this.#connection?.failure?.driverCode === FEATURE_NOT_SUPPORTED) this.#noteUndelivered();
    const delay =
      this.#undelivered > 0 ? backOff(this.#undelivered, 4000, 300_000) : backOff(++this.#failures, 10, 1000);
    // A failure of the attempt ends its connection, and so leads here again.
    this.#timer = setTimeout(() => this.start().catch(ignore), delay);
    this.#setLock(undefined);
  }
}
