import { Injectable } from '@nestjs/common';
import { DiscoveryService } from '@nestjs/core';
import { bind, interceptorOf, needsBinding } from './binding.js';
import { LockInterceptor } from './lock.interceptor.js';

/** Binds `useValue` and `useFactory` providers, into which Nest injects no properties. */
@Injectable()
export class ProviderBinder {
  constructor(
    private readonly discovery: DiscoveryService,
    private readonly interceptor: LockInterceptor,
  ) {
    this.bindExisting();
    // Factories that have yet to run, for every request perhaps, bind what they make.
    for (const provider of discovery.getProviders()) {
      if (!provider.inject) continue; // Only a factory has that list. Nest 10.0 has no `isFactory`.
      const factory = provider.metatype as (...args: unknown[]) => unknown;
      provider.metatype = async (...args: unknown[]) => this.adopt(await factory(...args));
    }
  }

  /** Has to run again before any module's hooks, for the factories that were under way when the binder was made. */
  bindExisting(): void {
    for (const provider of this.discovery.getProviders()) this.adopt(provider.instance);
  }

  /** A value that two applications share stays with the first, until that one closes. */
  private adopt(instance: unknown): unknown {
    if (needsBinding(instance) && (interceptorOf(instance)?.closed ?? true)) bind(instance, this.interceptor);
    return instance;
  }
}
