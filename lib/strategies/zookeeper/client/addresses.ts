import { lookup } from 'node:dns/promises';
import type { Address } from '../options.js';
import { clearTimeout, setTimeout } from '../../shared/real-time.js';

/** After this long without an answer from DNS, the addresses that are already known are tried. */
const LOOKUP_TIMEOUT = 1000;

/** The IP addresses of the servers. A name whose lookup fails or hangs keeps the addresses that it last had. */
export class Addresses {
  /** What went wrong with the latest lookup that failed or hung. */
  problem: string | undefined;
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

  /** Looks every name up afresh, since servers move. */
  async refresh(): Promise<void> {
    const lookups = this.servers.map((server) => this.#lookups.get(server) ?? this.#lookUp(server));
    let timer: NodeJS.Timeout | undefined;
    await Promise.race([
      Promise.all(lookups),
      new Promise((resolve) => (timer = setTimeout(resolve, LOOKUP_TIMEOUT).unref())),
    ]);
    clearTimeout(timer);
  }

  #lookUp(server: Address): Promise<void> {
    const { host, port } = server;
    this.problem ??= `the DNS lookup of ${host} has had no answer`;
    const done = lookup(host, { all: true })
      .then(
        (found) =>
          void this.#found.set(
            server,
            found.map(({ address }) => ({ host: address, port })),
          ),
        (error: Error) => void (this.problem = error.message),
      )
      .then(() => void this.#lookups.delete(server));
    this.#lookups.set(server, done);
    return done;
  }
}
