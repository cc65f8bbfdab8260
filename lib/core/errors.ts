/** The stable `code` of each error. */
export type DistributedErrorCode =
  | 'LOCK_TIMEOUT'
  | 'LOCK_LOST'
  | 'BACKEND_UNAVAILABLE'
  | 'SHUTTING_DOWN'
  | 'WORKER_ID_UNAVAILABLE'
  | 'CLOCK_MOVED_BACKWARDS'
  | 'LOCK_KEY_INVALID'
  | 'ID_INVALID'
  | 'OPTIONS_INVALID'
  | 'NOT_BOUND'
  | 'RESULT_NOT_STORED'
  | 'KEY_REUSED'
  | 'NOT_REVOKED';

/** The base of every error that this package throws. */
export abstract class DistributedError extends Error {
  abstract readonly code: DistributedErrorCode;

  constructor(message: string, options?: { cause?: unknown }) {
    super(message, options);
    this.name = new.target.name;
  }
}

/** An error about one lock call. */
abstract class CallError extends DistributedError {
  /** The keys of the call that failed. Empty for a request that takes no lock. */
  readonly keys: readonly string[];
  /** Whether that call was made inside a locked handler, whose work has therefore begun. */
  readonly nested: boolean;

  constructor(message: string, options?: CallErrorOptions) {
    super(message, options);
    this.keys = options?.keys ?? [];
    this.nested = options?.nested ?? false;
  }
}

interface CallErrorOptions {
  readonly cause?: unknown;
  readonly keys?: readonly string[];
  readonly nested?: boolean;
}

/** Someone else held the lock for the whole `wait`. That call's handler did not run; if it is `nested`, its caller's did. */
export class LockTimeoutError extends CallError {
  readonly code = 'LOCK_TIMEOUT';
}

/** The lock was lost while it was in use. The work may have happened, in part or in full, without its protection. */
export class LockLostError extends CallError {
  readonly code = 'LOCK_LOST';
  /** What the handler returned, if it did. If it threw, its error is the `cause`. */
  declare readonly result?: unknown;

  constructor(message: string, outcome?: CallErrorOptions & { result?: unknown }) {
    super(message, outcome);
    // Not enumerable, like `cause`: a logger or serializer shouldn't copy the user's data.
    if (outcome && 'result' in outcome) Object.defineProperty(this, 'result', { value: outcome.result });
  }
}

/** The server could not be reached or refused the request, or a stated limit was reached. Never stands for contention. */
export class BackendUnavailableError extends CallError {
  readonly code = 'BACKEND_UNAVAILABLE';
}

/** The application is closing and gives out no more locks or ids. */
export class ShuttingDownError extends DistributedError {
  readonly code = 'SHUTTING_DOWN';
}

/** This process has no worker slot, or no reserved time left, to make ids with. */
export class WorkerIdUnavailableError extends DistributedError {
  readonly code = 'WORKER_ID_UNAVAILABLE';
}

/** The wall clock stepped back, and `onClockRollback` is `'throw'`. */
export class ClockMovedBackwardsError extends DistributedError {
  readonly code = 'CLOCK_MOVED_BACKWARDS';

  constructor(
    /** The size of the step, in milliseconds. */
    readonly step: number,
  ) {
    super(`The clock moved back by ${step} ms. Try again once it has caught up, or set onClockRollback to 'continue'.`);
  }
}

/** A lock key, or an argument that it is made from, can't name a lock. */
export class InvalidLockKeyError extends DistributedError {
  readonly code = 'LOCK_KEY_INVALID';
}

/** A value is not an id of the configured layout. */
export class InvalidIdError extends DistributedError {
  readonly code = 'ID_INVALID';
}

/** An option is unknown, out of range, or at odds with another. */
export class InvalidOptionsError extends DistributedError {
  readonly code = 'OPTIONS_INVALID';
}

/** No module manages this object: a service that was made by hand, or one whose decorated method therefore did not run. */
export class NotBoundError extends DistributedError {
  readonly code = 'NOT_BOUND';
}

/** The work of `once` is done, and counts as done, but its result could not be stored whole, so there is none to give. */
export class ResultNotStoredError extends DistributedError {
  readonly code = 'RESULT_NOT_STORED';
  /** What the handler returned. Only the call that ran it has this. */
  declare readonly result?: unknown;

  constructor(message: string, outcome?: { cause?: unknown; result?: unknown }) {
    super(message, outcome);
    if (outcome && 'result' in outcome) Object.defineProperty(this, 'result', { value: outcome.result });
  }
}

/** The key of `once` was used before with another `fingerprint`. The handler did not run. */
export class KeyReusedError extends DistributedError {
  readonly code = 'KEY_REUSED';
}

/** A key can't be taken from its holder safely, so it was left alone. The message says why, and what to do instead. */
export class NotRevokedError extends DistributedError {
  readonly code = 'NOT_REVOKED';
}
