import type { Redis } from 'ioredis';
import type { BackendUnavailableError } from '../../errors.js';
import { Link, type LinkOptions, type Step } from './link.js';
import type { Names } from './names.js';

/** Knows which server has which key. */
export interface Topology {
  readonly links: Iterable<Link>;
  /** Why locks can't be served yet, or `undefined` if they can. */
  readonly problem: BackendUnavailableError | undefined;
  linkOf(key: string): Link | undefined;
  counterOf(key: string): string;
  helpersOf(lock: string): readonly string[] | undefined;
  send(step: Step): void;
  close(): void;
}

/** One master, at a fixed address or wherever the Sentinels say. */
export class OneMaster implements Topology {
  readonly links: readonly [Link];

  constructor(
    template: Redis,
    private readonly names: Names,
    options: LinkOptions,
  ) {
    this.links = [new Link(template, options)];
  }

  get problem(): BackendUnavailableError | undefined {
    return this.links[0].problem;
  }

  linkOf(): Link {
    return this.links[0];
  }

  counterOf(): string {
    return this.names.counter;
  }

  helpersOf(): undefined {
    return undefined;
  }

  send(step: Step): void {
    this.links[0].send(step);
  }

  close(): void {
    this.links[0].close();
  }
}
