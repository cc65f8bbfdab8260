import { createHash } from 'node:crypto';
import type { Redis } from 'ioredis';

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
  run(client: Redis, keys: readonly string[], steps: readonly unknown[]): Promise<unknown[]> {
    const loaded = this.#loadedBy === client;
    this.#loadedBy = client;
    const { lastKeys } = this;
    const rest = [keys.length + lastKeys.length, ...keys, ...lastKeys, JSON.stringify(steps), ...this.args] as const;
    return (loaded ? client.evalsha(this.#sha, ...rest) : client.eval(this.source, ...rest)) as Promise<unknown[]>;
  }

  /** The server has flushed its scripts. */
  unload(): void {
    this.#loadedBy = undefined;
  }
}
