import { posix } from 'node:path';
import type { Access } from './access.js';
import { BAD_VERSION, NO_NODE, NODE_EXISTS, OK, PERSISTENT } from './connection.js';
import type { Stat } from './driver.js';
import type { Session } from './session.js';

/** A node as it was read. */
export interface StoredNode {
  readonly stat: Stat;
  readonly data: string;
}

const BATCH = 64;

/** Makes a request for each item, a few at a time, so that this process's renewals don't wait behind thousands. */
export async function inBatches<T, R>(items: readonly T[], request: (item: T) => Promise<R>): Promise<R[]> {
  const replies: R[] = [];
  for (let start = 0; start < items.length; start += BATCH)
    replies.push(...(await Promise.all(items.slice(start, start + BATCH).map(request))));
  return replies;
}

/** Reads and writes nodes through a session. A missing node is an answer; any other refusal rejects. */
export class Tree {
  /** Nodes that may be ours and still open to anyone. */
  readonly #unrestricted = new Set<string>();

  constructor(
    readonly session: Session,
    readonly access: Access,
  ) {
    // A request to restrict a node may have been lost with the last connection.
    session.on('connected', () => this.#unrestricted.forEach((path) => this.created(path, true)));
  }

  async get(path: string): Promise<StoredNode | undefined> {
    const [code, stat, data] = await this.session.call<[Stat, Buffer | null]>((to, reply) =>
      to.get(path, false, reply),
    );
    return this.#found(code, path) ? { stat, data: data?.toString() ?? '' } : undefined;
  }

  async list(path: string): Promise<string[]> {
    const [code, names] = await this.session.call<[string[], Stat]>((to, reply) => to.list(path, reply));
    return this.#found(code, path) ? names : [];
  }

  /** Sends a write ahead of `read`, which brings a server that lags behind up to date. */
  async upToDate<T>(read: () => Promise<T>): Promise<T> {
    return (await Promise.all([this.session.ping(), read()]))[1];
  }

  /** False if it is missing, or if a `version` is given and it has another. */
  async delete(path: string, version?: number): Promise<boolean> {
    const [code] = await this.session.call((to, reply) => to.delete(path, reply, version));
    return code !== BAD_VERSION && this.#found(code, path);
  }

  /** Replaces a node's data and raises its version. Gives nothing if it is missing, or has another `version` than one given. */
  async set(path: string, data: string, version?: number, repeatable = true): Promise<Stat | undefined> {
    const [code, stat] = await this.session.call<[Stat]>((to, reply) => to.set(path, data, version, reply), repeatable);
    return code !== BAD_VERSION && this.#found(code, path) ? stat : undefined;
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

  /** Call before a create, so that the node is restricted even if the reply is lost. */
  creating(path: string): void {
    if (this.access.aclFor(path)) this.#unrestricted.add(path);
  }

  /** Restricts a node that we made. Other people's nodes keep their ACL. */
  created(path: string, ours: boolean): void {
    const acl = this.access.aclFor(path);
    if (!acl) return;
    if (!ours) return void this.#unrestricted.delete(path);
    this.#unrestricted.add(path);
    this.session.connection?.restrict(path, acl, () => this.#unrestricted.delete(path));
  }

  #found(code: number, path: string): boolean {
    if (code !== OK && code !== NO_NODE) throw this.session.refusal(code, path);
    return code === OK;
  }
}
