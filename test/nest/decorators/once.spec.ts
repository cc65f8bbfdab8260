import { expect, test } from '@jest/globals';
import { Body, Controller, Injectable, Module, Post, Res, Scope, SetMetadata } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { ClientProxyFactory, MessagePattern, Payload, Transport } from '@nestjs/microservices';
import { LockService, memory, Once, WithLock } from 'nestjs-distributed';
import { bindLocks, DistributedTestingModule, DistributedTestKit } from 'nestjs-distributed/testing';
import { concat, defer, lastValueFrom, map, of, range, throwError, toArray } from 'rxjs';
import { startApp } from '../../support/app.js';
import { onCleanup } from '../../support/cleanup.js';
import { freePort } from '../../support/ports.js';
import { ask, BUSY, listen } from '../transports/support.js';

type Payment = { id: string; amount: number };
const options = { keep: '1h', fingerprint: ({ amount }: Payment) => `${amount}` } as const;

@Injectable()
class Payments {
  runs = 0;

  constructor(private readonly locks: LockService) {}

  @SetMetadata('above', 1)
  @Once('payment:{0}', { keep: '1h' })
  @SetMetadata('below', 2)
  async pay(_id: string) {
    return { run: ++this.runs, at: new Date(0), keys: this.locks.current()!.keys };
  }

  @Once('outer', { keep: '1h' })
  @WithLock('account')
  async lockInside() {
    return [++this.runs, this.locks.current()!.keys];
  }

  @WithLock('account')
  @Once('inner', { keep: '1h' })
  async lockOutside() {
    return [++this.runs, this.locks.current()!.keys];
  }
}

test('a service runs once for each key, with current(), in any order with other decorators', async () => {
  const payments = (await startApp({ strategy: memory() }, { providers: [Payments] })).app.get(Payments);
  const first = { run: 1, at: new Date(0), keys: ['payment:a'] };
  expect([...(await Promise.all([payments.pay('a'), payments.pay('a')])), await payments.pay('a')]).toEqual([
    first,
    first,
    first,
  ]);
  expect((await payments.pay('b')).run).toBe(2);
  for (let round = 0; round < 2; round++) {
    expect(await payments.lockInside()).toEqual([3, ['account']]);
    expect(await payments.lockOutside()).toEqual([4, ['inner']]);
  }
  expect(['above', 'below'].map((key) => Reflect.getMetadata(key, payments.pay))).toEqual([1, 2]);
});

test('a route and a message handler share one result, and their callers are told of a reused or a busy key', async () => {
  let runs = 0;
  @Controller()
  class Webhooks {
    @Post()
    route(@Body() payment: Payment) {
      return this.message(payment);
    }

    @Once('secret:{0.id}', options)
    @MessagePattern('pay')
    async message(@Payload() _payment: Payment) {
      return { run: ++runs };
    }
  }
  @Module({ imports: [DistributedTestingModule], controllers: [Webhooks] })
  class AppModule {}
  const tcp: any = { transport: Transport.TCP, options: { host: '127.0.0.1', port: await freePort() } };
  const app = await NestFactory.create(AppModule, { logger: false });
  app.connectMicroservice(tcp);
  const url = await listen(await app.startAllMicroservices());
  const client = ClientProxyFactory.create(tcp);
  onCleanup(() => client.close());
  const both = async (body: Payment) => [
    (await ask(url, { body })).body,
    await lastValueFrom(client.send('pay', body)).catch((error) => error),
  ];

  expect(await both({ id: 'a', amount: 5 })).toEqual([{ run: 1 }, { run: 1 }]);
  const reused = { statusCode: 422, code: 'KEY_REUSED', message: 'This key was already used for a different request.' };
  expect(await both({ id: 'a', amount: 6 })).toEqual([reused, reused]);
  app.get(DistributedTestKit).makeBusy('secret:b');
  expect(await both({ id: 'b', amount: 5 })).toEqual([BUSY, BUSY]);
  expect(runs).toBe(1);
});

test.each<[string, unknown, unknown]>([
  ['keep in @Once on Bad.run', 'key', {}],
  ['one string', ['a', 'b'], { keep: '1h' }],
  ["a function of the method's arguments", 'key', { keep: '1h', fingerprint: 'text' }],
])('bad arguments are refused when the class loads: %s', (message, key, given) => {
  class Bad {
    async run() {}
  }
  const descriptor = Object.getOwnPropertyDescriptor(Bad.prototype, 'run')!;
  expect(() => (Once as any)(key, given)(Bad.prototype, 'run', descriptor)).toThrow(message);
});

@Injectable()
class Tenants {
  runs = 0;

  @Once('pay:{0}:{1}', { keep: '400d' })
  async pay(tenant: string, key: string) {
    return [tenant, key, ++this.runs];
  }

  @Once('{0}{1}', { keep: '1h' })
  async joined(...parts: string[]) {
    return [...parts, ++this.runs];
  }

  @Once('pay:{0}', { keep: '1h' })
  async short(_key: string) {}

  @WithLock(['all', 'tenant:{0.id}'])
  async locked(_tenant: { id: string }) {
    this.runs++;
  }
}

test('an empty placeholder is refused in every decorator, and the method does not run', async () => {
  const tenants = (await startApp({ strategy: memory() }, { providers: [Tenants] })).app.get(Tenants);
  for (const call of [() => tenants.pay('acme', ''), () => tenants.pay(' ', 'k'), () => tenants.locked({ id: '' })])
    await expect(call()).rejects.toMatchObject({
      code: 'LOCK_KEY_INVALID',
      message: expect.stringContaining('is empty'),
    });
  expect(tenants.runs).toBe(0);
});

