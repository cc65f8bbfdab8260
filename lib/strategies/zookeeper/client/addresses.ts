import { lookup } from 'node:dns/promises';
import { messageOf } from '../../../core/caught.js';
import { realTimer } from '../../shared/real-time.js';
import type { Address } from '../options.js';

/** After this long without an answer from DNS, the addresses that are already known are tried. */
const LOOKUP_TIMEOUT = 1000;

/** The IP addresses of the servers. A name whose lookup fails or hangs keeps the addresses that it last had. */
export class Addresses {
  /** What went wrong with the latest lookup that failed or hung. */
  #problem: string | undefined;
  readonly #found = new Map<Address, Address[]>();
  /** A lookup can't be cancelled, and occupies one of Node's few threads, so each name has one at most. */
  readonly #lookups = new Map<Address, Promise<void>>();

  constructor(private readonly servers: readonly Address[]) {}

  /** In random order. */
  get known(): Address[] {
    return [...this.#found.values()]
      .flat()
      .map((address) => ({ address, rank: Math.random() }))
      .sort((a, b) => a.rank - b.rank)
      .map(({ address }) => address);
  }

  /** Why no address is known, if that is so. */
  get problem(): string | undefined {
    return this.#found.size === 0 ? this.#problem : undefined;
  }

  /** Looks every name up afresh, since servers move. */
  async refresh(): Promise<void> {
    for (const server of this.servers) if (!this.#lookups.has(server)) this.#lookups.set(server, this.#lookUp(server));
    const timeout = new Promise<void>((resolve) => realTimer(LOOKUP_TIMEOUT, resolve));
    await Promise.race([Promise.all(this.#lookups.values()), timeout]);
  }

  async #lookUp(server: Address): Promise<void> {
    const { host, port } = server;
    this.#problem ??= `the DNS lookup of ${host} has had no answer`;
    try {
      const found = await lookup(host, { all: true });
      const addresses = found.map(({ address }) => ({ host: address, port }));
      this.#found.set(server, addresses);
    } catch (error) {
      this.#problem = messageOf(error);
    }
    this.#lookups.delete(server);
  }
}
