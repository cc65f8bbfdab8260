import { strict as assert } from 'node:assert';
import { Controller, Param, Post } from '@nestjs/common';
import { Test } from '@nestjs/testing';
import { DistributedModule, memory, WhileLeader, type Lock } from 'nestjs-distributed';
import { bindLocks, DistributedTestingModule, DistributedTestKit } from 'nestjs-distributed/testing';
import { Counter, Orders, post, rootOf, until, type Checks } from './support.js';

export const kitChecks: Checks = {
  async "the testing module takes the place of an application's own, and its faults reach a route"() {
    @Controller()
    class Routes {
      constructor(private readonly orders: Orders) {}

      @Post(':sku')
      place(@Param('sku') sku: string) {
        return this.orders.place(sku);
      }
    }
    const strategy = { ...memory(), connect: () => assert.fail('The strategy was connected.') };
    const AppModule = rootOf({
      imports: [DistributedModule.forRoot({ strategy })],
      controllers: [Routes],
      providers: [Orders],
    });
    const firstIds = new Set<string>();
    for (const imports of [
      [AppModule, DistributedTestingModule],
      [DistributedTestingModule.forRoot({ lock: { ttl: '5s' } }), AppModule],
    ]) {
      const module = await Test.createTestingModule({ imports }).compile();
      const app = module.createNestApplication({ logger: false, forceCloseConnections: true });
      const kit = app.get(DistributedTestKit);
      try {
        await app.listen(0, '127.0.0.1');
        firstIds.add((await post(app, '/a')).id);
        const free = kit.makeBusy('stock:a');
        assert.equal((await post(app, '/a')).status, 409);
        free();
        const restore = kit.makeUnavailable();
        assert.equal((await post(app, '/a')).status, 503);
        restore();
        assert.equal((await post(app, '/a')).status, 201);
      } finally {
        await app.close();
      }
    }
    assert.match([...firstIds].join(), /^\d+$/);
  },

  async 'the testing module works with useMocker, and before init'() {
    const module = await Test.createTestingModule({ imports: [DistributedTestingModule], providers: [Orders] })
      .useMocker(() => ({}))
      .compile();
    assert.deepEqual((await module.get(Orders).place('a')).keys, ['stock:a']);
    await module.close();
    await assert.rejects(module.get(Orders).place('a'), { code: 'SHUTTING_DOWN' });
  },

  async 'a leader that the kit takes the lock from leads again'() {
    const terms: AbortSignal[] = [];
    class Relay {
      @WhileLeader('relay')
      async lead({ signal }: Lock) {
        terms.push(signal);
        await until(() => signal.aborted);
      }
    }
    const module = await Test.createTestingModule({
      imports: [DistributedTestingModule],
      providers: [Relay],
    }).compile();
    module.useLogger(false);
    try {
      await module.init();
      await until(() => terms.length === 1);
      module.get(DistributedTestKit).loseLock('relay');
      await until(() => terms.length === 2);
    } finally {
      await module.close();
    }
    assert.deepEqual(
      terms.map(({ reason }) => reason.code),
      ['LOCK_LOST', 'SHUTTING_DOWN'],
    );
  },

  async 'bindLocks serves an object made with new'() {
    const counter = new Counter();
    Counter.value = 0;
    await assert.rejects(counter.add(), { code: 'NOT_BOUND' });
    bindLocks(counter);
    await Promise.all([counter.add(), counter.add()]);
    assert.equal(Counter.value, 2);
  },
};
