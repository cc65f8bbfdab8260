import slotOf from 'cluster-key-slot';
import type { Cluster, ClusterNode } from 'ioredis';
import type { BackendUnavailableError } from '../../../core/errors.js';
import { clearInterval, now, setInterval, setTimeout } from '../../shared/real-time.js';
import { copyCluster, seedsOf } from '../connection/cluster-client.js';
import { Failure, unavailable, UNSERVED_HASH_SLOT } from '../connection/failures.js';
import { ServerConnection } from '../connection/server-connection.js';
import type { Step } from '../connection/step-queue.js';
import { Topology, type TopologyOptions } from './topology.js';

/** A redirected step is tried again this often, this many milliseconds apart, before it counts as failed. */
const REDIRECTS = 30;
const REDIRECT_DELAY = 25;
/** How often the map is read even though nothing was redirected. */
const REFRESH_INTERVAL = 5000;

/**
 * A Redis Cluster. ioredis only keeps the map of hash slots: its own routing resends and reorders commands, and can't put a
 * WAIT behind a write. Replicas are connected too, so that a promoted one already counts this process as listening.
 */
export class ClusterTopology extends Topology {
  override sharded = true;
  masters: readonly ServerConnection[] = [];
  readonly #map: Cluster;
  readonly #seeds: readonly ClusterNode[];
  readonly #byAddress = new Map<string, ServerConnection>();
  readonly #redirects = new WeakMap<Step, number>();
  readonly #name: string;
  readonly #refresher: NodeJS.Timeout;
  /** Each hash slot's master, as of the last map. */
  #byHashSlot: (ServerConnection | undefined)[] = [];
  #mapError: unknown;
  #refreshedAt = -Infinity;
  #refreshDue = false;
  #closed = false;

  constructor(template: Cluster, options: TopologyOptions) {
    super(options);
    this.#map = copyCluster(template, (cause) => (this.#mapError = cause));
    this.#seeds = [...seedsOf(this.#map)];
    this.#name = `the Cluster of ${this.#seeds.map(seedName).join(', ')}`;
    this.#refresher = setInterval(() => this.#refresh(), REFRESH_INTERVAL).unref();
    this.#map.on('refresh', () => this.#followMap());
  }

  get servers(): ServerConnection[] {
    return [...this.#byAddress.values()];
  }

  get problem(): BackendUnavailableError | undefined {
    if (this.#byHashSlot.length === 0) return unavailable(this.#name, this.#mapError);
    return this.masters.find(({ problem }) => problem)?.problem;
  }

  /** A node records its epoch under the lowest tag that it serves. Tags are scattered, so a resharding seldom changes that. */
  epochCountersOf(server: ServerConnection): string[] {
    const { names } = this;
    if (names.oneHashSlot) return this.serverOf(names.counter) === server ? [names.counter] : [];
    if (!this.masters.includes(server)) return [];
    let tag = 0;
    while (this.serverOf(`${tag}`) !== server) tag++;
    return [names.counterTagged(`${tag}`)];
  }

  /** Reads the map now and again a little later, since a reading that has just been made may have come before the change. */
  override refresh(): void {
    if (this.#refreshDue) return;
    this.#refreshDue = true;
    this.#refresh();
    setTimeout(() => {
      this.#refreshDue = false;
      this.#refresh();
    }, 5 * REDIRECT_DELAY).unref();
  }

  serverOf(key: string): ServerConnection | undefined {
    return this.#byHashSlot[slotOf(key)];
  }

  /**
   * A node that is giving a hash slot away refuses a script if a declared key is missing. The last of these never exists, so
   * a step neither sees half of a lock's keys, nor is stopped half-way for touching one that it has just deleted.
   */
  override helpersOf(key: string): string[] | undefined {
    return super.helpersOf(key)?.concat(this.names.helper(key, 'absent'));
  }

  send(step: Step): void {
    const server = this.serverOf(step.key);
    if (server?.reachable) return server.send(step);
    this.#redirect(
      [step],
      server?.problem ??
        unavailable(this.#name, this.#mapError ?? new Failure('no node serves the hash slot', UNSERVED_HASH_SLOT)),
    );
  }

  override close(): void {
    this.#closed = true;
    clearInterval(this.#refresher);
    this.#map.disconnect();
    super.close();
  }

  #followMap(): void {
    if (this.#closed) return;
    this.#mapError = undefined;
    this.#connectToNodes();
    const before = this.#byHashSlot;
    this.#byHashSlot = this.#map.slots.map(([address = '']) => this.#byAddress.get(address));
    this.masters = [...new Set(this.#byHashSlot)].filter((master) => master !== undefined);
    /** The nodes that have gained or lost a hash slot, and whether that was by resharding alone. */
    const changed = new Map<ServerConnection, boolean>();
    for (const [hashSlot, master] of this.#byHashSlot.entries()) {
      const former = before[hashSlot];
      if (master === former) continue;
      const resharded = former !== undefined && this.masters.includes(former);
      for (const server of [master, former])
        if (server) changed.set(server, resharded && changed.get(server) !== false);
    }
    // A hash slot's new master may not have all that the old one had, and nothing need have disconnected.
    for (const [server, resharded] of changed) {
      this.options.onRearranged(server, resharded);
      if (server.commands.up) this.options.onChange(server);
    }
  }

  #connectToNodes(): void {
    const nodes = new Map(this.#map.nodes().map((node) => [`${node.options.host}:${node.options.port}`, node]));
    for (const [address, server] of this.#byAddress)
      if (!nodes.has(address) && this.#byAddress.delete(address)) server.close();
    for (const [address, node] of nodes) {
      if (this.#byAddress.has(address)) continue;
      const onRefused = (steps: Step[], error: Error): boolean => {
        const redirected = /^(MOVED|ASK|TRYAGAIN) /.test(error.message);
        if (redirected) this.#redirect(steps, unavailable(address, error));
        return redirected;
      };
      const options = { ...this.options, layout: this, isClusterNode: true, onRefused };
      this.#byAddress.set(address, new ServerConnection(node, options));
    }
  }

  #refresh(): void {
    if (this.#closed || this.#map.status !== 'ready' || now() - this.#refreshedAt < 4 * REDIRECT_DELAY) return;
    this.#refreshedAt = now();
    this.#map.refreshSlotsCache((error) => {
      if (!error || this.#closed || this.#map.status !== 'ready') return;
      // No known node answers. They may have moved, so the start-up nodes are looked up again and tried with them.
      const known = this.#map.nodes().map(({ options: { host, port } }) => ({ host, port }));
      seedsOf(this.#map).splice(0, Infinity, ...known, ...this.#seeds);
      this.#map.disconnect(true);
    });
  }

  /** None of these steps has run. A hash slot that is being moved serves none until the move is over. */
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

/** A start-up node is a port, a `{ host, port }`, or a URL that may hold a password. */
function seedName(node: ClusterNode): string {
  if (typeof node !== 'object') return String(node).replace(/^.*@|\?.*$/gs, '');
  const { host = 'localhost', port = 6379 } = node as { host?: string; port?: number };
  return `${host}:${port}`;
}
