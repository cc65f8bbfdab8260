import type { BackendUnavailableError } from '../../../core/errors.js';
import { LinkedQueue, type QueueItem } from '../../../core/linked-queue.js';
import { nextTick } from '../../shared/real-time.js';
import { Failure, isRefusal } from './failures.js';
import type { ReconnectingClient } from './reconnecting-client.js';
import type { Script, Step } from './script.js';

const STEP_WEIGHT = 8;
/** The most that one script does: 32 steps, or 256 light ones. It keeps Redis responsive and both sides busy. */
const BATCH_WEIGHT = 256;
/** The most that is unanswered: 2,048 steps. That is all that a renewal can have ahead of it. */
const IN_FLIGHT_WEIGHT = 64 * BATCH_WEIGHT;
/** Steps fail once this many connections in a row have dropped without answering any. They may be the cause. */
const MAX_DROPS = 3;
const REPLICA_TIMEOUT = 750;
/** Each priority's queue, in the order in which they are served. */
const QUEUE_OF = { reclaim: 0, renewal: 1, release: 2, usual: 3, repeat: 4 };
/**
 * A link is slow if none of its first round trips, nor any since, took under so many milliseconds. There a few steps go out
 * at once, so that they travel while the process makes the next ones. Under a heavy load full batches are cheaper.
 */
const SLOW_LINK = { roundTrip: 0.8, samples: 32, steps: 8, batchesInFlight: 16 };

/** Decides whether steps may go to a server that may have lost its data. */
export interface Gate {
  /** Whether they may go now. If not, the gate has the sender flush or fail them later. */
  passes(): boolean;
  /** What each call of the script gets after its other keys, and after its other arguments. */
  keysFor(counter: string): readonly string[];
  argsFor(steps: readonly Step[]): readonly string[];
  /** The script has run none of these steps, and has answered with a number. They are sent again. */
  refused(steps: readonly Step[], reason: number): void;
  /** The server may be another than before. */
  suspect(): void;
  close(): void;
}

export interface SenderOptions {
  readonly minReplicas: number;
  readonly gate: Gate | undefined;
  /** A message for this process that came with the replies. */
  onMessage(message: string): void;
  /** May take over steps that the server refused as a whole, by returning true. */
  onRefused(steps: Step[], error: Error): boolean;
  /** The server has become a replica. */
  onDemoted(cause: Error): void;
}

/** The steps of one call of the script. */
interface Batch {
  readonly counter: string;
  readonly steps: Step[];
  readonly encoded: unknown[];
  weight: number;
  /** Set while its answer is awaited. */
  item: QueueItem<Batch> | undefined;
}

/** Resolves once the replicas have been asked, to the reason why too few have the write, if so. */
type Confirmation = Promise<BackendUnavailableError | undefined>;

/** Sends the steps of one turn of the event loop together, and keeps them through a routine reconnect. */
export class StepSender {
  /** Two for each priority: the steps that were put back, and the new ones. */
  readonly #queues = Array.from({ length: 2 * Object.keys(QUEUE_OF).length }, () => new LinkedQueue<Step>());
  readonly #inFlight = new LinkedQueue<Batch>();
  #weightInFlight = 0;
  #drops = 0;
  #scheduled = false;
  #confirmation: Confirmation | undefined;
  /** Steps that a connection took with it unanswered. */
  readonly #repeated = new WeakSet<Step>();
  #hasRepeated = false;
  /** How many round trips of this connection were slow, or -Infinity once one was not. */
  #slowRoundTrips = 0;
  #unflushed = 0;
  #flushing = false;

  constructor(
    private readonly connection: ReconnectingClient,
    private readonly script: Script,
    private readonly options: SenderOptions,
  ) {}

