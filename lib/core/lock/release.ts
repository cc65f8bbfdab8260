import { backOff } from '../server/back-off.js';
import type { Job } from '../server/scheduler.js';
import type { Ticket } from '../strategy.js';
import type { Alarm } from '../server/alarms.js';
import type { ConnectedStrategy } from '../server/connected-strategy.js';

/** How long anyone waits for a release to be confirmed. After that it goes on in the background. */
export const RELEASE_TIMEOUT = 1000;

/** Gives a ticket back, and repeats that until the server confirms it or the application has closed. */
export class Release implements Alarm, Job {
  dueAt = 0;
  heapIndex = -1;
  /** Resolves when the server has confirmed, has failed to, or has taken too long. */
  readonly settled: Promise<void>;
  #resolve: (() => void) | undefined;
  #unsent = false;
  #failures = 0;

  /** The release of a `granted` ticket goes ahead of those of waiters who gave up. */
  constructor(
    private readonly strategy: ConnectedStrategy,
    private readonly key: string,
    private readonly ticket: Ticket,
    private granted: boolean,
    /** Hears `'gone'` if the first attempt found that the server no longer had the grant. */
    private readonly onSettled: (answer: 'gone' | void) => void,
  ) {
    this.settled = new Promise((resolve) => (this.#resolve = resolve));
    strategy.alarms.set(this, performance.now() + RELEASE_TIMEOUT);
    this.#submit();
  }

  /** The key was granted to a waiter who has left, so others now wait for this release. */
  hurry(): void {
    if (this.granted || !this.#unsent) return;
    this.granted = true;
    this.#submit();
  }

  ring(): void {
    if (this.#resolve) this.#settle();
    else this.#submit();
  }

  send(): void {
    if (!this.#unsent) return;
    this.#unsent = false;
    const { scheduler, alarms } = this.strategy;
    const permit = scheduler.take('release');
    this.ticket.release().then(
      (answer) => {
        scheduler.giveBack('release', permit);
        alarms.clear(this);
        this.#settle(answer);
      },
      () => {
        scheduler.giveBack('release', permit);
        alarms.set(this, performance.now() + backOff(++this.#failures, 100, 1000));
        this.#settle();
      },
    );
  }

  #submit(): void {
    this.#unsent = true;
    this.strategy.scheduler.submit(this.granted ? 'release' : 'withdrawal', this.key, this);
  }

  #settle(answer?: 'gone' | void): void {
    if (!this.#resolve) return;
    this.#resolve();
    this.#resolve = undefined;
    this.onSettled(answer);
  }
}
