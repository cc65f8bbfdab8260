import { Injectable } from '@nestjs/common';
import { LockService, SnowflakeService, WithLock } from 'nestjs-distributed';
import { Stock } from './stock.js';

export interface Product {
  sku: string;
  file: string;
}

@Injectable()
export class OrdersService {
  constructor(
    private readonly stock: Stock,
    private readonly ids: SnowflakeService,
    private readonly locks: LockService,
  ) {}

  @WithLock('stock:{0.sku}')
  async place(product: Product): Promise<string | undefined> {
    return this.placeUnlocked(product);
  }

  /** `@WithLock` takes `callsPerTurn` too, but this sample must also start on ZooKeeper, which offers no turns. */
  async placeInTurns(product: Product): Promise<string | undefined> {
    return this.locks.withLock(`stock:${product.sku}`, () => this.placeUnlocked(product), { callsPerTurn: 16 });
  }

  /** Resolves to the order's id, or to `undefined` when sold out. Between its read and its write, others can read too. */
  async placeUnlocked({ file }: Product): Promise<string | undefined> {
    const left = await this.stock.count(file);
    if (left === 0) return undefined;
    await this.stock.set(file, left - 1);
    return this.ids.nextId();
  }
}
