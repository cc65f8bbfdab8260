import type { Redis } from 'ioredis';
import type { BackendUnavailableError } from '../../../core/errors.js';
import { LinkedQueue, type QueueItem } from '../../../core/linked-queue.js';
import { nextTick } from '../../shared/real-time.js';
import { Failure, isMissingScript, isRefusal } from './failures.js';
import { Listener, type ListenerOptions } from './listener.js';
import { ReconnectingClient } from './reconnecting-client.js';
import { Script } from './script.js';
import { StepQueue, type Step, type StepArgs } from './step-queue.js';

const STEP_WEIGHT = 8;
/** The most that one script does: 32 steps, or 256 light ones. It keeps Redis responsive and both sides busy. */
const BATCH_WEIGHT = 256;
/** The most that is unanswered: 2,048 steps. That is all that a renewal can have ahead of it. */
const IN_FLIGHT_WEIGHT = 64 * BATCH_WEIGHT;
/** Steps fail once this many connections in a row have dropped without answering, since the steps may be the cause. */
const MAX_DROPS = 3;
const REPLICA_TIMEOUT = 750;
/**
 * A link counts as slow after `samples` round trips of at least `roundTrip` ms, unless one was ever quicker. On such a link
 * every few `steps` go out at once, so that they travel while the process makes the next ones. That stops at
 * `batchesInFlight`, since under a heavy load full batches are cheaper.
 */
const SLOW_LINK = { roundTrip: 0.8, samples: 32, steps: 8, batchesInFlight: 16 };

/** Decides whether steps may go to a server that may have lost its data. */
export interface Gate {
  /** Whether they may go now. If not, the gate has them flushed or failed later. */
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

/** Tells which keys a script must declare for a step on `key`. */
export interface KeyLayout {
  /** The token counter that goes with it. Only steps with the same one travel together. */
  counterOf(key: string): string;
  helpersOf(key: string): readonly string[] | undefined;
}

export interface ServerOptions extends Omit<ListenerOptions, 'onMessage' | 'onChange'> {
  /**
   * Begins with `PRELUDE`, and returns one reply for each step, a string only for an error. A 0 grants nothing, so no replica
   * need confirm it. Anything after those replies is a message for this process.
   */
  readonly script: string;
  /** What every call of the script gets after the prelude's arguments, and after all other keys. */
  readonly args?: readonly string[];
  readonly lastKeys?: readonly string[];
  /** By default there is one counter, and a step declares only its own `helper`. */
  readonly layout?: KeyLayout;
  readonly minReplicas?: number;
  gateFor?(server: ServerConnection): Gate;
  /** Runs on each new connection, in place of a PING, before any step is sent. If it rejects, there is an outage. */
  prepare?(client: Redis, script: Script): Promise<unknown>;
  onMessage(message: string, server: ServerConnection): void;
  /** It has a new connection, an outage has begun, or `listener.working` has changed. The server may be another by now. */
  onChange(server: ServerConnection): void;
  /** May take over steps that the server refused as a whole, by returning true. They have no `counter` if they were never sent. */
  onRefused?(steps: Step[], error: Error, counter: string | undefined): boolean;
}

/** The steps of one call of the script. */
interface Batch {
  readonly counter: string;
  readonly steps: Step[];
  readonly encoded: StepArgs[];
  weight: number;
  /** Set while its answer is awaited. */
  item: QueueItem<Batch> | undefined;
}

/** Resolves once the replicas have been asked. If too few have the write, it resolves to the error for that. */
type Confirmation = Promise<BackendUnavailableError | undefined>;

/**
 * The way to one server. It sends the steps of one turn of the event loop together, and keeps them through a routine
 * reconnect. A second connection listens for wake-ups.
 */
export class ServerConnection {
  readonly commands: ReconnectingClient;
  readonly listener: Listener;
  readonly script: Script;
  readonly gate: Gate | undefined;
  readonly #queue = new StepQueue();
  readonly #inFlight = new LinkedQueue<Batch>();
  /** Steps that a connection took with it unanswered. */
  readonly #repeated = new WeakSet<Step>();
  #weightInFlight = 0;
  #drops = 0;
  #confirmation: Confirmation | undefined;
  /** How many round trips of this connection were slow, or -Infinity once one was not. */
  #slowRoundTrips = 0;
  #unflushed = 0;
  #flushIsDue = false;
  #flushing = false;

