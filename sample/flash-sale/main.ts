import { fork } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { strategyFromEnvironment } from '../strategy.js';
import type { Rush } from './seller.js';

const STOCK = 50;
const BUYERS = 150;

const { name, offers } = strategyFromEnvironment();
const sellers = Array.from({ length: name === 'memory' ? 1 : 3 }, () => fork(new URL('seller.js', import.meta.url)));
// A seller that fails has printed why.
for (const seller of sellers) seller.on('exit', (code) => code !== 0 && process.exit(1));
const answers = (): Promise<string[][]> =>
  Promise.all(sellers.map(async (seller) => (await once(seller, 'message'))[0]));

const folder = mkdtempSync(join(tmpdir(), 'flash-sale-'));
process.on('exit', () => rmSync(folder, { recursive: true }));

/** Puts the stock back, and lets the buyers loose. It gives the orders' ids, and the buyers served in a second. */
async function rush(method: Rush['method']): Promise<{ ids: string[]; rate: number }> {
  const product = { sku: 'sneaker', file: join(folder, 'sneaker') };
  writeFileSync(product.file, String(STOCK));
  const start = performance.now();
  for (const seller of sellers) seller.send({ product, buyers: BUYERS / sellers.length, method } satisfies Rush);
  const ids = (await answers()).flat();
  return { ids, rate: Math.round((1000 * BUYERS) / (performance.now() - start)) };
}

await answers();
console.log(
  `${BUYERS} buyers rush for ${STOCK} items, in ${sellers.length === 1 ? 'one process' : `${sellers.length} processes`} on ${name}.`,
);
for (const locked of [false, true]) {
  const { ids } = await rush(locked ? 'place' : 'placeUnlocked');
  console.log(
    `\n${locked ? 'With @WithLock' : 'Without the lock'}: sold ${ids.length} of ${STOCK}, with ${new Set(ids).size} distinct order ids`,
  );
  console.log(`  ${ids.slice(0, 3).join(', ')}, ...`);
}
// Turns save trips to the server, so without one there is nothing to show.
if (name !== 'memory' && offers.includes('turns')) {
  console.log('\nThe same sale again, against the clock:');
  for (const [method, label] of [
    ['place', 'In strict order'],
    ['placeInTurns', 'With callsPerTurn: 16'],
  ] as const) {
    await rush(method); // Warms up, so that neither way runs on cold code.
    const { ids, rate } = await rush(method);
    console.log(`  ${label}: sold ${ids.length} of ${STOCK}, and served ${rate} buyers a second`);
  }
}
for (const seller of sellers) seller.disconnect();
