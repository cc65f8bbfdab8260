import { createHash } from 'node:crypto';
import type { Redis } from 'ioredis';
import type { BackendUnavailableError } from '../../errors.js';
import { Connection } from './connection.js';

/** The most that one script does: 32 steps, or 256 light ones. It keeps Redis responsive and both sides busy. */
const BATCH_WEIGHT = 256;
const STEP_WEIGHT = 8;
const REPLICA_TIMEOUT = 750;

/** One atomic step on one key. */
export interface Step {
  readonly key: string;
  /** The token counter that goes with the key. Only steps with the same one travel together. */
  readonly counter: string;
  /** Further keys to declare, which a Cluster needs to know. */
  readonly helpers?: readonly string[] | undefined;
  /** Whether it costs the server little, like a renewal. */
  readonly light?: boolean;
  /** Whether its answer counts without the replicas' confirmation. */
  readonly unconfirmed?: boolean;
  /** Its name and arguments, asked for at the moment of sending. `undefined` withdraws it. */
  encode(): (string | number)[] | undefined;
  /** `sentAt` is a reading of `performance.now()` from before it was written. */
  answered(reply: unknown, sentAt: number): void;
  failed(error: BackendUnavailableError): void;
}

export interface LinkOptions {
  /**
   * Gets the counter, each step's key and the helpers as KEYS, and the steps as JSON in ARGV[1], followed by `args`.
   * Returns one reply for each step, a string only for an error. A 0 grants nothing, so no replica need confirm it.
   * Anything after those replies is a message for this process.
   */
  readonly script: string;
  readonly args: readonly string[];
  readonly channel: string;
  readonly minReplicas: number;
  onMessage(message: string, link: Link): void;
  /** A connection came or went, so messages may have been missed and the server may be another. */
  onChange(link: Link): void;
  /** May take over steps that the server refused as a whole, by returning true. */
  onRefused?(steps: Step[], error: Error): boolean;
}

interface Batch {
  steps: Step[];
  weight: number;
}

/** The way to one server: a connection that runs each turn's steps as one script, in order, and one that listens. */
export class Link {
  readonly commands: Connection;
  readonly subscriber: Connection;
  readonly #sha: string;
  #loaded = false;
  #batches: Batch[] = [];
  readonly #filling = new Map<string, Batch>();
  #scheduled = false;
  #confirming = false;

  constructor(
    template: Redis,
    private readonly options: LinkOptions,
  ) {
    this.#sha = createHash('sha1').update(options.script).digest('hex');
    const changed = (): void => options.onChange(this);
    const commandsChanged = (): void => {
      this.#loaded = false;
      // Whatever cut one connection may have cut the other without a word.
      this.checkSubscriber();
      changed();
    };
    this.commands = new Connection(template, (client) => client.ping(), commandsChanged);
    this.subscriber = new Connection(template, (client) => client.subscribe(options.channel), changed);
    this.subscriber.client.on('message', (_: string, message: string) => options.onMessage(message, this));
  }

  /** Why it can't be used in full, or `undefined` if it can. */
  get problem(): BackendUnavailableError | undefined {
    const down = [this.commands, this.subscriber].find((connection) => !connection.up);
    return down && (down.problem ?? down.unavailable());
  }

