import { readFileSync } from 'node:fs';
import { expect, test } from '@jest/globals';
import { BROKEN_BUILDS, buildBroken, expose } from './broken-builds.js';
import { FAMILIES } from './fault.js';
import { run } from './runner.js';
import { SET_UPS } from './set-ups/all.js';
import { table } from './table.js';

const SEED = 'short';
/** Beyond the runner's own patience, so that a run which is stuck gets to print its timeline. */
const TIMEOUT = 300_000;

test(
  'a short run on one Redis breaks no rule, and gives the rows of the manual',
  async () => {
    const result = await run(SET_UPS.redis!, { seed: SEED, faults: 12 });
    expect(result.failure).toBeUndefined();
    expect(new Set(result.injected.map(({ family }) => family))).toEqual(
      new Set(FAMILIES.filter((family) => family !== 'failover')),
    );
    expect(result.locks).toBeGreaterThan(0);
    expect(result.ids).toBeGreaterThan(0);

    const cells = (text: string) => text.split('\n').map((row) => row.split('|').map((cell) => cell.trim()));
    const printed = cells(table(Object.values(SET_UPS).map(({ title }) => ({ ...result, title }))));
    const documented = cells(/(?<=## Results[^|]*)(\|.*\n)*\|.*/.exec(readFileSync('docs/faults.md', 'utf8'))![0]);
    expect(documented[0]).toEqual(printed[0]);
    expect(documented.map((row) => row[1])).toEqual(printed.map((row) => row[1]));
  },
  TIMEOUT,
);

test(
  'the checker catches each build that lacks a safeguard, and names the seed',
  async () => {
    const results = await Promise.all(BROKEN_BUILDS.map((build) => expose(build, SEED)));
    expect(results.map(({ failure }) => failure)).toEqual(
      BROKEN_BUILDS.map(({ rule }) => expect.stringContaining(`seed ${SEED}: the rule "${rule}" is broken`)),
    );
  },
  TIMEOUT,
);

test('a patch that no longer applies is an error', () => {
  expect(() => buildBroken({ ...BROKEN_BUILDS[0]!, find: /not in the source/g })).toThrow('no longer applies');
});
