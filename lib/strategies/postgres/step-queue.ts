import { hostname } from 'node:os';
import { backOff } from '../../core/server/back-off.js';
import type { BackendUnavailableError } from '../../core/errors.js';
import { argumentsFor, readReply, type Answer, type Change } from './batch.js';
import { BEGIN, ConnectionFailure, type Connection } from './connection.js';
import { toHex } from './encoding.js';
import { clearTimeout, setImmediate, setTimeout } from './timers.js';

/** Something to send. */
export interface Step {
  /** A change, or the call of an SQL function that gives JSON. */
  readonly content: Change | string;
  /** After a broken connection, an `'unsafe'` step fails, a `'safe'` one gets one more try, and a `'persistent'` one stays. */
  readonly repeat: 'unsafe' | 'safe' | 'persistent';
  /** Whether the server may have seen it. */
  sent?: boolean;
  /** `sentAt` is a reading of `performance.now()` from before the server ran it. */
  answered(answer: Answer, sentAt: number): void;
  failed?(error: BackendUnavailableError, since: number): void;
}

/** What the queue needs from the rest of the backend. */
export interface StepQueueOwner {
  readonly process: number;
  /** The advisory lock of the listening connection, while wake-ups arrive. */
  readonly listenerId: number | undefined;
  granted(request: number, token: number, sentAt: number): void;
  /** Called after each failed attempt while the server is out of reach. */
  outage(error: BackendUnavailableError, since: number): void;
}

/** Each round trip takes this many steps from each lane, in this order, so that no lane can starve another. */
const SHARES = { holders: 1024, requests: 256, repairs: 256, reads: 64 };
export type Lane = keyof typeof SHARES;

/** Each step takes an advisory lock. By default the server has room for 64 for each connection, and a process has two. */
const STEPS_PER_TRANSACTION = 128;
/** How many hex digits of results a round trip carries, apart from the last result. */
const MAX_VALUES = 1_000_000;
const MAX_UNFLUSHED = 4096;
const PATIENCE = 2000;
/** The server ended the session for being idle, so it has not run what was on its way. */
const IDLE_SESSION_TIMEOUT = '57P05';

