/** Something that wants to be called at a moment on the monotonic clock. The two fields belong to `Alarms`. */
export interface Alarm {
  dueAt: number;
  /** Its index in the heap, or -1. */
  slot: number;
  ring(now: number): void;
}

/** A usual call sets no alarm nearer than this, so it arms the timer once. */
const LONGEST_SLEEP = 1000;

/** One timer for all of an application's locks, over a binary heap. A timer for each costs more time and memory. */
export class Alarms {
  #heap: Alarm[] = [];
  #timer: NodeJS.Timeout | undefined;
  #armedFor = Infinity;
  #stopped = false;

  /** Sets `alarm`, or moves it. `Infinity` clears it. */
  set(alarm: Alarm, dueAt: number): void {
    if (dueAt === Infinity || this.#stopped) return this.clear(alarm);
    alarm.dueAt = dueAt;
    this.#settle(alarm, alarm.slot < 0 ? this.#heap.length : alarm.slot);
    if (dueAt < this.#armedFor) this.#arm(dueAt);
  }

  clear(alarm: Alarm): void {
    const { slot } = alarm;
    if (slot < 0) return;
    alarm.slot = -1;
    const last = this.#heap.pop()!;
    if (last !== alarm) this.#settle(last, slot);
    else if (slot === 0) this.#arm(Infinity);
  }

  /** Clears every alarm, for good. */
  stop(): void {
    this.#stopped = true;
    for (const alarm of this.#heap.splice(0)) alarm.slot = -1;
    this.#arm(Infinity);
  }

  #arm(dueAt: number): void {
    // Node keeps its list of timers of this length if the last one is unreferenced, instead of building it for each call.
    clearTimeout(this.#timer?.unref());
    this.#timer = undefined;
    this.#armedFor = dueAt;
    if (dueAt === Infinity) return;
    const now = performance.now();
    this.#armedFor = Math.min(dueAt, now + LONGEST_SLEEP);
    this.#timer = setTimeout(this.#ring, Math.min(Math.max(1, Math.ceil(dueAt - now)), LONGEST_SLEEP));
  }

  readonly #ring = (): void => {
    const now = performance.now();
    for (let alarm = this.#heap[0]; alarm && alarm.dueAt <= now; alarm = this.#heap[0]) {
      this.clear(alarm);
      alarm.ring(now);
    }
    this.#arm(this.#heap[0]?.dueAt ?? Infinity);
  };

  /** Moves `alarm` up or down from `slot` to where it belongs. */
  #settle(alarm: Alarm, slot: number): void {
    const heap = this.#heap;
    while (slot > 0 && heap[(slot - 1) >> 1]!.dueAt > alarm.dueAt) slot = this.#move((slot - 1) >> 1, slot);
    for (let child = 2 * slot + 1; child < heap.length; child = 2 * slot + 1) {
      if (child + 1 < heap.length && heap[child + 1]!.dueAt < heap[child]!.dueAt) child++;
      if (heap[child]!.dueAt >= alarm.dueAt) break;
      slot = this.#move(child, slot);
    }
    heap[(alarm.slot = slot)] = alarm;
  }

  #move(from: number, to: number): number {
    (this.#heap[to] = this.#heap[from]!).slot = to;
    return from;
  }
}
