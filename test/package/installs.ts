import { beforeAll, describe, expect, test } from '@jest/globals';
import { freePort } from '../support/ports.js';
import { PostgresServer } from '../support/postgres-server.js';
import { RedisServer } from '../support/redis-server.js';
import { ZooKeeperServer } from '../support/zookeeper-server.js';
import { NODES, THIS_NODE, type Env } from './commands.js';
import type { NestApp } from './nest-app.js';

export const TSC = ['node', 'node_modules/typescript/bin/tsc', '-p', 'src/checks'];

/** Runs the compiled checks. They print nothing else when all pass, and the process has to end by itself. */
export async function expectChecksToPass(app: NestApp, env: Env) {
  expect(await app.run(['node', 'checks/main.js'], env)).toBe('checked\n');
}

const BOTH_WAYS = `
  import { createRequire } from 'node:module';
  for (const entry of ['', '/redis', '/zookeeper', '/postgres', '/testing']) {
    const required = createRequire(import.meta.url)('nestjs-distributed' + entry);
    const imported = Object.entries(await import('nestjs-distributed' + entry));
    console.log(imported.length > 0 && imported.every(([name, value]) => value === required[name]));
  }`;

const SET_UPS = [
  { strategy: 'memory', title: 'with no driver', peers: [], serve: async () => ({}) },
  {
    strategy: 'zookeeper',
    title: 'with only zookeeper',
    peers: ['zookeeper'],
    serve: async () => ({ ZOOKEEPER_CONNECT: (await ZooKeeperServer.start()).connect }),
  },
  {
    strategy: 'postgres',
    title: 'with only pg',
    peers: ['pg'],
    serve: async () => ({ DATABASE_URL: (await PostgresServer.start()).url }),
  },
  {
    strategy: 'redis',
    title: 'with only ioredis',
    peers: ['ioredis'],
    serve: async () => ({ REDIS_URL: (await RedisServer.start()).url }),
  },
];

/** The cases that every application goes through. They leave it with ioredis installed. */
export function installCases(getApp: () => NestApp, specs: Record<string, string>) {
  test.each(NODES)('import and require give the same classes on $name', async ({ env }) => {
    getApp().write('both-ways.mjs', BOTH_WAYS);
    expect(await getApp().run(['node', 'both-ways.mjs'], env)).toBe('true\n'.repeat(5));
  });

  describe.each(SET_UPS)('$title', ({ strategy, peers, serve }) => {
    // The native driver is compiled for one version of Node.
    const nodes = strategy === 'zookeeper' ? [THIS_NODE] : NODES;
    let server: Env;

    beforeAll(async () => {
      await getApp().usePeers(...peers.map((name) => specs[name]!));
      getApp().addChecks(strategy);
      server = await serve();
    });

    test('the types compile with skipLibCheck off', async () => {
      expect(getApp().peers).toEqual(peers);
      expect(await getApp().run(TSC)).toBe('');
    });

    test.each(nodes)('the checks pass on $name', ({ env }) => expectChecksToPass(getApp(), { ...server, ...env }));

    test.each(strategy === 'redis' ? NODES : [THIS_NODE])(
      "the checks pass under the application's npm test on $name",
      async ({ env }) => {
        const output = await getApp().run(['npm', 'test', '--', 'suite'], { ...server, ...env });
        expect(output).toMatch(/Tests:? +(\d+) passed(, \1 total| \(\1\))/);
      },
    );
  });

  test('the health check, messages and events work with the packages of the same version', async () => {
    const app = getApp();
    const major = parseInt(app.versionOf('@nestjs/core'));
    const names = ['@nestjs/terminus', '@nestjs/microservices', '@nestjs/cqrs'];
    // Before Nest 12, the event emitter had version numbers of its own.
    await app.install(
      ...names.map((name) => `${name}@${major}`),
      `@nestjs/event-emitter@${major < 12 ? major - 8 : major}`,
    );
    await app.run([...TSC.slice(0, -1), 'src/checks/tsconfig.companions.json']);
    const env = { REDIS_URL: (await RedisServer.start()).url, PORT: `${await freePort()}` };
    expect(await app.run(['node', 'checks/companions.js'], env)).toBe('checked\n');
    await app.npm(['uninstall', '--ignore-scripts', ...names, '@nestjs/event-emitter']);
  });
}
