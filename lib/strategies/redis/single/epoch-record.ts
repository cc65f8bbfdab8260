import { createHash, randomBytes } from 'node:crypto';
import type { Redis } from 'ioredis';
import type { Grace } from '../../../core/server/recovery.js';
import { isOnLoopback } from '../connection/client-settings.js';
import { isRefusal } from '../connection/failures.js';
import type { Script } from '../connection/script.js';

/**
 * How long a server on loopback stays closed if no process remembers it, in milliseconds. The first covers the pause between
 * two attempts to reconnect there. The second is for a server that has old data, or on which nobody can listen.
 */
const NEW_SERVER_PAUSE = 200;
const LONGER_PAUSE = 700;

type Stored = [
  id: string,
  closedFor: number,
  until: number,
  stale: 0 | 1,
  server: string,
  marker: string,
  runId: string,
];
type History = [uptime: number, wasReplica: 0 | 1, hasTokens: 0 | 1];

/** What one check has found in one record. */
export interface Sighting {
  readonly id: string;
  readonly closedFor: number;
  /** When it opens at the latest, by the server's clock. */
  readonly until: number;
  /** Whether the server may have locks from before it that have been released since. */
  readonly stale: boolean;
  readonly marker: string;
  readonly runId: string;
  readonly client: Redis;
}

/** What a process knows as it checks. */
export interface Circumstances {
  readonly client: Redis;
  readonly grace: Grace;
  /** Whether the server may be another than at the last check. */
  readonly suspicious: boolean;
  /** Whether this process has been running, and so may hold something. */
  readonly remembers: boolean;
  /** Whether a script can count the processes that listen. */
  readonly seesListeners: boolean;
  /** Whether the server has just become a master by resharding, which loses nothing. */
  readonly resharded: boolean;
  /** Whether several shards are behind the address. None of them need see every listener. */
  readonly hasShards: boolean;
}

/**
 * The record of one master's epoch. A server is told from another by its run id. Where `INFO` is refused, a marker serves
 * instead: a script that does nothing. A flush leaves it in the script cache, but from Redis 7 on no restart keeps it and no
 * replica has it. Older versions copy that cache in a full sync.
 */
export class EpochRecord {
  constructor(
    readonly key: string,
    /** A token counter in the same hash slot. */
    private readonly counter: string,
    private readonly script: Script,
  ) {}

  /**
   * Reads the epoch, or begins one. `known` is what this record held at the last check, and `previous` is that or, if
   * the record has been kept under another key, what that one held.
   */
  async check(known: Sighting | undefined, previous: Sighting | undefined, at: Circumstances): Promise<Sighting> {
    const { client, grace } = at;
    const read = (): Promise<Stored> => this.#run(client, ['read', at.suspicious || previous?.runId !== '' ? 1 : 0]);
    let stored = await read();
    const [found, , , , server, marker, runId] = stored;
    const isForeign = async (): Promise<boolean> =>
      server && runId ? server !== runId : at.suspicious && marker !== '' && !(await this.#hasMarker(client, marker));
    const isLost = found === '' || Number(found) < Number(known?.id) || (await isForeign());
    if (isLost) {
      const closedAtLeast = at.remembers ? grace.ms : await this.#pauseForNewcomer(found !== '', at);
      const identity = [runId, await this.#leaveMarker(client)];
      await this.#run(client, ['begin', found, known?.id ?? '', ...identity, grace.ms, closedAtLeast]);
      stored = await read();
      // The record has gone again since.
      if (stored[0] === '') return this.check(known, previous, at);
    }
    const [id, closedFor, until, stale, , presentMarker] = stored;
    if (closedFor > 0 && id !== known?.id && at.remembers)
      await this.#run(client, ['report', id, (await this.#isIntact(previous, runId, at)) ? 'intact' : 'broken']);
    return { id, closedFor, until, stale: stale === 1, marker: presentMarker, runId, client };
  }

  async checkIn(client: Redis, id: string): Promise<void> {
    await this.#run(client, ['report', id, 'checkedIn']);
  }

  /** Whether the server only had its keys removed. Every process then still listens, so the last to check in opens the epoch. */
  async #isIntact(previous: Sighting | undefined, runId: string, at: Circumstances): Promise<boolean> {
    if (!previous) return at.resharded;
    if (previous.client !== at.client || previous.closedFor > 0 || !at.seesListeners || at.hasShards) return false;
    return runId ? runId === previous.runId : previous.marker !== '' && this.#hasMarker(at.client, previous.marker);
  }

  /** A process that has just started can't tell a loss from a server that nobody has used. One that remembers overrules it. */
  async #pauseForNewcomer(hasOldEpoch: boolean, { client, grace, seesListeners }: Circumstances): Promise<number> {
    const [uptime, wasReplica, hasTokens] = await this.#run<History>(client, ['history']);
    // Only instances that keep no epoch have issued those tokens, and they would put nothing back.
    if (hasTokens && !hasOldEpoch) return 0;
    if (grace.given || !isOnLoopback(client) || (hasOldEpoch && wasReplica)) return grace.ms;
    if (hasOldEpoch || !seesListeners) return LONGER_PAUSE;
    // The uptime is rounded to whole seconds.
    return uptime >= 2 ? 0 : NEW_SERVER_PAUSE;
  }

  /** Returns the marker's digest, or '' if the server doesn't keep scripts where we find them again. */
  async #leaveMarker(client: Redis): Promise<string> {
    const source = `return 1 -- ${randomBytes(12).toString('hex')}`;
    const marker = createHash('sha1').update(source).digest('hex');
    const [, isKept] = await Promise.all([client.eval(source, 1, this.key), this.#hasMarker(client, marker)]);
    return isKept ? marker : '';
  }

  async #hasMarker(client: Redis, marker: string): Promise<boolean> {
    try {
      await client.evalsha(marker, 1, this.key);
      return true;
    } catch (error) {
      if (isRefusal(error) && (error as Error).message.startsWith('NOSCRIPT')) return false;
      throw error;
    }
  }

  async #run<Reply>(client: Redis, step: (string | number)[]): Promise<Reply> {
    const [reply] = (await this.script.run(client, [this.counter, this.key], [step])) as unknown[];
    if (typeof reply === 'string') throw Object.assign(new Error(reply), { name: 'ReplyError' });
    return reply as Reply;
  }
}
