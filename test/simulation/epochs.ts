import type { Epoch } from '../../lib/core/server/recovery.js';
import type { World } from './world.js';

/** Long enough for a process that hears no broadcast, and is away for half of it, in milliseconds. */
export const GRACE = 1200;

/** An application's connection, as the server sees it. */
export interface Listener {
  readonly connected: boolean;
  /** An epoch has begun or opened. */
  notify(): void;
}

/** The model server's epochs. After a loss of data it has none, until a process checks. */
export class ModelEpochs {
  id: string | undefined = '0';
  readonly listeners = new Set<Listener>();
  #count = 0;
  #closedUntil = 0;
  #opensEarly = false;
  readonly #checkedIn = new Set<Listener>();

  constructor(
    private readonly world: World,
    private readonly onOpening: () => void,
  ) {}

  get open() {
    return this.id !== undefined && this.#closedUntil === 0;
  }

  /** With `opensEarly`, the next epoch opens once every listener has checked in, as after a flush. */
  lose(opensEarly: boolean) {
    this.id = undefined;
    this.#opensEarly = opensEarly;
  }

  check(): Epoch {
    if (this.id === undefined) {
      const id = (this.id = `${++this.#count}`);
      this.#closedUntil = this.world.now + GRACE;
      this.#checkedIn.clear();
      this.world.at(this.#closedUntil, () => this.#openIfClosed(id));
      this.#broadcast();
    }
    return { id: this.id, closedFor: this.open ? 0 : Math.max(1, this.#closedUntil - this.world.now) };
  }

  checkIn(listener: Listener, id: string) {
    if (id !== this.id || !this.#opensEarly) return;
    this.#checkedIn.add(listener);
    if ([...this.listeners].every((each) => !each.connected || this.#checkedIn.has(each))) this.#openIfClosed(id);
  }

  #openIfClosed(id: string) {
    if (id !== this.id || this.open) return;
    this.#closedUntil = 0;
    this.#broadcast();
    this.onOpening();
  }

  #broadcast() {
    for (const listener of this.listeners) if (listener.connected) listener.notify();
  }
}
