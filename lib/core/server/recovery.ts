import { BackendUnavailableError } from '../errors.js';
import { duration } from '../option-checks.js';
import { backOff } from './back-off.js';

const DEFAULT_GRACE = 5000;
/** How often a process checks while it holds a lock, and while the epoch is closed, in milliseconds. */
const HOLDER_INTERVAL = 1000;
const CLOSED_INTERVAL = 250;
/** How long `opened` waits. It is shorter than the timeout of any request. */
const OPENING_TIMEOUT = 500;

/** For how long a server that has lost its data grants nothing. With 0 the strategy keeps no epoch. */
export interface Grace {
  readonly ms: number;
  /** Whether the user chose it. If not, a new server on loopback may open sooner. */
  readonly given: boolean;
}

/** Reads the option `grace` of the strategy `where`, such as `'redis()'`. */
export function graceOf(where: string, value: unknown): Grace {
  if (value === undefined || value === '') return { ms: DEFAULT_GRACE, given: false };
  const isZero = value === 0 || (typeof value === 'string' && /^\s*0+\s*(ms|s)?\s*$/i.test(value));
  return { ms: isZero ? 0 : duration(`grace in ${where}, unless it is 0,`, value, 100), given: true };
}

/** The time between two losses of a server's data. It begins closed, and once it has opened it stays open. */
export interface Epoch {
  readonly id: string;
  /** For how many more milliseconds it stays closed at most, or 0 if it is open. */
  readonly closedFor: number;
}

/** What a strategy does for a `Recovery`. Each promise must settle, also if the server hangs. */
export interface RecoverySteps<E extends Epoch = Epoch> {
  /**
   * Reads the server's epoch. It begins a closed one if the server has none, has one that another server stored, or has one
   * that is older than `known`. Of several processes that find the same loss, only one begins an epoch.
   */
  check(known: E | undefined): Promise<E>;
  /**
   * The epoch is another than before, or the first. A grant that was asked for until now, and is heard of later, may come
   * from before the loss: confirm it by asking again. If the epoch is open already, renew each grant to learn its fate.
   */
  changed(epoch: E): void;
  /**
   * Puts back each grant whose observer `holds()`, with its token, and reports `lost` for the others. The higher token wins,
   * and the server refuses once the epoch is open. These requests go ahead of all others. It is repeated if it rejects.
   */
  reclaim(epoch: E): Promise<void>;
  /** Tells the server that this process has put everything back, so that the epoch may open early. */
  checkIn(epoch: E): Promise<void>;
  /** Follows each check. Requests may go out again: while the epoch is closed, only those that grant nothing. */
  resume(epoch: E): void;
  /** A check has failed while requests were waiting for it. It is repeated. */
  failed(error: unknown): void;
  holdsLocks(): boolean;
}

/** Calls `action` in `ms`, without keeping the process alive, unless the function that it returns is called first. */
export type StartTimer = (ms: number, action: () => void) => () => void;

/** The server is healthy, but its epoch is closed. This time doesn't count towards the timeout of start-up. */
export class RecoveringError extends BackendUnavailableError {}

/**
 * Takes one process through the losses of one master's data. It checks the epoch, and in a new one that is still closed it
 * reclaims the locks, has the worker slot written, checks in, and waits for the opening.
 */
export class Recovery<E extends Epoch = Epoch> {
  /** The epoch of the last check. Each request carries it, and the server refuses one that carries another. */
  epoch: E | undefined;
  /** Whether that check came after the last reason for doubt. Until then the strategy sends nothing else. */
  verified = false;
  #doubts = 0;
  #checking = false;
  #checkAgain = false;
  #failures = 0;
  /** The epoch in which this process is putting its locks back, or has done so. */
  #restoredIn: string | undefined;
  #stopTimer: (() => void) | undefined;
  #closed = false;
  readonly #awaitingOpening = new Set<() => void>();

  constructor(
    private readonly steps: RecoverySteps<E>,
    private readonly restoreRecords: (() => Promise<void>) | undefined,
    private readonly startTimer: StartTimer,
  ) {}

  /** Whether the server may grant locks and new worker slots. */
  get open(): boolean {
    return this.epoch?.closedFor === 0;
  }

  /** Whether a check is under way. */
  get checking(): boolean {
    return this.#checking;
  }

  /** The server may be another, or has refused the epoch. Call it at each connect and each mismatch. */
  doubt(): void {
    this.verified = false;
    this.#doubts++;
    this.check();
  }

  /** Checks without holding requests back, as on a broadcast. */
  check(): void {
    this.#checkAgain = true;
    if (!this.#checking) void this.#keepChecking();
  }

  /** Resolves when the epoch is open. After half a second it rejects with a `RecoveringError`, so that its caller asks again. */
  async opened(): Promise<void> {
    if (this.open) return;
    await new Promise<void>((resolve) => {
      const end = (): void => {
        stopTimer();
        this.#awaitingOpening.delete(end);
        resolve();
      };
      const stopTimer = this.startTimer(OPENING_TIMEOUT, end);
      this.#awaitingOpening.add(end);
    });
    if (this.open) return;
    if (!this.verified || this.#closed) throw new BackendUnavailableError('The server has not answered in time.');
    throw new RecoveringError(
      `The server is new or has lost its data. It grants nothing for up to ${this.epoch!.closedFor} ms more, so that ` +
        'running instances can take back what they hold.',
    );
  }

  close(): void {
    this.#closed = true;
    this.#stopTimer?.();
    for (const end of this.#awaitingOpening) end();
  }

  async #keepChecking(): Promise<void> {
    this.#checking = true;
    this.#stopTimer?.();
    while (this.#checkAgain && !this.#closed) {
      this.#checkAgain = false;
      const doubts = this.#doubts;
      const isCurrent = (): boolean => doubts === this.#doubts && !this.#closed;
      await this.steps.check(this.epoch).then(
        (epoch) => isCurrent() && this.#enter(epoch),
        (error: unknown) => {
          this.#failures++;
          if (isCurrent() && !this.verified) this.steps.failed(error);
        },
      );
    }
    this.#checking = false;
    this.#checkLater();
  }

  #checkLater(): void {
    if (this.#closed) return;
    let pause = this.open ? HOLDER_INTERVAL : Math.min(this.epoch?.closedFor ?? 0, CLOSED_INTERVAL);
    if (this.#failures > 0) pause = backOff(this.#failures, 50, 500);
    this.#stopTimer = this.startTimer(pause, () => {
      if (!this.verified || !this.open || this.#failures > 0 || this.steps.holdsLocks()) this.check();
      else this.#checkLater();
    });
  }

  #enter(epoch: E): void {
    const isNew = epoch.id !== this.epoch?.id;
    this.epoch = epoch;
    this.verified = true;
    this.#failures = 0;
    if (isNew) this.steps.changed(epoch);
    if (!this.open && this.#restoredIn !== epoch.id) void this.#restore(epoch);
    // This process has missed the grace. The sooner it writes its slot, the sooner it learns whether that is still its own.
    else if (isNew) void this.restoreRecords?.();
    this.steps.resume(epoch);
    if (this.open) for (const end of this.#awaitingOpening) end();
  }

  async #restore(epoch: E): Promise<void> {
    this.#restoredIn = epoch.id;
    try {
      await Promise.all([this.steps.reclaim(epoch), this.restoreRecords?.()]);
      if (this.#closed || this.epoch!.id !== epoch.id) return;
      await this.steps.checkIn(epoch);
      this.check();
    } catch {
      if (this.#restoredIn === epoch.id) this.#restoredIn = undefined;
    }
  }
}
