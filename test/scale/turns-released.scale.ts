// An instance of the last release, which knows no turns, shares a hot key with one that has `callsPerTurn`.
import { resolve } from 'node:path';
import { expect, test } from '@jest/globals';
import { createDistributed, type LockOptions, type LockService } from 'nestjs-distributed/core';
import { buildRelease } from '../chaos/builds.js';
import { onCleanup } from '../support/cleanup.js';
import { EVERY_STRATEGY } from '../support/every-strategy.js';
import { strategyOf } from '../support/strategy-spec.js';
import { until } from '../support/time.js';

const CALLS_PER_TURN = 4;
const GRANTS = 1000;

const load = (name: string) => import(resolve(buildRelease(), `dist/esm/${name}.js`));

test.each(['redis', 'postgres'])('on %s, the release gets a fair share of a key beside turns', async (name) => {
  const { ports, specOn } = await EVERY_STRATEGY[name]!();
  const spec = specOn(ports);
  const options = { snowflake: false, lock: { wait: '1 min' } } as const;
  const old = await (
    await load('core')
  ).createDistributed({ strategy: (await load(name))[name](spec.options), ...options });
  onCleanup(() => old.close());
  const today = await createDistributed({ strategy: await strategyOf(spec), ...options });
  onCleanup(() => today.close());

  const grants: { by: string; token: number }[] = [];
  const keepCalling = (by: string, locks: LockService, callers: number, lockOptions?: LockOptions) =>
    Array.from({ length: callers }, async () => {
      while (grants.length < GRANTS)
        await locks.withLock('key', ({ fencingToken }) => void grants.push({ by, token: fencingToken }), lockOptions);
    });
  // Today's line is never empty, so only the limit on a turn lets the release in. Its places match the calls of one turn.
  const first = await today.locks.acquire('key');
  const callers = [
    ...keepCalling('release', old.locks, CALLS_PER_TURN),
    ...keepCalling('today', today.locks, 10 * CALLS_PER_TURN, { callsPerTurn: CALLS_PER_TURN }),
  ];
  await until(async () => (await today.locks.inspect('key')).waiting === CALLS_PER_TURN + 1);
  await first.release();
  await Promise.all(callers);

  const counted = grants.slice(0, GRANTS);
  const share = (of: string) => counted.filter(({ by }) => by === of).length / GRANTS;
  expect(share('release')).toBeGreaterThan(0.4);
  // With one call to each turn, today would get a fifth.
  expect(share('today')).toBeGreaterThan(0.3);
  expect(grants.filter(({ token }, at) => at > 0 && token <= grants[at - 1]!.token)).toEqual([]);
});
