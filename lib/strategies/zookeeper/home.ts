import type { RecordChange } from '../../core/strategy.js';
import { inBatches, type Tree } from './client/tree.js';
import { decode } from './names.js';

/** The node that has all but the locks: the records of worker slots and of scheduled jobs, and the index of holds. */
export class Home {
  constructor(
    private readonly tree: Tree,
    readonly path: string,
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

  /** The records that are in `folder` below the home, by their keys. */
  async list(folder: string): Promise<Map<string, string>> {
    const [tree, path] = [this.tree, `${this.path}/${folder}`];
    const records = new Map<string, string>();
    await inBatches(await tree.upToDate(() => tree.list(path)), async (name) => {
      const [key, record] = [decode(name), await tree.get(`${path}/${name}`)];
      if (key !== undefined && record) records.set(key, record.data);
    });
    return records;
  }
}
