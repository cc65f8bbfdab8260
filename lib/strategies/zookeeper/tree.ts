import { posix } from 'node:path';
import { BAD_VERSION, NO_NODE, NODE_EXISTS, OK, PERSISTENT, type Stat } from './connection.js';
import type { Session } from './session.js';

/** Reads and writes nodes through a session. A missing node is an answer; any other refusal rejects. */
export class Tree {
  /** Nodes that may be ours and still open to anyone. */
  readonly #unrestricted = new Set<string>();

  constructor(
    private readonly session: Session,
    /** The node under which all is kept that isn't a lock. */
    readonly home: string,
    private readonly loggedIn: boolean,
  ) {}

  async get(path: string): Promise<{ stat: Stat; data: string } | undefined> {
    const [code, stat, data] = await this.session.call<[Stat, Buffer | null]>((to, reply) =>
      to.get(path, false, reply),
    );
    return this.#found(code, path) ? { stat, data: data?.toString() ?? '' } : undefined;
  }

  async list(path: string): Promise<string[]> {
    const [code, names] = await this.session.call<[string[], Stat]>((to, reply) => to.list(path, reply));
    return this.#found(code, path) ? names : [];
  }

  async delete(path: string): Promise<boolean> {
    const [code] = await this.session.call((to, reply) => to.delete(path, reply));
    return this.#found(code, path);
  }

  /** Raises a node's version. */
  async touch(path: string): Promise<Stat | undefined> {
    const [code, stat] = await this.session.call<[Stat]>((to, reply) => to.set(path, '', undefined, reply));
    return this.#found(code, path) ? stat : undefined;
  }

  /** Replaces a node's data, unless it has changed since `read`. */
  async swap(path: string, data: string, read: Stat): Promise<boolean> {
    const [code] = await this.session.call<[Stat]>((to, reply) => to.set(path, data, read.version, reply), false);
    return code !== BAD_VERSION && this.#found(code, path);
  }

  /** Creates a persistent node. False if it was there already, and `undefined` if its parent isn't. */
  async create(path: string, data: string, repeatable = true): Promise<boolean | undefined> {
    let tries = 0;
    const [code] = await this.session.call<[string]>((to, reply) => {
      tries++;
      this.creating(path);
      to.create(path, data, PERSISTENT, reply);
    }, repeatable);
    this.created(path, code === OK || tries > 1);
    return code === NODE_EXISTS ? false : this.#found(code, path) || undefined;
  }

  /** Like `create`, but creates the ancestors that are missing. */
  async ensure(path: string, data = '', repeatable = true): Promise<boolean> {
    const created = await this.create(path, data, repeatable);
    if (created !== undefined) return created;
    await this.ensure(posix.dirname(path));
    return this.ensure(path, data, repeatable);
  }

  /** The server's clock, which shows only in the time of a write. */
  async now(): Promise<number> {
    const stat = await this.touch(this.home);
    if (stat) return stat.mtime.getTime();
    await this.ensure(this.home);
    return this.now();
  }

  /** Call before a create, so that the node is restricted even if the reply is lost. */
  creating(path: string): void {
    if (this.loggedIn) this.#unrestricted.add(path);
  }

  /** Restricts a node that we made to the user who is logged in. Other people's nodes keep their ACL. */
  created(path: string, ours: boolean): void {
    if (!this.loggedIn) return;
    if (!ours) return void this.#unrestricted.delete(path);
    this.#unrestricted.add(path);
    this.session.connection?.restrict(path, () => this.#unrestricted.delete(path));
  }

  connected(): void {
    for (const path of this.#unrestricted) this.created(path, true);
  }

  #found(code: number, path: string): boolean {
    if (code !== OK && code !== NO_NODE) throw this.session.refusal(code, path);
    return code === OK;
  }
}
