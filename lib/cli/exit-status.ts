import { constants } from 'node:os';
import type { DistributedErrorCode } from '../core/errors.js';

/** Scripts rely on these. From 64 on they follow sysexits.h, to stand apart from the statuses of a command that is run. */
export const EXIT = { ok: 0, failed: 1, usage: 64, unavailable: 69, lost: 70, busy: 75 } as const;

const BY_CODE = new Map<unknown, number>(
  Object.entries({
    OPTIONS_INVALID: EXIT.usage,
    LOCK_KEY_INVALID: EXIT.usage,
    ID_INVALID: EXIT.usage,
    BACKEND_UNAVAILABLE: EXIT.unavailable,
    LOCK_LOST: EXIT.lost,
    LOCK_TIMEOUT: EXIT.busy,
  } satisfies { [_ in DistributedErrorCode]?: number }),
);

export function statusOf(error: unknown): number {
  return BY_CODE.get((error as { code?: unknown } | undefined)?.code) ?? EXIT.failed;
}

/** The status of a process that `signal` has ended, as a shell reports it. */
export const statusAfter = (signal: NodeJS.Signals | number): number =>
  128 + (typeof signal === 'number' ? signal : constants.signals[signal]);
