import { inspect } from 'node:util';
import { describe, expect, test } from '@jest/globals';
import { Module, type ModuleMetadata } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Test } from '@nestjs/testing';
import { LockService, SnowflakeService, WithLock } from 'nestjs-distributed';
import { DistributedTestingModule } from 'nestjs-distributed/testing';

const FIX = 'add DistributedModule.forRoot() to the imports';

function failureOf(metadata: ModuleMetadata) {
  @Module(metadata)
  class AppModule {}
  return NestFactory.createApplicationContext(AppModule, { logger: false, abortOnError: false }).catch(
    (error) => error,
  );
}

describe.each([LockService, SnowflakeService])('without the module, %p', (service) => {
  test('is named with the fix in what Nest logs', async () => {
    const error = await failureOf({ providers: [{ provide: 'user', inject: [service], useFactory: () => ({}) }] });
    expect(inspect(error, { depth: 5 })).toContain(FIX);
  });

  test('fails start-up with the fix when it is listed in providers', async () => {
    expect(await failureOf({ providers: [service] })).toMatchObject({
      code: 'NOT_BOUND',
      message: expect.stringContaining(FIX),
    });
  });
});

test('the spec that `nest g resource` made for a service with a lock names the testing module, which mends it', async () => {
  class OrdersService {
    @WithLock('order')
    async create() {
      return 'created';
    }
  }
  const providers = [OrdersService];
  await expect(Test.createTestingModule({ providers }).compile()).rejects.toThrow(
    "DistributedTestingModule from 'nestjs-distributed/testing'",
  );
  const module = await Test.createTestingModule({ imports: [DistributedTestingModule], providers }).compile();
  expect(await module.get(OrdersService).create()).toBe('created');
});
