import { UseInterceptors } from '@nestjs/common';
import { InvalidOptionsError } from '../../core/errors.js';
import { checkOnceOptions, LOCK_OPTIONS, type OnceOptions } from '../../core/once/once.options.js';
import { flag, optionsOf, show } from '../../core/option-checks.js';
import { FirstRun } from '../replays/first-run.js';
import { idempotentInterceptor, type IdempotentRoute } from '../replays/idempotent.interceptor.js';
import { requestPipeline } from '../transports/request-pipeline.js';
import { recordMethod } from './decorated-methods.js';
import { disguise } from './wrap-method.js';

/** The request's type is the platform's plus whatever the guards have added, so only the application can name it. */
// oxlint-disable-next-line typescript/no-explicit-any
type UntypedRequest = any;

type Scope = string | number | bigint;

/** The options of `@Idempotent`. */
export interface IdempotentOptions<Request = UntypedRequest> extends Pick<
  OnceOptions,
  'keep' | (typeof LOCK_OPTIONS)[number]
> {
  /** Whose keys these are, such as `(request) => request.user.id`. With `false`, all callers share their keys. */
  scope: ((request: Request) => Scope | PromiseLike<Scope>) | false;
  /** Lets a request without the header run, with nothing stored. Otherwise it gets a 400. */
  optional?: boolean;
}

/**
 * Makes an HTTP route safe to retry. A request with an `Idempotency-Key` that its caller has used before gets the first
 * one's status, headers and body, and the handler doesn't run: `@Idempotent({ keep: '24h', scope: (r) => r.user.id })`.
 */
export function Idempotent<Request = UntypedRequest>(options: IdempotentOptions<Request>): MethodDecorator {
  return (target, name, descriptor: PropertyDescriptor) => {
    const { where } = recordMethod(
      { decorator: '@Idempotent', template: undefined, options },
      target,
      name,
      descriptor,
    );
    const {
      scope,
      optional = false,
      ...rest
    } = optionsOf(where, options, ['keep', 'scope', 'optional', ...LOCK_OPTIONS]);
    if (scope !== false && typeof scope !== 'function') {
      throw new InvalidOptionsError(
        `scope in ${where} is ${show(scope)}. Say whose keys they are, so that no caller gets another's answer: ` +
          'scope: (request) => request.user.id. If all callers may share their keys, write scope: false.',
      );
    }
    const route: IdempotentRoute = {
      target,
      name,
      where,
      label: `${target.constructor.name}.${String(name)}`,
      once: checkOnceOptions(where, { ...rest, transaction: false }),
      scope: scope as IdempotentRoute['scope'],
      optional: flag(`optional in ${where}`, optional),
    };
    const original: (...args: unknown[]) => unknown = descriptor.value;
    descriptor.value = disguise(function (this: unknown, ...args: unknown[]): unknown {
      const run = FirstRun.current(route);
      return run ? run.call(() => original.apply(this, args)) : original.apply(this, args);
    }, original);
    UseInterceptors(requestPipeline(route.label), idempotentInterceptor(route))(target, name, descriptor);
  };
}
