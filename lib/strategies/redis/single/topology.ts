import slotOf from 'cluster-key-slot';
import type { BackendUnavailableError } from '../../../core/errors.js';
import type { KeyLayout, ServerConnection, ServerOptions } from '../connection/server-connection.js';
import type { Step, StepArgs } from '../connection/step-queue.js';
import type { Names } from '../names.js';

export const HASH_SLOTS = 16_384;

export interface TopologyOptions extends ServerOptions {
  /** The server has other keys than before. If they were `resharded`, they came whole from a master that still runs. */
  onRearranged(server: ServerConnection, resharded: boolean): void;
}

/** Knows which server has which key, and sends each step there. */
export abstract class Topology implements KeyLayout {
  readonly names: Names;
  /** Whether replicas must confirm a grant. */
  readonly confirms: boolean;
  /** Whether the keys of one script must share a hash slot. */
  sharded = false;
  /** Whether a script must declare every key that it touches even if there are no shards. */
  needsDeclaring = true;
  abstract readonly servers: readonly ServerConnection[];
  /** The servers that have all keys between them. */
  abstract readonly masters: readonly ServerConnection[];
  /** Why locks can't be served yet, or `undefined` if they can. */
  abstract readonly problem: BackendUnavailableError | undefined;

  constructor(protected readonly options: TopologyOptions) {
    this.names = options.names;
    this.confirms = !!options.minReplicas;
  }

  abstract serverOf(key: string): ServerConnection | undefined;

  /** The counters beside which the epoch of `server` is recorded. A node that has none of our keys has none. */
  abstract epochCountersOf(server: ServerConnection): string[];

  abstract send(step: Step): void;

  run<Reply>(key: string, args: StepArgs, traits?: Pick<Step, 'unconfirmed' | 'priority' | 'helper'>): Promise<Reply> {
    return new Promise((answered, failed) => this.send({ key, encode: () => args, answered, failed, ...traits }));
  }

  counterOf(key: string): string {
    return this.sharded ? this.counterIn(slotOf(key)) : this.names.counter;
  }

  helpersOf(key: string): string[] | undefined {
    if (!this.sharded && !this.needsDeclaring) return undefined;
    return key === this.names.workers || key === this.names.ticks ? undefined : this.names.helpers(key);
  }

  /** Keys may have moved to another server. One address stays the same, so only a Cluster has anything to look up. */
  refresh(): void {}

  close(): void {
    for (const server of this.servers) server.close();
  }

  /** With shards, each hash slot has a token counter of its own, which moves with it. */
  protected counterIn(hashSlot: number): string {
    return this.names.counterTagged(`${lowestNumberIn(hashSlot)}`);
  }
}

/** For each hash slot, the lowest number in it, as far as `nextNumber` has come. */
let lowestNumbers: Int32Array | undefined;
let nextNumber = 0;

function lowestNumberIn(hashSlot: number): number {
  lowestNumbers ??= new Int32Array(HASH_SLOTS).fill(-1);
  for (; lowestNumbers[hashSlot]! < 0; nextNumber++) {
    const itsHashSlot = slotOf(`${nextNumber}`);
    if (lowestNumbers[itsHashSlot]! < 0) lowestNumbers[itsHashSlot] = nextNumber;
  }
  return lowestNumbers[hashSlot]!;
}
