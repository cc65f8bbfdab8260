import { Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { DistributedModule } from 'nestjs-distributed';
import { strategyFromEnvironment } from '../strategy.js';
import { OrdersService, type Product } from './orders.service.js';
import { Stock } from './stock.js';

@Module({
  imports: [DistributedModule.forRoot({ strategy: strategyFromEnvironment(), namespace: 'flash-sale' })],
  providers: [OrdersService, Stock],
})
class SellerModule {}

export interface Rush {
  product: Product;
  buyers: number;
  method: keyof OrdersService;
}

// One instance of the shop. For each rush that the main process sends, it answers with the ids of the orders placed.
const app = await NestFactory.createApplicationContext(SellerModule, { logger: ['warn', 'error'] });
const orders = app.get(OrdersService);

process.on('message', async ({ product, buyers, method }: Rush) => {
  const buy = (): Promise<string | undefined> => orders[method](product);
  const ids = await Promise.all(Array.from({ length: buyers }, buy));
  process.send!(ids.filter((id) => id !== undefined));
});
process.on('disconnect', () => void app.close());
process.send!('ready');
