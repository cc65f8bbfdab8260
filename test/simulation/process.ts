import { AsyncResource } from 'node:async_hooks';
import type { Random } from '../chaos/random.js';
import type { World } from './world.js';

/** The wall clock at the beginning of each episode. */
export const EPOCH = Date.UTC(2030, 0, 1);
/** Two readings of a clock are at least this many milliseconds apart. */
const INSTANT = 1e-4;

/** What the core may use of Node's `Timeout`. */
export class Timer {
  referenced = true;
  cancel: (() => void) | undefined;
  readonly context = new AsyncResource('Timeout');

  constructor(
    readonly callback: () => void,
    public due: number,
    readonly interval: number | undefined,
  ) {}

  ref() {
    this.referenced = true;
    return this;
  }

  unref() {
    this.referenced = false;
    return this;
  }
}

interface Pause {
  /** How many more times the process reads a clock or sends something before it begins. */
  actions: number;
  readonly ms: number;
  readonly suspends: boolean;
  begun(): void;
}

/**
 * One Node process, with its own clocks and event loop.
 *
 * It can pause wherever it reads a clock, sends or records, in the middle of a function too. A paused process neither hears
 * nor says anything. So it runs the rest of its turn at once, with its time set ahead to the end of the pause, and sits out
 * the world's time until then.
 */
export class SimulatedProcess {
  /** The one whose code is running. */
  static current: SimulatedProcess;

  /** Its own copies of the core's modules that have state. */
  readonly modules = new Map<string, Record<string, unknown>>();
  readonly timers = new Set<Timer>();
  /** How far its wall clock is ahead, in milliseconds. */
  clockOffset = 0;
  #alive = true;
  #pause: Pause | undefined;
  #pausedUntil = 0;
  #lastMoment = 0;
  #suspended = 0;
  #rate = 1;
  #monotonicOffset: number;
  /** What is due. As in Node, timers go before what has arrived. */
  readonly #due = { timers: [] as (() => void)[], input: [] as (() => void)[] };
  #scheduled = false;

  constructor(
    private readonly world: World,
    readonly random: Random,
    private readonly onCrash: (error: unknown) => void,
  ) {
    this.#monotonicOffset = -world.now;
  }

  get alive() {
    return this.#alive;
  }

  /** The true time at which it acts. A pause may begin here. */
  moment() {
    const pause = this.#pause;
    if (pause && --pause.actions <= 0) {
      this.#pause = undefined;
      this.#pausedUntil = this.#time + pause.ms;
      if (pause.suspends) {
        this.#suspended += pause.ms;
        // The monotonic clock goes on from its last reading, which lies a few instants past the whole millisecond.
        this.#lastMoment += pause.ms;
      }
      pause.begun();
    }
    return (this.#lastMoment = Math.max(this.#time, this.#lastMoment + INSTANT));
  }

  /** `performance.now()`, which stands still while the machine is suspended. */
  monotonic() {
    return this.#monotonicAt(this.moment());
  }

  uptime() {
    return this.monotonic() + this.#suspended;
  }

  wallTime() {
    return Math.floor(EPOCH + this.moment() + this.clockOffset);
  }

  /** From now on its monotonic clock runs at this rate. */
  drift(rate: number) {
    const now = Math.max(this.#time, this.#lastMoment);
    const reading = this.#monotonicAt(now);
    this.#rate = rate;
    this.#monotonicOffset += reading - this.#monotonicAt(now);
  }

  /** Stops it for `ms` after so many more actions, and resolves when it runs again. */
  pause(actions: number, ms: number, suspends = false) {
    return new Promise<void>((resolve) => {
      this.#pause = { actions, ms, suspends, begun: () => void this.world.until(this.#pausedUntil).then(resolve) };
    });
  }

  kill() {
    this.#alive = false;
    for (const timer of this.timers) this.clearTimer(timer);
  }

  setTimer(callback: () => void, ms = 1, repeats = false) {
    // As in Node, a delay that is out of range means 1.
    const delay = ms >= 1 && ms < 2 ** 31 ? ms : 1;
    const timer = new Timer(callback, this.monotonic() + delay, repeats ? delay : undefined);
    this.timers.add(timer);
    this.#arm(timer);
    return timer;
  }

  clearTimer(timer: Timer | undefined) {
    if (timer && this.timers.delete(timer)) timer.cancel?.();
  }

  readonly sleep = (ms: number) => new Promise<void>((resolve) => this.setTimer(resolve, ms));

  /** Has it run `task` in a turn of its own, as soon as it isn't paused. */
  receive(task: () => void) {
    this.#due.input.push(task);
    this.#schedule();
  }

  /** Has it do `work`, and resolves outside the process. */
  call(work: () => unknown) {
    return new Promise<void>((resolve) =>
      this.receive(async () => {
        await (async () => work())().catch(this.onCrash);
        this.world.at(this.#time, () => this.world.soon(resolve));
      }),
    );
  }

  get #time() {
    return Math.max(this.world.now, this.#pausedUntil);
  }

  #monotonicAt(time: number) {
    return (time - this.#suspended) * this.#rate + this.#monotonicOffset;
  }

  /** In whole milliseconds, so that a timer may fire a little early, as Node's do. */
  #timeLeft({ due }: Timer) {
    return Math.round((due - this.#monotonicAt(this.#time)) / this.#rate);
  }

  #arm(timer: Timer) {
    timer.cancel = this.world.at(this.#time + this.#timeLeft(timer), () => {
      timer.cancel = undefined;
      this.#due.timers.push(() => this.#fire(timer));
      this.#schedule();
    });
  }

  #fire(timer: Timer) {
    if (!this.timers.has(timer)) return;
    if (this.#timeLeft(timer) > 0) return this.#arm(timer);
    if (timer.interval === undefined) this.timers.delete(timer);
    else {
      timer.due = this.monotonic() + timer.interval;
      this.#arm(timer);
    }
    timer.context.runInAsyncScope(timer.callback);
  }

  #schedule() {
    if (this.#scheduled) return;
    this.#scheduled = true;
    this.world.soon(this.#turn);
  }

  readonly #turn = () => {
    const { world } = this;
    if (world.now < this.#pausedUntil) return void world.at(this.#pausedUntil, () => world.soon(this.#turn));
    const { timers, input } = this.#due;
    const task = timers.shift() ?? input.shift()!;
    this.#scheduled = false;
    if (!this.#alive) return;
    if (timers.length + input.length > 0) this.#schedule();
    SimulatedProcess.current = this;
    try {
      task();
    } catch (error) {
      this.onCrash(error);
    }
  };
}
