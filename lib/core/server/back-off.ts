/**
 * The pause after so many failures in a row, in milliseconds. It doubles from `first` up to `longest`, and a random part of up
 * to half is taken off, so that a fleet doesn't come back all at once.
 */
export function backOff(failures: number, first: number, longest: number): number {
  return Math.min(longest, first * 2 ** (failures - 1)) * (0.5 + Math.random() / 2);
}

/** Resolves after `ms`, or as soon as `signal` aborts. Unlike `node:timers/promises`, it follows a test's fake timers. */
export function pause(ms: number, signal?: AbortSignal): Promise<void> {
  return new Promise((resolve) => {
    const end = (): void => {
      clearTimeout(timer);
      signal?.removeEventListener('abort', end);
      resolve();
    };
    const timer = setTimeout(end, ms);
    if (signal?.aborted) end();
    else signal?.addEventListener('abort', end);
  });
}
