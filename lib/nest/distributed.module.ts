import { ConfigurableModuleBuilder, Global, Inject, Logger, Module, type DynamicModule } from '@nestjs/common';
import { APP_INTERCEPTOR, ModuleRef } from '@nestjs/core';
import type { DistributedOptions } from '../core/distributed.options.js';
import { LockService } from '../core/lock.service.js';
import { Runtime } from '../core/runtime.js';
import { SnowflakeService } from '../core/snowflake/snowflake.service.js';
import { Leaders } from './binding/leaders.js';
import { LockInterceptor } from './binding/lock.interceptor.js';
import { DistributedHealthIndicator } from './health.indicator.js';
import { implicitStrategy } from './implicit-strategy.js';
import { Integrations, integrationsOf } from './integrations/integrations.js';
import { watchBoots } from './internals/boot-watch.js';
import { containerOf, discoveryOf } from './internals/container.js';
import { coverGuardsAndMiddleware } from './internals/early-errors.js';
import { DistributedLifecycleModule } from './internals/hook-order.js';
import { ProviderBinder } from './internals/provider-binder.js';
import { coverFieldResolvers, coverMessageHandlers } from './internals/uncovered-handlers.js';
import { Lifecycle } from './lifecycle.js';
import { flushRefusals } from './transports/refusal-log.js';
import { warnOfSecondRuntime } from './two-runtimes.js';

watchBoots();
coverGuardsAndMiddleware();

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
    {
      provide: RUNTIME,
      inject: [OPTIONS, { token: STAND_IN, optional: true }],
      // `useMocker` fills in even an optional dependency.
      useFactory: async (options: unknown, standIn: unknown): Promise<Boxed> => ({
        runtime:
          standIn instanceof Runtime
            ? standIn
            : await Runtime.start(options, new Logger('Distributed'), implicitStrategy),
      }),
    },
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
    @Inject(ModuleRef) moduleRef: ModuleRef,
  ) {
    super();
    const discovery = discoveryOf(moduleRef);
    const binder = new ProviderBinder(interceptor);
    const leaders = new Leaders(discovery, runtime.locker, interceptor);
    const integrations = new Integrations(discovery, integrationsOf(runtime));
    Lifecycle.of(containerOf(moduleRef)).add({
      init: () => {
        binder.bindExisting(discovery.getProviders());
        coverFieldResolvers(discovery);
        integrations.visit();
      },
      start: () => {
        leaders.start();
        integrations.start();
      },
      stop: () => {
        leaders.stop();
        integrations.stop();
      },
      close: () => runtime.close().finally(flushRefusals),
      loading: (modules) => binder.cover(discovery.getProviders({}, modules)),
      loaded: (modules) => {
        integrations.visit(modules);
        leaders.add(modules);
      },
    });
    binder.cover(discovery.getProviders());
    coverMessageHandlers(discovery);
    void warnOfSecondRuntime(runtime, DistributedModule, moduleRef);
  }

  static override forRoot(options: DistributedOptions = {}): DynamicModule {
    return super.forRoot(options);
  }
}
