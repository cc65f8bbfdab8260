import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import type { DistributedOptions } from '../distributed.options.js';
import type { Lock } from '../lock/lock.js';
import type { LockOptions } from '../lock/lock.options.js';
import { LockService } from '../lock/lock.service.js';
import { Runtime } from '../runtime.js';
import type { Backend, Strategy } from '../strategies/strategy.js';

/** An application with its own connection. */
export class App extends LockService {
  constructor(readonly runtime: Runtime) {
    super(runtime.locker);
  }

  get backend(): Backend {
    return this.runtime.locker.settings({}).server.backend;
  }

  /** Asks for a lock, and returns once the request stands in the queue behind `ahead` others. */
  async queue(key: string, ahead: number, options?: LockOptions): Promise<{ granted: Promise<Lock> }> {
    const granted = this.acquire(key, options);
    granted.catch(() => {});
    await this.untilWaiting(key, ahead + 1);
    return { granted };
  }

  async untilWaiting(key: string, count: number): Promise<void> {
    for (const deadline = performance.now() + 20_000; (await this.inspect(key)).waiting !== count; await sleep(10)) {
      assert.ok(performance.now() < deadline, `inspect never showed ${count} waiting`);
    }
  }
}

/** The applications of one contract case, in a namespace of their own. */
export class Stage {
  readonly #namespace = `contract-${randomUUID()}`;
  readonly #runtimes: Runtime[] = [];

  constructor(
    readonly strategy: Strategy,
    readonly fair: boolean,
  ) {}

  async app(options?: DistributedOptions): Promise<App> {
    const defaults = { strategy: this.strategy, namespace: this.#namespace, lock: { wait: '20s' }, shutdownTimeout: 0 };
    const runtime = await Runtime.start({ ...defaults, snowflake: false, ...options }, { log() {}, warn() {} });
    this.#runtimes.push(runtime);
    return new App(runtime);
  }

  /** Whether the strategy offers the one option given. If it doesn't, this checks that it is refused. */
  async offers(app: App, option: Pick<LockOptions, 'shared' | 'limit' | 'holdAtLeast'>): Promise<boolean> {
    if (this.strategy.offers.some((capability) => capability in option)) return true;
    await assert.rejects(app.acquire('key', option), { code: 'OPTIONS_INVALID' });
    return false;
  }

  async close(): Promise<void> {
    await Promise.all(this.#runtimes.map((runtime) => runtime.close()));
  }
}
