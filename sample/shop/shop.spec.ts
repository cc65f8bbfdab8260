import { afterEach, beforeEach, expect, jest, test } from '@jest/globals';
import { Test, type TestingModule } from '@nestjs/testing';
import { LockLostError, LockTimeoutError } from 'nestjs-distributed';
import { DistributedTestingModule, DistributedTestKit } from 'nestjs-distributed/testing';
import { OrdersController } from './orders.controller.js';
import { RestockingJob } from './restocking.job.js';
import type { Order } from './store.js';

let stock: Record<string, number>;
let module: TestingModule;
let kit: DistributedTestKit;

const store = {
  stockOf: jest.fn(async (sku: string) => stock[sku]!),
  setStock: async (sku: string, count: number) => void (stock[sku] = count),
  save: async ({ sku }: Order, left: number) => void (stock[sku] = left),
};
const order = () => module.get(OrdersController).place({ sku: 'hat' });

beforeEach(async () => {
  stock = { hat: 2, scarf: 0 };
  module = await Test.createTestingModule({
    imports: [DistributedTestingModule],
    controllers: [OrdersController],
    providers: [RestockingJob],
  })
    .useMocker(() => store)
    .compile();
  kit = module.get(DistributedTestKit);
});
afterEach(() => module.close());

test('three buyers at once get the two hats', async () => {
  expect(await Promise.allSettled([order(), order(), order()])).toMatchObject([
    { value: { id: '794112609484800000' } },
    { value: { id: '794112609484800001' } },
    { reason: { message: 'Sold out.' } },
  ]);
});

test('nothing is sold while another instance has the stock', async () => {
  kit.makeBusy('stock:hat');
  await expect(order()).rejects.toThrow(LockTimeoutError);
  expect(stock.hat).toBe(2);
});

test('an order that loses its lock writes nothing', async () => {
  store.stockOf.mockImplementationOnce(async () => (kit.loseLock('stock:hat'), 2));
  await expect(order()).rejects.toThrow(LockLostError);
  expect(stock.hat).toBe(2);
});

test('a tick restocks one of each item', async () => {
  await kit.runTick(module.get(RestockingJob), 'restock');
  expect(stock).toEqual({ hat: 3, scarf: 1 });
});
