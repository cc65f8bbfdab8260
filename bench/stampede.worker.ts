// One process of a stampede.
import { createDistributed, type Backend, type Strategy } from 'nestjs-distributed/core';
import { serve } from '../test/fixtures/serve.js';
import { strategyOf } from '../test/support/strategy-spec.js';
import { moment, sleep } from '../test/support/time.js';

serve(async (spec) => {
  let runs = 0;
  let backend!: Backend;
  const strategy = await strategyOf(spec);
  const connect: Strategy['connect'] = async (context) => (backend = await strategy.connect(context));
  const { locks } = await createDistributed({ strategy: { ...strategy, connect }, lock: { wait: '1 min' } });
  const compute = () => (runs++, sleep(200, { price: 5 }));
  const once = (key: string) => locks.once(key, compute, { keep: '1 min' });

  async function crowd(count: number, call: () => Promise<unknown>) {
    runs = 0;
    const answeredAt = await Promise.all(Array.from({ length: count }, () => call().then(moment)));
    return { answeredAt, runs };
  }

  return {
    once: (key: string, count: number) => crowd(count, () => once(key)),
    /** Each caller takes the lock in turn, and looks in a cache on the same server. */
    lock: (key: string, count: number) =>
      crowd(count, () =>
        locks.withLock(key, async () => (await backend.results!.expiry(`${key}:cache`)) ?? once(`${key}:cache`)),
      ),
  };
});
