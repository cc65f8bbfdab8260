import { existsSync, mkdirSync } from 'node:fs';
import { readdir, readFile, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { Injectable } from '@nestjs/common';

export const SKUS: readonly string[] = ['hat', 'scarf'];
const FIRST_STOCK = 5;

export interface NewOrder {
  sku: string;
}

export interface Order extends NewOrder {
  id: string;
}

/** Stands in for a database with no transactions: files in a folder that all instances share. */
@Injectable()
export class Store {
  readonly #folder = process.env.SHOP_DATA ?? 'build/shop-data';
  readonly #orders = join(this.#folder, 'orders');

  constructor() {
    mkdirSync(this.#orders, { recursive: true });
  }

  async stockOf(sku: string): Promise<number> {
    if (!SKUS.includes(sku)) return 0;
    const file = join(this.#folder, sku);
    return existsSync(file) ? Number(await readFile(file, 'utf8')) : FIRST_STOCK;
  }

  setStock(sku: string, count: number): Promise<void> {
    return writeFile(join(this.#folder, sku), `${count}`);
  }

  async save({ id, sku }: Order, left: number): Promise<void> {
    await this.setStock(sku, left);
    await writeFile(join(this.#orders, id), sku);
  }

  /** Ids of one length sort by time. */
  async oldestOrder(): Promise<string | undefined> {
    return (await readdir(this.#orders)).toSorted()[0];
  }

  removeOrder(id: string): Promise<void> {
    return rm(join(this.#orders, id));
  }
}
