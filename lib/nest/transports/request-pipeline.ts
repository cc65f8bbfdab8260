import { Logger, UseInterceptors, type CallHandler, type ExecutionContext, type NestInterceptor } from '@nestjs/common';
import { MetadataScanner, type DiscoveryService } from '@nestjs/core';
import { catchError, finalize, type Observable } from 'rxjs';
import { LockLostError } from '../../core/errors.js';
import { patiently, within } from '../../core/lock/call-chain.js';
import { hasMethods, probe } from '../integrations/integration.js';
import { hasAnswer, remoteError } from './remote-errors.js';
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
      const [transport, args] = [context.getType(), context.getArgs()];
      return enter(
        context,
        () => (transport === 'http' && responseOf(args) ? new RouteFrame(args, ownLock) : new RequestFrame(args)),
        (frame) =>
          next.handle().pipe(
            catchError(async (error: unknown) => {
              reportDroppedEvent(error, context);
              throw await remoteError(error, transport, frame.request);
            }),
            finalize(() => (frame.over = true)),
          ),
      );
    },
  } satisfies NestInterceptor;
}

/** The first global interceptor, so that the locks and transactions of the application's own are inside the request. */
export const requestStart: NestInterceptor = {
  intercept(context, next) {
    const args = context.getArgs();
    if (context.getType() !== 'http' || !responseOf(args)) return next.handle();
    const frame = new RouteFrame(args, undefined);
    return within(frame, () => next.handle().pipe(finalize(() => (frame.over = true))));
  },
};

/** Runs a guard or a handler in a new frame. An event waits as long as it takes, except on Kafka, which delivers it again. */
export function enter<T>(
  context: ExecutionContext,
  makeFrame: () => RequestFrame,
  work: (frame: RequestFrame) => T,
): T {
  const run = (): T => {
    const frame = makeFrame();
    return within(frame, () => work(frame));
  };
  const patient = isEvent(context) && !hasMethods(context.getArgs()[1], 'getTopic', 'getPartition');
  return patient ? patiently(run) : run();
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

async function resolveField(_context: unknown, next: () => unknown): Promise<unknown> {
  const frame = new RequestFrame([]);
  try {
    return await within(frame, next);
  } catch (error) {
    throw await remoteError(error, 'graphql', frame.request);
  } finally {
    frame.over = true;
  }
}

export function methodsOf(prototype: Record<string, object> | null): object[] {
  // A scanner remembers every class that it has seen, and through them would keep closed applications in memory.
  return new MetadataScanner().getAllMethodNames(prototype).map((name) => prototype![name]!);
}
