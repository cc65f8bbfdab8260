import { Inject, Module } from '@nestjs/common';
import { LazyModuleLoader, ModuleRef, type NestContainer } from '@nestjs/core';
import type { Application } from './application.js';
import { watchConstruction, watchHooks } from './boot-failure.js';
import { allWrappers, containerOf, type NestModule } from './container.js';
import { hasMethods, wrapInstance } from './instances.js';

type Moment = 'init' | 'start' | 'stop' | 'drain' | 'close';

const lifecycles = new WeakMap<NestContainer, Lifecycle>();

/** Follows Nest through one application's start-up and shutdown, and tells `Application` of each moment. */
export class Lifecycle {
  /** Whether a `forRoot` has begun to connect. */
  configured = false;
  application: Application | undefined;
  readonly #heard = new Map<Moment, Set<object>>();
  #state: 'creating' | 'starting' | 'failed' | 'running' = 'creating';
  #unwatchHooks: (() => void) | undefined;

  private constructor(private readonly container: NestContainer) {
    watchConstruction(allWrappers(container), () => this.#state === 'creating' && this.#fail());
  }

  static of(moduleRef: ModuleRef): Lifecycle {
    const container = containerOf(moduleRef);
    if (!lifecycles.has(container)) lifecycles.set(container, new Lifecycle(container));
    return lifecycles.get(container)!;
  }

  attach(application: Application): void {
    this.application = application;
    if (this.#state === 'failed') application.fail(); // Another module failed while this one was connecting.
  }

  /** Tells the application of `moment` if `end` is the `nth` of the two to reach it. */
  async reach(moment: Moment, nth: 1 | 2, end: object): Promise<void> {
    // A testing module may serve one application after another, and a boot that failed may be tried again after a close.
    if (moment === 'init' && this.#state !== 'starting' && this.#heard.get('close')?.size === 2) this.#heard.clear();
    const ends = this.#heard.get(moment) ?? new Set();
    if (ends.has(end)) return;
    this.#heard.set(moment, ends.add(end));
    if (ends.size !== nth) return;
    if (moment === 'init') this.#state = 'starting';
    try {
      // Nest goes on with a boot although the application has been closed meanwhile. That must not open it again.
      if (moment !== 'start' || !this.#heard.has('stop')) await this.application?.[moment]();
    } catch (error) {
      ends.delete(end);
      if (moment === 'init' || moment === 'start') this.#fail();
      throw error;
    }
    if (moment === 'init')
      this.#unwatchHooks = watchHooks(allWrappers(this.container), () => this.#state === 'starting' && this.#fail());
    if (moment === 'start') {
      this.#state = 'running';
      this.#unwatchHooks?.();
    }
  }

  #fail(): void {
    this.#state = 'failed';
    this.#heard.delete('init');
    this.#unwatchHooks?.();
    this.application?.fail();
  }
}

/**
 * Nest calls hooks by a module's `distance` from the root, which follows the user's imports, in a direction that differs
 * between its versions. So one module stands at each end of that order: whichever hears of a phase first is before all
 * other modules, and whichever hears second is after them.
 */
abstract class End {
  protected readonly lifecycle: Lifecycle;

  constructor(moduleRef: ModuleRef, distance: number) {
    this.lifecycle = Lifecycle.of(moduleRef);
    for (const module of containerOf(moduleRef).getModules().values())
      if (module.metatype === new.target) module.distance = distance;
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

  async onApplicationShutdown(): Promise<void> {
    await this.lifecycle.reach('drain', 1, this);
    await this.lifecycle.reach('close', 2, this);
  }
}

@Module({})
class DistributedHooksModule extends End {
  constructor(@Inject(ModuleRef) moduleRef: ModuleRef) {
    super(moduleRef, Infinity);
  }
}

/** Tells the application's `Lifecycle` of each phase, and of lazy modules, whose hooks Nest never calls. */
@Module({ imports: [DistributedHooksModule] })
export class DistributedLifecycleModule extends End {
  constructor(@Inject(ModuleRef) moduleRef: ModuleRef, @Inject(LazyModuleLoader) loader: LazyModuleLoader) {
    super(moduleRef, -Infinity);
    // The loader's `load` doesn't say which modules are new, and returns only after their factories have run.
    const { instanceLoader } = loader as unknown as { instanceLoader: unknown };
    if (!hasMethods(instanceLoader, 'createInstancesOfDependencies')) return;
    wrapInstance(instanceLoader, 'createInstancesOfDependencies', async (proceed, args) => {
      const modules = [...(args[0] as Map<string, NestModule>).values()];
      this.lifecycle.application?.loading(modules);
      await proceed(...args);
      this.lifecycle.application?.loaded(modules);
    });
  }
}
