import { expect, test } from '@jest/globals';
import { BROKEN_BUILDS, buildBroken, expose } from './broken-builds.js';
import { run } from './runner.js';
import { LOSS_SET_UPS, SET_UPS } from './set-ups/all.js';

const SEED = 'short';
/** Beyond the runner's own patience, so that a run which is stuck gets to print its timeline. */
const TIMEOUT = 300_000;

test(
  'a short run on one Redis breaks no rule',
  async () => {
    const result = await run(SET_UPS.redis!, { seed: SEED, faults: 12 });
    expect(result.failure).toBeUndefined();
    expect(result.injected).toHaveLength(12);
    expect(result.judged).toBeGreaterThan(0);
    expect(result.locks).toBeGreaterThan(0);
    expect(result.ids).toBeGreaterThan(0);
    expect(result.turns).toBeGreaterThan(0);
  },
  TIMEOUT,
);

test(
  'a flush, a restart without data and one with old data break no rule, while new instances start',
  async () => {
    const result = await run(LOSS_SET_UPS.redis!, { seed: SEED, faults: 3 });
    expect(result.failure).toBeUndefined();
    expect(result.dataLosses).toBe(3);
    expect(result.kept).toBeGreaterThan(0);
    expect(result.newcomers).toBeGreaterThanOrEqual(3);
  },
  TIMEOUT,
);

test(
  'the checker catches builds that lack a safeguard, and names the seed',
  async () => {
    const builds = BROKEN_BUILDS.slice(0, 3);
    // A run must not go on after its test has failed and its servers are gone.
    const results = await Promise.allSettled(builds.map((build) => expose(build, SEED)));
    expect(results.map((result) => (result.status === 'fulfilled' ? result.value.failure : result.reason))).toEqual(
      builds.map(({ rule }) => expect.stringContaining(`seed ${SEED}: the rule "${rule}" is broken`)),
    );
  },
  TIMEOUT,
);

test('every broken build still fits the package, and a patch that no longer applies is an error', () => {
  for (const build of BROKEN_BUILDS) expect(() => buildBroken(build)).not.toThrow();
  expect(() => buildBroken({ ...BROKEN_BUILDS[0]!, find: /not in the source/g })).toThrow('no longer applies');
});
