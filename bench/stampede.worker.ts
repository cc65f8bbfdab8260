// One process of a stampede. It counts what it asks of its strategy.
import { createDistributed, type Backend, type Strategy } from 'nestjs-distributed/core';
import { serve } from '../test/fixtures/serve.js';
import { strategyOf } from '../test/support/strategy-spec.js';
import { moment, sleep } from '../test/support/time.js';

serve(async (spec) => {
  let [runs, requests] = [0, 0];
  let backend!: Backend;
  const strategy = await strategyOf(spec);
  const connect: Strategy['connect'] = async (context) => {
    backend = await strategy.connect(context);
    const { results } = backend;
    for (const [owner, method] of [[backend, 'request'], [results!, 'request'], [results!, 'read'], [results!, 'expiry']] as const) {
      const real = owner[method].bind(owner);
      owner[method] = (...args: unknown[]) => (requests++, real(...args));
    }
    return backend;
  };
  const { locks } = await createDistributed({ strategy: { ...strategy, connect }, lock: { wait: '1 min' } });
  const compute = () => (runs++, sleep(200, { price: 5 }));
  const once = (key: string) => locks.once(key, compute, { keep: '1 min' });

  async function crowd(count: number, call: () => Promise<unknown>) {
    runs = requests = 0;
    const answeredAt = await Promise.all(Array.from({ length: count }, () => call().then(moment)));
    return { answeredAt, runs, requests };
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
