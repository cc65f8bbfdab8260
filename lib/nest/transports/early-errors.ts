import {
  Catch,
  type ArgumentsHost,
  type ExceptionFilter,
  type ExecutionContext,
  type HttpServer,
} from '@nestjs/common';
import { BaseExceptionFilter, type ApplicationConfig, type DiscoveryService, type NestContainer } from '@nestjs/core';
import { throwError } from 'rxjs';
import { allWrappers } from '../container.js';
import { hasMethods, probe, wrapInstance, type Method } from '../instances.js';
import { answerBody, hasAnswer, httpOrGraphqlError } from './remote-errors.js';
import { RequestFrame, responseOf } from './request-frame.js';
import { enter, methodsOf } from './request-pipeline.js';

// Guards and middleware run before any interceptor, so their errors are translated here, on their way to the user's filters.

/** Nest's metadata keys, which its public entry points don't export. */
const GUARDS = '__guards__';
const CATCHES = '__filterCatchExceptions__';

/** The guards that Nest makes. It asks a guard's wrapper for the object, and for a scoped guard does so at each request. */
export function coverGuardClasses(container: NestContainer): void {
  for (const wrapper of allWrappers(container) as unknown[]) {
    if ((wrapper as { subtype?: string }).subtype !== 'guard' || !hasMethods(wrapper, 'getInstanceByContextId'))
      continue;
    wrapInstance(wrapper, 'getInstanceByContextId', (proceed, args) => {
      const host = proceed(...args) as { instance: unknown } | undefined;
      coverGuard(host?.instance);
      return host;
    });
  }
}

/** The global guards, and those that were made with `new` for `@UseGuards`. */
export function coverGuardObjects(discovery: DiscoveryService, config: ApplicationConfig | undefined): void {
  config?.getGlobalGuards().forEach(coverGuard); // A standalone application of Nest 10.0 has no config.
  for (const { metatype } of [...discovery.getControllers(), ...discovery.getProviders()]) {
    if (!metatype?.prototype) continue;
    for (const target of [metatype, ...methodsOf(metatype.prototype)])
      (Reflect.getMetadata(GUARDS, target) as unknown[] | undefined)?.forEach(coverGuard);
  }
}

function coverGuard(guard: unknown): void {
  if (hasMethods(guard, 'canActivate')) probe(() => wrapInstance(guard, 'canActivate', activate));
}

function activate(proceed: Method, args: unknown[]): unknown {
  // The application may call a guard itself, with anything.
  if (!hasMethods(args[0], 'getType', 'getArgs', 'getHandler')) return proceed(...args);
  const context = args[0] as ExecutionContext;
  const makeFrame = () => new RequestFrame(context.getArgs() ?? []);
  return enter(context, makeFrame, () => proceed(...args));
}

/** For `@Catch`: those of our errors that a remote caller is told about. */
class Answerable extends Error {
  static override [Symbol.hasInstance] = hasAnswer;
}

/** Gets what middleware throws. It hands the translated error to the global filter that would have got it from a route. */
@Catch(Answerable)
class EarlyErrorFilter extends BaseExceptionFilter {
  constructor(
    private readonly config: ApplicationConfig,
    adapter: HttpServer,
  ) {
    super(adapter);
  }

  override catch(error: unknown, host: ArgumentsHost): unknown {
    const [transport, args] = [host.getType(), host.getArgs()];
    const request = RequestFrame.stateOf(args);
    const exception = httpOrGraphqlError(error, transport, request);
    const filter = this.config.getGlobalFilters().findLast((other) => other !== this && catches(other, exception));
    if (filter) return filter.catch(exception, host);
    if (transport === 'http' && responseOf(args)) return super.catch(exception, host);
    if (transport === 'rpc' && hasAnswer(error)) return throwError(() => answerBody(error, request));
    throw exception;
  }
}

function catches(filter: ExceptionFilter, exception: unknown): boolean {
  if (!hasMethods(filter, 'catch')) return false;
  const caught: (abstract new () => unknown)[] = Reflect.getMetadata(CATCHES, filter.constructor) ?? [];
  return caught.length === 0 || caught.some((type) => exception instanceof type);
}

/** Call it after the application has added its global filters, since Nest asks the last one first. */
export function catchEarlyErrors(config: ApplicationConfig, adapter: HttpServer): void {
  if (!config.getGlobalFilters().some((filter) => filter instanceof EarlyErrorFilter))
    config.useGlobalFilters(new EarlyErrorFilter(config, adapter));
}
