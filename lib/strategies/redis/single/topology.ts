import type { BackendUnavailableError } from '../../../core/errors.js';
import type { ServerConnection, Step } from '../connection/server-connection.js';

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
