import { hostname } from 'node:os';
import { now } from '../shared/real-time.js';
import type { Action, BatchReply } from './batch.js';
import {
  Connection,
  ConnectionFailure,
  reconnectTimeout,
  SILENCE_TIMEOUT,
  silenceTimeout,
  type Driver,
} from './connection.js';
import { toHex } from './encoding.js';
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

/** A short way that misses costs a round trip. So many steps of its kind then take the long way, as on a hot key. */
const SKIPS_AFTER_MISS = 32;

type Statement = 'steps' | 'ask' | 'release' | 'ask unless result';
type Stalled = (failure: ConnectionFailure) => void;

const asHidden = (): string => '(hidden)';
/** Keys and results are a parameter, which the server doesn't log with an error. Tracers that record parameters call `toString`. */
const hidden = (text: string): Buffer => Object.assign(Buffer.from(text), { toString: asHidden });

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
  readonly #sql: Record<Statement, string>;
  readonly #skips = { ask: 0, release: 0, 'ask unless result': 0 };
  #connection!: Connection;
  #number = -1;
  #openedAt = 0;
  #mayPrepare = true;
  /** The listener that the last batch told the server of. */
  #reportedListener: number | undefined;
  /** All transactions with a lower id are on the server's disk, so reading a result of theirs needs no flush. */
  #flushedBelow: number | undefined;

  constructor(
    private readonly driver: Driver,
    connection: Connection,
    private readonly settings: Settings,
    private readonly owner: CommandOwner,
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

  async connect(failures: number): Promise<void> {
    this.close();
    this.#use(new Connection(this.driver, this.settings.commands));
    await this.#connection.connect(reconnectTimeout(failures));
  }

  /** One round trip. `stalled` hears of each failed attempt to replace a connection that has long been silent. */
  async send(batches: object[], failures: number, stalled: Stalled) {
    const { owner } = this;
    this.#reportedListener = owner.listenerId;
    const work = hidden(JSON.stringify(batches));
    const values = [owner.process, this.#number, owner.listenerId, process.pid, this.#host, this.#flushedBelow, work];
    const reply = await this.#query('steps', values, failures, stalled);
    const [flushedBelow, replies] = JSON.parse(`${reply}`) as [number | null, BatchReply[]];
    this.#flushedBelow = flushedBelow ?? this.#flushedBelow;
    this.#throwIfStopped(replies.at(-1)!);
    return { flushed: flushedBelow !== null, replies };
  }

  /**
   * Sends a step the short way, if it has one that is worth a try. The answer is null if the step has to go in a batch after
   * all. `started` is the start time of the server whose epoch this process knows.
   */
  sendAlone(step: Action, started: number | undefined, stalled: Stalled): Promise<string | null> | undefined {
    const { action, key, request } = step;
    if (action !== 'ask' && action !== 'release' && action !== 'ask unless result') return undefined;
    if (this.owner.listenerId !== this.#reportedListener) return undefined;
    // Without a listener a release has to wait for the disk.
    if ((action === 'release' && this.owner.listenerId === undefined) || this.#skips[action]-- > 0) return undefined;
    const values: unknown[] =
      action === 'ask unless result' ? [hidden(key!), this.#flushedBelow] : [this.owner.process, hidden(key!), request];
    if (action === 'ask') values.push(this.#number, started, step.kind, step.ms);
    return this.#query(action, values, 0, stalled).then((answer) => {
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

  async #query(statement: Statement, values: unknown[], failures: number, stalled: Stalled): Promise<string | null> {
    const connection = this.#connection;
    const { driver } = this;
    const { commands, direct } = this.settings;
    const mayBypass = direct !== undefined && !this.#bypassing;
    // A pooler that changes the session between transactions would lose a prepared statement. It loses wake-ups too.
    const prepare = this.#mayPrepare && !mayBypass && this.owner.listenerId !== undefined;
    const text = this.#sql[statement];
    const sql = prepare ? { name: `${statement} ${this.owner.process}`, text } : text;
    const sentAt = now();
    const longSilent = (): boolean => now() >= sentAt + SILENCE_TIMEOUT;
    try {
      return await connection.query(sql, mayBypass ? POOLER_TIMEOUT : silenceTimeout(failures), values, {
        // Once the silence is long, every other attempt goes to the pooler: the direct way may be the one that is broken.
        open(attempt) {
          const bypass = mayBypass && (attempt % 2 === 0 || !longSilent());
          return new Connection(driver, bypass ? direct : commands);
        },
        ready: (spare) => this.#use(spare),
        failed: (failure) => void (longSilent() && stalled(failure)),
      });
    } catch (error) {
      const code = `${(error as ConnectionFailure).code}`;
      if (SESSION_CHANGED.test(code)) this.#mayPrepare = false;
      // The role in `listen` may lack rights that the one in `url` has.
      if (connection.endpoint === direct && code.startsWith('42')) connection.close();
      throw error;
    }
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
