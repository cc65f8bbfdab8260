import type { CallHandler, ExecutionContext, NestInterceptor } from '@nestjs/common';
import { Inject, Injectable } from '@nestjs/common';
import type { Observable } from 'rxjs';
import { Locker } from '../../core/lock/locker.js';
import { requestPipeline } from '../transports/request-pipeline.js';

const pipeline = requestPipeline();

/** Makes one call of a decorated method. It may throw instead of rejecting. @internal */
export type Caller = (instance: unknown, args: unknown[]) => Promise<unknown>;

/** How a decorated method is called in an application. It runs once for each, at the first call. @internal */
export type CallPlan = (locker: Locker) => Caller;

/**
 * Takes the lock for each call of a `@WithLock` method. It is also a global interceptor, which ends the wait of an HTTP
 * caller who hangs up, and turns this package's errors into the transport's.
 */
@Injectable()
export class LockInterceptor implements NestInterceptor {
  /** Leads past a Proxy, such as the one that Nest's `instrument` option can put around every provider. @internal */
  readonly self: unknown = this;
  readonly #locker: Locker;
  readonly #callers = new WeakMap<CallPlan, Caller>();

  /** @internal */
  constructor(@Inject(Locker) locker: Locker) {
    this.#locker = locker;
  }

  /** The interceptor itself, past any Proxy. A mock can pass `instanceof`, but it can't have a private field. @internal */
  static real(value: unknown): LockInterceptor | undefined {
    const self = (value as Partial<LockInterceptor> | undefined)?.self;
    return typeof self === 'object' && self !== null && #locker in self ? self : undefined;
  }

  /** @internal */
  get closed(): boolean {
    return this.#locker.state === 'closed';
  }

  /** @internal */
  serves(locker: Locker): boolean {
    return this.#locker === locker;
  }

  intercept(context: ExecutionContext, next: CallHandler<unknown>): Observable<unknown> {
    return pipeline.intercept(context, next);
  }

  /** @internal */
  call(plan: CallPlan, instance: unknown, args: unknown[]): Promise<unknown> {
    try {
      let caller = this.#callers.get(plan);
      if (!caller) this.#callers.set(plan, (caller = plan(this.#locker)));
      return caller(instance, args);
    } catch (error) {
      return Promise.reject(error);
    }
  }
}
