import { randomUUID } from 'node:crypto';
import { posix } from 'node:path';
import { ignore } from '../../core/caught.js';
import { realTimer } from '../shared/real-time.js';
import type { Tree } from './client/tree.js';
import type { Home } from './home.js';
import { holdName, indexEntryOf, type LockNode, parseData } from './names.js';
import { removeIfUnused } from './queue/lock-path.js';

/** A sweep gives the process that made a hold this long after its end to remove it. */
const SWEEP_DELAY = 1000;
/** Node runs a longer timer at once. */
const LONGEST_TIMER = 2 ** 31 - 1;

/** A granted request: its lock's path, its node there, and its token. */
export interface Grant {
  readonly lock: string;
  readonly node: LockNode;
  readonly token: number;
}

/** What has to be read before a hold is made: the server's clock, and the data of the lock's path. */
export interface Preparation {
  readonly lock: string;
  readonly lockData: string;
  readonly now: number;
}

/**
 * Serves `holdAtLeast` and leases. A hold is a persistent node in a lock's queue, so it outlasts its session and someone has to
 * remove it: the process that made it, the next of our requests for the key, or else any process's sweep, which finds it
 * through an index. No hold's name is ever used twice, so removing one twice is harmless.
 */
export class Holds {
  /** What cancels each timer: a hold's is under its path, and the sweep's is under the path of the index. */
  readonly #timers = new Map<string, () => void>();
  #indexExists = false;
  #closed = false;

  constructor(
    private readonly tree: Tree,
    private readonly home: Home,
  ) {}

  /** Keeps the holder's place for `ms`, and gives the hold's path. If the grant is gone or revoked, nothing is kept. */
  async add({ lock, node, token }: Grant, ms: number, data: string): Promise<string | undefined> {
    const prepared = await this.prepare(lock);
    const [hold, own] = await this.place(prepared, node, ms, data, () => this.tree.get(`${lock}/${node.name}`));
    if (own?.stat.czxid === token && !parseData(own.data).revoked) return hold;
    await this.remove(hold);
    return undefined;
  }

  async prepare(lock: string): Promise<Preparation> {
    const [now, stored] = await Promise.all([this.home.now(), this.tree.get(lock)]);
    return { lock, lockData: stored?.data ?? '', now };
  }

  /**
   * Creates a hold in the place of `beside`. It keeps everyone out only if that node was still there afterwards, which `check`
   * has to find out: its request is sent right behind ours.
   */
  async place<T>(
    { lock, lockData, now }: Preparation,
    beside: LockNode,
    ms: number,
    data: string,
    check: (name: string) => Promise<T>,
  ): Promise<[hold: string, checked: T]> {
    const { tree } = this;
    const name = holdName(randomUUID(), now + Math.ceil(ms) + 1, beside); // The server's clock is rounded down.
    const [hold, entry] = [`${lock}/${name}`, `${this.#index}/${indexEntryOf(name)}`];
    // The entry comes first, so that no hold is ever without one.
    if (!this.#indexExists) await tree.ensure(entry, hold);
    this.#after(hold, ms + 2, () => this.remove(hold));
    const [indexed, , , checked] = await Promise.all([
      this.#indexExists && tree.create(entry, hold),
      tree.create(hold, data),
      // Raising the version tells waiters that listed the queue earlier to list it again.
      tree.set(lock, lockData),
      check(name),
    ]);
    if (indexed === undefined) await tree.ensure(entry, hold);
    this.#indexExists = true;
    return [hold, checked];
  }

  /** Tells whether the hold was still there. */
  async remove(hold: string): Promise<boolean> {
    this.#cancelTimer(hold);
    const [removed] = await Promise.all([
      this.tree.delete(hold),
      this.tree.delete(`${this.#index}/${indexEntryOf(posix.basename(hold))}`),
      removeIfUnused(this.tree, posix.dirname(hold)),
    ]);
    return removed;
  }

  /** How many milliseconds a hold has left. One that has none is removed. */
  async remaining(hold: string, until: number): Promise<number> {
    const left = until - (await this.home.now());
    if (left <= 0) await this.tree.delete(hold);
    return left;
  }

  /** Removes the holds that their makers left behind: now, and then every `interval`. */
  sweepEvery(interval: number, delay = 0): void {
    this.#after(this.#index, delay, () => this.#sweep().finally(() => this.sweepEvery(interval, interval)));
  }

  close(): void {
    this.#closed = true;
    for (const cancel of this.#timers.values()) cancel();
  }

  get #index(): string {
    return `${this.home.path}/holds`;
  }

  async #sweep(): Promise<void> {
    const timed = [...this.#timers.keys()];
    const names = await this.tree.list(this.#index);
    // Another process may have ended or extended a lease of ours. Its timer would otherwise stay for as long as its ttl.
    const indexed = new Set<string | undefined>(names);
    for (const hold of timed) if (!indexed.has(indexEntryOf(posix.basename(hold)))) this.#cancelTimer(hold);
    if (names.length === 0) return;
    const now = await this.home.now();
    for (const name of names) {
      const overdue = now - Number.parseInt(name);
      const entry = overdue > SWEEP_DELAY && (await this.tree.get(`${this.#index}/${name}`));
      if (!entry) continue;
      // An entry names a hold, and can have nothing else deleted.
      if (indexEntryOf(posix.basename(entry.data)) !== name) await this.tree.delete(`${this.#index}/${name}`);
      else if (await this.remove(entry.data)) {
        const { logger } = this.tree.session.context;
        logger.log(`Removed ${entry.data}, a hold that had ended ${overdue} ms ago and outlived its process.`);
      }
    }
  }

  #after(path: string, ms: number, work: () => Promise<unknown>): void {
    // A later sweep removes a hold that outlasts a timer, and one that an outage has left behind.
    if (this.#closed || ms > LONGEST_TIMER) return;
    const cancel = realTimer(ms, () => void work().catch(ignore));
    this.#timers.set(path, cancel);
  }

  #cancelTimer(path: string): void {
    this.#timers.get(path)?.();
    this.#timers.delete(path);
  }
}
