// A program of its own, since it needs Nest's other packages, in the application's version.
import { strict as assert } from 'node:assert';
import { setTimeout as sleep } from 'node:timers/promises';
import { Controller, Post } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { CommandBus, CommandHandler, CqrsModule, EventBus, EventsHandler } from '@nestjs/cqrs';
import { EventEmitter2, EventEmitterModule, OnEvent } from '@nestjs/event-emitter';
import {
  ClientProxyFactory,
  EventPattern,
  MessagePattern,
  Payload,
  Transport,
  type MicroserviceOptions,
} from '@nestjs/microservices';
import { HealthCheckService, TerminusModule } from '@nestjs/terminus';
import { DistributedHealthIndicator, LockService } from 'nestjs-distributed';
import { DistributedTestingModule, DistributedTestKit } from 'nestjs-distributed/testing';
import { firstValueFrom } from 'rxjs';
import { Counter, create, distributed, Orders, post, report, rootOf, until, withApp } from './support.js';

const tcp = { transport: Transport.TCP, options: { host: '127.0.0.1', port: Number(process.env.PORT) } } as const;

@Controller()
class Messages {
  constructor(
    private readonly orders: Orders,
    private readonly counter: Counter,
  ) {}

  @EventPattern('add')
  add(@Payload() _data: unknown) {
    return this.counter.add();
  }

  @MessagePattern('place')
  place(@Payload() sku: string) {
    return this.orders.place(sku);
  }
}

const messaging = () => ({
  imports: [distributed({ lock: { wait: 0 } })],
  controllers: [Messages],
  providers: [Orders, Counter],
});

async function checkMessages(locks: LockService) {
  const client = ClientProxyFactory.create(tcp);
  const place = () => firstValueFrom(client.send('place', 'a'));
  try {
    assert.deepEqual((await place()).keys, ['stock:a']);
    const lock = await locks.acquire('stock:a');
    const refusal = await place().catch((error) => error);
    await lock.release();
    assert.equal(refusal.code, 'LOCK_TIMEOUT');

    Counter.value = 0;
    await locks.withLock('counter', async () => {
      client.emit('add', {});
      await until(async () => (await locks.inspect('counter')).waiting === 1);
    });
    await until(() => Counter.value === 1);
  } finally {
    await client.close();
  }
}

void report({
  async 'listeners and CQRS event handlers queue behind their emitter, and what it awaits re-enters'() {
    class Added {}
    class Add {}
    @EventsHandler(Added)
    @CommandHandler(Add)
    class Listener {
      constructor(private readonly counter: Counter) {}

      @OnEvent('now')
      @OnEvent('later', { async: true })
      async handle() {
        await this.counter.add();
      }

      execute() {
        return this.handle();
      }
    }
    const imports = [distributed({ lock: { wait: 0 } }), EventEmitterModule.forRoot(), CqrsModule];
    await withApp({ imports, providers: [Counter, Listener] }, async (app) => {
      const emitter = app.get(EventEmitter2);
      Counter.value = 0;
      await app.get(LockService).withLock('counter', async () => {
        emitter.emit('now');
        app.get(EventBus).publish(new Added());
        await emitter.emitAsync('later');
        await emitter.emitAsync('now');
        await app.get(CommandBus).execute(new Add());
        await sleep(50);
        assert.equal(Counter.value, 2);
      });
      await until(() => Counter.value === 5);
    });
  },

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

  async "a microservice's caller gets the error's code, its events wait, and closing it closes the locks"() {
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