  send(step: Step): void {
    this.#queues[2 * QUEUE_OF[step.priority ?? 'usual'] + 1]!.join(step);
    this.flushSoon();
    if (this.#slowRoundTrips < SLOW_LINK.samples || step.light || ++this.#unflushed < SLOW_LINK.steps) return;
    if (this.#inFlight.size < SLOW_LINK.batchesInFlight && !this.#flushing && !this.connection.problem) this.#flush();
  }

  /** The server has refused the gate's check, so it would refuse these steps too. */
  failQueued(cause: Error): void {
    const steps = this.#takeAll();
    if (!this.options.onRefused(steps, cause)) this.#fail(steps, cause);
  }

  flushSoon(): void {
    if (this.#scheduled) return;
    this.#scheduled = true;
    nextTick(this.#flushAsScheduled);
  }

  /** The connection is gone. What it hadn't answered goes first on the next one. */
  recall(): void {
    const batches = this.#inFlight.toArray();
    for (const batch of batches) this.#land(batch);
    this.#confirmation = undefined;
    this.#slowRoundTrips = 0;
    const steps = batches.flatMap((batch) => batch.steps);
    if (steps.length === 0) return;
    this.#hasRepeated = true;
    for (const step of steps) this.#repeated.add(step);
    if (++this.#drops < MAX_DROPS) return [...steps, ...this.#takeAll()].forEach((step) => this.send(step));
    this.#drops = 0;
    this.#fail(steps, new Failure('it keeps closing the connection'));
  }

  #take(): Step | undefined {
    for (const queue of this.#queues) if (queue.size > 0) return queue.shift();
    return undefined;
  }

  #takeAll(): Step[] {
    return this.#queues.flatMap((queue) => Array.from({ length: queue.size }, () => queue.shift()!));
  }

  get #hasQueued(): boolean {
    return this.#queues.some(({ size }) => size > 0);
  }

  readonly #flushAsScheduled = (): void => {
    this.#scheduled = false;
    this.#flush();
  };

  #flush(): void {
    const { up, problem, downSince } = this.connection;
    this.#unflushed = 0;
    if (problem) return this.#takeAll().forEach((step) => step.failed(problem, downSince));
    if (!up || this.#confirmation || !this.#hasQueued || this.options.gate?.passes() === false) return;
    this.#flushing = true;
    if (this.options.minReplicas > 0) this.#writeConfirmed();
    else this.#writeQueued(undefined);
    this.#flushing = false;
  }

  /** Steps that the server didn't run keep their place ahead of those that were made since. */
  #putBack(steps: readonly Step[]): void {
    for (const step of steps) this.#queues[2 * QUEUE_OF[step.priority ?? 'usual']]!.join(step);
    this.flushSoon();
  }

  /** Returns whether any of the steps that it wrote needs confirming. */
  #writeQueued(confirmation: Confirmation | undefined): boolean {
    let batch: Batch | undefined;
    /** The unfinished batches of other counters. */
    let others: Map<string, Batch> | undefined;
    let needsConfirming = false;
    for (let step; this.#weightInFlight < IN_FLIGHT_WEIGHT && (step = this.#take());) {
      const encoded = step.encode();
      if (!encoded) continue;
      const { counter } = step;
      if (batch?.counter !== counter) {
        if (batch) (others ??= new Map()).set(batch.counter, batch);
        batch = others?.get(counter) ?? { counter, steps: [], encoded: [], weight: 0, item: undefined };
        others?.delete(counter);
      }
      const weight = step.light ? 1 : step.heavy ? BATCH_WEIGHT : STEP_WEIGHT;
      batch.steps.push(step);
      batch.encoded.push(encoded);
      this.#weightInFlight += weight;
      needsConfirming ||= !step.unconfirmed;
      if ((batch.weight += weight) < BATCH_WEIGHT) continue;
      this.#write(batch, confirmation);
      batch = undefined;
    }
    const { stream } = this.connection.client;
    if (others) {
      stream.cork();
      for (const other of others.values()) this.#write(other, confirmation);
    }
    if (batch) this.#write(batch, confirmation);
    if (others) stream.uncork();
    return needsConfirming;
  }

