import slotOf from 'cluster-key-slot';
import type { BackendUnavailableError } from '../../../core/errors.js';
import type { Step } from '../connection/script.js';
import type { ServerConnection } from '../connection/server-connection.js';

/** Knows which server has which key. */
export interface Topology {
  readonly servers: Iterable<ServerConnection>;
  /** The servers that have all keys between them. */
  readonly masters: readonly ServerConnection[];
  /** Why locks can't be served yet, or `undefined` if they can. */
  readonly problem: BackendUnavailableError | undefined;
  serverOf(key: string): ServerConnection | undefined;
  counterOf(key: string): string;
  /** The helper keys that a step on `lock` must declare, if the server needs that. */
  helpersOf(lock: string): readonly string[] | undefined;
  send(step: Step): void;
  close(): void;
}

const HASH_SLOTS = 16_384;

let tags: Int32Array | undefined;
let nextTag = 0;

/** The lowest number in the hash slot of `key`. It tags the token counter, so that a counter moves with its hash slot. */
export function hashSlotTagOf(key: string): string {
  const hashSlot = slotOf(key);
  tags ??= new Int32Array(HASH_SLOTS).fill(-1);
  for (; tags[hashSlot]! < 0; nextTag++) {
    const tagged = slotOf(`${nextTag}`);
    if (tags[tagged]! < 0) tags[tagged] = nextTag;
  }
  return `${tags[hashSlot]}`;
}
