import type { CallHandler, ExecutionContext, NestInterceptor } from '@nestjs/common';
import { Inject, Injectable } from '@nestjs/common';
import type { Observable } from 'rxjs';
import type { KeyMaker } from './key-template.js';
import type { CheckedOptions, LockSettings } from './lock.options.js';
import { Locker } from './locker.js';
import { requestPipeline } from './request-pipeline.js';

/** What `@WithLock` knows about a method. @internal */
export interface LockedMethod {
  readonly key: KeyMaker;
  readonly options: CheckedOptions;
  readonly original: (...args: unknown[]) => unknown;
}

/**
 * Takes the lock for each call of a `@WithLock` method. It is also a global interceptor, which ends the wait of an HTTP
 * caller who hangs up, and turns this package's errors into the transport's.
 */
@Injectable()
export class LockInterceptor implements NestInterceptor {
  /** Leads past a Proxy, such as the one that Nest's `instrument` option can put around every provider. @internal */
  readonly self: unknown = this;
  readonly #locker: Locker;
  readonly #settings = new WeakMap<LockedMethod, LockSettings>();

  /** @internal */
  constructor(@Inject(Locker) locker: Locker) {
    this.#locker = locker;
  }

  /** A mock can pass `instanceof`, but it can't have a private field. @internal */
  static isReal(value: unknown): value is LockInterceptor {
    const self = (value as Partial<LockInterceptor> | undefined)?.self;
    return typeof self === 'object' && self !== null && #locker in self;
  }

  /** @internal */
  get closed(): boolean {
    return this.#locker.state === 'closed';
  }

  intercept(context: ExecutionContext, next: CallHandler<unknown>): Observable<unknown> {
    return requestPipeline.intercept(context, next);
  }

  /** @internal */
  call(method: LockedMethod, instance: unknown, args: unknown[]): Promise<unknown> {
    try {
      let settings = this.#settings.get(method);
      if (!settings) this.#settings.set(method, (settings = this.#locker.settings(method.options)));
      return this.#locker.run(method.key(instance, args), settings, () => method.original.apply(instance, args));
    } catch (error) {
      return Promise.reject(error);
    }
  }
}
