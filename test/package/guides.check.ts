import { execSync } from 'node:child_process';
import { mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, test } from '@jest/globals';
import { RELEASE } from '../chaos/builds.js';
import { guideCases, type Build } from '../guides/follow.js';
import { firstBlock } from '../guides/readme.js';
import { NestApp } from './nest-app.js';

let app: NestApp;
beforeAll(async () => void (app = await NestApp.create(12)));

test("the guide testing passes under the application's own npm test", async () => {
  app.write('src/orders.spec.ts', firstBlock('docs/guides/testing.md', 'ts')!);
  expect(await app.run(['npm', 'test', '--', 'orders'])).toMatch(/Tests:? +2 passed/);
});

const build: Build = async (files, packages) => {
  const source = join(app.folder, 'src');
  for (const name of readdirSync(source)) rmSync(join(source, name));
  if (packages.length > 0) await app.install(...packages);
  for (const [name, code] of Object.entries(files)) app.write(`src/${name}`, code);
  await app.run(['npm', 'run', 'build']);
  return join(app.folder, 'dist/main.js');
};

describe("today's guides", () => {
  guideCases(build);
});

// None of the changelog's steps applies to these applications. Only the lease that one of them prints has gained a field.
describe("the release's guides", () => {
  const root = `build/docs-${RELEASE}`;
  mkdirSync(root, { recursive: true });
  execSync(`git archive ${RELEASE} README.md docs | tar -x -C ${root}`);
  const seats = `${root}/docs/guides/seats.md`;
  writeFileSync(
    seats,
    readFileSync(seats, 'utf8').replace('"strategy":"default"}', '"strategy":"default","secret":"…"}'),
  );
  guideCases(build, root);
});
