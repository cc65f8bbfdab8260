import slotOf from 'cluster-key-slot';
import type { Cluster } from 'ioredis';
import type { BackendUnavailableError } from '../../errors.js';
import { reconnectDelay, unavailable } from './connection.js';
import { Link, type LinkOptions, type Step } from './link.js';
import type { Names } from './names.js';
import type { Topology } from './topology.js';

const SLOTS = 16_384;
/** A redirected step is tried again this often, this many milliseconds apart, before it counts as failed. */
const REDIRECTS = 30;
const REDIRECT_DELAY = 25;

/** For each slot, the lowest number that hashes to it. It tags that slot's token counter, which so moves with the slot. */
const tags: string[] = [];
let nextTag = 0;

function tagOf(slot: number): string {
  for (; tags[slot] === undefined; nextTag++) tags[slotOf(`${nextTag}`)] ??= `${nextTag}`;
  return tags[slot];
}

/**
 * A Redis Cluster. ioredis only keeps the map of slots: its own routing resends and reorders commands, and can't put a
 * WAIT behind a write. Replicas are linked too, so that a promoted one already counts this process as listening.
 */
export class ClusterTopology implements Topology {
  readonly #map: Cluster;
  readonly #links = new Map<string, Link>();
  readonly #redirects = new WeakMap<Step, number>();
  readonly #seeds: string;
  #mapError: unknown;
  #refreshedAt = -Infinity;
  #closed = false;

  constructor(
    template: Cluster,
    private readonly names: Names,
    private readonly options: LinkOptions,
  ) {
    tags.length = SLOTS;
    this.#map = template.duplicate([], {
      lazyConnect: false,
      clusterRetryStrategy: reconnectDelay,
      slotsRefreshInterval: 5000,
      redisOptions: { ...template.options.redisOptions, disconnectTimeout: 100 },
    });
    const { startupNodes } = this.#map as unknown as { startupNodes: unknown[] };
    this.#seeds = `the Cluster of ${startupNodes.map(seedName).join(', ')}`;
    this.#map.on('error', (error: { lastNodeError?: unknown }) => (this.#mapError = error.lastNodeError ?? error));
    this.#map.on('refresh', () => this.#relink());
  }

  get links(): Iterable<Link> {
    return this.#links.values();
  }

  get problem(): BackendUnavailableError | undefined {
    const masters = [...new Set(this.#map.slots.map((nodes) => nodes?.[0]))];
    if (masters.length === 0) return unavailable(this.#seeds, this.#mapError);
    return masters.map((address) => this.#links.get(address!)?.problem).find((problem) => problem !== undefined);
  }

  linkOf(key: string): Link | undefined {
    return this.#links.get(this.#map.slots[slotOf(key)]?.[0] ?? '');
  }

  counterOf(key: string): string {
    return this.names.counterTagged(tagOf(slotOf(key)));
  }

  /** With all its keys declared, a step is refused while they are split between two shards, instead of seeing half. */
  helpersOf(lock: string): string[] {
    return this.names.helpers(lock);
  }

  send(step: Step): void {
    const link = this.linkOf(step.key);
    if (link?.commands.up) return link.send(step);
    this.#redirect(
      [step],
      link?.problem ?? unavailable(this.#seeds, this.#mapError ?? new Error('no node serves the slot')),
    );
  }

  close(): void {
    this.#closed = true;
    this.#map.disconnect();
    for (const link of this.#links.values()) link.close();
  }

  #relink(): void {
    if (this.#closed) return;
    this.#mapError = undefined;
    const nodes = new Map(this.#map.nodes().map((node) => [`${node.options.host}:${node.options.port}`, node]));
    for (const [address, link] of this.#links) if (!nodes.has(address) && this.#links.delete(address)) link.close();
    for (const [address, node] of nodes) {
      if (this.#links.has(address)) continue;
      const onRefused = (steps: Step[], error: Error): boolean => {
        const redirected = /^(MOVED|ASK|TRYAGAIN) /.test(error.message);
        if (redirected) this.#redirect(steps, unavailable(address, error));
        return redirected;
      };
      this.#links.set(address, new Link(node, { ...this.options, onRefused }));
    }
  }

  /** None of these steps has run. A slot that is being moved serves none until the move is over. */
  #redirect(steps: Step[], error: BackendUnavailableError): void {
    const now = performance.now();
    if (!this.#closed && now - this.#refreshedAt > 4 * REDIRECT_DELAY) {
      this.#refreshedAt = now;
      this.#map.refreshSlotsCache();
    }
    setTimeout(() => {
      for (const step of steps) {
        const count = (this.#redirects.get(step) ?? 0) + 1;
        this.#redirects.set(step, count);
        if (this.#closed || count > REDIRECTS) step.failed(error);
        else this.send(step);
      }
    }, REDIRECT_DELAY);
  }
}

/** A start-up node is a port, a `{ host, port }`, or a URL that may hold a password. */
function seedName(node: unknown): string {
  if (typeof node !== 'object') return String(node).replace(/^.*@|\?.*$/gs, '');
  const { host = 'localhost', port = 6379 } = node as { host?: string; port?: number };
  return `${host}:${port}`;
}