  constructor(
    template: Redis,
    private readonly options: ServerOptions,
  ) {
    this.script = new Script(options.script, options.names, options.args, options.lastKeys);
    this.gate = options.gateFor?.(this);
    this.commands = new ReconnectingClient(template, {
      longestPause: 500,
      // A new server on this machine waits only briefly for those who remember the old one.
      longestLocalPause: this.gate && 100,
      prepare: (client) => options.prepare?.(client, this.script) ?? client.ping(),
      onUp: () => {
        this.gate?.suspect();
        this.flushSoon();
        this.listener.retest();
        options.onChange(this);
      },
      onDrop: () => this.#recall(),
      onOutage: (hasJustBegun) => {
        this.flushSoon();
        if (hasJustBegun) options.onChange(this);
      },
    });
    this.listener = new Listener(template, this.commands, {
      ...options,
      onMessage: (message) => options.onMessage(message, this),
      onChange: () => options.onChange(this),
    });
  }

  /** Why start-up can't count on it yet, or `undefined` if it is connected and knows whether wake-ups arrive. */
  get problem(): BackendUnavailableError | undefined {
    const { commands } = this;
    return commands.up && this.listener.tested ? undefined : (commands.problem ?? commands.unavailable());
  }

  /** Whether it is connected, or in a routine reconnect. Otherwise each step fails on the next tick. */
  get reachable(): boolean {
    return !this.commands.problem;
  }

