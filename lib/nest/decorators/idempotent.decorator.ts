import { UseInterceptors } from '@nestjs/common';
import { InvalidOptionsError } from '../../core/errors.js';
import { checkOnceOptions, LOCK_OPTIONS, type OnceOptions } from '../../core/once/once.options.js';
import { flag, optionsOf, show } from '../../core/option-checks.js';
import { FirstRun } from '../replays/first-run.js';
import { idempotentInterceptor, type IdempotentRoute } from '../replays/idempotent.interceptor.js';
import { interceptorsOf, isEventStream, isRoute } from '../replays/route-metadata.js';
import { requestPipeline } from '../transports/request-pipeline.js';
import { methodDecorator, type DecoratedMethod } from './decorated-methods.js';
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
  return methodDecorator({ decorator: '@Idempotent', options }, makeIdempotent);
}

/** Each route has a class of its own. */
const interceptors = new WeakSet<object>();

function makeIdempotent(method: DecoratedMethod, descriptor: PropertyDescriptor): void {
  const { target, name, where, label, original } = method;
  const known = ['keep', 'scope', 'optional', ...LOCK_OPTIONS] as const;
  const { scope, optional = false, ...rest } = optionsOf(where, method.options, known);
  if (scope !== false && typeof scope !== 'function') {
    throw new InvalidOptionsError(
      `scope in ${where} is ${show(scope)}. Say whose keys they are, so that no caller gets another's answer: ` +
        'scope: (request) => request.user.id. If all callers may share their keys, write scope: false.',
    );
  }
  const route: IdempotentRoute = {
    ...method,
    once: checkOnceOptions(where, { ...rest, transaction: false }),
    scope: scope as IdempotentRoute['scope'],
    optional: flag(`optional in ${where}`, optional),
  };
  descriptor.value = disguise(function (this: unknown, ...args: unknown[]): unknown {
    const run = FirstRun.current(route);
    return run ? run.call(() => original.apply(this, args)) : original.apply(this, args);
  }, original);
  const interceptor = idempotentInterceptor(route);
  interceptors.add(interceptor);
  UseInterceptors(requestPipeline(label), interceptor)(target, name, descriptor);
}

/** Refuses a use that would give a caller no answer, or do nothing. All decorators have been applied by now. @internal */
export function checkIdempotent(method: DecoratedMethod): void {
  if (!isRoute(method) || isEventStream(method)) {
    throw new InvalidOptionsError(
      `${method.where} needs an HTTP route whose answer ends, such as a @Post(). For any other method, use @Once.`,
    );
  }
  if (!interceptorsOf(method).some((each) => interceptors.has(each))) {
    throw new InvalidOptionsError(
      `${method.where} would do nothing: a decorator above it has replaced the method and dropped its metadata. ` +
        'Put @Idempotent above that decorator.',
    );
  }
}
