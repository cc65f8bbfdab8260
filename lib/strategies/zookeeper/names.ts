import { hostname } from 'node:os';
import type { LockRequest } from '../../core/strategy.js';

// The stored format: how keys, requests and their owners are written in ZooKeeper. Other versions and Curator read it.

/** What ZooKeeper refuses in a path. It judges UTF-16 units, so it refuses every character above U+FFFF too. */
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

/** The key that `encode` gives this step for, if there is one. */
export function decode(step: string): string | undefined {
  if (!step.includes('%')) return step;
  try {
    const key = step.replace(/%u([\dA-F]{4})|(?:%[\dA-F]{2})+/g, (found, unit?: string) =>
      unit ? String.fromCharCode(Number.parseInt(unit, 16)) : decodeURIComponent(found),
    );
    return encode(key) === step ? key : undefined;
  } catch {
    return undefined;
  }
}

export interface Paths {
  /** Where the lock queues are. It is empty for the top of the tree. */
  readonly root: string;
  /** Where the rest is. */
  readonly home: string;
  /** Where the rest is if `home` can't be created. No key's step begins with `%n`, so this is no lock's path. */
  readonly fallbackHome: string;
}

export function pathsFor(chroot: string, chosenRoot: string | undefined, namespace: string | undefined): Paths {
  const step = namespace === undefined ? '' : `/${encode(namespace)}`;
  const root = chroot + (chosenRoot ?? `${step}/locks`);
  return {
    root,
    home: `${chroot}${step}/nestjs-distributed`,
    fallbackHome: `${root}/%nestjs-distributed${step.replace('/', '-')}`,
  };
}

export const lockPathOf = (root: string, key: string): string => `${root}/${encode(key)}`;

/** The data of a lock's path that this package made, and may therefore remove. */
export const OUR_PATH = 'nestjs-distributed';

/** A child of a lock's path, as its name describes it. */
export interface LockNode {
  readonly name: string;
  /** The name without its sequence number. */
  readonly stem: string;
  readonly sequence: number;
  readonly kind: LockRequest['kind'];
  readonly limit: number;
  /** Only on a hold, the persistent node of `holdAtLeast` or a lease: when it ends, on the server's clock. */
  readonly until: number | undefined;
}

const NODE = /(?:-(shared)-|-limit(\d+)-|-until(\d+)-)?lock-(\d{10})$/;
const SEQUENCE_DIGITS = 10;
const UUID_LENGTH = 36;
/** The server's 32-bit counter repeats this number, or turns negative, so it no longer orders anything. */
const LAST_SEQUENCE = 2 ** 31 - 1;

/** The name of a request's node, to which the server adds the sequence number. */
export function requestStem(uuid: string, { kind, limit }: LockRequest): string {
  if (kind === 'exclusive') return `_c_${uuid}-lock-`;
  return kind === 'shared' ? `_c_${uuid}-shared-lock-` : `_c_${uuid}-limit${limit}-lock-`;
}

/** What a request's node adds to a listing: its name, and four bytes that give the name's length. */
export function listedBytes(request: LockRequest): number {
  return requestStem('', request).length + UUID_LENGTH + SEQUENCE_DIGITS + 4;
}

/** A hold has its holder's sequence number, and so its place in the queue, for Curator too. */
export function holdName(uuid: string, until: number, holder: LockNode): string {
  return `_c_${uuid}-until${until}-lock-${holder.name.slice(-SEQUENCE_DIGITS)}`;
}

/** The name of a hold's entry in the index. */
export function indexEntryOf(hold: string): string | undefined {
  const [, uuid, until] = /^_c_(.{36})-until(\d+)-lock-/.exec(hold) ?? [];
  return uuid && `${until}-${uuid}`;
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

/** What the data of a request's node or a hold can say. */
export interface NodeData {
  readonly host?: string;
  readonly pid?: number;
  /** On a request whose process lets go once `revoked` is set. */
  readonly revocable?: boolean;
  readonly revoked?: boolean;
  /** On a hold: its holder's token. */
  readonly fencingToken?: number;
  readonly lease?: boolean;
  /** On a lease that has a secret: the hash of it that the core gave. */
  readonly secretHash?: string;
  /** On a lease's node that has been replaced: its successor's name. */
  readonly next?: string;
}

const FIELD_TYPES: Record<string, string> = {
  host: 'string',
  pid: 'number',
  revocable: 'boolean',
  revoked: 'boolean',
  fencingToken: 'number',
  lease: 'boolean',
  secretHash: 'string',
  next: 'string',
} satisfies Record<keyof NodeData, string>;

const stringify = (data: NodeData): string => JSON.stringify(data);

export const describeRequest = (): string => stringify({ host: hostname(), pid: process.pid, revocable: true });
export const describeRevoked = (request: NodeData): string => stringify({ ...request, revoked: true });
export const describeHold = (fencingToken: number): string =>
  stringify({ host: hostname(), pid: process.pid, fencingToken });
export const describeLease = ({ fencingToken, secretHash }: NodeData, next?: string): string =>
  stringify({ lease: true, fencingToken, secretHash, next });

/** Reads a node's data, which may be another library's. */
export function parseData(data: string): NodeData {
  try {
    const fields = Object.entries(JSON.parse(data) as object);
    return Object.fromEntries(fields.filter(([name, value]) => typeof value === FIELD_TYPES[name]));
  } catch {
    return /^[\w.:-]{1,255}$/.test(data) ? { host: data } : {}; // Curator writes its IP address.
  }
}
