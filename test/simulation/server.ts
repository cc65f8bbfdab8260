import type { ListedLock, LockRequest, LockState } from 'nestjs-distributed';
import { ModelEpochs } from './epochs.js';
import { EPOCH } from './process.js';
import type { World } from './world.js';

/** What the server says about a request. */
export type Standing = { token: number } | 'busy' | 'lost' | 'revoked' | 'closed';

/** A ticket as the server knows it. The object itself is its id. */
export interface Owner {
  readonly request: LockRequest;
  wake(standing: Standing): void;
}

interface Entry {
  readonly owner: Owner;
  /** 0 while it waits. */
  token: number;
  /** The expiry of its grant or, while it waits, of its place. 0 once no process holds it. */
  expiresAt: number;
  keptUntil: number;
  revoked?: boolean;
  /** Only a lease has one. */
  secret?: string;
  /** Its result was forgotten while it held the key, so it may store none. */
  forgotten?: boolean;
  /** The number of its latest read of the result. */
  lastRead?: number;
}

interface Queue {
  /** Holders first, then waiters. */
  entries: Entry[];
  /** When the server next checks whether a grant has run out. */
  nextCheck: number;
}

const endOf = ({ expiresAt, keptUntil }: Entry) => Math.max(expiresAt, keptUntil);

/** A server that does what the strategy contract says, on the true time. It shares no code with a strategy. */
export class ModelServer {
  /** How far the time that it tells for worker slots is ahead, in milliseconds. */
  clockOffset = 0;
  readonly epochs: ModelEpochs;
  readonly slots = new Map<number, string>();
  readonly ticks = new Map<string, string>();
  readonly #queues = new Map<string, Queue>();
  readonly #results = new Map<string, { result: string; until: number }>();
  /** Those that have queued or been released. None of them can join again. */
  readonly #known = new WeakSet<Owner>();
  readonly #released = new WeakSet<Owner>();
  #lastToken = 0;

  constructor(private readonly world: World) {
    this.epochs = new ModelEpochs(world, () => this.keys());
  }

  get time() {
    return EPOCH + this.world.now;
  }

  get slotTime() {
    return this.time + this.clockOffset;
  }

