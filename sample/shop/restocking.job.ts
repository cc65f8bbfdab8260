import { Injectable, Logger } from '@nestjs/common';
import { Cron } from '@nestjs/schedule';
import { WithLock } from 'nestjs-distributed';
import { SKUS, Store } from './store.js';

@Injectable()
export class RestockingJob {
  readonly #logger = new Logger('Restocking');

  constructor(private readonly store: Store) {}

  /** Every instance fires, and the first one does the work. */
  @Cron('* * * * *')
  @WithLock('restocking', { onBusy: 'skip', holdAtLeast: '30s' })
  async restock(): Promise<void> {
    await this.deliver(SKUS);
    this.#logger.log('Added one of each item.');
  }

  @WithLock((skus) => skus.map((sku) => `stock:${sku}`))
  async deliver(skus: readonly string[]): Promise<void> {
    for (const sku of skus) await this.store.setStock(sku, (await this.store.stockOf(sku)) + 1);
  }
}
