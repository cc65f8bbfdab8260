import {
  ConfigurableModuleBuilder,
  Global,
  Inject,
  Logger,
  Module,
  type DynamicModule,
  type OnApplicationShutdown,
} from '@nestjs/common';
import { APP_FILTER, APP_INTERCEPTOR, DiscoveryModule } from '@nestjs/core';
import type { DistributedOptions } from './distributed.options.js';
import { LockInterceptor } from './lock/lock.interceptor.js';
import { LockService } from './lock/lock.service.js';
import { Locker } from './lock/locker.js';
import { ProviderBinder } from './lock/provider-binder.js';
import { RemoteErrorsFilter } from './lock/remote-errors.filter.js';
import { Runtime } from './runtime.js';
import { SnowflakeService } from './snowflake/snowflake.service.js';

// Nest prints the description when the module is imported without options, so the description names the fix.
const OPTIONS = Symbol('options: import DistributedModule.forRoot(), once, and not the bare DistributedModule');
const RUNTIME = Symbol('Runtime');

const { ConfigurableModuleClass } = new ConfigurableModuleBuilder<DistributedOptions>({
  optionsInjectionToken: OPTIONS,
})
  .setClassMethodName('forRoot')
  .setFactoryMethodName('createDistributedOptions')
  .build();

/** Provides locks and ids to the whole application. Import it once, with `forRoot` or `forRootAsync`. */
@Global()
@Module({
  imports: [DiscoveryModule],
  providers: [
    {
      provide: RUNTIME,
      inject: [OPTIONS],
      useFactory: (options: unknown) => Runtime.start(options, new Logger('Distributed')),
    },
    { provide: Locker, inject: [RUNTIME], useFactory: ({ locker }: Runtime) => locker },
    { provide: LockService, inject: [Locker], useFactory: (locker: Locker) => new LockService(locker) },
    { provide: SnowflakeService, inject: [RUNTIME], useFactory: ({ ids }: Runtime) => ids.service },
    LockInterceptor,
    ProviderBinder,
    { provide: APP_INTERCEPTOR, useExisting: LockInterceptor },
    { provide: APP_FILTER, useClass: RemoteErrorsFilter },
  ],
  exports: [LockService, SnowflakeService, LockInterceptor],
})
export class DistributedModule extends ConfigurableModuleClass implements OnApplicationShutdown {
  readonly #runtime: Runtime;

  /** @internal */
  constructor(@Inject(RUNTIME) runtime: Runtime) {
    super();
    this.#runtime = runtime;
  }

  static override forRoot(options: DistributedOptions = {}): DynamicModule {
    return super.forRoot(options);
  }

  /** The last of Nest's hooks, so that requests and jobs that are draining still get locks and ids. */
  onApplicationShutdown(): Promise<void> {
    return this.#runtime.close();
  }
}
