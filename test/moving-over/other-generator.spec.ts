import { createRequire } from 'node:module';
import { resolve } from 'node:path';
import { expect, test } from '@jest/globals';
import { memory, type SnowflakeOptions } from 'nestjs-distributed';
import { startApp } from '../support/app.js';
import { until } from '../support/time.js';
import { repeatsBetween } from './ids.js';

const { Snowflake } = createRequire(resolve('bench/package.json'))('@sapphire/snowflake');

const epoch = '2020-01-01';
const idsWith = async (snowflake: SnowflakeOptions) => (await startApp({ strategy: memory(), snowflake })).ids;

/** Its worker id lies where our datacenter id does, and its process id where our worker id does. */
const oldGenerator = () => Object.assign(new Snowflake(new Date(epoch)), { workerId: 0n, processId: 1n });

test("with the old epoch, parse reads the old generator's ids", async () => {
  const timestamp = Date.now();
  const id = oldGenerator().generate({ timestamp, increment: 7n });
  expect((await idsWith({ epoch })).parse(id)).toMatchObject({ timestamp, datacenterId: 0, workerId: 1, sequence: 7 });
});

test.each([
  [{ datacenterId: 31, workerId: 1 }, false],
  [{ datacenterId: 0, workerId: 2 }, false],
  [{ datacenterId: 0, workerId: 1 }, true],
])('beside the old generator, with %j, repeats: %p', async (slot, repeats) => {
  const [old, ids] = [oldGenerator(), await idsWith({ epoch, ...slot })];
  // Its sequence runs on across milliseconds, so it is restarted in each to meet ours within a short test.
  let [last, increment] = [0, 0n];
  const theirs = () => {
    const timestamp = Date.now();
    [last, increment] = [timestamp, timestamp === last ? increment + 1n : 0n];
    return old.generate({ timestamp, increment });
  };
  expect(repeatsBetween(theirs, () => ids.nextBigInt()) > 0).toBe(repeats);
});

test("once the clock is past the highest stored id, the old generator's slot is safe to use", async () => {
  const highest = oldGenerator().generate({ timestamp: Date.now() + 50, increment: 4095n });
  const { date } = (await idsWith({ epoch, datacenterId: 31 })).parse(highest);
  await until(() => Date.now() > date.getTime());
  expect((await idsWith({ epoch, workerId: 1 })).nextBigInt()).toBeGreaterThan(highest);
});

test('minIdAt tells whether the ids of another layout lie above the stored ones', async () => {
  const highest = oldGenerator().generate();
  for (const [newEpoch, above] of [
    ['2019-01-01', true],
    ['2021-01-01', false],
  ] as const) {
    const ids = await idsWith({ epoch: newEpoch });
    expect([BigInt(ids.minIdAt(new Date())) > highest, ids.nextBigInt() > highest]).toEqual([above, above]);
  }
});