  /** On a slow link it may encode the step before it returns. */
  send(step: Step): void {
    this.#queue.add(step);
    this.flushSoon();
    if (this.#slowRoundTrips < SLOW_LINK.samples || step.light || ++this.#unflushed < SLOW_LINK.steps) return;
    if (this.#inFlight.size < SLOW_LINK.batchesInFlight && !this.#flushing && this.reachable) this.#flush();
  }

  flushSoon(): void {
    if (this.#flushIsDue) return;
    this.#flushIsDue = true;
    nextTick(this.#flushAsDue);
  }

  /** The server has refused the gate's check, so it would refuse the steps that wait for it too. */
  refuseQueued(cause: Error): void {
    this.#refused(this.#queue.takeAll(), cause, undefined);
  }

  /** Steps that are still unanswered fail. */
  close(): void {
    this.gate?.close();
    this.commands.close();
    this.listener.close();
    this.#recall();
    this.flushSoon();
  }

  readonly #flushAsDue = (): void => {
    this.#flushIsDue = false;
    this.#flush();
  };

  #flush(): void {
    const { up, problem, downSince } = this.commands;
    this.#unflushed = 0;
    if (problem) return this.#queue.takeAll().forEach((step) => step.failed(problem, downSince));
    if (!up || this.#confirmation || this.#queue.empty || this.gate?.passes() === false) return;
    this.#flushing = true;
    if (this.options.minReplicas) this.#writeConfirmed(this.options.minReplicas);
    else this.#writeQueued(undefined);
    this.#flushing = false;
  }

  /** Returns whether any of the steps that it wrote needs confirming. */
  #writeQueued(confirmation: Confirmation | undefined): boolean {
    const { layout, names } = this.options;
    let batch: Batch | undefined;
    /** The unfinished batches of other counters. */
    let others: Map<string, Batch> | undefined;
    let needsConfirming = false;
    for (let step; this.#weightInFlight < IN_FLIGHT_WEIGHT && (step = this.#queue.take());) {
      const encoded = step.encode();
      if (!encoded) continue;
      const counter = layout?.counterOf(step.key) ?? names.counter;
      if (batch?.counter !== counter) {
        if (batch) (others ??= new Map()).set(batch.counter, batch);
        batch = others?.get(counter) ?? { counter, steps: [], encoded: [], weight: 0, item: undefined };
        others?.delete(counter);
      }
      const weight = weightOf(step);
      batch.steps.push(step);
      batch.encoded.push(encoded);
      batch.weight += weight;
      this.#weightInFlight += weight;
      needsConfirming ||= !step.unconfirmed;
      if (batch.weight < BATCH_WEIGHT) continue;
      this.#write(batch, confirmation);
      batch = undefined;
    }
    const { stream } = this.commands.client;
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
  #writeConfirmed(minReplicas: number): void {
    let confirm!: (shortfall: BackendUnavailableError | undefined) => void;
    const confirmation: Confirmation = new Promise((resolve) => (confirm = resolve));
    if (!this.#writeQueued(confirmation)) return confirm(undefined);
    this.#confirmation = confirmation;
    const confirmed = (shortfall: unknown): void => {
      if (this.#confirmation !== confirmation) return;
      this.#confirmation = undefined;
      confirm(shortfall ? this.commands.unavailable(shortfall) : undefined);
      this.flushSoon();
    };
    this.commands.client.wait(minReplicas, REPLICA_TIMEOUT).then(
      (count) => confirmed(count < minReplicas && tooFewReplicas(minReplicas, count)),
      (error: unknown) => {
        if (isRefusal(error)) confirmed(error);
        else if (this.#confirmation === confirmation) this.commands.reconnect(error);
      },
    );
  }

  #write(batch: Batch, confirmation: Confirmation | undefined): void {
    batch.item = this.#inFlight.join(batch);
    const sentAt = performance.now();
    this.script.run(this.commands.client, this.#keysOf(batch), batch.encoded, this.gate?.argsFor(batch.steps)).then(
      (replies) =>
        confirmation
          ? confirmation.then((shortfall) => this.#deliver(batch, replies, sentAt, shortfall))
          : this.#deliver(batch, replies, sentAt, undefined),
      (error: Error) => this.#rejected(batch, error),
    );
  }

  #keysOf({ counter, steps }: Batch): string[] {
    const { layout, names } = this.options;
    const keys = [counter];
    for (const { key } of steps) keys.push(key);
    for (const { key, helper } of steps) {
      const helpers = layout?.helpersOf(key);
      if (helpers) keys.push(...helpers);
      if (helper) keys.push(names.helper(key, helper));
    }
    if (this.gate) keys.push(...this.gate.keysFor(counter));
    return keys;
  }

  /** The batch is no longer in flight, which makes room for steps that wait. */
  #land(batch: Batch): void {
    this.#inFlight.leave(batch.item!);
    batch.item = undefined;
    this.#weightInFlight -= batch.weight;
    if (!this.#queue.empty) this.flushSoon();
  }

  #deliver(batch: Batch, answer: unknown, sentAt: number, shortfall: BackendUnavailableError | undefined): void {
    if (!batch.item) return;
    this.#land(batch);
    this.#drops = 0;
    const { steps } = batch;
    if (this.#slowRoundTrips >= 0)
      this.#slowRoundTrips += performance.now() - sentAt < SLOW_LINK.roundTrip ? -Infinity : 1;
    if (typeof answer === 'number') {
      this.gate!.refused(steps, answer);
      return this.#putBack(steps);
    }
    const replies = answer as unknown[];
    for (let index = 0; index < steps.length; index++) {
      const step = steps[index]!;
      const reply = replies[index];
      if (typeof reply === 'string') this.#fail([step], new Error(reply));
      else if (shortfall && !step.unconfirmed && reply !== 0 && !step.grantsNothing?.(reply)) step.failed(shortfall);
      else step.answered(reply, sentAt, this.#repeated.has(step));
    }
    for (let index = steps.length; index < replies.length; index++)
      this.options.onMessage(replies[index] as string, this);
  }

  #rejected(batch: Batch, error: Error): void {
    if (!batch.item) return;
    if (!isRefusal(error)) return this.commands.reconnect(error);
    this.#land(batch);
    if (!isMissingScript(error)) return this.#refused(batch.steps, error, batch.counter);
    this.script.unload();
    this.gate?.suspect();
    this.#putBack(batch.steps);
  }

  /** The connection is gone. What it hadn't answered is sent on the next one, ahead of newer steps of the same priority. */
  #recall(): void {
    const batches = this.#inFlight.toArray();
    for (const batch of batches) this.#land(batch);
    this.#confirmation = undefined;
    this.#slowRoundTrips = 0;
    const steps = batches.flatMap((batch) => batch.steps);
    if (steps.length === 0) return;
    for (const step of steps) this.#repeated.add(step);
    if (++this.#drops < MAX_DROPS) return this.#putBack(steps);
    this.#drops = 0;
    this.#fail(steps, new Failure('it keeps closing the connection'));
  }

  #putBack(steps: readonly Step[]): void {
    for (const step of steps) this.#queue.putBack(step);
    this.flushSoon();
  }

  #refused(steps: Step[], error: Error, counter: string | undefined): void {
    if (!this.options.onRefused?.(steps, error, counter)) this.#fail(steps, error);
  }

  #fail(steps: Step[], cause: Error): void {
    // The server has become a replica. A new connection looks the master up again.
    if (/\bREADONLY\b/.test(cause.message)) {
      this.commands.reconnect(cause);
      this.listener.reconnect(cause);
    }
    const error = this.commands.unavailable(cause);
    for (const step of steps) step.failed(error);
  }
}

function weightOf({ light, heavy }: Step): number {
  if (light) return 1;
  return heavy ? BATCH_WEIGHT : STEP_WEIGHT;
}

function tooFewReplicas(minReplicas: number, count: number): Failure {
  const advice = 'Check the replicas, or lower minReplicas.';
  return new Failure(`minReplicas is ${minReplicas}, but ${count} confirmed the write`, { advice });
}
