import { Module, type ModuleMetadata } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { DistributedModule, LockService, SnowflakeService, type DistributedOptions } from 'nestjs-distributed';
import { onCleanup } from './cleanup.js';

/** A root module that imports `DistributedModule`. */
export function rootModule(options: DistributedOptions = {}, metadata: ModuleMetadata = {}) {
  @Module({ ...metadata, imports: [DistributedModule.forRoot(options), ...(metadata.imports ?? [])] })
  class AppModule {}
  return AppModule;
}

/** A Nest logger that keeps its lines. Nest has one logger for the whole process: that of the last app started. */
export function recordingLogger() {
  const lines: string[] = [];
  const record = (...parts: unknown[]) => void lines.push(parts.join(' '));
  return { lines, log: record, warn: record, error: record };
}

/** Starts a Nest app in this process, and closes it at clean-up without waiting for holders. */
export async function startApp(options: DistributedOptions = {}, metadata: ModuleMetadata = {}) {
  const logger = recordingLogger();
  const module = rootModule({ shutdownTimeout: 0, ...options }, metadata);
  const app = await NestFactory.createApplicationContext(module, { logger, abortOnError: false });
  onCleanup(() => app.close());
  return { app, locks: app.get(LockService), ids: app.get(SnowflakeService), logs: logger.lines };
}
