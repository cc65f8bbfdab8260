import { randomUUID } from 'node:crypto';
import type { StrategyContext } from '../strategy.js';
import { describeOwner, holdName, type LockNode } from './names.js';
import type { Tree } from './tree.js';

/** How long a sweep leaves a hold that is over to the process that made it. */
const GRACE = 1000;

/**
 * Serves `holdAtLeast`. A hold is a persistent node in a lock's queue, so it outlasts its session and someone has to
 * remove it: the process that made it, the next of our requests for the key, or else any process's sweep, which finds it
 * through an index. No hold's name is ever used twice, so removing one twice is harmless.
 */
export class Holds {
  readonly #index: string;
  readonly #timers = new Set<NodeJS.Timeout>();
  #closed = false;

  constructor(
    private readonly tree: Tree,
    private readonly logger: StrategyContext['logger'],
  ) {
    this.#index = `${tree.home}/holds`;
  }

  /** Keeps the holder's place for `ms`. False if the holder's node is gone, and then nothing is kept. */
  async add(lock: string, holder: LockNode, token: number, ms: number): Promise<boolean> {
    const until = (await this.tree.now()) + Math.ceil(ms) + 1; // The server's clock is rounded down.
    const uuid = randomUUID();
    const [hold, entry] = [`${lock}/${holdName(uuid, until, holder)}`, `${this.#index}/${until}-${uuid}`];
    const remove = async (): Promise<void> => {
      await this.tree.delete(hold);
      await this.tree.delete(entry);
    };
    // The entry comes first, so that no hold is ever without one.
    await this.tree.ensure(entry, hold);
    const [, , own] = await Promise.all([
      this.tree.create(hold, describeOwner(token)),
      // Tells waiters that listed the queue earlier to list it again.
      this.tree.touch(lock),
      this.tree.get(`${lock}/${holder.name}`),
    ]);
    if (own?.stat.czxid !== token) return remove().then(() => false);
    this.#after(ms + 1, remove);
    return true;
  }

  /** How many milliseconds a hold has left. One that has none is removed. */
  async remaining(hold: string, until: number): Promise<number> {
    const left = until - (await this.tree.now());
    if (left <= 0) await this.tree.delete(hold);
    return left;
  }

  /** Removes the holds that their makers left behind: now, and then every `interval`. */
  sweepEvery(interval: number, delay = 0): void {
    this.#after(delay, () => this.#sweep().finally(() => this.sweepEvery(interval, interval)));
  }

  close(): void {
    this.#closed = true;
    for (const timer of this.#timers) clearTimeout(timer);
  }

  async #sweep(): Promise<void> {
    const names = await this.tree.list(this.#index);
    if (names.length === 0) return;
    const now = await this.tree.now();
    for (const name of names) {
      const overdue = now - Number.parseInt(name);
      const entry = overdue > GRACE && (await this.tree.get(`${this.#index}/${name}`));
      if (!entry) continue;
      // An entry names a hold, and can have nothing else deleted.
      if (entry.data.includes(`/_c_${name.slice(-36)}-until`) && (await this.tree.delete(entry.data))) {
        this.logger.log(`Removed ${entry.data}, a hold that had ended ${overdue} ms ago and outlived its process.`);
      }
      await this.tree.delete(`${this.#index}/${name}`);
    }
  }

  #after(ms: number, work: () => Promise<void>): void {
    if (this.#closed) return;
    const timer = setTimeout(() => {
      this.#timers.delete(timer);
      work().catch(() => {}); // What an outage leaves undone falls to a later sweep.
    }, ms);
    this.#timers.add(timer);
  }
}
