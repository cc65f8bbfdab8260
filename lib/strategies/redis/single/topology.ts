import slotOf from 'cluster-key-slot';
import type { BackendUnavailableError } from '../../../core/errors.js';
import type { Step } from '../connection/script.js';
import type { ServerConnection, ServerOptions } from '../connection/server-connection.js';

export interface TopologyOptions extends ServerOptions {
  /** The server has other keys than before. If they were `resharded`, they came whole from a master that still runs. */
  onRearranged(server: ServerConnection, resharded: boolean): void;
}

/** Knows which server has which key. */
export interface Topology {
  readonly servers: Iterable<ServerConnection>;
  /** The servers that have all keys between them. */
  readonly masters: readonly ServerConnection[];
  /** Why locks can't be served yet, or `undefined` if they can. */
  readonly problem: BackendUnavailableError | undefined;
  /** Whether the keys of one script must share a hash slot. */
  readonly sharded: boolean;
  /** The counters beside which the epoch of `server` is recorded. A node that has none of our keys has none. */
  epochCountersOf(server: ServerConnection): string[];
  /** What a script with this counter must declare to check the epoch. */
  epochKeysOf(counter: string): readonly string[];
  /** Another process has seen a change that may have moved keys to another server. */
  refresh(): void;
  serverOf(key: string): ServerConnection | undefined;
  counterOf(key: string): string;
  /** The helper keys that a step on `lock` must declare, if the server needs that. */
  helpersOf(lock: string): readonly string[] | undefined;
  send(step: Step): void;
  close(): void;
}

export const HASH_SLOTS = 16_384;

let tags: Int32Array | undefined;
let nextTag = 0;

/** The lowest number in the hash slot of `key`. It tags the token counter, so that a counter moves with its hash slot. */
export function hashSlotTagOf(key: string): string {
  return tagOf(slotOf(key));
}

export function tagOf(hashSlot: number): string {
  tags ??= new Int32Array(HASH_SLOTS).fill(-1);
  for (; tags[hashSlot]! < 0; nextTag++) {
    const tagged = slotOf(`${nextTag}`);
    if (tags[tagged]! < 0) tags[tagged] = nextTag;
  }
  return `${tags[hashSlot]}`;
}
