import { createHash } from 'node:crypto';
import type { Redis } from 'ioredis';
import type { BackendUnavailableError } from '../../../core/errors.js';

/**
 * One atomic step on one key. It must be safe to repeat, since it is sent again if the connection drops before its
 * answer. Either `answered` or `failed` is called, once, unless it is withdrawn.
 */
export interface Step {
  readonly key: string;
  /** The token counter that goes with the key. Only steps with the same one travel together. */
  readonly counter: string;
  /** Further keys to declare, which a Cluster needs to know. */
  readonly helpers?: readonly string[] | undefined;
  /** Whether it costs the server little, like a renewal. */
  readonly light?: boolean;
  /** Whether it is large enough to have a script to itself. */
  readonly heavy?: boolean;
  /** Steps that wait to be sent go in this order: reclaims, renewals, releases, the rest, repeats. */
  readonly priority?: 'reclaim' | 'renewal' | 'release' | 'repeat' | undefined;
  /** Whether its answer counts without the replicas' confirmation. */
  readonly unconfirmed?: boolean;
  /** Whether this reply changed nothing that matters, so that it counts even if too few replicas confirm. */
  readonly grantsNothing?: ((reply: unknown) => boolean) | undefined;
  /** Its name and arguments, asked for each time that it is sent. `undefined` withdraws it. */
  encode(): (string | number)[] | undefined;
  /** `sentAt` is a reading of `performance.now()` from before it was last written. If it was `repeated`, it may have run twice. */
  answered(reply: unknown, sentAt: number, repeated: boolean): void;
  /** `since` is when the server went out of reach. A refusal has none. */
  failed(error: BackendUnavailableError, since?: number): void;
}

/** A Lua script with the keys and arguments that end every call of it. */
export class Script {
  readonly #sha: string;
  /** The client that has been sent the source. */
  #loadedBy: Redis | undefined;

  constructor(
    private readonly source: string,
    private readonly args: readonly string[],
    private readonly lastKeys: readonly string[] = [],
  ) {
    this.#sha = createHash('sha1').update(source).digest('hex');
  }

  /** The first call on a connection carries the source, and those behind it can't overtake it. */
  run(
    client: Redis,
    keys: readonly string[],
    steps: readonly unknown[],
    more: readonly string[] = [],
  ): Promise<unknown> {
    const loaded = this.#loadedBy === client;
    this.#loadedBy = client;
    const { lastKeys } = this;
    const rest = [
      keys.length + lastKeys.length,
      ...keys,
      ...lastKeys,
      JSON.stringify(steps),
      ...this.args,
      ...more,
    ] as const;
    return loaded ? client.evalsha(this.#sha, ...rest) : client.eval(this.source, ...rest);
  }

  /** The server has flushed its scripts. */
  unload(): void {
    this.#loadedBy = undefined;
  }
}
