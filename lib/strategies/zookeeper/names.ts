import { hostname } from 'node:os';
import type { LockHolder, LockRequest } from '../strategy.js';

// The stored format: how keys, requests and their owners are written in ZooKeeper. Other versions and Curator read it.

/** What ZooKeeper refuses in a path. It looks at UTF-16 units, so that takes in every character above U+FFFF. */
const REFUSED = String.raw`\0-\x1f\x7f-\x9f\ud800-\uf8ff\ufff0-\u{10ffff}`;
const PATH = new RegExp(String.raw`^(/(?!\.\.?(/|$))[^/${REFUSED}]+)*$`, 'u');
const ESCAPED = new RegExp(String.raw`[%/${REFUSED}]|^\.\.?$`, 'gu');

export function isPath(path: string): boolean {
  return PATH.test(path);
}

/** Makes any text one step of a path. No two texts give the same step. */
export function encode(key: string): string {
  return key.replace(ESCAPED, (found) => {
    if (found.startsWith('.')) return '%2E'.repeat(found.length);
    const loneSurrogate = /^[\ud800-\udfff]$/.test(found);
    return loneSurrogate ? `%u${found.charCodeAt(0).toString(16).toUpperCase()}` : encodeURIComponent(found);
  });
}

/** A child of a lock's path, as its name describes it. */
export interface LockNode {
  readonly name: string;
  /** The name without its sequence number. */
  readonly stem: string;
  readonly sequence: number;
  readonly kind: LockRequest['kind'];
  readonly limit: number;
  /** Only on a hold, the persistent node of `holdAtLeast`: when it ends, on the server's clock. */
  readonly until: number | undefined;
}

const NODE = /(?:-(shared)-|-limit(\d+)-|-until(\d+)-)?lock-(\d{10})$/;
const SEQUENCE_DIGITS = 10;
/** The server's 32-bit counter repeats this number, or turns negative, so it no longer orders anything. */
const LAST_SEQUENCE = 2 ** 31 - 1;

/** The name of a request's node, to which the server adds the sequence number. */
export function requestStem(uuid: string, { kind, limit }: LockRequest): string {
  return `_c_${uuid}-${kind === 'exclusive' ? '' : kind === 'shared' ? 'shared-' : `limit${limit}-`}lock-`;
}

export function nodeName(stem: string, sequence: number): string {
  return stem + String(sequence).padStart(SEQUENCE_DIGITS, '0');
}

/** A hold has its holder's sequence number, and so its place in the queue, for Curator too. */
export function holdName(uuid: string, until: number, holder: LockNode): string {
  return nodeName(`_c_${uuid}-until${until}-lock-`, holder.sequence);
}

/** Gives `undefined` for a child that has no place in the queue. */
export function parseNode(name: string): LockNode | undefined {
  const [, shared, limit, until, digits] = NODE.exec(name) ?? [];
  const sequence = Number(digits);
  if (!(sequence < LAST_SEQUENCE)) return undefined;
  return {
    name,
    stem: name.slice(0, -SEQUENCE_DIGITS),
    sequence,
    kind: shared ? 'shared' : limit ? 'limited' : 'exclusive',
    limit: Number(limit ?? 1),
    until: until === undefined ? undefined : Number(until),
  };
}

/** The queue that a lock's children make. A hold comes just before its holder. */
export function parseQueue(names: readonly string[]): LockNode[] {
  return names
    .flatMap((name) => parseNode(name) ?? [])
    .sort((a, b) => a.sequence - b.sequence || (b.until ?? 0) - (a.until ?? 0));
}

/** A node's data. A hold also has its holder's token. */
export function describeOwner(fencingToken?: number): string {
  return JSON.stringify({ host: hostname(), pid: process.pid, fencingToken });
}

/** Reads a node's data, which may be another library's. */
export function parseOwner(data: string): LockHolder {
  try {
    const { host, pid, fencingToken } = JSON.parse(data) as Record<string, unknown>;
    return {
      ...(typeof host === 'string' && { host }),
      ...(typeof pid === 'number' && { pid }),
      ...(typeof fencingToken === 'number' && { fencingToken }),
    };
  } catch {
    return /^[\w.:-]{1,255}$/.test(data) ? { host: data } : {}; // Curator writes its IP address.
  }
}
