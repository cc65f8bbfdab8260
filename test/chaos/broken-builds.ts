import { cpSync, mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join, relative } from 'node:path';
import { onCleanup } from '../support/cleanup.js';
import type { Rule } from './checker/findings.js';
import { run } from './runner.js';
import { oneRedis } from './set-ups/one-redis.js';

/** The package with one safeguard taken out, and the rule that must then be found broken. */
export interface BrokenBuild {
  readonly without: string;
  readonly rule: Rule;
  /** Below `dist/esm`. `find` must match in it exactly once. */
  readonly file: string;
  readonly find: RegExp;
  readonly replace: string;
}

export const BROKEN_BUILDS: BrokenBuild[] = [
  {
    without: 'the local deadline',
    rule: 'exclusion',
    file: 'lock/claim.js',
    find: /since \+ lease - margin\(lease\)/g,
    replace: 'Infinity',
  },
  {
    without: 'the owner check of a release',
    rule: 'exclusion',
    file: 'strategies/redis/lock.lua.js',
    find: /elseif token then(?=\s+call\('DEL', lock\))/g,
    // A waiter that gives up still only leaves the queue. Anyone else deletes the lock, whoever has it.
    replace:
      'elseif value and not hasShares(value) and not call("ZSCORE", helper(lock, "queue"), kind .. " " .. limit .. " " .. ttl .. " " .. owner) then',
  },
  {
    without: 'the id reservation',
    rule: 'ids',
    file: 'snowflake/slot-store.js',
    find: /decode\(stored\)/g,
    replace: 'decode(undefined)',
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
  mkdirSync('build/broken', { recursive: true });
  const root = mkdtempSync('build/broken/package-');
  onCleanup(() => rmSync(root, { recursive: true }));
  // The worker imports the package by name, which means the nearest package.json.
  for (const path of ['package.json', 'dist/esm', 'build/test']) cpSync(path, join(root, path), { recursive: true });
  writeFileSync(join(root, 'dist/esm', file), source.replace(find, replace));
  return relative('build/test/fixtures', join(root, 'build/test/fixtures/chaos-worker'));
}

/** Runs a broken build on one Redis until the checker catches it. */
export async function expose(build: BrokenBuild, seed: string) {
  const result = await run(oneRedis, { seed, faults: CHANCES, fixture: buildBroken(build), until: build.rule });
  return { ...result, caught: result.violations.some(({ rule }) => rule === build.rule) };
}
