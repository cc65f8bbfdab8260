import { setTimeout as sleep } from 'node:timers/promises';

export { sleep };

/** Milliseconds on the monotonic clock that all processes of a machine share. */
export const moment = () => Number(process.hrtime.bigint()) / 1e6;

/** Polls until `condition` gives something truthy, and returns that. A condition that throws counts as not met. */
export async function until<T>(condition: () => T | Promise<T>, timeout = 30_000): Promise<NonNullable<T>> {
  const failure = new Error(`Still not true after ${timeout} ms: ${condition}`);
  for (const deadline = moment() + timeout; moment() < deadline; await sleep(15)) {
    try {
      const value = await condition();
      if (value) return value;
    } catch (error) {
      failure.cause = error;
    }
  }
  throw failure;
}

/** A promise that the test resolves by hand. */
export function gate<T = void>() {
  let open!: (value: T) => void;
  const opened = new Promise<T>((resolve) => (open = resolve));
  return { open, opened };
}

/** Stops the event loop, as a long garbage collection would. */
export function block(ms: number) {
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);
}
