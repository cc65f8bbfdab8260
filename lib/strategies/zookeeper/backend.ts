import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import type { Backend, LockRequest, LockState, StrategyContext, Ticket, TicketObserver } from '../strategy.js';
import { type Driver, loadDriver } from './connection.js';
import { Holds } from './holds.js';
import { inspectLock } from './inspect.js';
import { LockQueue, type QueueContext } from './lock-queue.js';
import { LoneNodes } from './lone-nodes.js';
import { describeOwner, encode, requestStem } from './names.js';
import type { Settings } from './options.js';
import { Session } from './session.js';
import { ZooKeeperTicket } from './ticket.js';
import { Tree } from './tree.js';

/** One application's session, with a queue for each key that it is using. */
export class ZooKeeperBackend implements Backend {
  readonly #root: string;
  readonly #session: Session;
  readonly #tree: Tree;
  readonly #context: QueueContext;
  /** By path. */
  readonly #queues = new Map<string, LockQueue>();
  /** Our requests' UUIDs share this much and end in a count, so that we know our own nodes in any listing. */
  readonly #uuidStart = randomUUID().slice(0, -12);
  #requests = 0;
  #onConnected: (() => void) | undefined;

  private constructor(driver: Driver, settings: Settings, { namespace, ttl, logger }: StrategyContext) {
    const base = namespace === undefined ? settings.chroot : `${settings.chroot}/${encode(namespace)}`;
    this.#root = settings.root === undefined ? `${base}/locks` : settings.chroot + settings.root;
    this.#session = new Session(driver, settings, settings.sessionTimeout ?? ttl, logger, {
      connected: (connection) => {
        this.#tree.connected();
        this.#each((queue) => queue.connected(connection));
        this.#onConnected?.();
      },
      unreachable: (error) => this.#each((queue) => queue.unreachable(error)),
      expired: () => this.#each((queue) => queue.expired()),
      watched: (path, deleted) => {
        const slash = path.lastIndexOf('/');
        this.#queues.get(path.slice(0, slash))?.watched(path.slice(slash + 1), deleted);
      },
    });
    this.#tree = new Tree(this.#session, `${base}/nestjs-distributed`, settings.credentials !== undefined);
    this.#context = {
      session: this.#session,
      tree: this.#tree,
      holds: new Holds(this.#tree, logger),
      owner: describeOwner(),
      signature: `_c_${this.#uuidStart}`,
      loneNodes: new LoneNodes(),
      emptied: (queue) => this.#queues.delete(queue.path),
    };
  }

  static async connect(settings: Settings, context: StrategyContext): Promise<Backend> {
    const backend = new ZooKeeperBackend(await loadDriver(), settings, context);
    const { signal } = context;
    const settled = new AbortController();
    const aborted = signal.aborted ? Promise.resolve() : once(signal, 'abort', { signal: settled.signal });
    try {
      await Promise.race([backend.#start(), aborted.then(() => Promise.reject(backend.#session.unavailable()))]);
      return backend;
    } catch (error) {
      await backend.close();
      throw error;
    } finally {
      settled.abort();
    }
  }

  request(request: LockRequest, observer: TicketObserver): Ticket {
    const path = this.#pathOf(request.key);
    let queue = this.#queues.get(path);
    if (!queue) this.#queues.set(path, (queue = new LockQueue(path, this.#context)));
    const number = ++this.#requests;
    const stem = requestStem(this.#uuidStart + number.toString(16).padStart(12, '0'), request);
    const ticket = new ZooKeeperTicket(queue, this.#session, number, stem, request.queue, observer);
    queue.enter(ticket);
    return ticket;
  }

  async inspect(key: string): Promise<LockState> {
    // The write goes first, and brings a server that lags behind up to date.
    const [, state] = await Promise.all([this.ping(), inspectLock(this.#tree, this.#pathOf(key))]);
    return state;
  }

  ping(): Promise<void> {
    return this.#session.ping();
  }

  async updateSlot(slot: number, change: Parameters<Backend['updateSlot']>[1]): Promise<void> {
    const path = `${this.#tree.home}/workers/${slot}`;
    for (;;) {
      const [now, stored] = await Promise.all([this.#tree.now(), this.#tree.get(path)]);
      const record = change(stored?.data, now);
      if (record === undefined) return;
      // Neither write is repeated if its reply is lost: the repeat would take its own success for a conflict.
      if (await (stored ? this.#tree.swap(path, record, stored.stat) : this.#tree.ensure(path, record, false))) return;
    }
  }

  async close(): Promise<void> {
    this.#context.holds.close();
    await this.#session.close();
    this.#each((queue) => queue.close());
    this.#queues.clear();
  }

  /** The server accepts any digest login, so a wrong password shows only when a node is read. */
  async #start(): Promise<void> {
    const root = this.#root || '/';
    for (let ready = false; !ready;) {
      await new Promise<void>((resolve) => (this.#onConnected = resolve));
      try {
        if (!(await this.#tree.get(root))) await this.#tree.ensure(root);
        ready = true;
      } catch (error) {
        if (!this.#session.outage) throw error;
      }
    }
    this.#context.holds.sweepEvery(this.#session.timeout);
  }

  #pathOf(key: string): string {
    return `${this.#root}/${encode(key)}`;
  }

  /** Observers may add queues meanwhile, which are not for this step. */
  #each(step: (queue: LockQueue) => void): void {
    for (const queue of Array.from(this.#queues.values())) step(queue);
  }
}
