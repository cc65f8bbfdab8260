import { createHash, randomBytes } from 'node:crypto';
import type { Redis } from 'ioredis';
import type { Grace } from '../../../core/server/recovery.js';
import { isOnLoopback } from '../connection/client-settings.js';
import { isMissingScript } from '../connection/failures.js';
import type { Script } from '../connection/script.js';
import type { StepArgs } from '../connection/step-queue.js';
import { siblingOf } from '../names.js';

/**
 * How long a server on loopback stays closed if no process remembers it, in milliseconds. The first covers the pause between
 * two attempts to reconnect there. The second is for a server that has old data, or on which nobody can listen.
 */
const NEW_SERVER_PAUSE = 200;
const LONGER_PAUSE = 700;

type ReadReply = [id: string, closedFor: number, until: number, stale: 0 | 1, ...identities: [string, string, string]];
type History = [uptime: number, wasReplica: 0 | 1, hasTokens: 0 | 1];

/** What one check has found in one record. */
export interface Sighting {
  readonly record: EpochRecord;
  readonly id: string;
  readonly closedFor: number;
  /** When it opens at the latest, by the server's clock. */
  readonly until: number;
  /** Whether the server may have locks from before it that have been released since. */
  readonly stale: boolean;
  /** The run id and the marker of the server on which it began. Either may be ''. */
  readonly beganOn: string;
  readonly marker: string;
  /** The run id of the server that has answered, or '' if it won't tell. */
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
  readonly key: string;

  /** The record is in the hash slot of the token counter `counter`. */
  constructor(
    private readonly counter: string,
    private readonly script: Script,
  ) {
    this.key = siblingOf(counter, 'epoch');
  }

  /** Reads the epoch, or begins one. `last` is what the last check found in the server's records. */
  async check(last: readonly Sighting[], at: Circumstances): Promise<Sighting> {
    const known = last.find(({ record }) => record.key === this.key);
    // A record that was kept under another key until now still tells which server it was on.
    const previous = known ?? last[0];
    const { client, grace } = at;
    // A server that has refused INFO is not asked again, unless it may be another by now.
    const withInfo = at.suspicious || previous?.runId !== '';
    let found = await this.#read(client, withInfo);
    if (found.id === '' || Number(found.id) < Number(known?.id) || (await this.#isFromOtherServer(found, at))) {
      const closedAtLeast = at.remembers ? grace.ms : await this.#pauseForNewcomer(found.id !== '', at);
      const identity = [found.runId, await this.#leaveMarker(client)];
      await this.#run(client, ['begin', found.id, known?.id ?? '', ...identity, grace.ms, closedAtLeast]);
      found = await this.#read(client, withInfo);
      // The record has gone again since.
      if (found.id === '') return this.check(last, at);
    }
    if (found.closedFor > 0 && found.id !== known?.id && at.remembers) {
      const news = (await this.#isIntact(previous, found.runId, at)) ? 'intact' : 'broken';
      await this.#run(client, ['report', found.id, news]);
    }
    return found;
  }

  async checkIn(client: Redis, id: string): Promise<void> {
    await this.#run(client, ['report', id, 'checkedIn']);
  }

  async #read(client: Redis, withInfo: boolean): Promise<Sighting> {
    const reply = await this.#run<ReadReply>(client, ['read', withInfo ? 1 : 0]);
    const [id, closedFor, until, stale, beganOn, marker, runId] = reply;
    return { record: this, client, id, closedFor, until, stale: stale === 1, beganOn, marker, runId };
  }

  async #isFromOtherServer({ beganOn, marker, runId }: Sighting, at: Circumstances): Promise<boolean> {
    if (beganOn && runId) return beganOn !== runId;
    return at.suspicious && marker !== '' && !(await this.#hasMarker(at.client, marker));
  }

  /** Whether the server only had its keys removed. Every process then still listens, so the last to check in opens the epoch. */
  async #isIntact(previous: Sighting | undefined, runId: string, at: Circumstances): Promise<boolean> {
    if (!previous) return at.resharded;
    if (previous.client !== at.client || previous.closedFor > 0 || !at.seesListeners || at.hasShards) return false;
    return runId ? runId === previous.runId : previous.marker !== '' && this.#hasMarker(at.client, previous.marker);
  }

  /**
   * How long an epoch stays closed if a process that has just started begins it. That process can't tell a loss from a server
   * that nobody has used. If a running process knows better, its report makes the epoch last the whole grace.
   */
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
      if (isMissingScript(error)) return false;
      throw error;
    }
  }

  async #run<Reply>(client: Redis, step: StepArgs): Promise<Reply> {
    const [reply] = (await this.script.run(client, [this.counter, this.key], [step])) as unknown[];
    if (typeof reply === 'string') throw Object.assign(new Error(reply), { name: 'ReplyError' });
    return reply as Reply;
  }
}
