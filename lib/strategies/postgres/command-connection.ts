import { hostname } from 'node:os';
import { now } from '../shared/real-time.js';
import type { BatchReply } from './batch.js';
import { Connection, ConnectionFailure, SILENCE_TIMEOUT, silenceTimeout, type Driver } from './connection.js';
import { toHex } from './encoding.js';
import type { Settings } from './options.js';
import { functionPrefix } from './schema.js';

/** With `listen`, a pooler that is silent for this long is bypassed: it may have queued us behind the holders' own queries. */
const POOLER_TIMEOUT = 300;
const BYPASS_FOR = 30_000;

const LOCK_NOT_AVAILABLE = '55P03';
/** The server has become a standby, and a new connection may lead to the primary. */
const READ_ONLY = '25006';

/** What the command connection needs from the rest of the backend. */
export interface CommandOwner {
  readonly process: number;
  /** The advisory lock of the listening connection, while wake-ups arrive. */
  readonly listenerId: number | undefined;
}

/** The connection that carries a process's steps. It replaces itself, and numbers each new one so that late steps are refused. */
export class CommandConnection {
  onEnd: (() => void) | undefined;
  readonly #host = toHex(hostname());
  readonly #call: string;
  #connection!: Connection;
  #number = -1;
  #openedAt = 0;
  /** All transactions with a lower id are on the server's disk, so reading a result of theirs needs no flush. */
  #flushedBelow: number | undefined;

  constructor(
    private readonly driver: Driver,
    connection: Connection,
    private readonly settings: Settings,
    private readonly owner: CommandOwner,
  ) {
    this.#call = `CALL ${functionPrefix(settings.schema)}steps($1, $2, $3, $4, $5, $6, $7, NULL)`;
    this.#use(connection);
  }

  get server(): string {
    return this.#connection.server;
  }

  /** Whether `connect` must be called before the next `send`. */
  get needsConnecting(): boolean {
    return this.#connection.failure !== undefined || (this.#bypassing && now() > this.#openedAt + BYPASS_FOR);
  }

  async connect(failures: number): Promise<void> {
    this.close();
    this.#use(new Connection(this.driver, this.settings.commands));
    await this.#connection.connect(silenceTimeout(failures));
  }

  /** One round trip. `stalled` hears of each failed attempt to replace a connection that has long been silent. */
  async send(batches: object[], failures: number, stalled: (failure: ConnectionFailure) => void) {
    const connection = this.#connection;
    const { driver } = this;
    const { commands, direct } = this.settings;
    const mayBypass = direct !== undefined && !this.#bypassing;
    const sentAt = now();
    const longSilent = (): boolean => now() >= sentAt + SILENCE_TIMEOUT;
    // Keys and results are a parameter, which the server doesn't log with an error. Tracers that record parameters call this.
    const work = Object.assign(Buffer.from(JSON.stringify(batches)), { toString: () => '(hidden)' });
    const values = [
      this.owner.process,
      this.#number,
      this.owner.listenerId,
      process.pid,
      this.#host,
      this.#flushedBelow,
      work,
    ];
    try {
      const reply = await connection.query(this.#call, mayBypass ? POOLER_TIMEOUT : silenceTimeout(failures), values, {
        // Once the silence is long, every other attempt goes to the pooler: the direct way may be the one that is broken.
        open(attempt) {
          const bypass = mayBypass && (attempt % 2 === 0 || !longSilent());
          return new Connection(driver, bypass ? direct : commands);
        },
        ready: (spare) => this.#use(spare),
        failed: (failure) => void (longSilent() && stalled(failure)),
      });
      const [flushedBelow, replies] = JSON.parse(`${reply}`) as [number | null, BatchReply[]];
      this.#flushedBelow = flushedBelow ?? this.#flushedBelow;
      this.#throwIfStopped(replies.at(-1)!);
      return { flushed: flushedBelow !== null, replies };
    } catch (error) {
      // The role in `listen` may lack rights that the one in `url` has.
      if (connection.endpoint === direct && `${(error as ConnectionFailure).code}`.startsWith('42')) connection.close();
      throw error;
    }
  }

  close(): void {
    this.#connection.close();
  }

  get #bypassing(): boolean {
    return this.#connection.endpoint === this.settings.direct;
  }

  #use(connection: Connection): void {
    this.#connection = connection;
    this.#number++;
    this.#flushedBelow = undefined;
    this.#openedAt = now();
    connection.onEnd = () => this.onEnd?.();
  }

  #throwIfStopped(reply: BatchReply): void {
    if (!('failure' in reply)) return;
    const { stage, code } = reply.failure;
    if (stage !== 'process' && stage !== 'tables') return;
    let { message } = reply.failure;
    if (code === LOCK_NOT_AVAILABLE) {
      message =
        stage === 'process'
          ? 'an earlier commit of this process has not ended. Check the disk, and that a synchronous standby is connected'
          : `another session has locked the tables of the schema "${this.settings.schema}", as VACUUM FULL does`;
    }
    const failure = this.#connection.failureOf({ message, code });
    if (code === READ_ONLY) this.#connection.close(failure);
    throw failure;
  }
}
