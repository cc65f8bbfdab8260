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
const QUEUE_OF = { renewal: 0, release: 1, usual: 2, repeat: 3 };

export interface SenderOptions {
  readonly minReplicas: number;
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
  readonly #queues = Object.keys(QUEUE_OF).map(() => new LinkedQueue<Step>());
  readonly #inFlight = new LinkedQueue<Batch>();
  #weightInFlight = 0;
  #drops = 0;
  #scheduled = false;
  #confirmation: Confirmation | undefined;

  constructor(
    private readonly connection: ReconnectingClient,
    private readonly script: Script,
    private readonly options: SenderOptions,
  ) {}

  send(step: Step): void {
    this.#queues[QUEUE_OF[step.priority ?? 'usual']]!.join(step);
    this.flushSoon();
  }

  flushSoon(): void {
    if (this.#scheduled) return;
    this.#scheduled = true;
    nextTick(this.#flush);
  }

  /** The connection is gone. What it hadn't answered goes first on the next one. */
  recall(): void {
    const batches = this.#inFlight.toArray();
    for (const batch of batches) this.#land(batch);
    this.#confirmation = undefined;
    const steps = batches.flatMap((batch) => batch.steps);
    if (steps.length === 0) return;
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

  readonly #flush = (): void => {
    this.#scheduled = false;
    const { up, problem, downSince } = this.connection;
    if (problem) for (const step of this.#takeAll()) step.failed(problem, downSince);
    else if (!up || this.#confirmation) return;
    else if (this.options.minReplicas > 0) this.#writeConfirmed();
    else this.#writeQueued(undefined);
  };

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
    batch.item = this.#inFlight.join(batch);
    const sentAt = performance.now();
    this.script.run(this.connection.client, keys, batch.encoded).then(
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
    if (this.#queues.some(({ size }) => size > 0)) this.flushSoon();
  }

  #deliver(batch: Batch, replies: unknown[], sentAt: number, shortfall: BackendUnavailableError | undefined): void {
    if (!batch.item) return;
    this.#land(batch);
    this.#drops = 0;
    const { steps } = batch;
    for (let index = 0; index < steps.length; index++) {
      const step = steps[index]!;
      const reply = replies[index];
      if (typeof reply === 'string') this.#fail([step], new Error(reply));
      else if (shortfall && !step.unconfirmed && reply !== 0 && !step.grantsNothing?.(reply)) step.failed(shortfall);
      else step.answered(reply, sentAt);
    }
    for (let index = steps.length; index < replies.length; index++) this.options.onMessage(replies[index] as string);
  }

  #rejected(batch: Batch, error: Error): void {
    if (!batch.item) return;
    if (!isRefusal(error)) return this.connection.reconnect(error);
    this.#land(batch);
    if (error.message.startsWith('NOSCRIPT')) {
      this.script.unload();
      for (const step of batch.steps) this.send(step);
    } else if (!this.options.onRefused(batch.steps, error)) this.#fail(batch.steps, error);
  }

  #fail(steps: Step[], cause: Error): void {
    if (/\bREADONLY\b/.test(cause.message)) this.options.onDemoted(cause);
    const error = this.connection.unavailable(cause);
    for (const step of steps) step.failed(error);
  }
}
