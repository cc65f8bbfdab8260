import type {
  Backend,
  LockRequest,
  LockState,
  RecordChange,
  StrategyContext,
  Ticket,
  TicketObserver,
  TickRecords,
} from '../../core/strategy.js';
import { Access } from './client/access.js';
import { Addresses } from './client/addresses.js';
import { type Driver, loadDriver } from './client/driver.js';
import { inBatches, type Tree } from './client/tree.js';
import { Holds } from './holds.js';
import { Home } from './home.js';
import { ZooKeeperLeases } from './leases.js';
import { decode, encode, lockPathOf, pathsFor } from './names.js';
import { ZooKeeperOperating } from './operating.js';
import type { Settings } from './options.js';
import { Admission } from './queue/admission.js';
import { MAX_UNANSWERED } from './queue/limits.js';
import { SessionPool } from './queue/sessions.js';
import { startUp } from './start-up.js';

/** One application's sessions. All that isn't a lock's request goes through the main one. */
export class ZooKeeperBackend implements Backend {
  readonly maxUnanswered = MAX_UNANSWERED;
  readonly leases: ZooKeeperLeases;
  readonly operating: ZooKeeperOperating;
  readonly #root: string;
  readonly #pool: SessionPool;
  readonly #tree: Tree;
  readonly #home: Home;
  readonly #holds: Holds;
  /** By key, for those that have tickets. */
  readonly #admissions = new Map<string, Admission>();

  private constructor(driver: Driver, settings: Settings, { namespace, ttl, logger }: StrategyContext) {
    const { root, home, fallbackHome } = pathsFor(settings, namespace);
    const timeout = settings.sessionTimeout ?? ttl;
    const client = { driver, settings, addresses: new Addresses(settings.servers), timeout, logger };
    const backlogOf = (key: string): number => this.#admissions.get(key)?.waiting ?? 0;
    this.#root = root;
    this.#pool = new SessionPool(client, new Access(settings.credentials), () => this.#holds);
    this.#tree = this.#pool.main.tree;
    this.#home = new Home(this.#tree, home, fallbackHome);
    this.#holds = new Holds(this.#tree, this.#home);
    this.leases = new ZooKeeperLeases(this.#tree, root, this.#holds);
    this.operating = new ZooKeeperOperating(this.#tree, root, this.#home, this.#holds, backlogOf);
  }

  static async connect(settings: Settings, context: StrategyContext): Promise<Backend> {
    const backend = new ZooKeeperBackend(await loadDriver(), settings, context);
    try {
      backend.operating.warnings = await startUp(backend.#tree, backend.#root || '/', backend.#home, context.signal);
    } catch (error) {
      await backend.close();
      throw error;
    }
    for (const { message, remedy } of backend.operating.warnings) context.logger.warn(`${message} ${remedy}`);
    backend.#holds.sweepEvery(backend.#tree.session.context.timeout);
    return backend;
  }

  readonly ticks: TickRecords = {
    update: (key, change) => this.#home.update(`ticks/${encode(key)}`, change),
    list: async () => {
      const [tree, path] = [this.#tree, `${this.#home.path}/ticks`];
      const records = await inBatches(await tree.upToDate(() => tree.list(path)), async (name) => {
        const [key, record] = [decode(name), await tree.get(`${path}/${name}`)];
        return key !== undefined && record ? [[key, record.data] as const] : [];
      });
      return new Map(records.flat());
    },
  };

  request(request: LockRequest, observer: TicketObserver): Ticket {
    const { key } = request;
    let admission = this.#admissions.get(key);
    if (!admission) {
      admission = new Admission(lockPathOf(this.#root, key), this.#pool, () => this.#admissions.delete(key));
      this.#admissions.set(key, admission);
    }
    return admission.request(request, observer);
  }

  inspect(key: string): Promise<LockState> {
    return this.operating.inspect(key);
  }

  ping(): Promise<void> {
    return this.#tree.session.ping();
  }

  updateSlot(slot: number, change: RecordChange): Promise<void> {
    return this.#home.update(`workers/${slot}`, change);
  }

  async close(): Promise<void> {
    this.#holds.close();
    await this.#pool.close();
  }
}
