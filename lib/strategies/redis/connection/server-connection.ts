import type { Redis } from 'ioredis';
import type { BackendUnavailableError } from '../../../core/errors.js';
import type { Finding } from '../../../core/strategy.js';
import { Listener } from './listener.js';
import { ReconnectingClient } from './reconnecting-client.js';
import { Script, type Step } from './script.js';
import { StepSender, type Gate } from './step-sender.js';

export interface ServerOptions {
  /**
   * Gets the counter, each step's key and the helpers as KEYS, and the steps as JSON in ARGV[1], followed by `args`.
   * Returns one reply for each step, a string only for an error. A 0 grants nothing, so no replica need confirm it.
   * Anything after those replies is a message for this process.
   */
  readonly script: string;
  readonly args: readonly string[];
  /** Keys that every call of the script declares, after all others. */
  readonly lastKeys?: readonly string[];
  readonly channel: string;
  readonly commonChannels?: readonly string[];
  /** Makes what guards this server's steps against a loss of its data. */
  gateFor?(server: ServerConnection): Gate | undefined;
  readonly minReplicas: number;
  /** A key that the script which tests wake-ups may name. Proxies need one to route it, and a Cluster node takes none. */
  readonly probeKey?: string;
  /** Runs on each new connection, in place of a PING, before any step is sent. If it rejects, there is an outage. */
  prepare?(client: Redis, script: Script): Promise<unknown>;
  /** Hears why wake-ups don't arrive, each time that is found. */
  onNoWakeUps?(finding: Finding): void;
  onMessage(message: string, server: ServerConnection): void;
  /** It has a new connection, an outage has begun, or `wakeUps` has changed. The server may be another by now. */
  onChange(server: ServerConnection): void;
  /** May take over steps that the server refused as a whole, by returning true. */
  onRefused?(steps: Step[], error: Error): boolean;
}

/** The way to one server: a connection on which steps are run, and one that listens for wake-ups. */
export class ServerConnection {
  readonly commands: ReconnectingClient;
  readonly gate: Gate | undefined;
  readonly #sender: StepSender;
  readonly #listener: Listener;

  constructor(template: Redis, options: ServerOptions) {
    const script = new Script(options.script, options.args, options.lastKeys);
    const onMessage = (message: string): void => options.onMessage(message, this);
    let outage = false;
    this.gate = options.gateFor?.(this);
    this.commands = new ReconnectingClient(template, {
      longestPause: 500,
      // A new server on this machine waits only briefly for those who remember the old one.
      longestLocalPause: this.gate && 100,
      prepare: (client) => options.prepare?.(client, script) ?? client.ping(),
      onUp: () => {
        outage = false;
        this.gate?.suspect();
        this.#sender.flushSoon();
        this.#listener.retest();
        options.onChange(this);
      },
      onDrop: () => this.#sender.recall(),
      onOutage: () => {
        this.#sender.flushSoon();
        if (!outage) options.onChange(this);
        outage = true;
      },
    });
    this.#sender = new StepSender(this.commands, script, {
      minReplicas: options.minReplicas,
      gate: this.gate,
      onMessage,
      onRefused: (steps, error) => options.onRefused?.(steps, error) ?? false,
      // A new connection looks the master up again.
      onDemoted: (cause) => {
        this.commands.reconnect(cause);
        this.#listener.reconnect(cause);
      },
    });
    this.#listener = new Listener(template, this.commands, {
      channel: options.channel,
      commonChannels: options.commonChannels ?? [],
      keys: options.probeKey === undefined ? [] : [options.probeKey],
      onMessage,
      onChange: () => options.onChange(this),
      onNoWakeUps: (finding) => options.onNoWakeUps?.(finding),
    });
  }

  /** Why start-up can't count on it yet, or `undefined` if it is connected and knows whether wake-ups arrive. */
  get problem(): BackendUnavailableError | undefined {
    const { commands } = this;
    return commands.up && this.#listener.tested ? undefined : (commands.problem ?? commands.unavailable());
  }

  /** Whether it is connected, or in a routine reconnect. Otherwise each step fails at once. */
  get reachable(): boolean {
    return !this.commands.problem;
  }

  /** Whether published messages arrive. While they don't, waiters must poll. */
  get wakeUps(): boolean {
    return this.#listener.working;
  }

  /** Why they don't, once a test has failed. */
  get whyPolling(): Finding | undefined {
    return this.#listener.whyPolling;
  }

  send(step: Step): void {
    this.#sender.send(step);
  }

  /** Sends the steps that the gate has held back. */
  flush(): void {
    this.#sender.flushSoon();
  }

  /** Fails them, or has them sent elsewhere. */
  failQueued(cause: Error): void {
    this.#sender.failQueued(cause);
  }

  /** Has the listening connection tested, because a wake-up seems to have been missed. */
  checkListener(): void {
    this.#listener.suspect();
  }

  /** Steps that are still unanswered fail. */
  close(): void {
    this.gate?.close();
    this.commands.close();
    this.#listener.close();
    this.#sender.recall();
    this.#sender.flushSoon();
  }
}
