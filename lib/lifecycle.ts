import { Inject, Injectable, Module } from '@nestjs/common';
import { ModulesContainer } from '@nestjs/core';

/** Four moments in an application's life. Each comes once. */
export interface LifecycleHooks {
  /** Before every `onModuleInit`. */
  init(): void;
  /** After every `onApplicationBootstrap`. */
  start(): void;
  /** Before every `onModuleDestroy`. */
  stop(): void;
  /** After every `onApplicationShutdown`, so that requests and jobs that are draining still get locks and ids. */
  close(): Promise<void>;
}

/**
 * Nest calls modules' hooks by their distance from the root, which follows the order of the user's imports, and in a
 * direction that differs between its versions. So one module stands at each end of that order: whichever hears of a
 * phase first is before all others, and whichever hears second is after them.
 */
@Injectable()
export class Lifecycle {
  readonly #hooks: LifecycleHooks[] = [];
  readonly #heard = new Map<keyof LifecycleHooks, Set<object>>();

  add(hooks: LifecycleHooks): void {
    this.#hooks.push(hooks);
  }

  /** Runs the hooks of `moment` if `end` is the `nth` of the two to reach it. */
  async reach(moment: keyof LifecycleHooks, nth: 1 | 2, end: object): Promise<void> {
    const ends = this.#heard.get(moment) ?? new Set();
    if (ends.has(end)) return;
    this.#heard.set(moment, ends.add(end));
    if (ends.size === nth) await Promise.all(this.#hooks.map((hooks) => hooks[moment]()));
  }
}

abstract class End {
  constructor(
    private readonly lifecycle: Lifecycle,
    modules: ModulesContainer,
    distance: number,
  ) {
    for (const module of modules.values()) if (module.metatype === new.target) module.distance = distance;
  }

  onModuleInit(): Promise<void> {
    return this.lifecycle.reach('init', 1, this);
  }

  onApplicationBootstrap(): Promise<void> {
    return this.lifecycle.reach('start', 2, this);
  }

  onModuleDestroy(): Promise<void> {
    return this.lifecycle.reach('stop', 1, this);
  }

  onApplicationShutdown(): Promise<void> {
    return this.lifecycle.reach('close', 2, this);
  }
}

@Module({ providers: [Lifecycle], exports: [Lifecycle] })
class DistributedHooksModule extends End {
  constructor(@Inject(Lifecycle) lifecycle: Lifecycle, @Inject(ModulesContainer) modules: ModulesContainer) {
    super(lifecycle, modules, Infinity);
  }
}

/** Provides `Lifecycle`. */
@Module({ imports: [DistributedHooksModule], exports: [DistributedHooksModule] })
export class DistributedLifecycleModule extends End {
  constructor(@Inject(Lifecycle) lifecycle: Lifecycle, @Inject(ModulesContainer) modules: ModulesContainer) {
    super(lifecycle, modules, -Infinity);
  }
}
