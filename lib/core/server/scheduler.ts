import { LinkedQueue } from '../linked-queue.js';
import type { Alarm, Alarms } from './alarms.js';

/** While others wait, a request that is unanswered for two such periods stops counting: its shard may be the only silent one. */
const PERIOD = 500;

/** Sends a request and takes a permit for it, unless its caller has given up. */
type Job = () => void;

interface KeyJobs {
  readonly key: string;
  readonly jobs: LinkedQueue<Job>;
}

/**
 * Limits the requests that a server has yet to answer. The rest wait here, where giving up costs nothing. Keys take turns,
 * so that a crowd on one key doesn't hold up the others, and each key's requests keep their order.
 */
export class Throttle implements Alarm {
  dueAt = 0;
  heapIndex = -1;
  limit = Infinity;
  readonly #urgent = new LinkedQueue<Job>();
  readonly #rotation = new LinkedQueue<KeyJobs>();
  readonly #byKey = new Map<string, KeyJobs>();
  /** A permit is the number of the period in which it was taken. These count the present one's and the last one's. */
  #period = 0;
  #recent = 0;
  #older = 0;
  #scheduled = false;
  #stopped = false;

  constructor(private readonly alarms: Alarms) {}

  /** How many requests may be sent now, without overtaking any. */
  get room(): number {
    return this.#backlog ? 0 : this.limit - this.#recent - this.#older;
  }

  take(): number {
    this.#recent++;
    return this.#period;
  }

  giveBack(permit: number): void {
    if (permit === this.#period) this.#recent--;
    else if (permit === this.#period - 1) this.#older--;
    if (this.#scheduled || !this.#backlog) return;
    this.#scheduled = true;
    // Not at once: a strategy is in the middle of reporting an answer.
    void Promise.resolve().then(() => this.#drain());
  }

  enqueue(key: string, urgent: boolean, job: Job): void {
    if (this.heapIndex < 0) this.alarms.set(this, performance.now() + PERIOD);
    if (urgent) return void this.#urgent.join(job);
    let waiting = this.#byKey.get(key);
    if (!waiting) {
      this.#byKey.set(key, (waiting = { key, jobs: new LinkedQueue() }));
      this.#rotation.join(waiting);
    }
    waiting.jobs.join(job);
  }

  ring(now: number): void {
    this.#period++;
    this.#older = this.#recent;
    this.#recent = 0;
    this.alarms.set(this, now + PERIOD);
    this.#drain();
  }

  /** Sends nothing more of what waits here. */
  stop(): void {
    this.#stopped = true;
  }

  get #backlog(): boolean {
    return this.#urgent.size + this.#rotation.size > 0;
  }

  #drain(): void {
    this.#scheduled = false;
    while (this.#backlog && this.#recent + this.#older < this.limit && !this.#stopped) this.#next()();
    if (!this.#backlog) this.alarms.clear(this);
  }

  #next(): Job {
    if (this.#urgent.size > 0) return this.#urgent.shift()!;
    const waiting = this.#rotation.shift()!;
    if (waiting.jobs.size > 1) this.#rotation.join(waiting);
    else this.#byKey.delete(waiting.key);
    return waiting.jobs.shift()!;
  }
}
