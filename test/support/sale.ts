import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect } from '@jest/globals';
import { Child } from './child.js';
import { scratchFolder } from './program.js';
import type { StrategySpec } from './strategy-spec.js';
import { until } from './time.js';

/** Starts 4 processes with 16 callers each, which sell a stock that is kept in a file. */
export async function startSale(strategy: StrategySpec, { stock = 300, locked = true, options = {} } = {}) {
  const file = join(scratchFolder(), 'stock');
  writeFileSync(file, `${stock}`.padEnd(12));
  const sellers = await Promise.all([1, 2, 3, 4].map(() => Child.start('app', { strategy, ...options })));
  const events = (name: string) => sellers.flatMap((seller) => seller.events).filter((event) => event.name === name);
  const done = Promise.all(sellers.map((seller) => seller.call('sell', file, 16, locked)));
  done.catch(() => {});
  return {
    sellers,
    done,
    sold: () => events('sold'),
    refusals: () => events('refused').map(({ code }) => code),
    untilSold: (count: number) => until(() => events('sold').length >= count),

    /** Waits for the end. Each item must have been sold once, with a higher token than the last and an id of its own. */
    async expectExact() {
      await done;
      const sold = events('sold').toSorted((a, b) => b.left - a.left);
      expect(sold.map(({ left }) => left)).toEqual(Array.from({ length: stock }, (_, index) => stock - index));
      expect(sold.filter(({ token }, index) => index > 0 && !(token > sold[index - 1]!.token))).toEqual([]);
      expect(new Set(sold.map(({ id }) => id)).size).toBe(stock);
      expect(Number(readFileSync(file, 'utf8'))).toBe(0);
    },
  };
}
