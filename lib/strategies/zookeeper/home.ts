import type { Finding, RecordChange } from '../../core/strategy.js';
import { findingsOf } from '../shared/findings.js';
import { NO_NODE } from './client/connection.js';
import type { Stat } from './client/driver.js';
import type { Tree } from './client/tree.js';

/** The node that has all but the locks: the records of worker slots and of scheduled jobs, and the index of holds. */
export class Home {
  constructor(
    private readonly tree: Tree,
    public path: string,
    /** Where it goes if its usual place is closed to this client. */
    private readonly fallback: string,
  ) {}

  /** The server's clock, which shows only in the time of a write. The write also brings a lagging server up to date. */
  async now(): Promise<number> {
    const stat = await this.tree.set(this.path, '');
    if (stat) return stat.mtime.getTime();
    await this.tree.ensure(this.path);
    return this.now();
  }

  /** Replaces the record that is at `name` below the home, by a versioned write. */
  async update(name: string, change: RecordChange): Promise<void> {
    const [tree, path] = [this.tree, `${this.path}/${name}`];
    for (;;) {
      const [now, stored] = await Promise.all([this.now(), tree.get(path)]);
      const record = change(stored?.data, now);
      if (record === undefined) return;
      // Neither write is repeated if its reply is lost: the repeat would take its own success for a conflict.
      if (await (stored ? tree.set(path, record, stored.stat.version, false) : tree.ensure(path, record, false)))
        return;
    }
  }

  /** Moves to the fallback if this client may not create the usual node, or if an earlier client has moved there. */
  async settle(): Promise<Finding[]> {
    const { path: usual, fallback } = this;
    const [moved, usualExists] = await Promise.all([this.#exists(fallback), this.#exists(usual)]);
    if (!moved && (usualExists || (await this.#creates(usual)) || !(await this.#creates(fallback)))) return [];
    this.path = fallback;
    if (moved && !usualExists) return [];
    const message =
      `Worker ids are kept in ${fallback}, since ${usual} could not be created. Ids are unique only among ` +
      'instances that have the same root.';
    const remedy = 'To share them more widely, use a chroot in connect instead of root.';
    return [findingsOf('worker slots')('warning', message, remedy)];
  }

  async #exists(path: string): Promise<boolean> {
    const [code] = await this.tree.session.call<[Stat]>((to, reply) => to.stat(path, reply));
    return code !== NO_NODE;
  }

  /** False for a refusal. */
  #creates(path: string): Promise<boolean> {
    return this.tree.ensure(path).then(
      () => true,
      (error: unknown) => (error === this.tree.session.outage ? Promise.reject(error) : false),
    );
  }
}
