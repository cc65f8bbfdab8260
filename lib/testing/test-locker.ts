import { Logger } from '@nestjs/common';
import { Alarms } from '../lock/alarms.js';
import { checkKeys } from '../lock/keys.js';
import type { CallLock } from '../lock/lock.js';
import type { CheckedOptions, LockSettings } from '../lock/lock.options.js';
import { Locker } from '../lock/locker.js';
import { Server } from '../lock/server.js';
import { memory } from '../strategies/memory/memory.strategy.js';
import { TestBackend } from './test-backend.js';

/** The real locker, on a `TestBackend` for each strategy that a lock names. */
export class TestLocker extends Locker {
  readonly #servers: Map<string, Server>;
  readonly #alarms: Alarms;
  readonly #backends: TestBackend[] = [];
  readonly #busy = new Set<string>();
  #available = true;

  constructor(defaults: CheckedOptions) {
    const servers = new Map<string, Server>();
    const alarms = new Alarms();
    super(servers, defaults, alarms);
    this.#servers = servers;
    this.#alarms = alarms;
    this.#addServer('default');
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
    if (options.strategy !== undefined && !this.#servers.has(options.strategy)) this.#addServer(options.strategy);
    return super.settings(options);
  }

  /** A call that is bound to wait in vain fails at once, so that no test sits through a `wait`. */
  override async run(key: unknown, settings: LockSettings, handler?: (lock: CallLock) => unknown): Promise<unknown> {
    const inVain = !this.#available || checkKeys(key).some((each) => this.#busy.has(each));
    return await super.run(key, inVain && settings.wait < Infinity ? { ...settings, wait: 0 } : settings, handler);
  }

  /** Even a timeout of 0 takes a timer, which may be a fake one that nobody advances. */
  override close(timeout: number): Promise<void> {
    const closing = super.close(timeout);
    if (timeout === 0) this.revoke();
    return closing;
  }

  #addServer(name: string): void {
    const backend = new TestBackend();
    for (const key of this.#busy) backend.setBusy(key, true);
    backend.setAvailable(this.#available);
    this.#backends.push(backend);
    this.#servers.set(name, new Server(name, memory(), backend, this.#alarms, new Logger('Distributed')));
  }
}
