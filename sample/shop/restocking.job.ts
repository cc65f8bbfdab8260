import { Injectable, Logger } from '@nestjs/common';
import { Cron } from '@nestjs/schedule';
import { OncePerTick, WithLock, type Tick } from 'nestjs-distributed';
import { SKUS, Store } from './store.js';

@Injectable()
export class RestockingJob {
  readonly #logger = new Logger('Restocking');

  constructor(private readonly store: Store) {}

  /** One instance runs each minute's delivery. If none was up at that minute, the next to start does. */
  @Cron('* * * * *')
  @OncePerTick('restocking')
  async restock({ due }: Tick): Promise<void> {
    await this.deliver(SKUS);
    this.#logger.log(`Added one of each item for ${due.toISOString()}.`);
  }

  @WithLock((skus) => skus.map((sku) => `stock:${sku}`))
  async deliver(skus: readonly string[]): Promise<void> {
    for (const sku of skus) await this.store.setStock(sku, (await this.store.stockOf(sku)) + 1);
  }
}
