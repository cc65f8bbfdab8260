import type { BackendUnavailableError } from '../../core/errors.js';
import { Recovery, type Epoch, type RecoverySteps, type StartTimer } from '../../core/server/recovery.js';
import { clearTimeout, now, setTimeout } from '../shared/real-time.js';
import type { Action } from './batch.js';
import type { PostgresTicket, TicketOwner } from './postgres.ticket.js';

/** What the step `epoch` gives. */
export interface StoredEpoch extends Epoch {
  /** When the server was started, in Unix milliseconds. */
  readonly started: number;
}

/** What recovery needs from the rest of the backend. */
export interface EpochsOwner extends TicketOwner {
  readonly polling: boolean;
  readonly lastRequest: number;
  /** The worker slots that this process has written. */
  readonly slots: ReadonlySet<number>;
}

/** A process learns of the opening by a check, so callers are told to wait this much longer than the epoch is closed. */
const OPENING_MARGIN = 500;
/** Many processes check at once after a loss, and may time out on each other. Callers hear of it after this many failures. */
const QUIET_FAILURES = 2;

const realTimer: StartTimer = (ms, action) => {
  const timer = setTimeout(action, ms).unref();
  return () => clearTimeout(timer);
};

/** PostgreSQL's part in the recovery from a failover or from emptied tables. The step queue holds back what has to wait. */
export class Epochs implements RecoverySteps<StoredEpoch> {
  readonly recovery: Recovery<StoredEpoch>;
  /** Until when callers were told to wait, as a reading of `now()`. */
  #announcedEnd = -Infinity;
  #failures = 0;

  constructor(
    private readonly owner: EpochsOwner,
    private readonly grace: number,
    restoreRecords: (() => Promise<void>) | undefined,
  ) {
    this.recovery = new Recovery(this, restoreRecords, realTimer);
  }

  check(known: StoredEpoch | undefined): Promise<StoredEpoch> {
    return this.owner.steps.run<StoredEpoch>('epoch', this.#question(known));
  }

  changed(epoch: StoredEpoch): void {
    const { tickets, steps, lastRequest } = this.owner;
    for (const ticket of tickets.values()) {
      ticket.doubt();
      if (epoch.closedFor === 0) ticket.renew();
    }
    // A standby brings back the grants and the places that this process has given up since.
    const releaseStale = (rows: unknown): void => {
      for (const [key, request] of rows as [string, number][]) {
        if (!tickets.has(request))
          steps.add('holders', { action: { action: 'release', key, request }, repeat: 'persistent', answered() {} });
      }
    };
    if (lastRequest > 0)
      steps.add('reads', { action: { action: 'own rows' }, repeat: 'persistent', answered: releaseStale });
  }

  /** It needn't wait for the answers, since the queue sends the check-in only after them. */
  async reclaim(): Promise<void> {
    for (const ticket of this.owner.tickets.values()) ticket.reclaim();
  }

  async checkIn(epoch: StoredEpoch): Promise<void> {
    await this.owner.steps.run('holders', { ...this.#question(epoch), checkIn: true });
  }

  resume({ closedFor }: StoredEpoch): void {
    this.#failures = 0;
    if (closedFor === 0) this.#announcedEnd = -Infinity;
    else if (now() + closedFor + OPENING_MARGIN / 2 > this.#announcedEnd) {
      this.#announcedEnd = now() + closedFor + OPENING_MARGIN;
      for (const ticket of this.owner.tickets.values()) this.announce(ticket);
    }
    this.owner.steps.wake();
  }

  failed(error: unknown): void {
    const { steps } = this.owner;
    if (++this.#failures > QUIET_FAILURES && !steps.outage) steps.failAll(error as BackendUnavailableError);
  }

  holdsLocks(): boolean {
    return this.owner.tickets.size > 0 || this.owner.slots.size > 0;
  }

  /** Tells a request how long it has to wait, if the epoch is closed. */
  announce(ticket: PostgresTicket): void {
    if (this.#announcedEnd > -Infinity) ticket.recovering(Math.max(this.#announcedEnd - now(), OPENING_MARGIN));
  }

  /** Callers have been told of an outage, so they need to hear again if the epoch is still closed after it. */
  forgetAnnouncement(): void {
    this.#announcedEnd = -Infinity;
  }

  #question(known: StoredEpoch | undefined): Action {
    const { polling, highestToken: token } = this.owner;
    return { action: 'epoch', known: known?.id, started: known?.started, ms: this.grace, token, polling };
  }
}
