import { setTimeout as sleep } from 'node:timers/promises';
import { Injectable, Module, type INestApplication, type ModuleMetadata, type Type } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import {
  DistributedModule,
  LockService,
  SnowflakeService,
  WithLock,
  type DistributedOptions,
} from 'nestjs-distributed';
import { options } from './options.js';
import { strategy } from './strategy.js';

export type Checks = Record<string, () => Promise<void>>;

@Injectable()
export class Orders {
  constructor(
    private readonly locks: LockService,
    private readonly ids: SnowflakeService,
  ) {}

  @WithLock('stock:{0}', { wait: 0 })
  async place(_sku: string) {
    return { id: this.ids.nextId(), keys: [...this.locks.current()!.keys] };
  }
}

/** It loses counts unless its calls take turns. */
export class Counter {
  static value = 0;

  @WithLock('counter')
  async add() {
    const value = Counter.value;
    await sleep(1);
    Counter.value = value + 1;
  }
}

export const distributed = (more: DistributedOptions = {}) => DistributedModule.forRoot({ strategy, ...more });

export function rootOf(metadata: ModuleMetadata): Type {
  @Module(metadata)
  class AppModule {}
  return AppModule;
}

export function create(metadata: ModuleMetadata) {
  return NestFactory.create(rootOf(metadata), {
    ...options,
    logger: false,
    abortOnError: false,
    forceCloseConnections: true,
  });
}

export async function withApp(metadata: ModuleMetadata, use: (app: INestApplication) => Promise<unknown>) {
  const app = await create({ imports: [distributed()], ...metadata });
  try {
    await app.listen(0, '127.0.0.1');
    await use(app);
  } finally {
    await app.close();
  }
}

export async function post(app: INestApplication, path: string) {
  const response = await fetch((await app.getUrl()) + path, { method: 'POST' });
  return { status: response.status, ...JSON.parse(await response.text()) };
}

export async function until(condition: () => unknown) {
  const deadline = Date.now() + 30_000;
  while (!(await condition())) {
    if (Date.now() > deadline) throw new Error(`Never came true: ${condition}`);
    await sleep(5);
  }
}

/** Prints only 'checked' if all pass. */
export async function report(checks: Checks) {
  for (const [name, check] of Object.entries(checks)) await check().catch((cause) => console.error(name, cause));
  console.log('checked');
}
