/// <reference lib="esnext.disposable" preserve="true" />
import { OPTION_NAMES, type DistributedOptions } from './distributed.options.js';
import { LockService } from './lock.service.js';
import type { DistributedLogger } from './logger.js';
import { optionsOf } from './option-checks.js';
import { Runtime } from './runtime.js';
import type { SnowflakeService } from './snowflake/snowflake.service.js';
import type { Strategy } from './strategy.js';

/** The options of `createDistributed`: those of the Nest module, and a logger. */
export interface CreateDistributedOptions extends Omit<DistributedOptions, 'transactions'> {
  strategy: Strategy;
  /** By default warnings and errors go to the console, and other messages nowhere. */
  logger?: DistributedLogger;
}

/** The locks and ids of a program without Nest. */
export interface Distributed {
  readonly locks: LockService;
  readonly ids: SnowflakeService;
  /** Lets holders finish for up to `shutdownTimeout`, hands the worker slot back, and disconnects. Safe to repeat. */
  close(): Promise<void>;
  [Symbol.asyncDispose](): Promise<void>;
}

/** A script's standard output is its own. */
const CONSOLE: DistributedLogger = {
  log() {},
  warn: (message) => console.warn(message),
  error: (message) => console.error(message),
};

/** Connects without Nest. With the same strategy and namespace it shares locks and worker slots with Nest applications. */
export async function createDistributed(options: CreateDistributedOptions): Promise<Distributed> {
  const { logger = CONSOLE, ...rest } = optionsOf("createDistributed's options", options, [...OPTION_NAMES, 'logger']);
  const runtime = await Runtime.start(rest, logger as DistributedLogger);
  const close = (): Promise<void> => runtime.close();
  return { locks: new LockService(runtime.locker), ids: runtime.ids.service, close, [Symbol.asyncDispose]: close };
}
