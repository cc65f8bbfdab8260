import { readFileSync } from 'node:fs';
import { beforeAll, describe, expect, test } from '@jest/globals';
import { memory, type FenceDialect } from 'nestjs-distributed';
import { startApp } from '../../support/app.js';
import { strategyOf } from '../../support/strategy-spec.js';
import { DATABASES, inTransaction } from './fence-table.js';
import { RESULT, sampleFile, SNOWFLAKE, STORES } from './stores.js';

const HELD = 'order/{7} 100%';
const HOUR = 3_600_000;

/** The sample as if it had been recorded an hour from now, so that none of it runs out and its marks are ahead. */
function readSample(format: number, name: string) {
  const text = readFileSync(sampleFile(format, `${name}.json`), 'utf8');
  const { recordedAt } = JSON.parse(text);
  const shift = Date.now() + HOUR - recordedAt;
  const move = (time: string) => (Math.abs(Number(time) - recordedAt) < HOUR ? `${Number(time) + shift}` : time);
  return JSON.parse(text.replaceAll(/(?<!\d)\d{13}(?!\d)/g, move));
}

/** Format 1 has no PostgreSQL, results, leases or fence. */
const SAMPLES = Object.keys(STORES).flatMap((name) =>
  (name === 'postgres' ? [2] : [1, 2]).map((format) => ({ format, name })),
);

describe.each(SAMPLES)('what a release wrote in format $format on $name', ({ format, name }) => {
  const sample = readSample(format, name);
  let start: (snowflake?: typeof SNOWFLAKE) => ReturnType<typeof startApp>;
  beforeAll(async () => {
    const { spec, load } = await STORES[name]!();
    await load(sample.stored);
    start = async (snowflake) =>
      startApp({ strategy: await strategyOf(spec), namespace: 'shop', snowflake: snowflake ?? false });
  });

  test('keeps a new instance from a key that is held or kept, and from no other', async () => {
    const { locks } = await start();
    expect(await locks.tryAcquire(HELD)).toBeNull();
    expect(await locks.tryAcquire('kept')).toBeNull();
    expect(await locks.tryAcquire('order/{8} 100%')).toMatchObject({ held: true });
  });

  test('shows who holds', async () => {
    const { locks } = await start();
    expect((await locks.inspect(HELD)).holders).toMatchObject([{ host: 'web-1', pid: sample.pid }]);
  });

  test('has a new instance take the slot that was handed back, and issue ids above its mark', async () => {
    const { ids } = await start(SNOWFLAKE);
    const { workerId, timestamp } = ids.parse(ids.nextId());
    expect(workerId).toBe(sample.handedBack);
    // The release issued its last id shortly before the sample was recorded.
    expect(timestamp).toBeGreaterThan(sample.recordedAt - 10_000);
  });

  if (name === 'redlock') return;

  test('admits a new reader beside an old one, but no writer', async () => {
    const { locks } = await start();
    expect(await locks.tryAcquire('shared')).toBeNull();
    expect(await locks.tryAcquire('shared', { shared: true })).toMatchObject({ held: true });
  });

  test('counts an old holder against a limit', async () => {
    const { locks } = await start();
    expect(await locks.tryAcquire('limited', { limit: 2 })).toMatchObject({ held: true });
    expect(await locks.tryAcquire('limited', { limit: 2 })).toBeNull();
  });

  if (format === 1) return;

  test('keeps others from a leased key, and lets the lease be extended and ended', async () => {
    const { locks } = await start();
    expect(await locks.tryAcquire('seat')).toBeNull();
    expect(await locks.endLease(await locks.extendLease(sample.lease, '20 min'))).toBe(true);
    expect(await locks.tryAcquire('seat')).toMatchObject({ held: true });
  });

  if (name === 'zookeeper') return;

  test('gives each stored result whole, and runs nothing again', async () => {
    const { locks } = await start();
    const once = (key: string, fingerprint?: string) => locks.once(key, () => 'ran', { keep: '1 min', fingerprint });
    expect(await once('paid', 'order 7')).toEqual(RESULT);
    await expect(once('paid', 'order 8')).rejects.toMatchObject({ code: 'KEY_REUSED' });
    await expect(once('not stored')).rejects.toMatchObject({ code: 'RESULT_NOT_STORED' });
  });
});

test.each(Object.keys(DATABASES) as FenceDialect[])(
  "the release's fence table on %s refuses a holder of an earlier generation, and admits a later holder",
  async (dialect) => {
    const { schema, row } = JSON.parse(readFileSync(sampleFile(2, 'fence.json'), 'utf8'))[dialect];
    const url = await DATABASES[dialect]();
    await inTransaction(url, async (run) => {
      await run(schema);
      await run(`INSERT INTO distributed_fence VALUES (${Object.values(row).map((value) => `'${value}'`)})`);
    });
    const { locks } = await startApp({ strategy: memory(), snowflake: false });
    const pass = (generation: number) =>
      locks.withLock('account', () => inTransaction(url, (run) => locks.fence(run, { dialect, generation })));
    await expect(pass(1)).rejects.toMatchObject({ code: 'LOCK_LOST' });
    await pass(3);
    expect(await inTransaction(url, (run) => run('SELECT key_hash FROM distributed_fence'))).toEqual([
      { key_hash: row.key_hash },
    ]);
  },
);
