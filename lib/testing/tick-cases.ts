import assert from 'node:assert/strict';
import { ifOffered } from './contract-stage.js';

/** The cases for the records of scheduled jobs. */
export const TICK_CASES = ifOffered('ticks', {
  async 'ticks: a record changes atomically, and tells the time'(_, a, b) {
    const increments = [a, b, a, b].map(async ({ backend }) => {
      const written: number[] = [];
      for (let round = 0; round < 5; round++) {
        await backend.ticks!.update('job', (stored, now) => {
          assert.ok(Math.abs(now - Date.now()) < 60_000);
          return `${(written[round] = Number(stored ?? 0) + 1)}`;
        });
      }
      return written;
    });
    const written = (await Promise.all(increments)).flat();
    assert.equal(new Set(written).size, 20, 'the last call of each change is the one that took effect');
    assert.deepEqual(await b.backend.ticks!.list(), new Map([['job', '20']]));
  },

  async 'ticks: each key has its own record, which outlives its lock and its application'(stage, a, b) {
    assert.deepEqual(await b.backend.ticks!.list(), new Map());
    const keys = ['1', 'job', 'JOB', 'a/b', '{a}', '..', "'; --", 'a\0b', '\ud800', '\ud801', '😀'.repeat(512)];
    const records = new Map(keys.map((key, index) => [key, `{"é":"${index}"}`]));
    for (const [key, record] of records) await a.backend.ticks!.update(key, () => record);
    for (const key of ['job', 'only read']) await a.backend.ticks!.update(key, () => undefined);
    await a.backend.updateSlot(1, () => 'a slot');
    await a.withLock('job', () => {});
    await a.runtime.close();
    assert.deepEqual(await b.backend.ticks!.list(), records);
    if (stage.strategy.offers.includes('list')) assert.deepEqual(await b.list(), []);
    const stranger = await stage.app({ namespace: `${stage.namespace}-other` });
    assert.deepEqual(await stranger.backend.ticks!.list(), new Map());
  },
});
