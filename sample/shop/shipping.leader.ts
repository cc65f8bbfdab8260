import { setTimeout as sleep } from 'node:timers/promises';
import { Injectable, Logger } from '@nestjs/common';
import { WhileLeader, type Lock } from 'nestjs-distributed';
import { Store } from './store.js';

@Injectable()
export class ShippingLeader {
  readonly #logger = new Logger('Shipping');

  constructor(private readonly store: Store) {}

  /** One instance ships all orders, oldest first. */
  @WhileLeader('shipping', { ttl: '5s' })
  async ship(lock: Lock): Promise<void> {
    for (;;) {
      const id = await this.store.oldestOrder();
      lock.signal.throwIfAborted();
      lock.assertHeld();
      if (id === undefined) await sleep(200, undefined, { signal: lock.signal });
      else {
        await this.store.removeOrder(id);
        this.#logger.log(`Shipped order ${id}.`);
      }
    }
  }
}
