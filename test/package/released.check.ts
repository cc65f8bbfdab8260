// Programs that were written against the last release, from git history, against today's tarball.
import { basename } from 'node:path';
import { beforeAll, expect, test } from '@jest/globals';
import { RELEASE } from '../chaos/builds.js';
import { RedisServer } from '../support/redis-server.js';
import { run } from './commands.js';
import { expectChecksToPass, TSC } from './installs.js';
import { NestApp } from './nest-app.js';

const released = (path: string) => run('.', ['git', 'show', `${RELEASE}:${path}`]);

let app: NestApp;
beforeAll(async () => {
  app = await NestApp.create(12);
  await app.usePeers('ioredis');
  for (const name of ['checks', 'internals', 'kit', 'lifecycle', 'locks', 'main', 'options', 'support'])
    app.write(`src/checks/${name}.ts`, await released(`test/package/app/${name}.ts`));
  app.write('src/checks/tsconfig.json', await released('test/package/app/tsconfig.json'));
});

test("the release's checks and its uses of the types still compile, and the checks pass", async () => {
  app.write('src/checks/uses.ts', await released('test/nest/decorators/types/uses.ts'));
  const strategy = await released('test/package/app/redis.strategy.ts');
  // They are compiled and not run, since some are mistakes that the compiler must catch.
  app.write('src/checks/strategy.ts', `import type {} from './uses.js';\n${strategy}`);
  expect(await app.run(TSC)).toBe('');
  await expectChecksToPass(app, { REDIS_URL: (await RedisServer.start()).url });
});

test("a strategy with only locks that was written to the release's contract still compiles, and serves them", async () => {
  const inOneFolder = (source: string) =>
    source.replace('../../core/strategy.js', 'nestjs-distributed').replace('../../core/', './');
  const memory = ['memory.backend', 'memory.ticket', 'results'].map((name) => `strategies/memory/${name}`);
  for (const path of ['core/linked-queue', ...memory])
    app.write(`src/checks/${basename(path)}.ts`, inOneFolder(await released(`lib/${path}.ts`)));
  app.write(
    'src/checks/strategy.ts',
    `import type { Strategy } from 'nestjs-distributed';
     import { MemoryBackend, MemoryStore } from './memory.backend.js';
     const store = new MemoryStore();
     export const strategy: Strategy = {
       name: 'own',
       offers: ['shared', 'limit', 'holdAtLeast'],
       connect: async () => new MemoryBackend(store),
     };`,
  );
  expect(await app.run(TSC)).toBe('');
  await expectChecksToPass(app, {});
});
