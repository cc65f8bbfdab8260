import { UseInterceptors } from '@nestjs/common';
import { MetadataScanner, type DiscoveryService } from '@nestjs/core';
import { remoteError } from './remote-errors.js';
import { MESSAGE_HANDLER, requestPipeline } from './request-pipeline.js';

// Global interceptors miss two kinds of handler, either of which may call a locked service.

const FIELD_RESOLVER = 'graphql:resolve_property';
const FIELD_MIDDLEWARE = 'graphql:field_resolver_middleware';

const scanner = new MetadataScanner();
const covered = new WeakSet<object>();

/** Message handlers in a hybrid application. Call it before `connectMicroservice`, which reads their interceptors. */
export function coverMessageHandlers(discovery: DiscoveryService): void {
  for (const { metatype } of discovery.getControllers()) {
    if (!metatype || covered.has(metatype) || methodsWith(MESSAGE_HANDLER, metatype.prototype).length === 0) continue;
    covered.add(metatype);
    UseInterceptors(requestPipeline)(metatype);
  }
}

/** GraphQL's field resolvers, which would show the caller an error's own message. Call it before the schema is built. */
export function coverFieldResolvers(discovery: DiscoveryService): void {
  for (const { instance } of discovery.getProviders()) {
    if (typeof instance !== 'object' || instance === null) continue;
    for (const method of methodsWith(FIELD_RESOLVER, Object.getPrototypeOf(instance))) {
      const middleware: unknown[] = Reflect.getMetadata(FIELD_MIDDLEWARE, method) ?? [];
      if (!middleware.includes(translate)) Reflect.defineMetadata(FIELD_MIDDLEWARE, [translate, ...middleware], method);
    }
  }
}

async function translate(_context: unknown, next: () => unknown): Promise<unknown> {
  try {
    return await next();
  } catch (error) {
    throw await remoteError(error, 'graphql');
  }
}

function methodsWith(metadata: string, prototype: Record<string, object> | null): object[] {
  return scanner
    .getAllMethodNames(prototype)
    .map((name) => prototype![name]!)
    .filter((method) => Reflect.getMetadata(metadata, method));
}
