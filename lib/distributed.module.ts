import { ConfigurableModuleBuilder, Global, Inject, Logger, Module, type DynamicModule } from '@nestjs/common';
import { APP_FILTER, APP_INTERCEPTOR, DiscoveryModule, DiscoveryService } from '@nestjs/core';
import type { DistributedOptions } from './distributed.options.js';
import { DistributedHealthIndicator } from './health.indicator.js';
import { DistributedLifecycleModule, Lifecycle } from './lifecycle.js';
import { Leaders } from './lock/leaders.js';
import { LockInterceptor } from './lock/lock.interceptor.js';
import { LockService } from './lock/lock.service.js';
import { Locker } from './lock/locker.js';
import { ProviderBinder } from './lock/provider-binder.js';
import { RemoteErrorsFilter } from './lock/remote-errors.filter.js';
import { coverFieldResolvers, coverMessageHandlers } from './lock/uncovered-handlers.js';
import { Runtime } from './runtime.js';
import { SnowflakeService } from './snowflake/snowflake.service.js';

// Nest prints the description when the module is imported without options, so the description names the fix.
const OPTIONS = Symbol('options: import DistributedModule.forRoot(), once, and not the bare DistributedModule');
const RUNTIME = Symbol('Runtime');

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
  imports: [DiscoveryModule, DistributedLifecycleModule],
  providers: [
    {
      provide: RUNTIME,
      inject: [OPTIONS, { token: STAND_IN, optional: true }],
      // `useMocker` fills in even an optional dependency.
      useFactory: (options: unknown, standIn: unknown) =>
        standIn instanceof Runtime ? standIn : Runtime.start(options, new Logger('Distributed')),
    },
    { provide: Locker, inject: [RUNTIME], useFactory: ({ locker }: Runtime) => locker },
    { provide: LockService, inject: [Locker], useFactory: (locker: Locker) => new LockService(locker) },
    { provide: SnowflakeService, inject: [RUNTIME], useFactory: ({ ids }: Runtime) => ids.service },
    {
      provide: DistributedHealthIndicator,
      inject: [RUNTIME, DiscoveryService],
      useFactory: (runtime: Runtime, discovery: DiscoveryService) => new DistributedHealthIndicator(runtime, discovery),
    },
    LockInterceptor,
    ProviderBinder,
    Leaders,
    { provide: APP_INTERCEPTOR, useExisting: LockInterceptor },
    { provide: APP_FILTER, useClass: RemoteErrorsFilter },
  ],
  exports: [LockService, SnowflakeService, LockInterceptor, DistributedHealthIndicator],
})
export class DistributedModule extends ConfigurableModuleClass {
  /** @internal */
  constructor(
    @Inject(RUNTIME) runtime: Runtime,
    @Inject(Leaders) leaders: Leaders,
    @Inject(ProviderBinder) binder: ProviderBinder,
    @Inject(Lifecycle) lifecycle: Lifecycle,
    @Inject(DiscoveryService) discovery: DiscoveryService,
  ) {
    super();
    coverMessageHandlers(discovery);
    lifecycle.add({
      init: () => {
        binder.bindExisting();
        coverFieldResolvers(discovery);
      },
      start: () => leaders.start(),
      stop: () => leaders.stop(),
      close: () => runtime.close(),
    });
  }

  static override forRoot(options: DistributedOptions = {}): DynamicModule {
    return super.forRoot(options);
  }
}
