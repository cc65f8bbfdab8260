import type { CallHandler, ExecutionContext, NestInterceptor } from '@nestjs/common';
import { Inject, Injectable } from '@nestjs/common';
import type { Observable } from 'rxjs';
import { Locker } from '../../core/lock/locker.js';
import { requestPipeline } from '../transports/request-pipeline.js';

const pipeline = requestPipeline();

/**
 * Gives each `@WithLock` method the locks of its application. It is also a global interceptor, which ends the wait of an HTTP
 * caller who hangs up, and turns this package's errors into the transport's.
 */
@Injectable()
export class LockInterceptor implements NestInterceptor {
  /** Leads past a Proxy, such as the one that Nest's `instrument` option can put around every provider. @internal */
  readonly self: unknown = this;
  readonly #locker: Locker;

  /** @internal */
  constructor(@Inject(Locker) locker: Locker) {
    this.#locker = locker;
  }

  /** Finds the locker past any Proxy. A mock can pass `instanceof`, but it can't have a private field. @internal */
  static lockerIn(interceptor: unknown): Locker | undefined {
    const self = (interceptor as Partial<LockInterceptor> | undefined)?.self;
    return typeof self === 'object' && self !== null && #locker in self ? self.#locker : undefined;
  }

  intercept(context: ExecutionContext, next: CallHandler<unknown>): Observable<unknown> {
    return pipeline.intercept(context, next);
  }
}
