import { ConfigurableModuleBuilder, Global, Inject, Logger, Module, type DynamicModule } from '@nestjs/common';
import { APP_INTERCEPTOR, ApplicationConfig, ModuleRef } from '@nestjs/core';
import type { DistributedOptions } from '../core/distributed.options.js';
import { InvalidOptionsError } from '../core/errors.js';
import { LockService } from '../core/lock.service.js';
import { Runtime } from '../core/runtime.js';
import { SnowflakeService } from '../core/snowflake/snowflake.service.js';
import { bindFactories, bindInstances } from './binding/binding.js';
import { LockInterceptor } from './binding/lock.interceptor.js';
import { containerOf, discoveryOf, importersOf } from './container.js';
import { DistributedHealthIndicator } from './health.indicator.js';
import { implicitStrategy } from './implicit-strategy.js';
import { Integrations } from './integrations/integrations.js';
import { DistributedLifecycleModule, Lifecycle, type LifecycleHooks } from './lifecycle.js';
import { catchEarlyErrors, coverGuardClasses, coverGuardObjects } from './transports/early-errors.js';
import { flushRefusals } from './transports/remote-errors.js';
import { coverFieldResolvers, coverMessageHandlers, requestStart } from './transports/request-pipeline.js';

// Nest prints the description when the module is imported without options, so the description names the fix.
const OPTIONS = Symbol('options: import DistributedModule.forRoot(), once, and not the bare DistributedModule');
const RUNTIME = Symbol('Runtime');

/** Nest's `instrument` option may put a Proxy around a provider, which the runtime's private fields would not survive. */
type Boxed = { runtime: Runtime };

/** The token of a runtime to use instead of connecting, which `DistributedTestingModule` provides. @internal */
export const STAND_IN = Symbol('Stand-in runtime');

const { ConfigurableModuleClass } = new ConfigurableModuleBuilder<DistributedOptions>({
  optionsInjectionToken: OPTIONS,
})
  .setClassMethodName('forRoot')
  .setFactoryMethodName('createDistributedOptions')
  .build();

/** Provides locks and ids to the whole application. Import it once, with `forRoot` or `forRootAsync`. */
@Global()
@Module({
  imports: [DistributedLifecycleModule],
  providers: [
    { provide: RUNTIME, inject: [ModuleRef, OPTIONS, { token: STAND_IN, optional: true }], useFactory: startRuntime },
    { provide: LockService, inject: [RUNTIME], useFactory: ({ runtime }: Boxed) => new LockService(runtime.locker) },
    { provide: SnowflakeService, inject: [RUNTIME], useFactory: ({ runtime }: Boxed) => runtime.ids.service },
    {
      provide: LockInterceptor,
      inject: [RUNTIME],
      useFactory: ({ runtime }: Boxed) => new LockInterceptor(runtime.locker),
    },
    {
      provide: DistributedHealthIndicator,
      inject: [RUNTIME, ModuleRef],
      useFactory: ({ runtime }: Boxed, moduleRef: ModuleRef) =>
        new DistributedHealthIndicator(runtime, discoveryOf(moduleRef)),
    },
    { provide: APP_INTERCEPTOR, useExisting: LockInterceptor },
  ],
  exports: [LockService, SnowflakeService, LockInterceptor, DistributedHealthIndicator],
})
export class DistributedModule extends ConfigurableModuleClass {
  /** @internal */
  constructor(
    @Inject(RUNTIME) { runtime }: Boxed,
    @Inject(LockInterceptor) interceptor: LockInterceptor,
    @Inject(ModuleRef) private readonly moduleRef: ModuleRef,
    @Inject(ApplicationConfig) private readonly config: ApplicationConfig,
  ) {
    super();
    const lifecycle = Lifecycle.of(moduleRef);
    if (lifecycle.hooks) return; // The testing module stands in for this copy and another.
    // This comes first. If a provider has failed already, Nest 10 throws when its instance is read below.
    lifecycle.attach(hooksOf(runtime, interceptor, moduleRef, config));
    const discovery = discoveryOf(moduleRef);
    bindFactories(discovery.getProviders(), interceptor);
    coverMessageHandlers(discovery);
    coverGuardClasses(containerOf(moduleRef));
  }

  static override forRoot(options: DistributedOptions = {}): DynamicModule {
    return super.forRoot(options);
  }

  /** Nest calls this in an HTTP application, after `useGlobalFilters` and before it registers any route. @internal */
  configure(): void {
    this.config.getGlobalInterceptors().unshift(requestStart);
    catchEarlyErrors(this.config, containerOf(this.moduleRef).getHttpAdapterRef());
  }
}

async function startRuntime(moduleRef: ModuleRef, options: unknown, standIn: unknown): Promise<Boxed> {
  if (standIn instanceof Runtime) return { runtime: standIn }; // `useMocker` fills in even an optional dependency.
  const lifecycle = Lifecycle.of(moduleRef);
  if (lifecycle.configured) {
    const importers = new Intl.ListFormat('en').format(await importersOf(DistributedModule, containerOf(moduleRef)));
    throw new InvalidOptionsError(
      `DistributedModule is configured more than once, in ${importers}. Each copy would have its own connections and ` +
        'options, so their locks might not exclude each other. Keep one forRoot() or forRootAsync(): it serves every ' +
        'module. For a second server, use its strategies option.',
    );
  }
  lifecycle.configured = true;
  return { runtime: await Runtime.start(options, new Logger('Distributed'), implicitStrategy) };
}

function hooksOf(
  runtime: Runtime,
  interceptor: LockInterceptor,
  moduleRef: ModuleRef,
  config: ApplicationConfig,
): LifecycleHooks {
  const discovery = discoveryOf(moduleRef);
  const integrations = new Integrations(discovery, runtime);
  let startedAt: number | undefined;
  const letHoldersFinish = () => runtime.letHoldersFinish((startedAt ??= performance.now()));
  return {
    async init() {
      await runtime.reopen();
      bindInstances(discovery.getProviders(), interceptor);
      coverFieldResolvers(discovery);
      coverGuardObjects(discovery, config);
      integrations.init();
    },
    async start() {
      await runtime.reopen(); // If the application has called a hook itself and caught its error, the boot has gone on.
      startedAt = performance.now();
      integrations.start();
    },
    stop() {
      integrations.stop();
      return letHoldersFinish();
    },
    // TypeORM and others disconnect next, and a job may have begun since the shutdown did.
    drain: letHoldersFinish,
    close: () => runtime.close().finally(flushRefusals),
    fail() {
      if (startedAt !== undefined) integrations.stop();
      void runtime.close(0);
    },
    loading: (modules) => bindFactories(discovery.getProviders({}, modules), interceptor),
    loaded: (modules) => integrations.add(modules),
  };
}