  /** Joins the queue the first time. After that it renews the place or the grant. */
  ask(owner: Owner): Standing {
    const { key, ttl, queue } = owner.request;
    const expiresAt = this.world.now + ttl;
    let entry = this.#entryOf(owner);
    if (!entry) {
      if (this.#known.has(owner)) return 'lost';
      if (!this.epochs.open) return 'closed';
      entry = { owner, token: 0, expiresAt, keptUntil: 0 };
      const ahead = this.#entries(key);
      if (allow(ahead, entry)) entry.token = ++this.#lastToken;
      else if (!queue) return 'busy';
      this.#known.add(owner);
      if (ahead.push(entry) === 1) this.#queues.set(key, { entries: ahead, nextCheck: 0 });
      this.#entries(key);
    }
    if (entry.revoked) return 'revoked';
    if (entry.expiresAt <= this.world.now) return 'lost';
    entry.expiresAt = expiresAt;
    return entry.token ? { token: entry.token } : 'busy';
  }

  /** As `ask`, unless the key has a result. A request that found one can't take the key later. */
  askUnlessStored(owner: Owner): Standing | { result: string } {
    const result = this.#grantOf(owner) ? undefined : this.stored(owner.request.key)?.result;
    if (result === undefined) return this.ask(owner);
    this.release(owner);
    return { result };
  }

  /** Puts a grant back while the epoch is closed, and tells whether it stands. Of two that conflict, the higher token wins. */
  reclaim(owner: Owner, token: number) {
    if (this.#entryOf(owner)?.token === token) return true;
    if (this.epochs.open || this.#released.has(owner)) return false;
    const { key, kind, ttl } = owner.request;
    const others = this.#entries(key).filter((entry) => entry.owner !== owner);
    // Old data doesn't tell which holders of a limited lock have left since, so all of them stay.
    const conflicts = (entry: Entry) => entry.token > 0 && (kind === 'exclusive' || entry.owner.request.kind !== kind);
    if (others.some((entry) => conflicts(entry) && entry.token > token)) return false;
    const grant = { owner, token, expiresAt: this.world.now + ttl, keptUntil: 0 };
    this.#queues.set(key, { entries: [grant, ...others.filter((entry) => !conflicts(entry))], nextCheck: 0 });
    return true;
  }

  reserve(owner: Owner, count: number) {
    return this.#grantOf(owner) && (this.#lastToken += count) - count + 1;
  }

  release(owner: Owner) {
    this.#known.add(owner);
    this.#released.add(owner);
    const entry = this.#entryOf(owner);
    if (entry) entry.expiresAt = 0;
    this.#entries(owner.request.key);
  }

  keep(owner: Owner, ms: number) {
    const grant = this.#grantOf(owner);
    if (grant) grant.keptUntil = Math.max(grant.keptUntil, this.world.now + ms);
    return grant !== undefined;
  }

  makeLease(owner: Owner, secret: string, ms: number) {
    const grant = this.#grantOf(owner);
    if (grant) Object.assign(grant, { secret, expiresAt: 0, keptUntil: this.world.now + ms });
    return this.#entryOf(owner)?.secret !== undefined;
  }

  changeLease(key: string, token: number, secret: string | undefined, ms: number) {
    const lease = this.#entries(key).find((entry) => entry.secret && entry.secret === secret && entry.token === token);
    if (lease) lease.keptUntil = this.world.now + ms;
    this.#entries(key);
    return lease !== undefined;
  }

  /** `number` counts the holder's reads, so that one which arrives late doesn't undo a later `forgetResult`. */
  readResult(owner: Owner, number: number) {
    const entry = this.#entryOf(owner);
    if (entry && number > (entry.lastRead ?? 0)) Object.assign(entry, { lastRead: number, forgotten: false });
    return this.stored(owner.request.key)?.result;
  }

  storeResult(owner: Owner, result: string, ms: number, release: boolean) {
    const { key } = owner.request;
    const grant = this.#grantOf(owner);
    if (grant && !grant.forgotten) this.#results.set(key, { result, until: this.world.now + ms });
    if (release) this.release(owner);
    return this.stored(key)?.result === result ? 'stored' : grant ? 'forgotten' : 'lost';
  }

  forgetResult(key: string) {
    const had = this.stored(key) !== undefined;
    this.#results.delete(key);
    for (const entry of this.#entries(key)) if (entry.token) entry.forgotten = true;
    return had;
  }

  stored(key: string) {
    const stored = this.#results.get(key);
    return stored && stored.until > this.world.now ? stored : undefined;
  }

  revoke(key: string, token: number | undefined) {
    const holders = this.#entries(key).filter((entry) => entry.token && entry.token === (token ?? entry.token));
    for (const holder of holders) {
      Object.assign(holder, { revoked: true, keptUntil: 0 });
      holder.owner.wake('revoked');
    }
    this.#entries(key);
    return holders.map((holder) => holder.token);
  }

  inspect(key: string): LockState {
    const entries = this.#entries(key);
    const holders = entries.filter(({ token }) => token).map(({ token }) => ({ fencingToken: token }));
    return { holders, waiting: entries.length - holders.length };
  }

  list(prefix: string, limit: number): ListedLock[] {
    const locks = this.keys().flatMap((key) => (key.startsWith(prefix) ? [{ key, ...this.inspect(key) }] : []));
    return locks.sort((a, b) => b.waiting - a.waiting).slice(0, limit);
  }

  /** Loses all but its last token, which real servers take from the clock. After a flush it still knows who listens. */
  loseData(how: 'flush' | 'restart') {
    for (const data of [this.#queues, this.#results, this.slots, this.ticks]) data.clear();
    this.epochs.lose(how === 'flush');
  }

  /** Copies its data, as a replica that then falls behind. It returns what makes that copy the server's. */
  replicate() {
    const queues = [...this.#queues].map(
      ([key, { entries }]) => [key, entries.map((entry) => ({ ...entry }))] as const,
    );
    const [results, slots, ticks] = [[...this.#results], [...this.slots], [...this.ticks]];
    return () => {
      this.loseData('restart');
      for (const [key, entries] of queues) this.#queues.set(key, { entries, nextCheck: 0 });
      for (const [key, result] of results) this.#results.set(key, result);
      for (const [slot, record] of slots) this.slots.set(slot, record);
      for (const [key, record] of ticks) this.ticks.set(key, record);
    };
  }

  /** The keys that are held or waited for. */
  keys() {
    return [...this.#queues.keys()].filter((key) => this.#entries(key).length > 0);
  }

  #entryOf(owner: Owner) {
    return this.#entries(owner.request.key).find((entry) => entry.owner === owner);
  }

  #grantOf(owner: Owner) {
    const entry = this.#entryOf(owner);
    return entry?.token && !entry.revoked && entry.expiresAt > this.world.now ? entry : undefined;
  }

  /** A key's entries, after those whose time is up have gone and those whose turn it is have been granted. */
  #entries(key: string): Entry[] {
    const { now } = this.world;
    const queue = this.#queues.get(key);
    if (!queue) return [];
    const entries = (queue.entries = queue.entries.filter((entry) => endOf(entry) > now));
    if (entries.length === 0) this.#queues.delete(key);
    for (let place = 0; place < entries.length && this.epochs.open; place++) {
      const entry = entries[place]!;
      if (entry.token) continue;
      const ahead = entries.slice(0, place);
      if (!allow(ahead, entry)) {
        const nextCheck = Math.min(...ahead.map(endOf));
        if (queue.nextCheck <= now || nextCheck < queue.nextCheck)
          this.world.at((queue.nextCheck = nextCheck), () => this.#entries(key));
        break;
      }
      entry.token = ++this.#lastToken;
      entry.expiresAt = now + entry.owner.request.ttl;
      entry.owner.wake({ token: entry.token });
    }
    return entries;
  }
}

function allow(ahead: Entry[], { owner: { request } }: Entry) {
  const alike = ahead.every(({ token, owner }) => token && owner.request.kind === request.kind);
  return alike && (request.kind === 'shared' || ahead.length < request.limit);
}
