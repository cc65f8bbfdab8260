import { ConfigurableModuleBuilder, Global, Inject, Logger, Module, type DynamicModule } from '@nestjs/common';
import { APP_INTERCEPTOR, ApplicationConfig, HttpAdapterHost, ModuleRef } from '@nestjs/core';
import type { DistributedOptions } from '../core/distributed.options.js';
import { InvalidOptionsError } from '../core/errors.js';
import { LockService } from '../core/lock.service.js';
import { Runtime } from '../core/runtime.js';
import { SnowflakeService } from '../core/snowflake/snowflake.service.js';
import { Application } from './application.js';
import { LockInterceptor } from './binding/lock.interceptor.js';
import { containerOf, discoveryOf, importersOf } from './container.js';
import { DistributedHealthIndicator } from './health.indicator.js';
import { implicitStrategy } from './implicit-strategy.js';
import { DistributedLifecycleModule, Lifecycle } from './lifecycle.js';
import { catchEarlyErrors, coverGuardClasses } from './transports/early-errors.js';
import { coverMessageHandlers } from './transports/request-pipeline.js';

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
    @Inject(LockInterceptor) private readonly interceptor: LockInterceptor,
    @Inject(ModuleRef) moduleRef: ModuleRef,
    @Inject(ApplicationConfig) private readonly config: ApplicationConfig,
    @Inject(HttpAdapterHost) private readonly adapterHost: HttpAdapterHost,
  ) {
    super();
    const lifecycle = Lifecycle.of(moduleRef);
    if (lifecycle.application) return; // The testing module stands in for this copy and another.
    const discovery = discoveryOf(moduleRef);
    const application = new Application(runtime, interceptor, discovery, config);
    // This comes first. If a provider has failed already, Nest 10 throws when its instance is read below.
    lifecycle.attach(application);
    application.loading();
    coverMessageHandlers(discovery);
    coverGuardClasses(containerOf(moduleRef));
  }

  static override forRoot(options: DistributedOptions = {}): DynamicModule {
    return super.forRoot(options);
  }

  /** Nest calls this in an HTTP application, after `useGlobalFilters` and before it registers any route. @internal */
  configure(): void {
    // The locks and transactions of the application's own global interceptors must be inside the request's frame.
    const interceptors = this.config.getGlobalInterceptors();
    if (interceptors[0] !== this.interceptor) interceptors.unshift(this.interceptor);
    catchEarlyErrors(this.config, this.adapterHost.httpAdapter);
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
