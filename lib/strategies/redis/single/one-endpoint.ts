import type { Redis } from 'ioredis';
import type { BackendUnavailableError } from '../../../core/errors.js';
import { ServerConnection } from '../connection/server-connection.js';
import type { Step } from '../connection/step-queue.js';
import { HASH_SLOTS, Topology, type TopologyOptions } from './topology.js';

/** It writes, since some servers let a script read what it may not write. */
const TOUCH_UNDECLARED_KEY = "return redis.call('DEL', ARGV[1])";
/** Shards behind one address can't be listed, so this many records of the epoch are spread evenly over the hash slots. */
const SHARD_RECORDS = 16;

/**
 * One address, fixed or wherever the Sentinels say. It may turn out to have several shards behind it. Keys are then laid
 * out as on a Cluster, so that a Cluster client of the same database shares the token counters.
 */
export class OneEndpoint extends Topology {
  readonly servers: readonly ServerConnection[];
  readonly masters: readonly ServerConnection[];
  readonly #server: ServerConnection;

  constructor(template: Redis, options: TopologyOptions) {
    super(options);
    this.#server = new ServerConnection(template, {
      ...options,
      layout: this,
      prepare: (client) => this.#prepare(client),
      onRefused: (steps, error, counter) => this.#resendByHashSlot(steps, error, counter),
    });
    this.servers = this.masters = [this.#server];
  }

  get problem(): BackendUnavailableError | undefined {
    return this.#server.problem;
  }

  serverOf(): ServerConnection {
    return this.#server;
  }

  epochCountersOf(): string[] {
    if (!this.sharded || this.names.oneHashSlot) return [this.names.counter];
    const width = HASH_SLOTS / SHARD_RECORDS;
    return Array.from({ length: SHARD_RECORDS }, (_, index) => this.counterIn((index + 0.5) * width));
  }

  send(step: Step): void {
    this.#server.send(step);
  }

  /** Declaring four more keys slows every step, so this finds out whether the server lets a script do without. */
  async #prepare(client: Redis): Promise<void> {
    const { scratch } = this.names;
    const refused = client.eval(TOUCH_UNDECLARED_KEY, 1, scratch, this.names.helper(scratch, 'queue')).then(
      () => false,
      () => true,
    );
    await client.ping();
    this.needsDeclaring = await refused;
  }

  /**
   * The first CROSSSLOT shows that there are shards. Steps that were sent with the one counter of an unsharded server are sent
   * again, each with the counter of its hash slot. A step that is refused with that counter too fails.
   */
  #resendByHashSlot(steps: Step[], error: Error, counter: string | undefined): boolean {
    if (!/\bCROSSSLOT\b/.test(error.message)) return false;
    if (!this.sharded) {
      this.sharded = true;
      this.options.onRearranged(this.#server, false);
    } else if (counter !== this.names.counter) return false;
    for (const step of steps) this.send(step);
    return true;
  }
}
