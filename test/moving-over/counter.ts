import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { scratchFolder } from '../support/program.js';
import { sleep } from '../support/time.js';

/** A file that holds a number, for several processes to count in. */
export function newCounter() {
  const file = join(scratchFolder(), 'counter');
  writeFileSync(file, '0');
  return file;
}

export const countIn = (file: string) => Number(readFileSync(file, 'utf8'));

/** Loses counts unless its callers take turns. */
export async function addOne(file: string) {
  const value = countIn(file);
  await sleep(2);
  writeFileSync(file, `${value + 1}`);
}
