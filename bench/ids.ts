import 'reflect-metadata';
import { createRequire } from 'node:module';
import { resolve } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { NestFactory } from '@nestjs/core';
import { DistributedModule, memory, SnowflakeService } from 'nestjs-distributed';
import { figure, median, printTable, progress } from './report.js';
import { target } from './targets.js';

export interface IdsRow {
  generator: string;
  /** The median rate of the rounds, duplicates included. */
  idsPerSecond: number;
  /**
   * The median rate of distinct ids, as a percentage of what the layout allows. A round begins and ends inside a
   * millisecond, so this can exceed 100 by 0.1.
   */
  percentOfCeiling: number;
  /** Over all rounds. */
  duplicates: number;
}

/** Fills `ids` with new ids, and returns what is left to do once the clock has stopped. */
type Work = (ids: BigInt64Array) => void | (() => void);

const CEILING = 4_096_000;
const BATCH = 4096 * 16;
const EPOCH = 1514736000000n;

/** The rates of each way to make an id, in interleaved rounds of one second at the ceiling. */
async function benchIds(rounds = 3): Promise<IdsRow[]> {
  const { Snowflake } = createRequire(resolve('bench/package.json'))('@sapphire/snowflake');
  const sapphire: { generate(): bigint } = new Snowflake(EPOCH);
  const module = DistributedModule.forRoot({ strategy: memory() });
  const app = await NestFactory.createApplicationContext(module, { logger: ['warn', 'error'] });
  const service = app.get(SnowflakeService);
  const store = new BigInt64Array(CEILING);
  const digits = new Digits(CEILING);

  // Each has a loop of its own, so that the compiler sees one callee there, as it would in an application.
  const works: Record<string, Work> = {
    'nextBigInt()': (ids) => {
      for (let i = 0; i < ids.length; i++) ids[i] = service.nextBigInt();
    },
    [`nextBatch(${BATCH})`]: (ids) => {
      for (let i = 0; i < ids.length; i += BATCH) ids.set(service.nextBatch(Math.min(BATCH, ids.length - i)), i);
    },
    'nextId(), every digit read': (ids) => {
      for (let i = 0; i < ids.length; i++) digits.read(i, service.nextId());
      return () => digits.copyTo(ids);
    },
    '@sapphire/snowflake': (ids) => {
      for (let i = 0; i < ids.length; i++) ids[i] = sapphire.generate();
    },
  };

  const sides = Object.entries(works).map(([name, work]) => ({ name, work, samples: [] as Sample[] }));
  try {
    for (const { work } of sides) work(store.subarray(0, CEILING / 4)); // Warms up.
    for (let round = 1; round <= rounds; round++) {
      progress(`Ids: round ${round} of ${rounds}`);
      for (const { work, samples } of sides) {
        await sleep(20); // Lets the reservation be extended.
        samples.push(measure(work, store));
      }
    }
  } finally {
    await app.close();
  }
  return sides.map(({ name, samples }) => summarise(name, samples));
}

interface Sample {
  rate: number;
  duplicates: number;
}

function measure(work: Work, ids: BigInt64Array): Sample {
  globalThis.gc?.();
  const start = performance.now();
  const finish = work(ids);
  const rate = ids.length / ((performance.now() - start) / 1000);
  finish?.();
  ids.sort();
  let duplicates = 0;
  for (let i = 1; i < ids.length; i++) if (ids[i] === ids[i - 1]) duplicates++;
  return { rate, duplicates };
}

function summarise(generator: string, samples: Sample[]): IdsRow {
  const rates = samples.map(({ rate }) => Math.round(rate));
  const distinctRates = samples.map(({ rate, duplicates }) => rate * (1 - duplicates / CEILING));
  return {
    generator,
    idsPerSecond: median(rates),
    percentOfCeiling: Math.round((median(distinctRates) / CEILING) * 1000) / 10,
    duplicates: samples.reduce((sum, { duplicates }) => sum + duplicates, 0),
  };
}

/** Reads decimal strings digit by digit, since a string that is built lazily costs little until it is read. */
class Digits {
  readonly #heads: Float64Array;
  readonly #tails: Int32Array;

  constructor(count: number) {
    this.#heads = new Float64Array(count).fill(1); // Filled, so that no round pays for mapping the memory.
    this.#tails = new Int32Array(count).fill(1);
  }

  read(index: number, id: string): void {
    let head = 0;
    let tail = 0;
    let at = 0;
    for (; at < id.length - 9; at++) head = head * 10 + (id.charCodeAt(at) - 48);
    for (; at < id.length; at++) tail = tail * 10 + (id.charCodeAt(at) - 48);
    this.#heads[index] = head;
    this.#tails[index] = tail;
  }

  copyTo(ids: BigInt64Array): void {
    for (let i = 0; i < ids.length; i++) ids[i] = BigInt(this.#heads[i]!) * 1_000_000_000n + BigInt(this.#tails[i]!);
  }
}

/** Prints each generator's rate. */
export async function idRates() {
  const rows = await benchIds();
  printTable(
    'Ids',
    ['Generator', 'Ids a second', 'Duplicates'],
    rows.map((row) => [row.generator, figure(row.idsPerSecond), figure(row.duplicates)]),
  );
  for (const [index, goal] of [98, 98, 90].entries()) {
    const { generator, percentOfCeiling, duplicates } = rows[index]!;
    target(
      generator,
      `${goal}% of 4,096,000 ids a second`,
      percentOfCeiling,
      '%',
      percentOfCeiling >= goal && duplicates === 0,
    );
  }
}
