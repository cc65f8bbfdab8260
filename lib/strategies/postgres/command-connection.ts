import { hostname } from 'node:os';
import { ignore } from '../../core/caught.js';
import { now } from '../shared/real-time.js';
import type { Action, BatchReply } from './batch.js';
import { Connection, reconnectTimeout, SILENCE_TIMEOUT, silenceTimeout } from './connection.js';
import type { ConnectionFailure, Driver, Replacement } from './connection.js';
import { randomId, toHex } from './encoding.js';
import type { Settings } from './options.js';
import { functionPrefix } from './schema.js';

/** With `listen`, a pooler that is silent for this long is bypassed: it may have queued us behind the holders' own queries. */
const POOLER_TIMEOUT = 300;
const BYPASS_FOR = 30_000;

const LOCK_NOT_AVAILABLE = '55P03';
/** The server has become a standby, and a new connection may lead to the primary. */
const READ_ONLY = '25006';
/** A prepared statement is missing, or is there already. */
const SESSION_CHANGED = /^(26000|42P05)$/;

/** A short way that misses costs a round trip. So this many steps of its kind then go in batches, as suits a hot key. */
const SKIPS_AFTER_MISS = 32;

type Statement = 'steps' | 'ask' | 'release' | 'ask unless result';

const asHidden = (): string => '(hidden)';
/** Keys and results are a parameter, which the server doesn't log with an error. Tracers that record parameters call `toString`. */
const hidden = (text: string): Buffer => Object.assign(Buffer.from(text), { toString: asHidden });

/** The connection that carries a process's steps. It replaces itself, and numbers each new one so that late steps are refused. */
export class CommandConnection {
  readonly process = randomId();
  /** The advisory lock that the listening connection holds as this process's sign of life, while wake-ups arrive. */
  listenerLock: number | undefined;
  /** How many round trips in a row have failed. The step queue counts them, and a `send` that succeeds sets it back. */
  failures = 0;
  onEnd: () => void = ignore;
  /** Hears of each failed attempt to replace a connection that has long been silent. */
  onStall: (failure: ConnectionFailure) => void = ignore;
  readonly #host = toHex(hostname());
  readonly #sql: Record<Statement, string>;
  readonly #skips = { ask: 0, release: 0, 'ask unless result': 0 };
  #connection!: Connection;
  #number = -1;
  #openedAt = 0;
  #sentAt = 0;
  #mayPrepare = true;
  /** The `listenerLock` that the last batch told the server of. */
  #reportedLock: number | undefined;
  /** All transactions with a lower id are on the server's disk, so reading a result of theirs needs no flush. */
  #flushedBelow: number | undefined;
  readonly #replacement: Replacement = {
    // Once the silence is long, every other attempt goes to the pooler: the direct way may be the one that is broken.
    open: (attempt) => {
      const bypass = this.#mayBypass && (attempt % 2 === 0 || !this.#longSilent);
      return new Connection(this.driver, bypass ? this.settings.direct! : this.settings.commands);
    },
    ready: (spare) => this.#use(spare),
    failed: (failure) => void (this.#longSilent && this.onStall(failure)),
  };

  constructor(
    private readonly driver: Driver,
    connection: Connection,
    private readonly settings: Settings,
  ) {
    const prefix = functionPrefix(settings.schema);
    this.#sql = {
      steps: `CALL ${prefix}steps($1, $2, $3, $4, $5, $6, $7, NULL)`,
      ask: `CALL ${prefix}take($1, $2, $3, $4, $5, $6, $7, NULL)`,
      release: `SELECT ${prefix}give_back($1, $2, $3)`,
      'ask unless result': `SELECT ${prefix}replay($1, $2)`,
    };
    this.#use(connection);
  }

  get server(): string {
    return this.#connection.server;
  }

  /** Whether `connect` must be called before the next `send`. */
  get needsConnecting(): boolean {
    return this.#connection.failure !== undefined || (this.#bypassing && now() > this.#openedAt + BYPASS_FOR);
  }

  async connect(): Promise<void> {
    this.close();
    this.#use(new Connection(this.driver, this.settings.commands));
    await this.#connection.connect(reconnectTimeout(this.failures));
  }

  /** One round trip. `flushed` tells whether all commits so far are on the server's disk. */
  async send(batches: object[]): Promise<{ flushed: boolean; replies: BatchReply[] }> {
    this.#reportedLock = this.listenerLock;
    const work = hidden(JSON.stringify(batches));
    const values = [this.process, this.#number, this.listenerLock, process.pid, this.#host, this.#flushedBelow, work];
    const reply = await this.#query('steps', values);
    const [flushedBelow, replies] = JSON.parse(`${reply}`) as [number | null, BatchReply[]];
    this.#flushedBelow = flushedBelow ?? this.#flushedBelow;
    this.#throwIfStopped(replies.at(-1)!);
    this.failures = 0;
    return { flushed: flushedBelow !== null, replies };
  }

  /**
   * Sends a step the short way, if it has one that is worth a try. The answer is null if the step has to go in a batch after
   * all. `started` is the start time of the server whose epoch this process knows.
   */
  sendAlone(step: Action, started: number | undefined): Promise<string | null> | undefined {
    const { action, key, request } = step;
    if (action !== 'ask' && action !== 'release' && action !== 'ask unless result') return undefined;
    // Only a batch can tell the server of a new connection or a new listener.
    if (this.failures > 0 || this.listenerLock !== this.#reportedLock) return undefined;
    // Without a listener a release has to wait for the disk.
    if ((action === 'release' && this.listenerLock === undefined) || this.#skips[action]-- > 0) return undefined;
    const values: unknown[] =
      action === 'ask unless result' ? [hidden(key!), this.#flushedBelow] : [this.process, hidden(key!), request];
    if (action === 'ask') values.push(this.#number, started, step.kind, step.ms);
    return this.#query(action, values).then((answer) => {
      if (answer === null) this.#skips[action] = SKIPS_AFTER_MISS;
      return answer;
    });
  }

  close(): void {
    this.#connection.close();
  }

  get #bypassing(): boolean {
    return this.#connection.endpoint === this.settings.direct;
  }

  get #mayBypass(): boolean {
    return this.settings.direct !== undefined && !this.#bypassing;
  }

  get #longSilent(): boolean {
    return now() >= this.#sentAt + SILENCE_TIMEOUT;
  }

  async #query(statement: Statement, values: unknown[]): Promise<string | null> {
    const connection = this.#connection;
    // A pooler that changes the session between transactions would lose a prepared statement. It loses wake-ups too.
    const prepare = this.#mayPrepare && !this.#mayBypass && this.listenerLock !== undefined;
    const name = prepare ? `${statement} ${this.process}` : undefined;
    const timeout = this.#mayBypass ? POOLER_TIMEOUT : silenceTimeout(this.failures);
    this.#sentAt = now();
    try {
      return await connection.query({ text: this.#sql[statement], name, values }, timeout, this.#replacement);
    } catch (error) {
      const code = (error as ConnectionFailure).driverCode;
      if (SESSION_CHANGED.test(code)) this.#mayPrepare = false;
      // The role in `listen` may lack rights that the one in `url` has.
      if (connection.endpoint === this.settings.direct && code.startsWith('42')) connection.close();
      throw error;
    }
  }

  #use(connection: Connection): void {
    this.#connection = connection;
    this.#number++;
    this.#flushedBelow = undefined;
    this.#openedAt = now();
    connection.onEnd = () => this.onEnd();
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
