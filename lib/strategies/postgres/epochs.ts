import type { BackendUnavailableError } from '../../core/errors.js';
import type { RecoverySteps } from '../../core/server/recovery.js';
import type { Action } from './batch.js';
import type { Listener } from './listener.js';
import type { Tickets } from './postgres.ticket.js';
import type { StoredEpoch } from './step-queue.js';

/** Many processes check at once after a loss, and may time out on each other. Callers hear of it after this many failures. */
const QUIET_FAILURES = 2;

/** PostgreSQL's part in the recovery from a failover or from emptied tables. The step queue holds back what has to wait. */
export class Epochs implements RecoverySteps<StoredEpoch> {
  #failures = 0;

  constructor(
    private readonly tickets: Tickets,
    private readonly slots: ReadonlySet<number>,
    private readonly listener: Listener,
    private readonly grace: number,
  ) {}

  check(known: StoredEpoch | undefined): Promise<StoredEpoch> {
    return this.tickets.steps.run('epoch', this.#question(known));
  }

  changed(epoch: StoredEpoch): void {
    const { open, steps, lastRequest } = this.tickets;
    for (const ticket of open.values()) {
      ticket.doubt();
      if (epoch.closedFor === 0) ticket.renew();
    }
    if (lastRequest === 0) return;
    // A standby brings back the grants and the places that this process has given up since.
    steps.insist('reads', { action: 'own rows' }, (rows) => {
      for (const [key, request] of rows as [string, number][])
        if (!open.has(request)) steps.insist('holders', { action: 'release', key, request });
    });
  }

  /** It waits only until each ticket's reclaim or release is in the queue, which sends the check-in after them. */
  async reclaim(): Promise<void> {
    await Promise.all(Array.from(this.tickets.open.values(), (ticket) => ticket.reclaim()));
  }

  async checkIn(epoch: StoredEpoch): Promise<void> {
    await this.tickets.steps.run('holders', { ...this.#question(epoch), checkIn: true });
  }

  resume({ closedFor }: StoredEpoch): void {
    this.#failures = 0;
    this.tickets.announce(closedFor);
    this.tickets.steps.wake();
  }

  failed(error: unknown): void {
    const { steps } = this.tickets;
    if (++this.#failures > QUIET_FAILURES && !steps.outage) steps.failAll(error as BackendUnavailableError);
  }

  holdsLocks(): boolean {
    return this.tickets.open.size > 0 || this.slots.size > 0;
  }

  #question(known: StoredEpoch | undefined): Action {
    const token = this.tickets.highestToken;
    const { polling } = this.listener;
    return { action: 'epoch', known: known?.id, started: known?.started, ms: this.grace, token, polling };
  }
}