/** The command connection. All the steps that gather during one round trip go together in the next, and share its commit. */
export class StepQueue {
  /** The present outage, once a second attempt has failed too. */
  outage: { readonly error: BackendUnavailableError; readonly since: number } | undefined;
  /** A step stays in its lane until it is answered, so a failure leaves the order as it was. */
  readonly #lanes = {
    holders: new Set<Step>(),
    requests: new Set<Step>(),
    repairs: new Set<Step>(),
    reads: new Set<Step>(),
  };
  readonly #origin = `${process.pid},'${toHex(hostname())}'`;
  /** Releases that the server has confirmed, but may not have on its disk. */
  #unflushed: Change[] = [];
  #connectionNumber = 0;
  #clock = { local: -Infinity, server: 0 };
  #failures = 0;
  #failingSince = 0;
  #busy = false;
  #closed = false;
  #retry: NodeJS.Timeout | undefined;

  constructor(
    private connection: Connection,
    private readonly reconnect: () => Connection,
    private readonly schema: string,
    private readonly owner: StepQueueOwner,
  ) {
    connection.onEnd = () => this.repeatReleases();
  }

  add(lane: Lane, step: Step): void {
    if (this.#closed) return step.failed?.(this.connection.failure!.toError(), performance.now());
    this.#lanes[lane].add(step);
    if (this.#busy) return;
    this.#busy = true;
    setImmediate(this.#send);
  }

  /** The step is not sent, or not sent again, and hears nothing more. */
  withdraw(step: Step): void {
    if (!this.#lanes.requests.delete(step) && !this.#lanes.holders.delete(step)) this.#lanes.repairs.delete(step);
  }

  change(lane: Lane, content: Change, repeat: 'safe' | 'unsafe' = 'safe'): Promise<Answer> {
    return new Promise((answered, failed) => this.add(lane, { content, repeat, answered, failed }));
  }

  /** Calls one of the schema's functions, in a transaction of its own. */
  async read<T>(call: string): Promise<T> {
    return JSON.parse(`${await this.select(`"${this.schema}".${call}`)}`) as T;
  }

  /** Gives the value of an SQL expression as text. */
  select(content: string): Promise<string | null> {
    return new Promise((resolve, failed) =>
      this.add('reads', { content, repeat: 'safe', answered: (value) => resolve(value as string | null), failed }),
    );
  }

  /** A reading of `performance.now()` that is no later than that reading of the server's clock, whichever way it has stepped. */
  localTimeBefore(serverTime: number): number {
    return this.#clock.local + Math.min(0, serverTime - this.#clock.server);
  }

  /** The server may have crashed, which undoes the latest releases. */
  repeatReleases(): void {
    for (const content of this.#unflushed.splice(0))
      this.add('repairs', { content, repeat: 'persistent', answered() {} });
  }

  close(): void {
    this.#closed = true;
    clearTimeout(this.#retry);
    this.connection.close();
    const error = this.connection.failure!.toError();
    for (const lane of Object.values(this.#lanes)) {
      for (const step of lane) if (lane.delete(step)) step.failed?.(error, performance.now());
    }
  }

  readonly #send = async (): Promise<void> => {
    if (this.#closed) return;
    // After a failure it goes on with nothing to send, so that it knows when the server is back.
    if (this.#failures === 0 && Object.values(this.#lanes).every((lane) => lane.size === 0))
      return void (this.#busy = false);
    const startedAt = performance.now();
    let taken: Taken[] = [];
    try {
      // A slow server is given longer each time, or it could never answer.
      const patience = PATIENCE * Math.min(this.#failures + 1, 3);
      if (this.connection.failure) await this.#replaceConnection(patience);
      await this.#exchange((taken = this.#take()), patience);
      setImmediate(this.#send);
    } catch (error) {
      if (this.#closed) return;
      if (this.#failures++ === 0) this.#failingSince = startedAt;
      const failure = error instanceof ConnectionFailure ? error : new ConnectionFailure(`${error}`);
      this.connection.close(failure);
      this.#report(failure, taken);
      this.#retry = setTimeout(this.#send, this.#failures === 1 ? 0 : backOff(this.#failures, 10, 300));
    }
  };

  async #replaceConnection(patience: number): Promise<void> {
    this.#connectionNumber++;
    this.connection = this.reconnect();
    this.connection.onEnd = () => this.repeatReleases();
    await this.connection.connect(patience);
  }

  #take(): Taken[] {
    const taken: Taken[] = [];
    let values = 0;
    for (const [name, lane] of Object.entries(this.#lanes)) {
      let room = SHARES[name as Lane];
      for (const step of lane) {
        if (room-- === 0) break;
        const { content } = step;
        if (typeof content !== 'string' && content.value) {
          if (values > MAX_VALUES) continue;
          values += content.value.length;
        }
        taken.push({ step, lane });
      }
    }
    return taken;
  }

  async #exchange(taken: Taken[], patience: number): Promise<void> {
    const changes = taken.filter(({ step }) => typeof step.content !== 'string');
    const reads = taken.slice(changes.length);
    // There is always one batch: it shows that this process is alive, and that the server takes writes.
    const batches = [changes.splice(0, STEPS_PER_TRANSACTION)];
    while (changes.length > 0) batches.push(changes.splice(0, STEPS_PER_TRANSACTION));
    const contents = batches.map((batch) => batch.map(({ step }) => contentOf(step)));
    const caller = [
      this.owner.process,
      this.#connectionNumber,
      `${this.owner.listenerId ?? null}`,
      this.#origin,
    ].join();
    // A read's answer can be large. If this process stopped reading it in the transaction that has the keys, they would stay locked.
    const calls = [
      ...contents.map((batch) => `"${this.schema}".lock_steps(${caller},${argumentsFor(batch)})`),
      ...reads.map(({ step }) => step.content),
    ];
    for (const { step } of taken) step.sent = true;

    const sentAt = performance.now();
    const sql = calls.map((call) => `${BEGIN};SELECT ${call};COMMIT`).join(';');
    const values = await this.connection.query(sql, patience);
    this.#failures = 0;
    this.outage = undefined;

    const answer = ({ step, lane }: Taken, value: Answer): void => {
      if (lane.delete(step)) step.answered(value, sentAt);
    };
    for (const [index, batch] of batches.entries()) {
      const { now, durable, answers, grants } = readReply(contents[index]!, values[index]!);
      this.#clock = { local: sentAt, server: now };
      this.#noteReleases(contents[index]!, durable);
      for (const [place, each] of batch.entries()) answer(each, answers[place]!);
      for (const [request, token] of grants) if (token > 0) this.owner.granted(request, token, sentAt);
    }
    for (const [index, each] of reads.entries()) answer(each, values[batches.length + index]!);
  }

  /** A durable commit takes all earlier ones to the disk with it. */
  #noteReleases(changes: Change[], durable: boolean): void {
    if (durable) return void (this.#unflushed.length = 0);
    for (const change of changes) if (change.action === 'release') this.#unflushed.push(change);
    if (this.#unflushed.length > 2 * MAX_UNFLUSHED) this.#unflushed = this.#unflushed.slice(-MAX_UNFLUSHED);
  }

  /** One broken connection is routine. It becomes an outage when the next one fails too. */
  #report(failure: ConnectionFailure, taken: Taken[]): void {
    const error = failure.toError();
    const since = this.#failingSince;
    if (failure.code !== IDLE_SESSION_TIMEOUT) {
      for (const { step, lane } of taken)
        if (step.repeat === 'unsafe' && lane.delete(step)) step.failed?.(error, since);
    }
    if (this.#failures === 1) return;
    this.outage = { error, since };
    for (const lane of Object.values(this.#lanes)) {
      for (const step of Array.from(lane))
        if (step.repeat !== 'persistent' && lane.delete(step)) step.failed?.(error, since);
    }
    this.owner.outage(error, since);
  }
}

interface Taken {
  readonly step: Step;
  readonly lane: Set<Step>;
}

function contentOf({ content, sent }: Step): Change {
  return sent ? { ...(content as Change), again: true } : (content as Change);
}
