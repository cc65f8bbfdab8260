import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { copyOfPackage } from './builds.js';
import type { Rule } from './checker/findings.js';
import { run } from './runner.js';
import { LOSS_SET_UPS, SET_UPS } from './set-ups/all.js';
import type { SetUp } from './set-ups/set-up.js';

/** The package with one safeguard taken out, and the rule that must then be found broken. */
export interface BrokenBuild {
  readonly without: string;
  readonly rule: Rule;
  /** Below `dist/esm`. `find` must match in it exactly once. */
  readonly file: string;
  readonly find: RegExp;
  readonly replace: string;
  /** Where it runs. By default on one Redis. */
  readonly setUp?: SetUp;
  /** The faults on workers that show it. It then gets no others, and is caught sooner. */
  readonly shownBy?: string[];
}

export const BROKEN_BUILDS: BrokenBuild[] = [
  {
    without: 'the local deadline',
    rule: 'exclusion',
    file: 'core/lock/key-lock.js',
    find: /since \+ ttl - margin\(ttl\)/g,
    replace: 'Infinity',
    shownBy: ['freeze', 'block the event loop', 'drop all traffic'],
  },
  {
    without: 'the owner check of a release',
    rule: 'exclusion',
    file: 'strategies/redis/single/lock-steps.lua.js',
    find: /owner, keepFor = id \.\. ':revoked:'/g,
    // A waiter that gives up still only leaves the queue. Anyone else deletes the lock, whoever has it.
    replace: 'if not left and value and not hasShares(value) then call("DEL", lock) end $&',
  },
  {
    without: 'the id reservation',
    rule: 'ids',
    file: 'core/snowflake/slot-store.js',
    find: /decode\(stored\)/g,
    replace: 'decode(undefined)',
    shownBy: ['step the clock back across a restart', 'close and start again'],
  },
  {
    without: 'making up for missed ticks',
    rule: 'jobs',
    file: 'core/ticks/job.js',
    find: /catchUp === 'all' \? first :/g,
    replace: '',
  },
  {
    without: "the row of a transfer's result",
    rule: 'money',
    file: 'core/transaction/exactly-once.js',
    find: /await row\.store\(/g,
    replace: 'void (',
    setUp: SET_UPS.wallet,
  },
  {
    without: 'putting locks back after a loss of data',
    rule: 'exclusion',
    file: 'core/server/recovery.js',
    find: /this\.steps\.reclaim\(epoch\)/g,
    replace: 'undefined',
    setUp: LOSS_SET_UPS.redis,
  },
  {
    without: 'a token for each call of a turn',
    rule: 'tokens',
    file: 'core/turns.js',
    find: /this\.#token\+\+/g,
    replace: 'this.#token',
    shownBy: ['step the clock'],
  },
];

/** A build gets this many faults in which to give itself away. */
const CHANCES = 150;

/** Makes a patched copy of the package, with a worker beside it, and returns that worker's name for `Child`. */
export function buildBroken({ without, file, find, replace }: BrokenBuild) {
  const source = readFileSync(join('dist/esm', file), 'utf8');
  const matches = source.match(find)?.length ?? 0;
  if (matches !== 1) {
    throw new Error(`The patch that takes out ${without} no longer applies: ${find} is in ${file} ${matches} times.`);
  }
  const { root, fixture } = copyOfPackage('.');
  writeFileSync(join(root, 'dist/esm', file), source.replace(find, replace));
  return fixture('chaos-worker');
}

/** Runs a broken build until the checker catches it. */
export async function expose(build: BrokenBuild, seed: string) {
  const result = await run(build.setUp ?? SET_UPS.redis!, {
    seed,
    faults: CHANCES,
    fixture: buildBroken(build),
    until: build.rule,
    only: build.shownBy,
  });
  return { ...result, caught: result.violations.some(({ rule }) => rule === build.rule) };
}
