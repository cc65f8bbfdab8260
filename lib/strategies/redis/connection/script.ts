import { createHash } from 'node:crypto';
import type { Redis } from 'ioredis';
import type { Names } from '../names.js';
import type { StepArgs } from './step-queue.js';

/** A Lua script that begins with `PRELUDE`, and the arguments and keys that every call of it has beyond those. */
export class Script {
  readonly #sha: string;
  readonly #args: readonly string[];
  /** The client that has been sent the source. */
  #loadedBy: Redis | undefined;

  constructor(
    private readonly source: string,
    names: Names,
    args: readonly string[] = [],
    private readonly lastKeys: readonly string[] = [],
  ) {
    this.#sha = createHash('sha1').update(source).digest('hex');
    this.#args = [names.process, ...names.around, ...args];
  }

  /** The first call on a connection carries the source, and those behind it can't overtake it. */
  run(client: Redis, keys: readonly string[], steps: StepArgs[], more: readonly string[] = []): Promise<unknown> {
    const loaded = this.#loadedBy === client;
    this.#loadedBy = client;
    const count = keys.length + this.lastKeys.length;
    const rest = [count, ...keys, ...this.lastKeys, JSON.stringify(steps), ...this.#args, ...more] as const;
    return loaded ? client.evalsha(this.#sha, ...rest) : client.eval(this.source, ...rest);
  }

  /** The server has flushed its scripts. */
  unload(): void {
    this.#loadedBy = undefined;
  }
}
