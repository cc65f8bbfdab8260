import { Controller } from '@nestjs/common';
import { MessagePattern, Payload, RpcException } from '@nestjs/microservices';
import { LockService, SnowflakeService, WithLock } from 'nestjs-distributed';
import { Store, type NewOrder, type Order } from './store.js';

@Controller()
export class OrdersController {
  constructor(
    private readonly store: Store,
    private readonly locks: LockService,
    private readonly ids: SnowflakeService,
  ) {}

  @MessagePattern('orders.place')
  @WithLock('stock:{0.sku}', { wait: '2s' })
  async place(@Payload() { sku }: NewOrder): Promise<Order> {
    const left = await this.store.stockOf(sku);
    if (left === 0) throw new RpcException({ statusCode: 410, code: 'SOLD_OUT', message: 'Sold out.' });
    const order = { id: this.ids.nextId(), sku };
    this.locks.current()!.assertHeld();
    await this.store.save(order, left - 1);
    return order;
  }
}
