import type { DiscoveryService } from '@nestjs/core';
import type { Runtime } from '../../core/runtime.js';
import { decoratedMethodsOf } from '../decorators/decorated-methods.js';
import type { NestModule } from '../container.js';
import { replays } from '../replays/start-up.js';
import { events } from './events.js';
import { probe, type DecoratedProvider, type Integration } from './integration.js';
import { Leaders } from './leaders.js';
import { scheduledJobs } from './schedule.js';
import { transactions } from './transactions/transactions.js';

/** Shows an application's providers and controllers to its integrations, each of them once. */
export class Integrations {
  readonly #all: readonly Integration[];
  readonly #adopted = new WeakSet<object>();
  readonly #checked = new WeakSet<object>();
  #initialized = false;

  constructor(
    private readonly discovery: DiscoveryService,
    runtime: Runtime,
  ) {
    this.#all = [
      new Leaders(runtime.locker),
      events,
      scheduledJobs(runtime.locker),
      replays(),
      ...(runtime.settings.transactions ? [transactions] : []),
    ];
  }

  init(): void {
    this.#initialized = true;
    this.#visit();
  }

  /** For lazy modules. Until `init` there is nothing to do, since that finds them. */
  add(modules: NestModule[]): void {
    if (this.#initialized) this.#visit(modules);
  }

  start(): void {
    for (const integration of this.#all) integration.start?.();
  }

  stop(): void {
    for (const integration of this.#all) integration.stop?.();
  }

  /** Without `modules`, those of the whole application. */
  #visit(modules?: NestModule[]): void {
    const decorated = new Map<object, DecoratedProvider>();
    for (const wrapper of [
      ...this.discovery.getProviders({}, modules),
      ...this.discovery.getControllers({}, modules),
    ]) {
      const singleton = !wrapper.isTransient && wrapper.isDependencyTreeStatic();
      const instance: unknown = singleton ? wrapper.instance : wrapper.metatype?.prototype;
      if (!isObject(instance)) continue;
      if (singleton && !this.#adopted.has(instance)) {
        for (const integration of this.#all) integration.adopt?.(instance);
        this.#adopted.add(instance);
      }
      const methods = probe(() => decoratedMethodsOf(instance)) ?? [];
      if (methods.length > 0 && !this.#checked.has(instance)) decorated.set(instance, { instance, singleton, methods });
    }
    for (const integration of this.#all) integration.check?.([...decorated.values()]);
    // Not before now, so that a second `init()` meets the same refusal.
    for (const instance of decorated.keys()) this.#checked.add(instance);
  }
}

/** Functions count, since a Knex instance is one. */
function isObject(value: unknown): value is object {
  return Object(value) === value;
}
