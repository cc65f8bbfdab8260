import { expect, test } from '@jest/globals';
import { run, TARBALL } from './commands.js';

test('the tarball holds only the build, the README and the licence', async () => {
  const files = (await run('.', ['tar', '-tzf', TARBALL])).trim().split('\n');
  const others = files.filter((file) => !/^package\/dist\/(esm|cjs)\/[\w./-]+\.(js|d\.ts)$/.test(file));
  expect(others.sort()).toEqual(
    ['LICENSE', 'README.md', 'dist/cjs/package.json', 'package.json'].map((name) => `package/${name}`),
  );
  expect(files.filter((file) => /\.spec\./.test(file))).toEqual([]);
});

test('publint has nothing to say', async () => {
  expect(await run('.', ['node_modules/.bin/publint', 'run', '--strict', TARBALL])).toContain('All good!');
});

test('attw finds the right types for every entry point and way of resolving', async () => {
  expect(await run('.', ['node_modules/.bin/attw', TARBALL])).toContain('No problems found');
});