  /**
   * WAIT blocks its connection, so one follows all the batches, and new steps gather until it returns. A step then waits
   * for two of them at most, however many locks there are.
   */
  #writeConfirmed(): void {
    const { minReplicas } = this.options;
    let confirm!: (shortfall: BackendUnavailableError | undefined) => void;
    const confirmation: Confirmation = new Promise((resolve) => (confirm = resolve));
    if (!this.#writeQueued(confirmation)) return confirm(undefined);
    this.#confirmation = confirmation;
    const confirmed = (shortfall?: unknown): void => {
      if (this.#confirmation !== confirmation) return;
      this.#confirmation = undefined;
      confirm(shortfall ? this.connection.unavailable(shortfall) : undefined);
      this.flushSoon();
    };
    this.connection.client.wait(minReplicas, REPLICA_TIMEOUT).then(
      (count) =>
        confirmed(
          count < minReplicas &&
            new Failure(`minReplicas is ${minReplicas}, but ${count} confirmed the write`, {
              advice: 'Check the replicas, or lower minReplicas.',
            }),
        ),
      (error: unknown) => {
        if (isRefusal(error)) confirmed(error);
        else if (this.#confirmation === confirmation) this.connection.reconnect(error);
      },
    );
  }

  #write(batch: Batch, confirmation: Confirmation | undefined): void {
    const keys = [batch.counter];
    for (const { key } of batch.steps) keys.push(key);
    for (const { helpers } of batch.steps) if (helpers) keys.push(...helpers);
    const { gate } = this.options;
    if (gate) keys.push(...gate.keysFor(batch.counter));
    batch.item = this.#inFlight.join(batch);
    const sentAt = performance.now();
    this.script.run(this.connection.client, keys, batch.encoded, gate?.argsFor(batch.steps)).then(
      (replies) =>
        confirmation
          ? confirmation.then((shortfall) => this.#deliver(batch, replies, sentAt, shortfall))
          : this.#deliver(batch, replies, sentAt, undefined),
      (error: Error) => this.#rejected(batch, error),
    );
  }

  #land(batch: Batch): void {
    this.#inFlight.leave(batch.item!);
    batch.item = undefined;
    this.#weightInFlight -= batch.weight;
    if (this.#hasQueued) this.flushSoon();
  }

  #deliver(batch: Batch, answer: unknown, sentAt: number, shortfall: BackendUnavailableError | undefined): void {
    if (!batch.item) return;
    this.#land(batch);
    this.#drops = 0;
    const { steps } = batch;
    if (this.#slowRoundTrips >= 0)
      this.#slowRoundTrips += performance.now() - sentAt < SLOW_LINK.roundTrip ? -Infinity : 1;
    if (typeof answer === 'number') {
      this.options.gate!.refused(steps, answer);
      return this.#putBack(steps);
    }
    const replies = answer as unknown[];
    for (let index = 0; index < steps.length; index++) {
      const step = steps[index]!;
      const reply = replies[index];
      if (typeof reply === 'string') this.#fail([step], new Error(reply));
      else if (shortfall && !step.unconfirmed && reply !== 0 && !step.grantsNothing?.(reply)) step.failed(shortfall);
      else step.answered(reply, sentAt, this.#hasRepeated && this.#repeated.has(step));
    }
    for (let index = steps.length; index < replies.length; index++) this.options.onMessage(replies[index] as string);
  }

  #rejected(batch: Batch, error: Error): void {
    if (!batch.item) return;
    if (!isRefusal(error)) return this.connection.reconnect(error);
    this.#land(batch);
    if (error.message.startsWith('NOSCRIPT')) {
      this.script.unload();
      this.options.gate?.suspect();
      this.#putBack(batch.steps);
    } else if (!this.options.onRefused(batch.steps, error)) this.#fail(batch.steps, error);
  }

  #fail(steps: Step[], cause: Error): void {
    if (/\bREADONLY\b/.test(cause.message)) this.options.onDemoted(cause);
    const error = this.connection.unavailable(cause);
    for (const step of steps) step.failed(error);
  }
}
