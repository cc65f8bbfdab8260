import { readFile, writeFile } from 'node:fs/promises';
import { setTimeout as sleep } from 'node:timers/promises';
import { Injectable } from '@nestjs/common';

/** Stands in for a database that every process can reach: each product's count is in a file. */
@Injectable()
export class Stock {
  async count(file: string): Promise<number> {
    return Number(await readFile(file, 'utf8'));
  }

  async set(file: string, count: number): Promise<void> {
    await sleep(2);
    await writeFile(file, String(count).padEnd(10), { flag: 'r+' });
  }
}