test('other arguments that make the same key never get its result, and the key keeps its name', async () => {
  const { app, locks } = await startApp({ strategy: memory() }, { providers: [Tenants] });
  const tenants = app.get(Tenants);
  const ways: [string, string][] = [
    ['acme:x', 'k'],
    ['acme', 'x:k'],
  ];
  for (const [first, other] of [ways, ways.toReversed()]) {
    const [own, foreign] = await Promise.allSettled([tenants.pay(...first!), tenants.pay(...other!)]);
    expect([own, foreign]).toMatchObject([{ value: await tenants.pay(...first!) }, { reason: { code: 'KEY_REUSED' } }]);
    await expect(tenants.pay(...other!)).rejects.toThrow('encodeURIComponent');
    await expect(tenants.short('acme:x:k')).rejects.toMatchObject({ code: 'KEY_REUSED' });
    expect(await locks.forget('pay:acme:x:k')).toBe(true);
  }
  await tenants.joined('1', '23');
  await expect(tenants.joined('12', '3')).rejects.toMatchObject({ code: 'KEY_REUSED' });
  expect(tenants.runs).toBe(3);
});

test('two methods that make the same keys are refused at start-up, also one that two classes inherit', async () => {
  class Charges {
    @Once('pay:{0}', { keep: '1h' })
    async charge(_id: string) {}
  }
  class Cards extends Charges {}
  @Injectable({ scope: Scope.REQUEST })
  class Refunds {
    @Once('pay:{0.id}', { keep: '1h' })
    async refund(_payment: Payment) {}
  }
  class Elsewhere {
    @Once('pay:{0}', { keep: '1h', strategy: 'other' })
    async charge(_id: string) {}
  }
  const start = (...providers: any[]) =>
    startApp({ strategy: memory(), strategies: { other: memory() } }, { providers });
  await start(Cards, { provide: 'again', useClass: Cards }, Elsewhere);
  await expect(start(Charges, Cards)).rejects.toThrow('Charges and Cards both have @Once on Charges.charge');
  await expect(start(Cards, Refunds)).rejects.toThrow(
    '@Once on Charges.charge and @Once on Refunds.refund make the same keys',
  );
});

test.each([false, true])('@Once beside @Res({ passthrough: %p }) is refused at start-up', async (passthrough) => {
  @Controller()
  class Routes {
    @Post()
    @Once('key', { keep: '1h' })
    async pay(@Res({ passthrough }) _response: unknown) {}
  }
  await expect(startApp({ strategy: memory() }, { controllers: [Routes] })).rejects.toThrow(
    /Routes.pay.*Use @Idempotent/,
  );
});

test('an Observable runs once under the lock, and its error is not stored', async () => {
  let runs = 0;
  @Injectable()
  class Rates {
    constructor(private readonly locks: LockService) {}

    @Once('rates', { keep: '1h' })
    async fetch() {
      return defer(() =>
        ++runs === 1 ? throwError(() => new Error('down')) : concat([runs], this.locks.current()!.keys),
      );
    }
  }
  const { app, locks } = await startApp({ strategy: memory() }, { providers: [Rates] });
  const rates = app.get(Rates);
  await expect(rates.fetch()).rejects.toThrow('down');
  for (let round = 0; round < 2; round++) {
    expect(await lastValueFrom((await rates.fetch()).pipe(toArray()))).toEqual([2, 'rates']);
    expect(await locks.once('last', () => defer(() => of(0, ++runs)), { keep: '1h' })).toBe(3);
  }
});

test('an Observable that emits too much runs to its end, and its further values are not kept', async () => {
  const { locks } = await startApp({ strategy: memory() });
  const page = { text: 'x'.repeat(100_000) };
  let pages = 0;
  const source = range(1000).pipe(map(() => (pages++, page)));
  const error: any = await locks.once('pages', () => source, { keep: '1h' }).catch((error) => error);
  expect([error.message, error.result.values.length, pages]).toEqual([expect.stringContaining('256 kB'), 3, 1000]);
});

test('a generator, which has yet to do its work, does not count as done', async () => {
  const { locks } = await startApp({ strategy: memory() });
  await expect(locks.once('rows', async function* () {}, { keep: '1h' })).rejects.toThrow('Nothing was stored');
  expect(await locks.once('rows', () => [1], { keep: '1h' })).toEqual([1]);
});

test('the testing kit serves results and leases, and its faults apply to both', async () => {
  const kit = new DistributedTestKit();
  onCleanup(() => kit.close());
  const { locks } = kit;
  const payments = bindLocks(new Payments(locks), kit);
  expect([(await payments.pay('a')).run, (await payments.pay('a')).run]).toEqual([1, 1]);
  const lost = locks.once('lost', () => kit.loseLock('lost'), { keep: '1h' });
  await expect(lost).rejects.toMatchObject({ code: 'LOCK_LOST' });
  expect(await locks.once('lost', () => 'again', { keep: '1h' })).toBe('again');

  const lease = await locks.lease('seat', { ttl: '10 min' });
  await expect(locks.lease('seat', { ttl: '10 min' })).rejects.toMatchObject({ code: 'LOCK_TIMEOUT' });
  const restore = kit.makeUnavailable();
  for (const call of [() => payments.pay('a'), () => locks.extendLease(lease, '1 min')])
    await expect(call()).rejects.toMatchObject({ code: 'BACKEND_UNAVAILABLE' });
  restore();
  expect(await locks.revoke('seat')).toBe(1);
  await expect(locks.extendLease(lease, '1 min')).rejects.toMatchObject({ code: 'LOCK_LOST' });
});
