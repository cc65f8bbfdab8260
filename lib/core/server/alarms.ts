import { totalSuspension } from './suspension.js';

/** Something that wants to be called at a moment on the monotonic clock. The two fields belong to `Alarms`. */
export interface Alarm {
  dueAt: number;
  /** Its index in the heap, or -1. */
  heapIndex: number;
  ring(now: number): void;
}

/** A usual call sets no alarm nearer than this, so it doesn't move the timer. No longer pause goes unnoticed. */
const LONGEST_SLEEP = 250;
/** A timer that is this late shows that the event loop was blocked. */
const LATE = 20;

/** One timer for all of an application's locks, over a binary heap. A timer for each costs more time and memory. */
export class Alarms {
  /** For how many milliseconds in all this process is known to have read no answers, while an alarm was set. */
  paused = 0;
  /** Called before the alarms ring if the machine has been suspended. */
  onResume: (() => void) | undefined;
  #suspended = 0;
  #heap: Alarm[] = [];
  /** A timer that a test has faked may never fire once the real ones are back. */
  #armedWith = setTimeout;
  #armedAt = 0;
  #timer: NodeJS.Timeout | undefined;
  #armedFor = Infinity;
  #stopped = false;

  /** Sets `alarm`, or moves it. `Infinity` clears it. */
  set(alarm: Alarm, dueAt: number): void {
    if (dueAt === Infinity || this.#stopped) return this.clear(alarm);
    alarm.dueAt = dueAt;
    this.#settle(alarm, alarm.heapIndex < 0 ? this.#heap.length : alarm.heapIndex);
    if (dueAt < this.#armedFor || this.#armedWith !== setTimeout) this.#arm(this.#heap[0]!.dueAt);
    else if (this.#heap.length === 1) this.#timer?.ref();
  }

  /** Calls `ring` after `ms`, unless the alarm that this returns is cleared. */
  after(ms: number, ring: () => void): Alarm {
    const alarm = { dueAt: 0, heapIndex: -1, ring };
    this.set(alarm, performance.now() + ms);
    return alarm;
  }

  /** Calls `ring` after `ms` in which this process could read answers, unless the function that it returns is called. */
  afterListening(ms: number, ring: () => void): () => void {
    let paused = this.paused;
    const alarm = this.after(ms, () => {
      const missed = Math.min(this.paused - paused, ms);
      paused = this.paused;
      if (missed > 0) this.set(alarm, performance.now() + missed / 2);
      else ring();
    });
    return () => this.clear(alarm);
  }

  clear(alarm: Alarm): void {
    const { heapIndex } = alarm;
    if (heapIndex < 0) return;
    alarm.heapIndex = -1;
    const last = this.#heap.pop()!;
    if (last !== alarm) this.#settle(last, heapIndex);
    // A test that fakes its timers may count those that are left. A fake has a `clock`.
    else if (heapIndex === 0 && 'clock' in this.#armedWith) this.#arm(Infinity);
    // The next call will need the timer again, so it stays, but no longer keeps the process alive.
    else if (heapIndex === 0) this.#timer?.unref();
  }

  /** Takes alarms again, after `stop`. */
  restart(): void {
    this.#stopped = false;
  }

  /** Clears every alarm, and takes no more. */
  stop(): void {
    this.#stopped = true;
    for (const alarm of this.#heap.splice(0)) alarm.heapIndex = -1;
    this.#arm(Infinity);
  }

  #arm(dueAt: number): void {
    clearTimeout(this.#timer);
    this.#timer = undefined;
    this.#armedFor = dueAt;
    if (dueAt === Infinity) return;
    const now = performance.now();
    this.#armedWith = setTimeout;
    this.#armedAt = now;
    this.#armedFor = Math.min(dueAt, now + LONGEST_SLEEP);
    this.#timer = setTimeout(this.#ring, Math.min(Math.max(1, Math.ceil(dueAt - now)), LONGEST_SLEEP));
  }

  readonly #ring = (): void => {
    const now = performance.now();
    const expected = Math.max(this.#armedAt, this.#armedFor);
    // The pause began at some time during the sleep.
    if (now - expected > LATE) this.paused += now - (this.#armedAt + expected) / 2;
    this.#armedFor = -Infinity;
    try {
      if (this.#suspended !== (this.#suspended = totalSuspension(now))) this.onResume?.();
      for (let alarm = this.#heap[0]; alarm && alarm.dueAt <= now; alarm = this.#heap[0]) {
        this.clear(alarm);
        alarm.ring(now);
      }
    } finally {
      this.#arm(this.#heap[0]?.dueAt ?? Infinity);
    }
  };

  /** Moves `alarm` up or down from `heapIndex` to where it belongs. */
  #settle(alarm: Alarm, heapIndex: number): void {
    const heap = this.#heap;
    while (heapIndex > 0 && heap[(heapIndex - 1) >> 1]!.dueAt > alarm.dueAt)
      heapIndex = this.#move((heapIndex - 1) >> 1, heapIndex);
    for (let child = 2 * heapIndex + 1; child < heap.length; child = 2 * heapIndex + 1) {
      if (child + 1 < heap.length && heap[child + 1]!.dueAt < heap[child]!.dueAt) child++;
      if (heap[child]!.dueAt >= alarm.dueAt) break;
      heapIndex = this.#move(child, heapIndex);
    }
    heap[(alarm.heapIndex = heapIndex)] = alarm;
  }

  #move(from: number, to: number): number {
    (this.#heap[to] = this.#heap[from]!).heapIndex = to;
    return from;
  }
}
