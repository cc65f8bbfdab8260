import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import type { DistributedOptions } from '../core/distributed.options.js';
import type { Lock } from '../core/lock/lock.js';
import type { LockOptions } from '../core/lock/lock.options.js';
import { LockService } from '../core/lock.service.js';
import { Runtime } from '../core/runtime.js';
import type { Backend, Capability, Strategy, Ticket } from '../core/strategy.js';

/** One case of the contract. It gets two applications on the strategy. */
export type Case = (stage: Stage, a: App, b: App) => Promise<void>;

/** A time that no case waits out. */
export const LONG = 600_000;
/** The longest that a result or a lease may last. It is beyond the range of a timer, and of 32 bits. */
export const LONGEST = 400 * 86_400_000;

/** For each capability that a strategy may lack, a call that needs it. */
const USES: Partial<Record<Capability, (app: App) => Promise<unknown>>> = {
  shared: (app) => app.acquire('key', { shared: true }),
  limit: (app) => app.acquire('key', { limit: 2 }),
  holdAtLeast: (app) => app.acquire('key', { holdAtLeast: 1000 }),
  once: (app) => app.once('key', () => assert.fail(), { keep: 1000 }),
  lease: (app) => app.lease('key', { ttl: 1000 }),
  turns: (app) => app.withLock('key', () => assert.fail(), { callsPerTurn: 2 }),
  list: (app) => app.list(),
  revoke: (app) => app.revoke('key'),
};

/** On a strategy that doesn't offer `capability`, each case checks that it is refused. */
export function ifOffered(capability: Capability, cases: Record<string, Case>): Record<string, Case> {
  const guard =
    (check: Case): Case =>
    async (stage, a, b) => {
      if (await stage.offers(a, capability)) await check(stage, a, b);
    };
  return Object.fromEntries(Object.entries(cases).map(([name, check]) => [name, guard(check)]));
}

export function assertEndsIn(end: Date | undefined, ms: number): void {
  assert.ok(Math.abs(Number(end) - Date.now() - ms) < 60_000, `It ends at ${end?.toISOString()}, and not in ${ms} ms.`);
}

export async function eventually(what: string, condition: () => Promise<boolean>): Promise<void> {
  for (const deadline = performance.now() + 20_000; !(await condition()); await sleep(10))
    assert.ok(performance.now() < deadline, `This never happened: ${what}`);
}

/** An application with its own connection. */
export class App extends LockService {
  constructor(readonly runtime: Runtime) {
    super(runtime.locker);
  }

  get backend(): Backend {
    return this.runtime.locker.settings({}).strategy.backend;
  }

  /** Asks for a lock, and returns once the request stands in the queue behind `ahead` others. */
  async queue(key: string, ahead: number, options?: LockOptions): Promise<{ granted: Promise<Lock> }> {
    const granted = this.acquire(key, options);
    granted.catch(() => {});
    await this.untilWaiting(key, ahead + 1);
    return { granted };
  }

  untilWaiting(key: string, count: number): Promise<void> {
    return eventually(`inspect shows ${count} waiting`, async () => (await this.inspect(key)).waiting === count);
  }

  async tokensOf(key: string): Promise<(number | undefined)[]> {
    return (await this.inspect(key)).holders.map(({ fencingToken }) => fencingToken);
  }

  /** An exclusive grant straight from the backend, which nothing renews or releases. */
  async grant(key: string, ttl = 10_000): Promise<{ ticket: Ticket; token: number }> {
    let ticket!: Ticket;
    const token = await new Promise<number>((held, failed) => {
      const lost = (): void => failed(new Error('The request was lost.'));
      const request = { key, kind: 'exclusive', limit: 1, ttl, queue: true } as const;
      ticket = this.backend.request(request, { held, busy() {}, lost, failed });
    });
    return { ticket, token };
  }
}

/** The applications of one contract case, in a namespace of their own. */
export class Stage {
  readonly namespace = `contract-${randomUUID()}`;
  readonly #runtimes: Runtime[] = [];

  constructor(
    readonly strategy: Strategy,
    readonly fair: boolean,
  ) {}

  async app(options?: DistributedOptions): Promise<App> {
    const defaults = { strategy: this.strategy, namespace: this.namespace, lock: { wait: '20s' }, shutdownTimeout: 0 };
    const runtime = await Runtime.start({ ...defaults, snowflake: false, ...options }, { log() {}, warn() {} });
    this.#runtimes.push(runtime);
    return new App(runtime);
  }

  /** Whether the strategy offers `capability`. If it doesn't, this checks that `app` is refused it. */
  async offers(app: App, capability: Capability): Promise<boolean> {
    if (this.strategy.offers.includes(capability)) return true;
    const use = USES[capability];
    if (use) await assert.rejects(use(app), { code: 'OPTIONS_INVALID' });
    return false;
  }

  async close(): Promise<void> {
    await Promise.all(this.#runtimes.map((runtime) => runtime.close()));
  }
}