  send(step: Step): void {
    let batch = this.#filling.get(step.counter);
    if (!batch) {
      this.#filling.set(step.counter, (batch = { steps: [], weight: 0 }));
      this.#batches.push(batch);
    }
    batch.steps.push(step);
    if ((batch.weight += step.light ? 1 : STEP_WEIGHT) >= BATCH_WEIGHT) this.#filling.delete(step.counter);
    if (this.#scheduled) return;
    this.#scheduled = true;
    process.nextTick(this.#flush);
  }

  /** A listening connection sends nothing, so it takes a question to find out that it is dead. */
  checkSubscriber(): void {
    if (this.subscriber.up) this.subscriber.client.ping().catch(() => {});
  }

  close(): void {
    this.commands.close();
    this.subscriber.close();
  }

  readonly #flush = (): void => {
    this.#scheduled = false;
    if (this.#confirming || this.#batches.length === 0) return;
    const batches = this.#batches;
    this.#batches = [];
    this.#filling.clear();
    if (!this.commands.up) {
      const error = this.problem!;
      for (const { steps } of batches) for (const step of steps) step.failed(error);
    } else if (this.options.minReplicas > 0) this.#runConfirmed(batches);
    else for (const { steps } of batches) this.#run(steps);
  };

  /**
   * WAIT blocks its connection, so one follows all the batches, and new steps gather until it returns. A step then waits
   * for two of them at most, however many locks there are.
   */
  #runConfirmed(batches: Batch[]): void {
    const { minReplicas } = this.options;
    let confirm!: (shortfall: BackendUnavailableError | undefined) => void;
    const confirmation = new Promise<BackendUnavailableError | undefined>((resolve) => (confirm = resolve));
    for (const { steps } of batches) this.#run(steps, confirmation);
    if (batches.every(({ steps }) => steps.every((step) => step.unconfirmed))) return confirm(undefined);
    this.#confirming = true;
    void this.commands.client
      .wait(minReplicas, REPLICA_TIMEOUT)
      .then((count) => {
        if (count < minReplicas) throw new Error(`minReplicas is ${minReplicas}, but ${count} confirmed the write`);
      })
      .then(
        () => confirm(undefined),
        (error: unknown) => confirm(this.commands.unavailable(error)),
      )
      .then(() => {
        this.#confirming = false;
        this.#flush();
      });
  }

  #run(batch: Step[], confirmation?: Promise<BackendUnavailableError | undefined>): void {
    const steps: Step[] = [];
    const encoded: unknown[] = [];
    const keys = [batch[0]!.counter];
    for (const step of batch) {
      const args = step.encode();
      if (!args) continue;
      steps.push(step);
      encoded.push(args);
      keys.push(step.key);
    }
    if (steps.length === 0) return;
    for (const { helpers } of steps) if (helpers) keys.push(...helpers);

    const { script, args } = this.options;
    const { client } = this.commands;
    const sentAt = performance.now();
    const rest = [keys.length, ...keys, JSON.stringify(encoded), ...args] as const;
    // The first script on a connection carries its source, and those behind it can't overtake it.
    const replies = this.#loaded ? client.evalsha(this.#sha, ...rest) : client.eval(script, ...rest);
    this.#loaded = true;
    replies.then(
      (answers) =>
        confirmation
          ? confirmation.then((shortfall) => this.#deliver(steps, answers as unknown[], sentAt, shortfall))
          : this.#deliver(steps, answers as unknown[], sentAt),
      (error: Error) => this.#refused(steps, error),
    );
  }

  #deliver(steps: Step[], replies: unknown[], sentAt: number, shortfall?: BackendUnavailableError): void {
    for (let index = 0; index < steps.length; index++) {
      const step = steps[index]!;
      const reply = replies[index];
      if (typeof reply === 'string') this.#fail([step], new Error(reply));
      else if (shortfall && !step.unconfirmed && reply !== 0) step.failed(shortfall);
      else step.answered(reply, sentAt);
    }
    for (let index = steps.length; index < replies.length; index++)
      this.options.onMessage(replies[index] as string, this);
  }

  #refused(steps: Step[], error: Error): void {
    if (error.message.startsWith('NOSCRIPT')) {
      this.#loaded = false;
      for (const step of steps) this.send(step);
    } else if (!this.options.onRefused?.(steps, error)) this.#fail(steps, error);
  }

  #fail(steps: Step[], cause: Error): void {
    // The server has become a replica. A new connection looks its master up again.
    if (/\bREADONLY\b/.test(cause.message) && this.commands.up) {
      this.commands.reconnect(cause);
      this.subscriber.reconnect(cause);
    }
    const error = this.commands.unavailable(cause);
    for (const step of steps) step.failed(error);
  }
}
