import { execFileSync } from 'node:child_process';
import { cpSync, existsSync, mkdirSync, mkdtempSync, renameSync, rmSync } from 'node:fs';
import { join, relative } from 'node:path';
import { onCleanup } from '../support/cleanup.js';

/** The commit that was last released. */
export const RELEASE = '0ce8195';

/** Copies the package that is built in `source`, and puts today's fixtures and benchmarks beside it. The copy goes at clean-up. */
export function copyOfPackage(source: string) {
  mkdirSync('build/packages', { recursive: true });
  const root = mkdtempSync('build/packages/copy-');
  onCleanup(() => rmSync(root, { recursive: true }));
  // A fixture imports the package by name, which means the nearest package.json.
  for (const path of ['package.json', 'dist/esm']) cpSync(join(source, path), join(root, path), { recursive: true });
  for (const path of ['build/test', 'build/bench']) cpSync(path, join(root, path), { recursive: true });
  return { root, fixture: (name: string) => relative('build/test/fixtures', join(root, 'build/test/fixtures', name)) };
}

/** Builds the release from git history, the first time, and returns its folder. */
export function buildRelease() {
  const folder = `build/packages/${RELEASE}`;
  if (existsSync(folder)) return folder;
  mkdirSync('build/packages', { recursive: true });
  const cwd = mkdtempSync(`${folder}-`);
  try {
    const paths = ['lib', 'package.json', 'tsconfig.json', 'test/tools/build.mjs', 'test/fixtures', 'test/support'];
    execFileSync('git', ['archive', '--output', join(cwd, 'source.tar'), RELEASE, ...paths], { stdio: 'pipe' });
  } catch (cause) {
    rmSync(cwd, { recursive: true });
    throw new Error(`The released commit, ${RELEASE}, is not in this clone. Run git fetch --unshallow.`, { cause });
  }
  execFileSync('tar', ['-xf', 'source.tar'], { cwd });
  execFileSync(process.execPath, ['test/tools/build.mjs', '--tests'], { cwd });
  renameSync(cwd, folder);
  return folder;
}
