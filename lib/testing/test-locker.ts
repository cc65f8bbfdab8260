import { Logger } from '@nestjs/common';
import { Alarms } from '../core/server/alarms.js';
import type { CheckedOptions, LockSettings } from '../core/lock/lock.options.js';
import { Locker } from '../core/lock/locker.js';
import type { Wait } from '../core/lock/wait.js';
import { inTurns } from '../core/turns.js';
import { memory } from '../strategies/memory/memory.strategy.js';
import { TestBackend, TestStrategy } from './test-backend.js';

/** The real locker, on a `TestBackend` for each strategy that a lock names. */
export class TestLocker extends Locker {
  declare readonly strategies: Map<string, TestStrategy>;
  readonly #busy = new Set<string>();
  #available = true;

  constructor(defaults: CheckedOptions) {
    super(new Map(), defaults, new Alarms(), inTurns);
    this.#addStrategy('default');
  }

  setBusy(key: string, busy: boolean): void {
    if (busy) this.#busy.add(key);
    else this.#busy.delete(key);
    for (const { backend } of this.strategies.values()) backend.setBusy(key, busy);
  }

  setAvailable(available: boolean): void {
    if (available === this.#available) return;
    this.#available = available;
    for (const { backend } of this.strategies.values()) {
      if (available) backend.endOutage();
      else backend.beginOutage();
    }
  }

  /** Takes `key` from its holders, and returns how many there were. */
  revoke(key: string): number {
    return [...this.strategies.values()].reduce((holders, { backend }) => holders + backend.revoke(key), 0);
  }

  override settings(options: CheckedOptions): LockSettings {
    if (options.strategy !== undefined && !this.strategies.has(options.strategy)) this.#addStrategy(options.strategy);
    return super.settings(options);
  }

  /** A call that is bound to wait in vain fails at once, so that no test sits through a `wait`. */
  override admit(keys: readonly string[], settings: LockSettings): Wait {
    const inVain = !this.#available || keys.some((key) => this.#busy.has(key));
    return super.admit(keys, inVain && settings.wait < Infinity ? { ...settings, wait: 0 } : settings);
  }

  #addStrategy(name: string): void {
    const backend = new TestBackend();
    for (const key of this.#busy) backend.setBusy(key, true);
    if (!this.#available) backend.beginOutage();
    this.strategies.set(name, new TestStrategy(name, memory(), backend, this.alarms, new Logger('Distributed')));
  }
}
