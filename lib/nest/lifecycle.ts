import { Inject, Module } from '@nestjs/common';
import { LazyModuleLoader, ModuleRef, type NestContainer } from '@nestjs/core';
import { watchConstruction, watchHooks } from './boot-failure.js';
import { allWrappers, containerOf, type NestModule } from './container.js';
import { hasMethods, wrapInstance } from './integrations/integration.js';

/** The moments in an application's life, in their order. */
interface Moments {
  /** Before every `onModuleInit`. It comes again if `init()` is called after a failure. */
  init(): Promise<void>;
  /** After every `onApplicationBootstrap`. */
  start(): Promise<void>;
  /** Before every `onModuleDestroy`. */
  stop(): Promise<void>;
  /** Before every `onApplicationShutdown`. */
  drain(): Promise<void>;
  /** After every `onApplicationShutdown`, so that requests and jobs that are draining still get locks and ids. */
  close(): Promise<void>;
}

export interface LifecycleHooks extends Moments {
  /** The boot has failed, so no shutdown may ever come. */
  fail(): void;
  /** Before the providers of lazy modules are made. */
  loading(modules: NestModule[]): void;
  /** After that. */
  loaded(modules: NestModule[]): void;
}

const lifecycles = new WeakMap<NestContainer, Lifecycle>();

/** Tells `DistributedModule` what its application is doing. */
export class Lifecycle {
  /** Whether a `forRoot` has begun to connect. */
  configured = false;
  hooks: LifecycleHooks | undefined;
  readonly #heard = new Map<keyof Moments, Set<object>>();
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

  attach(hooks: LifecycleHooks): void {
    this.hooks = hooks;
    if (this.#state === 'failed') hooks.fail(); // Another module failed while this one was connecting.
  }

  /** Runs the hook of `moment` if `end` is the `nth` to reach it. */
  async reach(moment: keyof Moments, nth: 1 | 2, end: object): Promise<void> {
    const ends = this.#heard.get(moment) ?? new Set();
    if (ends.has(end)) return;
    this.#heard.set(moment, ends.add(end));
    if (ends.size !== nth) return;
    if (moment === 'init') this.#state = 'starting';
    try {
      await this.hooks?.[moment]();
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
    this.hooks?.fail();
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
      this.lifecycle.hooks?.loading(modules);
      await proceed(...args);
      this.lifecycle.hooks?.loaded(modules);
    });
  }
}
