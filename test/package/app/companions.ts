// A program of its own, since it needs @nestjs/terminus and @nestjs/microservices of the application's version.
import { strict as assert } from 'node:assert';
import { Controller, Post } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import {
  ClientProxyFactory,
  MessagePattern,
  Payload,
  Transport,
  type MicroserviceOptions,
} from '@nestjs/microservices';
import { HealthCheckService, TerminusModule } from '@nestjs/terminus';
import { DistributedHealthIndicator, LockService } from 'nestjs-distributed';
import { DistributedTestingModule, DistributedTestKit } from 'nestjs-distributed/testing';
import { firstValueFrom } from 'rxjs';
import { create, distributed, Orders, post, report, rootOf, withApp } from './support.js';

const tcp = { transport: Transport.TCP, options: { host: '127.0.0.1', port: Number(process.env.PORT) } } as const;

@Controller()
class Messages {
  constructor(private readonly orders: Orders) {}

  @MessagePattern('place')
  place(@Payload() sku: string) {
    return this.orders.place(sku);
  }
}

const messaging = () => ({ imports: [distributed()], controllers: [Messages], providers: [Orders] });

async function checkMessages(locks: LockService) {
  const client = ClientProxyFactory.create(tcp);
  const place = () => firstValueFrom(client.send('place', 'a'));
  try {
    assert.deepEqual((await place()).keys, ['stock:a']);
    const lock = await locks.acquire('stock:a');
    const refusal = await place().catch((error) => error);
    await lock.release();
    assert.equal(refusal.code, 'LOCK_TIMEOUT');
  } finally {
    await client.close();
  }
}

void report({
  async 'the health check passes, and in an outage is a 503'() {
    @Controller()
    class Health {
      constructor(
        private readonly health: HealthCheckService,
        private readonly indicator: DistributedHealthIndicator,
      ) {}

      @Post()
      async check() {
        return (await this.health.check([() => this.indicator.isHealthy('locks')])).details;
      }
    }
    await withApp({ imports: [TerminusModule, DistributedTestingModule], controllers: [Health] }, async (app) => {
      assert.equal((await post(app, '/')).locks.status, 'up');
      app.get(DistributedTestKit).makeUnavailable();
      const response = await fetch(await app.getUrl(), { method: 'POST' });
      assert.equal(response.status, 503);
      assert.deepEqual(JSON.parse(await response.text()).error.locks.strategies, { default: 'down' });
    });
  },

  async "a microservice's caller gets the error's code, and closing it closes the locks"() {
    const app = await NestFactory.createMicroservice<MicroserviceOptions>(rootOf(messaging()), {
      ...tcp,
      logger: false,
    });
    const locks = app.get(LockService);
    try {
      await app.listen();
      await checkMessages(locks);
    } finally {
      await app.close();
    }
    await assert.rejects(locks.acquire('late'), { code: 'SHUTTING_DOWN' });
  },

  async 'the same holds in a hybrid application'() {
    const app = await create(messaging());
    const locks = app.get(LockService);
    app.connectMicroservice<MicroserviceOptions>(tcp);
    try {
      await app.startAllMicroservices();
      await app.init();
      await checkMessages(locks);
    } finally {
      await app.close();
    }
    await assert.rejects(locks.acquire('late'), { code: 'SHUTTING_DOWN' });
  },
});
