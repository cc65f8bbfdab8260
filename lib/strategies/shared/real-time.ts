import { performance as realClock } from 'node:perf_hooks';
import timers from 'node:timers';

// A test's fake timers replace the globals, `performance` and `queueMicrotask` among them, and drop what is pending when they
// go. The server's time goes on, and a connection must outlive that, so strategies take their time from here.

export const { setTimeout, clearTimeout, setInterval, clearInterval, setImmediate } = timers;

/** `process.nextTick` as it was before any test faked it. A fake has a `clock`. */
export const nextTick: (action: () => void) => void = 'clock' in process.nextTick ? setImmediate : process.nextTick;

/** Runs `step` in a microtask. */
export function soon(step: () => void): void {
  void Promise.resolve().then(step);
}

/** Calls `action` in `ms`, without keeping the process alive, unless the function that it returns is called first. */
export function realTimer(ms: number, action: () => void): () => void {
  const timer = setTimeout(action, ms).unref();
  return () => clearTimeout(timer);
}

export function sleep(ms: number): Promise<void> {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

/** Milliseconds on the monotonic clock. */
export const now = (): number => realClock.now();

/** Converts a reading of `now()` to the global clock, which the core reads. It errs on the early side. */
export function onGlobalClock(moment: number): number {
  return performance === realClock ? moment : performance.now() - (now() - moment);
}

const SLICE = 100;

/**
 * Calls `giveUp` once this process has listened for `ms`, unless the function that it returns is called first. A pause of ours
 * counts as 100 ms at most, and what has arrived is read before the verdict, so the silence is the other side's. The time
 * starts again whenever `progress` gives another number.
 */
export function afterSilence(ms: number, giveUp: () => void, progress = (): number => 0): () => void {
  let left = ms;
  let last = progress();
  let timer: NodeJS.Timeout | undefined;
  const listen = (): void => {
    const slice = Math.min(left, SLICE);
    left -= slice;
    timer = setTimeout(() => setImmediate(judge), slice).unref();
  };
  const judge = (): void => {
    if (!timer) return;
    if (last !== (last = progress())) left = ms;
    if (left > 0) listen();
    else giveUp();
  };
  listen();
  return () => {
    clearTimeout(timer);
    timer = undefined;
  };
}
