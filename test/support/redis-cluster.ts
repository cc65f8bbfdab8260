import slotOf from 'cluster-key-slot';
import { freePort } from './ports.js';
import { isMaster, QUICK_SYNC } from './redis-replicas.js';
import { RedisServer } from './redis-server.js';
import type { StrategySpec } from './strategy-spec.js';
import { until } from './time.js';

const SLOTS = 16_384;

const cluster = (node: RedisServer, ...words: (string | number)[]): Promise<any> =>
  node.admin.call('CLUSTER', ...words);

/** A real Redis Cluster. Its nodes are killed, frozen and booted like any `RedisServer`. Keys are whole Redis keys. */
export class RedisCluster {
  constructor(readonly nodes: RedisServer[]) {}

  /** `replicas` is for each shard. A master that is silent for `nodeTimeout` ms is replaced. */
  static async start({ shards = 3, replicas = 0, nodeTimeout = 2000, flags = [] as string[] } = {}) {
    const settings = {
      enabled: 'yes',
      'node-timeout': nodeTimeout,
      'replica-validity-factor': 0,
      'allow-replica-migration': 'no',
    };
    const common = Object.entries(settings).flatMap(([name, value]) => [`--cluster-${name}`, `${value}`]);
    const busPorts = await Promise.all(Array.from({ length: shards * (1 + replicas) }, () => freePort()));
    const nodes = await Promise.all(
      busPorts.map((port) => RedisServer.start(...common, '--cluster-port', `${port}`, ...QUICK_SYNC, ...flags)),
    );
    for (const [index, node] of nodes.entries()) {
      const first = (shard: number) => Math.floor((shard * SLOTS) / shards);
      await cluster(node, 'SET-CONFIG-EPOCH', index + 1);
      if (index < shards) await cluster(node, 'ADDSLOTSRANGE', first(index), first(index + 1) - 1);
    }
    for (const [index, node] of nodes.entries()) {
      for (let other = 0; other < index; other++)
        await cluster(node, 'MEET', '127.0.0.1', nodes[other]!.port, busPorts[other]!);
    }
    for (const [index, node] of nodes.entries()) {
      if (index >= shards)
        await until(async () => cluster(node, 'REPLICATE', await cluster(nodes[index % shards]!, 'MYID')));
    }
    const started = new RedisCluster(nodes);
    await started.boot();
    return started;
  }

  get ports() {
    return this.nodes.map(({ port }) => port);
  }

  /** The start-up nodes, as an ioredis `Cluster` takes them. */
  get seeds() {
    return this.ports.map((port) => ({ host: '127.0.0.1', port }));
  }

  spec(options = {}): StrategySpec {
    return { kind: 'cluster', ports: this.ports, options };
  }

  /** Thaws or starts every node, and waits until all agree on who serves what, and each replica follows its master. */
  async boot() {
    await Promise.all(this.nodes.map((node) => (node.program.running ? node.program.thaw() : node.boot())));
    await until(async () => {
      const views = await Promise.all(this.nodes.map((node) => this.#viewOf(node)));
      return views.every((view) => view && view === views[0]);
    });
  }

  async masters() {
    const roles = await Promise.all(this.#running.map(isMaster));
    return this.#running.filter((_, index) => roles[index]);
  }

  /** The node that claims the slot of `key`. While that one is dead, this waits for the next. Thaw all nodes first. */
  masterOf(key: string) {
    const slot = slotOf(key);
    return until(async () => {
      for (const node of this.#running) {
        const own = /^.*myself.*$/m.exec(await cluster(node, 'NODES'))![0];
        const ranges = [...own.matchAll(/(?<= )(\d+)(?:-(\d+))?(?= |$)/g)].filter(
          ({ index }) => index > own.indexOf('connected'),
        );
        if (ranges.some(([, from, to = from]) => slot >= Number(from) && slot <= Number(to))) return node;
      }
    });
  }

  async replicasOf(master: RedisServer) {
    const infos = await Promise.all(this.#running.map((node) => node.admin.info('replication')));
    return this.#running.filter((_, index) => infos[index]!.includes(`master_port:${master.port}\r`));
  }

  /** Promotes a replica of the shard of `key`, with the consent of its master, and returns it. */
  async failover(key: string) {
    const [replica] = await this.replicasOf(await this.masterOf(key));
    // A request that comes too soon after the shard's last election gets no votes, and lapses after 5 s.
    await until(
      async () =>
        (await isMaster(replica!)) || cluster(replica!, 'FAILOVER').then(() => until(() => isMaster(replica!), 6000)),
    );
    return replica!;
  }

  /** Moves the slot of `key` to another shard one key at a time, as a resharding does. `begun` runs before the first key, and `between` after each. */
  async moveSlot(key: string, between: () => unknown = () => {}, begun: () => unknown = () => {}) {
    const slot = slotOf(key);
    const from = await this.masterOf(key);
    const masters = await this.masters();
    const to = masters[(masters.indexOf(from) + 1) % masters.length]!;
    const [fromId, toId] = await Promise.all([cluster(from, 'MYID'), cluster(to, 'MYID')]);
    await cluster(to, 'SETSLOT', slot, 'IMPORTING', fromId);
    await cluster(from, 'SETSLOT', slot, 'MIGRATING', toId);
    await begun();
    for (let name; ([name] = await cluster(from, 'GETKEYSINSLOT', slot, 1)).length > 0; await between()) {
      await from.admin.call('MIGRATE', '127.0.0.1', to.port, name, 0, 5000);
    }
    for (const node of new Set([to, from, ...masters])) await cluster(node, 'SETSLOT', slot, 'NODE', toId);
    return to;
  }

  get #running() {
    return this.nodes.filter(({ program }) => program.running);
  }

  /** Every node's master and slots, as `node` sees them, or nothing while something is amiss. */
  async #viewOf(node: RedisServer) {
    const [info, replication, table] = await Promise.all([
      cluster(node, 'INFO'),
      node.admin.info('replication'),
      cluster(node, 'NODES') as Promise<string>,
    ]);
    const rows = table.trim().split('\n');
    if (!info.includes('cluster_state:ok') || replication.includes('master_link_status:down')) return undefined;
    if (rows.length !== this.nodes.length || /fail|handshake/.test(table)) return undefined;
    const cells = rows.map((row) => row.split(' '));
    return cells
      .map((cell) => [cell[0], cell[3], ...cell.slice(8)].join(' '))
      .toSorted()
      .join('\n');
  }
}
