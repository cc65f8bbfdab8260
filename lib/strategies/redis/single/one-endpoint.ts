import type { Redis } from 'ioredis';
import type { BackendUnavailableError } from '../../../core/errors.js';
import { siblingOf, type Names } from '../names.js';
import type { Step } from '../connection/script.js';
import { ServerConnection } from '../connection/server-connection.js';
import { HASH_SLOTS, hashSlotTagOf, tagOf, type Topology, type TopologyOptions } from './topology.js';

/** It writes, since some servers let a script read what it may not write. */
const TOUCH_UNDECLARED_KEY = "return redis.call('DEL', ARGV[1])";
/** Shards behind one address can't be listed, so this many records of the epoch are spread evenly over the hash slots. */
const SHARD_RECORDS = 16;

/**
 * One address, fixed or wherever the Sentinels say. It may turn out to have several shards behind it. Keys are then laid
 * out as on a Cluster, so that a Cluster client of the same database shares the token counters.
 */
export class OneEndpoint implements Topology {
  readonly servers: readonly [ServerConnection];
  sharded = false;
  /** Declaring four more keys slows every step, so it is left out once the server has shown that it doesn't mind. */
  #needsDeclaring = true;

  constructor(
    template: Redis,
    private readonly names: Names,
    private readonly options: TopologyOptions,
  ) {
    this.servers = [
      new ServerConnection(template, {
        ...options,
        probeKey: names.scratch,
        prepare: (client) => this.#prepare(client),
        onRefused: (steps, error) => this.#resendByHashSlot(steps, error),
      }),
    ];
  }

  get masters(): readonly ServerConnection[] {
    return this.servers;
  }

  get problem(): BackendUnavailableError | undefined {
    return this.servers[0].problem;
  }

  epochCountersOf(): string[] {
    if (!this.sharded || this.names.oneHashSlot) return [this.names.counter];
    return Array.from({ length: SHARD_RECORDS }, (_, index) =>
      this.names.counterTagged(tagOf(((index + 0.5) * HASH_SLOTS) / SHARD_RECORDS)),
    );
  }

  epochKeysOf(counter: string): string[] {
    if (this.sharded) return [siblingOf(counter, 'used')];
    return this.#needsDeclaring ? [siblingOf(counter, 'epoch')] : [];
  }

  /** The address stays the same. */
  refresh(): void {}

  serverOf(): ServerConnection {
    return this.servers[0];
  }

  counterOf(key: string): string {
    return this.sharded ? this.names.counterTagged(hashSlotTagOf(key)) : this.names.counter;
  }

  helpersOf(lock: string): string[] | undefined {
    return this.sharded || this.#needsDeclaring ? this.names.helpers(lock) : undefined;
  }

  send(step: Step): void {
    this.servers[0].send(step);
  }

  close(): void {
    this.servers[0].close();
  }

  /** Finds out whether the server lets a script touch a key that it hasn't declared. */
  async #prepare(client: Redis): Promise<void> {
    const { scratch } = this.names;
    const refused = client.eval(TOUCH_UNDECLARED_KEY, 1, scratch, this.names.helper(scratch, 'queue')).then(
      () => false,
      () => true,
    );
    await client.ping();
    this.#needsDeclaring = await refused;
  }

  #resendByHashSlot(steps: Step[], error: Error): boolean {
    if (!/\bCROSSSLOT\b/.test(error.message)) return false;
    if (!this.sharded) {
      this.sharded = true;
      this.options.onRearranged(this.servers[0], false);
    }
    if (steps.every(({ key, counter }) => counter === this.counterOf(key))) return false;
    for (const step of steps) {
      const own = step.key === this.names.workers ? [] : this.names.helpers(step.key);
      this.send({ ...step, counter: this.counterOf(step.key), helpers: [...own, ...(step.helpers ?? [])] });
    }
    return true;
  }
}
