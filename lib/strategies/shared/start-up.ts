import { BackendUnavailableError } from '../../core/errors.js';
import { backOff } from '../../core/server/back-off.js';
import { clearTimeout, setTimeout } from './real-time.js';

/** Why a strategy could not start, and what the user can do about it. */
export interface Diagnosis {
  /** Names the address and the cause, and never a password. */
  readonly message: string;
  readonly advice?: string | undefined;
  /** Waiting won't change it, so start-up ends at once. */
  readonly final?: boolean | undefined;
}

/** How one strategy starts. */
export interface StartUp<Ready> {
  attempt(): Promise<Ready>;
  /** Explains why an attempt failed. If it throws, start-up ends with that error. */
  diagnose(error: unknown): Diagnosis;
  /** What to report if the time is up before any attempt has failed. */
  silence(): Diagnosis;
  /** The longest pause between two attempts, in milliseconds. 500 by default. */
  readonly longestPause?: number;
}

/**
 * Repeats an attempt until it resolves. It rejects with a `BackendUnavailableError` after a final diagnosis, or as soon as
 * `signal` aborts. An attempt may then still be under way, so the caller closes what it has opened.
 */
export async function untilReady<Ready>(signal: AbortSignal, startUp: StartUp<Ready>): Promise<Ready> {
  let problem: Diagnosis | undefined;
  let interrupt: (() => void) | undefined;
  const onAbort = (): void => interrupt?.();
  signal.addEventListener('abort', onAbort);
  try {
    for (let failures = 1; !signal.aborted; failures++) {
      try {
        return await new Promise<Ready>((resolve, reject) => {
          interrupt = reject;
          startUp.attempt().then(resolve, reject);
        });
      } catch (error) {
        if (signal.aborted) break;
        problem = startUp.diagnose(error);
        if (problem.final) break;
      }
      await new Promise<void>((resolve) => {
        const timer = setTimeout(resolve, backOff(failures, 20, startUp.longestPause ?? 500));
        interrupt = () => resolve(clearTimeout(timer));
      });
    }
  } finally {
    signal.removeEventListener('abort', onAbort);
  }
  const { message, advice } = problem ?? startUp.silence();
  throw new BackendUnavailableError(advice ? `${message} ${advice}` : message);
}
