// The ORMs that are too heavy for the checkout go through the same cases as those in test/transactions.
import { join, relative } from 'node:path';
import { beforeAll, describe } from '@jest/globals';
import { buildSync } from 'esbuild';
import { Child } from '../support/child.js';
import { startMariaDb } from '../support/mariadb-server.js';
import { freePort } from '../support/ports.js';
import { PostgresServer } from '../support/postgres-server.js';
import { scratchFolder } from '../support/program.js';
import { RedisServer } from '../support/redis-server.js';
import { createTables } from '../transactions/databases.js';
import { libraryCases } from '../transactions/library-cases.js';
import { TARBALL } from './commands.js';
import { NestApp } from './nest-app.js';

const COMMON = [
  ...['@nestjs/common@11', '@nestjs/core@11', 'reflect-metadata', 'rxjs', 'ioredis@5', 'pg', 'nestjs-cls@6'],
  ...['@nestjs-cls/transactional@3', '@nestjs-cls/transactional-adapter-prisma@1'],
];
const PRISMA = [
  'Prisma',
  'Prisma, extended',
  'Prisma, extended beside its base',
  'Prisma, extended from an extended provider',
  'Prisma with @nestjs-cls/transactional',
];

const schemaOf = (prisma: number) => `
generator client {
  provider = "prisma-client-js"
  engineType = "client"
  output = "./generated"
}
datasource db {
  provider = "postgresql"
  ${prisma < 7 ? 'url = env("DATABASE_URL")' : ''}
}
model counters {
  name String @id
  total Int
}`;

/** A client with a driver adapter needs no engine. Prisma downloads those for which no file is named. */
const NO_DOWNLOADS = {
  PRISMA_SCHEMA_ENGINE_BINARY: process.execPath,
  PRISMA_QUERY_ENGINE_LIBRARY: process.execPath,
  CHECKPOINT_DISABLE: '1',
};

const urls: Record<string, string> = {};
beforeAll(async () => {
  const servers = [PostgresServer.start({ max_connections: 300 }), startMariaDb(), RedisServer.start()] as const;
  const [postgres, mysql, redis] = await Promise.all(servers);
  Object.assign(urls, { postgres: postgres.url, mysql, redis: redis.url });
  await Promise.all([postgres.url, mysql].map(createTables));
});

describe.each([
  {
    prisma: 6,
    fixture: 'earlier',
    packages: ['@mikro-orm/core@6', '@mikro-orm/postgresql@6', '@mikro-orm/nestjs@6', 'sequelize@6', 'mysql2'],
    libraries: [...PRISMA, 'MikroORM', 'MikroORM, on forks', 'Sequelize', 'Sequelize on MariaDB'],
  },
  { prisma: 7, fixture: 'later', packages: ['typeorm@1'], libraries: [...PRISMA, 'TypeORM 1'] },
])('beside Prisma $prisma', ({ prisma, fixture, packages, libraries }) => {
  let processes: Child[];

  beforeAll(async () => {
    const app = new NestApp(scratchFolder());
    app.write('package.json', '{ "type": "module" }');
    app.write('schema.prisma', schemaOf(prisma));
    const prismas = ['prisma', '@prisma/client', '@prisma/adapter-pg'].map((name) => `${name}@${prisma}`);
    await app.install(TARBALL, ...COMMON, ...prismas, ...packages);
    await app.run(['npx', 'prisma', 'generate'], {
      ...NO_DOWNLOADS,
      PRISMA_ENGINES_MIRROR: `http://127.0.0.1:${await freePort()}`,
    });
    buildSync({
      entryPoints: [`test/package/libraries/${fixture}.ts`],
      outfile: join(app.folder, 'banks.js'),
      bundle: true,
      packages: 'external',
      format: 'esm',
      platform: 'node',
      tsconfigRaw: { compilerOptions: { experimentalDecorators: true } },
    });
    const program = relative('build/test/fixtures', join(app.folder, 'banks'));
    processes = await Promise.all([0, 1].map(() => Child.start(program, urls)));
  });

  describe.each(libraries)('%s', (name) => {
    libraryCases(name, () => ({ processes, url: name.includes('MariaDB') ? urls.mysql! : urls.postgres! }));
  });
});
