import { randomBytes } from 'node:crypto';
import { hostname } from 'node:os';
import { invalid } from '../../core/option-checks.js';

/** A hash tag: the text between the first `{` and the next `}`, which alone decides a key's hash slot. */
const HASH_TAG = /^[^{]*\{[^}]+\}/;

const MAY_NEED_ESCAPES = /[%{}\ud800-\udfff]/;

const HELPERS = ['queue', 'seen', 'shares', 'tokens'];

/** The names of one application in Redis, and of all that it stores there. They are a released format. */
export class Names {
  /** A new name for this application in this process. It ends each of its owners, and its channel. */
  readonly process = `${randomBytes(9).toString('base64url')}/${process.pid}/${hostname()}`;
  /**
   * What ends the channels that a process shares with others. The first is its namespace's. With a `prefix`, the second is
   * shared with all who use the same locks, in any namespace. They name the database, since channels know no databases.
   */
  readonly audiences: readonly string[];
  /** What a helper key has before and after its lock's name. Either way it shares that lock's hash slot. */
  readonly around: readonly [string, string];
  readonly counter: string;
  readonly workers: string;
  /** The records of scheduled jobs. Like results, they belong to the locks' keys, so they follow `prefix`. */
  readonly ticks: string;
  /** Whether a hash tag in `keyPrefix` puts all counters into one hash slot. */
  readonly oneHashSlot: boolean;
  /** A lock that no key can name, for trying things out. */
  readonly scratch: string;
  readonly #base: string;
  readonly #locks: string;

  /** `prefix` moves only the locks: worker slots follow the namespace, or changing it would repeat ids. */
  constructor(keyPrefix: string, namespace: string | undefined, prefix: string | undefined, database = 0) {
    this.#base = keyPrefix + (namespace === undefined ? '' : `${namespace}:`);
    this.#locks = prefix === undefined ? `${this.#base}lock:` : keyPrefix + prefix;
    const tagged = HASH_TAG.test(this.#locks);
    if (!tagged && /[{}]/.test(this.#locks))
      throw invalid('The prefix of Redis keys', this.#locks, 'free of braces, or hold a whole hash tag such as {app}');
    this.around = tagged ? ['', '{}:'] : ['{', '}:'];
    this.oneHashSlot = HASH_TAG.test(this.#base);
    this.counter = this.counterTagged('fence');
    this.workers = `${this.#base}{snowflake}:workers`;
    this.ticks = `${this.#locks}%ticks`;
    this.scratch = `${this.#locks}%`;
    this.audiences = [...new Set([`${this.#base}lock:`, this.#locks])].map((locks) => `all:${database}:${locks}`);
  }

  /** Lone surrogates are encoded too, since UTF-8 would turn them all into one character. */
  lock(key: string): string {
    return this.#locks + (MAY_NEED_ESCAPES.test(key) ? key.replace(/[%{}\p{Surrogate}]/gu, escape) : key);
  }

  /** The key whose lock, or whose queue or Redlock waiters, are stored under `name`. Any other name has none. */
  keyOf(name: string): string | undefined {
    const [before, after] = [this.around[0], this.around[1] + (name.endsWith('waiters') ? 'waiters' : 'queue')];
    const lock = name.startsWith(before) && name.endsWith(after) ? name.slice(before.length, -after.length) : name;
    const key = lock.slice(this.#locks.length).replace(/%(?:u([\dA-F]{4})|(25|7B|7D))/g, unescape);
    return key !== '' && this.lock(key) === lock ? key : undefined;
  }

  /** A pattern for SCAN that matches at least the locks and queues of all keys that begin with `prefix`. */
  pattern(prefix: string): string {
    // The prefix may end in half a surrogate pair. That half is escaped if it stands alone, but not if a key completes it.
    const start = this.lock(prefix.replace(/[\ud800-\udbff]$/, '')).replace(/[*?[\]\\]/g, '\\$&');
    return `${this.around[0] && '*'}${start}*`;
  }

  helpers(lock: string): string[] {
    return HELPERS.map((name) => this.helper(lock, name));
  }

  helper(lock: string, name: string): string {
    return this.around[0] + lock + this.around[1] + name;
  }

  counterTagged(tag: string): string {
    return `${this.#base}{${tag}}:token`;
  }
}

/** A key in the hash slot of a token counter: the record of an epoch, or the sign that this hash slot is in use. */
export function siblingOf(counter: string, name: 'epoch' | 'used'): string {
  return counter.slice(0, -'token'.length) + name;
}

export function prefixOf(where: string, prefix: unknown): string | undefined {
  if (prefix === undefined || typeof prefix === 'string') return prefix;
  throw invalid(`prefix in ${where}`, prefix, 'a string');
}

function escape(character: string): string {
  const hex = character.charCodeAt(0).toString(16).toUpperCase();
  return hex.length === 2 ? `%${hex}` : `%u${hex}`;
}

function unescape(_: string, long: string | undefined, short: string): string {
  return String.fromCharCode(parseInt(long ?? short, 16));
}
