import type { Redis } from 'ioredis';
import type { Finding } from '../../../core/strategy.js';
import { findingsOf } from '../../shared/findings.js';
import { clearTimeout, now, setTimeout } from '../../shared/real-time.js';
import { DELIVERY_TIMEOUT, WakeUpProbe } from '../../shared/wake-up-probe.js';
import type { Names } from '../names.js';
import { CHANNEL } from '../prelude.lua.js';
import { addressOf } from './client-settings.js';
import { failureOf, isRefusal } from './failures.js';
import { ReconnectingClient } from './reconnecting-client.js';

/** How often the probe runs. That finds a dead connection, and keeps a NAT from calling either one idle. */
const HEARTBEAT = 10_000;
/** A suspicion leads to a probe only if the last one is older than this. */
const PROBE_SPACING = 500;

/** It publishes as the locks' scripts do, since a server may treat a script's message differently. */
const PROBE_SCRIPT = "return redis.call('PUBLISH', ARGV[1], ARGV[2])";

export interface ListenerOptions {
  readonly names: Names;
  /** What ends further channels, which other processes listen on too. */
  readonly audiences?: readonly string[];
  readonly isClusterNode?: boolean;
  onMessage(message: string): void;
  /** `working` has changed. */
  onChange(): void;
  /** Hears why wake-ups don't arrive, each time that is found. */
  onNoWakeUps(finding: Finding): void;
}

/** The connection on which waiters are woken. Only a message that arrives proves that it works, so it sends itself some. */
export class Listener {
  /** Whether the last message arrived, and the script that published it could tell that someone listened. */
  working = false;
  /** Whether any test has had a verdict. Start-up waits for that. */
  tested = false;
  /** Why the last test failed, if it did. */
  whyPolling: Finding | undefined;
  readonly #connection: ReconnectingClient;
  /** Whether the present connection has had a verdict. One that fails a later probe is replaced. */
  #judged = false;
  readonly #probe = new WakeUpProbe();
  #probedAt = -Infinity;
  #heartbeat: NodeJS.Timeout | undefined;

  constructor(
    private readonly template: Redis,
    private readonly commands: ReconnectingClient,
    private readonly options: ListenerOptions,
  ) {
    const channels = [options.names.process, ...(options.audiences ?? [])].map((name) => CHANNEL + name);
    this.#connection = new ReconnectingClient(template, {
      longestPause: HEARTBEAT,
      prepare: (client) => client.on('message', this.#heard).subscribe(...channels),
      onUp: () => {
        this.#judged = false;
        this.#test();
      },
      onDrop: () => {
        this.#probe.cancel();
        this.#setWorking(false);
      },
      onOutage: () => void (this.#probe.running || this.#test()),
    });
  }

  /** The other connection is new. Whatever cut it may have cut this one without a word, and the server may be another. */
  retest(): void {
    this.#connection.hurry();
    this.#test();
  }

  /** A wake-up seems to have been missed. */
  suspect(): void {
    if (this.working && !this.#probe.running && now() - this.#probedAt > PROBE_SPACING) this.#test();
  }

  reconnect(cause: Error): void {
    this.#connection.reconnect(cause);
  }

  close(): void {
    this.#probe.cancel();
    clearTimeout(this.#heartbeat);
    this.#connection.close();
  }

  #test(): void {
    this.#probe.cancel();
    const { up, problem, refused } = this.#connection;
    if (!this.commands.up || !(up || problem)) return;
    this.#testIn(HEARTBEAT);
    if (problem && refused) return this.#failed(failureOf(problem).message);
    // We publish even while this connection is down. If the script is answered, the server is there and only listening fails.
    this.#probedAt = now();
    const { names, isClusterNode } = this.options;
    // A proxy needs a key to route the script, whereas a Cluster's node would refuse one that it doesn't serve.
    const keys = isClusterNode ? [] : [names.scratch];
    const publish = (message: string): Promise<unknown> =>
      this.commands.client.eval(PROBE_SCRIPT, keys.length, ...keys, CHANNEL + names.process, message);
    this.#probe
      .start(publish, (arrived, listeners) => (arrived ? this.#delivered(Number(listeners)) : this.#missed()))
      .catch((error: Error) => {
        if (isRefusal(error) && !/^(BUSY|LOADING) /.test(error.message)) this.#failed(failureOf(error).message);
        else this.#testIn(DELIVERY_TIMEOUT);
      });
  }

  readonly #heard = (_: string, message: string): void => {
    if (!this.#probe.takes(message)) this.options.onMessage(message);
  };

  #delivered(listeners: number): void {
    if (listeners === 0) return this.#failed("its scripts can't see who listens");
    this.#judged = this.tested = true;
    this.whyPolling = undefined;
    this.#setWorking(true);
  }

  #missed(): void {
    const { up, problem } = this.#connection;
    if (up && this.#judged) this.#connection.reconnect();
    else if (this.commands.up)
      this.#failed(problem ? failureOf(problem).message : 'a message that was published did not arrive');
  }

  #failed(reason: string): void {
    this.#judged = this.tested = true;
    this.whyPolling = findingsOf('polling')(
      'warning',
      `Redis at ${addressOf(this.template.options)} delivers no wake-ups: ${reason}. ` +
        'Locks still work, but waiters poll.',
      'Where the server has them, allow SUBSCRIBE and PUBLISH on the channels nestjs-distributed:*.',
    );
    this.options.onNoWakeUps(this.whyPolling);
    this.#setWorking(false);
  }

  #setWorking(working: boolean): void {
    if (this.working === working) return;
    this.working = working;
    this.options.onChange();
  }

  #testIn(ms: number): void {
    clearTimeout(this.#heartbeat);
    this.#heartbeat = setTimeout(() => this.#test(), ms);
  }
}
