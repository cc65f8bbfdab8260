import { Logger } from '@nestjs/common';
import { Alarms } from '../core/server/alarms.js';
import type { CheckedOptions, LockSettings } from '../core/lock/lock.options.js';
import { Locker } from '../core/lock/locker.js';
import { ConnectedStrategy } from '../core/server/connected-strategy.js';
import type { Wait } from '../core/lock/wait.js';
import { inTurns } from '../core/turns.js';
import { memory } from '../strategies/memory/memory.strategy.js';
import { TestBackend } from './test-backend.js';

/** The real locker, on a `TestBackend` for each strategy that a lock names. */
export class TestLocker extends Locker {
  readonly #strategies: Map<string, ConnectedStrategy>;
  readonly #backends: TestBackend[] = [];
  readonly #busy = new Set<string>();
  #available = true;

  constructor(defaults: CheckedOptions) {
    const strategies = new Map<string, ConnectedStrategy>();
    super(strategies, defaults, new Alarms(), inTurns);
    this.#strategies = strategies;
    this.#addStrategy('default');
  }

  setBusy(key: string, busy: boolean): void {
    if (busy) this.#busy.add(key);
    else this.#busy.delete(key);
    for (const backend of this.#backends) backend.setBusy(key, busy);
  }

  setAvailable(available: boolean): void {
    this.#available = available;
    for (const backend of this.#backends) backend.setAvailable(available);
  }

  /** Takes `key`, or every key, from its holders, and returns how many there were. */
  revoke(key?: string): number {
    return this.#backends.reduce((holders, backend) => holders + backend.revoke(key), 0);
  }

  override settings(options: CheckedOptions): LockSettings {
    if (options.strategy !== undefined && !this.#strategies.has(options.strategy)) this.#addStrategy(options.strategy);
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
    backend.setAvailable(this.#available);
    this.#backends.push(backend);
    this.#strategies.set(name, new ConnectedStrategy(name, memory(), backend, this.alarms, new Logger('Distributed')));
  }
}
