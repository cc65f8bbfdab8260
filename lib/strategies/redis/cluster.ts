import slotOf from 'cluster-key-slot';
import type { Cluster, ClusterNode } from 'ioredis';
import type { BackendUnavailableError } from '../../errors.js';
import { reconnectDelay, unavailable } from './connection.js';
import { Link, type LinkOptions, type Step } from './link.js';
import type { Names } from './names.js';
import type { Topology } from './topology.js';

const SLOTS = 16_384;
/** A redirected step is tried again this often, this many milliseconds apart, before it counts as failed. */
const REDIRECTS = 30;
const REDIRECT_DELAY = 25;
/** How often the map is read even though nothing was redirected. */
const REFRESH_INTERVAL = 5000;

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
  readonly #seeds: readonly ClusterNode[];
  readonly #links = new Map<string, Link>();
  readonly #redirects = new WeakMap<Step, number>();
  readonly #name: string;
  readonly #refresher: NodeJS.Timeout;
  /** Each slot's master, as of the last map. */
  #masters: (string | undefined)[] = [];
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
      enableReadyCheck: false,
      shardedSubscribers: false,
      // The timer of ioredis 5 outlives a client that is closed during a refresh.
      slotsRefreshInterval: 0,
      redisOptions: {
        ...template.options.redisOptions,
        lazyConnect: true,
        stringNumbers: false,
        disconnectTimeout: 100,
      },
    });
    this.#seeds = [...seedsOf(this.#map)];
    this.#name = `the Cluster of ${this.#seeds.map(seedName).join(', ')}`;
    this.#refresher = setInterval(() => this.#refresh(), REFRESH_INTERVAL).unref();
    this.#map.on('error', (error: { lastNodeError?: unknown }) => (this.#mapError = error.lastNodeError ?? error));
    this.#map.on('refresh', () => this.#relink());
  }

  get links(): Iterable<Link> {
    return this.#links.values();
  }

  get problem(): BackendUnavailableError | undefined {
    const masters = [...new Set(this.#masters)];
    if (masters.length === 0) return unavailable(this.#name, this.#mapError);
    return masters.map((address) => this.#links.get(address!)?.problem).find((problem) => problem !== undefined);
  }

  linkOf(key: string): Link | undefined {
    return this.#links.get(this.#masters[slotOf(key)] ?? '');
  }

  counterOf(key: string): string {
    return this.names.counterTagged(tagOf(slotOf(key)));
  }

  /**
   * A node that is giving a slot away refuses a script if a declared key is missing. The last of these never exists, so
   * a step neither sees half of a lock's keys, nor is stopped half-way for touching one that it has just deleted.
   */
  helpersOf(lock: string): string[] {
    return [...this.names.helpers(lock), this.names.helper(lock, 'absent')];
  }

  send(step: Step): void {
    const link = this.linkOf(step.key);
    if (link?.commands.up) return link.send(step);
    this.#redirect(
      [step],
      link?.problem ?? unavailable(this.#name, this.#mapError ?? new Error('no node serves the slot')),
    );
  }

  close(): void {
    this.#closed = true;
    clearInterval(this.#refresher);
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

    const before = this.#masters;
    this.#masters = this.#map.slots.map((addresses) => addresses[0]);
    // A slot's new master may not have all that the old one had, and nothing need have disconnected.
    for (const address of new Set(this.#masters.filter((master, slot) => master !== before[slot]))) {
      const link = this.#links.get(address!);
      if (link?.commands.up) this.options.onChange(link);
    }
  }

  #refresh(): void {
    const now = performance.now();
    if (this.#closed || this.#map.status !== 'ready' || now - this.#refreshedAt < 4 * REDIRECT_DELAY) return;
    this.#refreshedAt = now;
    this.#map.refreshSlotsCache((error) => {
      if (!error || this.#closed || this.#map.status !== 'ready') return;
      // No known node answers. They may have moved, so the start-up nodes are looked up again and tried with them.
      const known = this.#map.nodes().map(({ options: { host, port } }) => ({ host, port }));
      seedsOf(this.#map).splice(0, Infinity, ...known, ...this.#seeds);
      this.#map.disconnect(true);
    });
  }

  /** None of these steps has run. A slot that is being moved serves none until the move is over. */
  #redirect(steps: Step[], error: BackendUnavailableError): void {
    this.#refresh();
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

/** The list that `cluster` connects to first. ioredis has no public way to read it. */
function seedsOf(cluster: Cluster): ClusterNode[] {
  return (cluster as unknown as { startupNodes: ClusterNode[] }).startupNodes;
}

/** A start-up node is a port, a `{ host, port }`, or a URL that may hold a password. */
function seedName(node: ClusterNode): string {
  if (typeof node !== 'object') return String(node).replace(/^.*@|\?.*$/gs, '');
  const { host = 'localhost', port = 6379 } = node as { host?: string; port?: number };
  return `${host}:${port}`;
}
