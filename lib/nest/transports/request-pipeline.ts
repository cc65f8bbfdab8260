import { types } from 'node:util';
import { Logger, UseInterceptors, type CallHandler, type ExecutionContext, type NestInterceptor } from '@nestjs/common';
import { MetadataScanner, type DiscoveryService } from '@nestjs/core';
import { catchError, finalize, isObservable, type Observable } from 'rxjs';
import { LockLostError } from '../../core/errors.js';
import { patiently, within } from '../../core/lock/call-chain.js';
import { hasMethods, probe } from '../instances.js';
import { hasAnswer, httpOrGraphqlError, remoteError } from './remote-errors.js';
import { RequestFrame, responseOf, RouteFrame } from './request-frame.js';

// @nestjs/microservices, websockets and graphql are optional, so their metadata keys can't be imported.
const MESSAGE_HANDLER = 'microservices:handler_type';
const EVENT = 2;
const GATEWAY = 'websockets:is_gateway';
const FIELD_RESOLVER = 'graphql:resolve_property';
const FIELD_MIDDLEWARE = 'graphql:field_resolver_middleware';

/**
 * Our part in Nest's request pipeline. It takes no lock, so running it twice does no harm. On a decorated method,
 * `ownLock` is that decorator's label.
 */
export function requestPipeline(ownLock?: string) {
  return {
    intercept(context: ExecutionContext, next: CallHandler<unknown>): Observable<unknown> {
      const args = context.getArgs();
      const isRoute = context.getType() === 'http' && responseOf(args);
      const makeFrame = () => (isRoute ? new RouteFrame(args, ownLock) : new RequestFrame(args));
      return enter(context, makeFrame, () => next.handle());
    },
  } satisfies NestInterceptor;
}

/** Runs a guard or a handler in a new frame. An event waits as long as it takes, except on Kafka, which delivers it again. */
export function enter<T>(context: ExecutionContext, makeFrame: () => RequestFrame, work: () => T): T {
  const run = () => runInFrame(makeFrame(), context.getType(), work, (error) => reportDroppedEvent(error, context));
  const patient = isEvent(context) && !hasMethods(context.getArgs()[1], 'getTopic', 'getPartition');
  return patient ? patiently(run) : run();
}

/**
 * Ends the frame when `work` has ended, and turns our errors into the transport's. The result keeps its kind, since one guard
 * may call another, and would take a promise in place of `false` for a yes.
 */
function runInFrame<T>(frame: RequestFrame, transport: string, work: () => T, report?: (error: unknown) => void): T {
  const end = () => void (frame.over = true);
  const translate = async (error: unknown): Promise<never> => {
    report?.(error);
    throw await remoteError(error, transport, frame.request);
  };
  try {
    const result = within(frame, work);
    if (isObservable(result)) return result.pipe(catchError(translate), finalize(end)) as T;
    if (types.isPromise(result)) return result.then((value) => value, translate).finally(end) as T;
    end();
    return result;
  } catch (error) {
    end();
    throw httpOrGraphqlError(error, transport, frame.request);
  }
}

function isEvent(context: ExecutionContext): boolean {
  return (
    context.getType() === 'rpc' && probe(() => Reflect.getMetadata(MESSAGE_HANDLER, context.getHandler())) === EVENT
  );
}

/** An event has no caller to tell, and before version 12 Nest logs no `RpcException`. A loss has been logged already. */
function reportDroppedEvent(error: unknown, context: ExecutionContext): void {
  if (!hasAnswer(error) || error instanceof LockLostError || !isEvent(context)) return;
  const handler = `${context.getClass().name}.${context.getHandler().name}`;
  new Logger('Distributed').error(`${handler} failed on an event. ${error.message}`);
}

// Global interceptors miss some kinds of handler, either of which may call a locked service. So their classes get the
// metadata that a decorator would have written.

const covered = new WeakSet<object>();

/**
 * Message handlers in a hybrid application, and gateways before Nest 12. Call it before `connectMicroservice`, which reads
 * their interceptors.
 */
export function coverMessageHandlers(discovery: DiscoveryService): void {
  const controllers = discovery
    .getControllers()
    .filter(({ metatype }) =>
      methodsOf(metatype?.prototype).some((method) => Reflect.getMetadata(MESSAGE_HANDLER, method)),
    );
  const gateways = discovery
    .getProviders()
    .filter(({ metatype }) => metatype && Reflect.getMetadata(GATEWAY, metatype));
  for (const { metatype } of [...controllers, ...gateways]) {
    if (!covered.has(metatype!)) UseInterceptors(requestPipeline())(metatype!);
    covered.add(metatype!);
  }
}

/** GraphQL's field resolvers, which would show the caller an error's own message. Call it before the schema is built. */
export function coverFieldResolvers(discovery: DiscoveryService): void {
  for (const { instance } of discovery.getProviders()) {
    if (typeof instance !== 'object' || instance === null) continue;
    for (const method of probe(() => methodsOf(Object.getPrototypeOf(instance))) ?? []) {
      if (!Reflect.getMetadata(FIELD_RESOLVER, method)) continue;
      const middleware: unknown[] = Reflect.getMetadata(FIELD_MIDDLEWARE, method) ?? [];
      if (!middleware.includes(resolveField))
        Reflect.defineMetadata(FIELD_MIDDLEWARE, [resolveField, ...middleware], method);
    }
  }
}

function resolveField(_context: unknown, next: () => unknown): Promise<unknown> {
  return runInFrame(new RequestFrame([]), 'graphql', async () => next());
}

export function methodsOf(prototype: Record<string, object> | null): object[] {
  // A scanner remembers every class that it has seen, and through them would keep closed applications in memory.
  return new MetadataScanner().getAllMethodNames(prototype).map((name) => prototype![name]!);
}
