import { LinkedQueue } from '../linked-queue.js';
import type { Alarm, Alarms } from './alarms.js';

/**
 * Whose request it is, the most urgent first. A `withdrawal` is the release of a waiter who gave up. A call is `under way` once
 * its first request has had its turn, or if it is made inside a lock.
 */
export type Priority = 'holder' | 'release' | 'withdrawal' | 'under way' | 'new';

/** A request that waits for its turn. */
export interface Job {
  /** Sends the request and takes a permit for it, unless its caller has given up. */
  send(): void;
}

/**
 * While others wait, a request that is unanswered for two such periods no longer counts against the limit. So one silent shard
 * can't stop the requests for the others.
 */
const PERIOD = 500;

/** Counts the requests that have yet to be answered. A permit is the number of the period in which it was taken. */
class Unanswered {
  recent = 0;
  older = 0;

  freeOf(limit: number): number {
    return limit - this.recent - this.older;
  }
}

/** Keys take turns, so that a crowd on one key doesn't hold up the others. Each key's jobs keep their order. */
class Lane {
  /** In the order of their turns. A key that has only one job needs no queue. */
  readonly #byKey = new Map<string, Job | LinkedQueue<Job>>();
  /** Kept between turns, since a new iterator would step over every deleted entry again. */
  #turns: Iterator<[string, Job | LinkedQueue<Job>], never> | undefined;

  constructor(readonly unanswered: Unanswered) {}

  get empty(): boolean {
    return this.#byKey.size === 0;
  }

  add(key: string, job: Job): void {
    const waiting = this.#byKey.get(key);
    if (!waiting) this.#byKey.set(key, job);
    else if (waiting instanceof LinkedQueue) waiting.join(job);
    else {
      const jobs = new LinkedQueue<Job>();
      jobs.join(waiting);
      jobs.join(job);
      this.#byKey.set(key, jobs);
    }
  }

  /** It must not be empty. */
  next(): Job {
    const [key, waiting] = (this.#turns ??= this.#byKey.entries() as Iterator<[string, Job], never>).next().value;
    this.#byKey.delete(key);
    if (waiting instanceof LinkedQueue && waiting.size > 1) this.#byKey.set(key, waiting);
    if (this.empty) this.#turns = undefined;
    return waiting instanceof LinkedQueue ? waiting.shift()! : waiting;
  }
}

/**
 * Decides which request goes to a server next. Holders' requests, releases and calls may each have `limit` unanswered. The rest
 * wait here, where giving up costs nothing, and no new call is sent while a more urgent request waits. Only renewals never wait:
 * with those limits, the server is never far behind.
 */
export class Scheduler implements Alarm {
  dueAt = 0;
  heapIndex = -1;
  limit = Infinity;
  readonly #counts = [new Unanswered(), new Unanswered(), new Unanswered()] as const;
  readonly #lanes: Record<Priority, Lane> = {
    holder: new Lane(this.#counts[0]),
    release: new Lane(this.#counts[1]),
    withdrawal: new Lane(this.#counts[1]),
    'under way': new Lane(this.#counts[2]),
    new: new Lane(this.#counts[2]),
  };
  #waiting = 0;
  #period = 0;
  #drainIsDue = false;

  constructor(private readonly alarms: Alarms) {}

  /** How many such requests may be sent now, without overtaking any. */
  room(priority: Priority): number {
    if (this.#waiting === 0) return this.#unansweredOf(priority).freeOf(this.limit);
    const lane = this.#lanes[priority];
    return lane.empty ? this.#freeFor(lane) : 0;
  }

  take(priority: Priority): number {
    this.#unansweredOf(priority).recent++;
    return this.#period;
  }

  giveBack(priority: Priority, permit: number): void {
    const unanswered = this.#unansweredOf(priority);
    if (permit === this.#period) unanswered.recent--;
    else if (permit === this.#period - 1) unanswered.older--;
    if (this.#drainIsDue || this.#waiting === 0) return;
    this.#drainIsDue = true;
    // Not at once: a strategy is in the middle of reporting an answer.
    void Promise.resolve().then(() => this.#drain());
  }

  /** Has `job` sent now if there is room, and otherwise in its turn. */
  submit(priority: Priority, key: string, job: Job): void {
    if (this.room(priority) > 0) return job.send();
    if (this.heapIndex < 0) this.alarms.set(this, performance.now() + PERIOD);
    this.#waiting++;
    this.#lanes[priority].add(key, job);
  }

  ring(now: number): void {
    this.#period++;
    for (const count of this.#counts) [count.older, count.recent] = [count.recent, 0];
    this.alarms.set(this, now + PERIOD);
    this.#drain();
  }

  /** Drops every job that waits here. */
  clear(): void {
    for (const lane of Object.values(this.#lanes)) while (!lane.empty) lane.next();
    this.#waiting = 0;
  }

  /** Every call comes here several times, and comparing is quicker than looking the lane up. */
  #unansweredOf(priority: Priority): Unanswered {
    return this.#counts[priority === 'new' || priority === 'under way' ? 2 : priority === 'holder' ? 0 : 1];
  }

  #freeFor(lane: Lane): number {
    const lanes = this.#lanes;
    if (lane === lanes.withdrawal && !lanes.release.empty) return 0;
    if (lane === lanes.new && !(lanes.holder.empty && lanes.release.empty && lanes['under way'].empty)) return 0;
    return lane.unanswered.freeOf(this.limit);
  }

  #drain(): void {
    this.#drainIsDue = false;
    for (const lane of Object.values(this.#lanes)) {
      while (!lane.empty && this.#freeFor(lane) > 0) {
        this.#waiting--;
        lane.next().send();
      }
    }
    if (this.#waiting === 0) this.alarms.clear(this);
  }
}
