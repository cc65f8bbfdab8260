import { backOff } from '../server/back-off.js';
import type { Ticket } from '../strategy.js';
import type { Alarm } from '../server/alarms.js';
import type { ConnectedStrategy } from '../server/connected-strategy.js';

/** How long anyone waits for a release to be confirmed. After that it goes on in the background. */
const PATIENCE = 1000;

/** Gives a ticket back, and repeats that until the server confirms it or the application has closed. */
export class Release implements Alarm {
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
    private readonly onSettled: () => void,
  ) {
    this.settled = new Promise((resolve) => (this.#resolve = resolve));
    strategy.alarms.set(this, performance.now() + PATIENCE);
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

  #submit(): void {
    const { releases } = this.strategy;
    this.#unsent = true;
    if (releases.room > 0) this.#send();
    else releases.enqueue(this.key, this.granted, () => this.#send());
  }

  #send(): void {
    if (!this.#unsent) return;
    this.#unsent = false;
    const { releases, alarms } = this.strategy;
    const permit = releases.take();
    this.ticket.release().then(
      () => {
        releases.giveBack(permit);
        alarms.clear(this);
        this.#settle();
      },
      () => {
        releases.giveBack(permit);
        alarms.set(this, performance.now() + backOff(++this.#failures, 100, 1000));
        this.#settle();
      },
    );
  }

  #settle(): void {
    if (!this.#resolve) return;
    this.#resolve();
    this.#resolve = undefined;
    this.onSettled();
  }
}
