// The recipes of the guide to ids whose libraries are too heavy for the checkout. Each is compiled as strict TypeScript.
import { beforeAll, expect, test } from '@jest/globals';
import { blocksOf } from '../support/markdown.js';
import { freePort } from '../support/ports.js';
import { PostgresServer } from '../support/postgres-server.js';
import { scratchFolder } from '../support/program.js';
import { TARBALL } from './commands.js';
import { NestApp } from './nest-app.js';

const SCHEMA = `
generator client {
  provider = "prisma-client-js"
  output = "./generated"
}
datasource db {
  provider = "postgresql"
}
model Order {
  id BigInt @id
  sku String @unique
  @@map("orders")
}`;

const SET_UPS = {
  prisma: `import { PrismaPg } from '@prisma/adapter-pg';
    import { PrismaClient } from './generated/index.js';
    const prisma = new PrismaClient({ adapter: new PrismaPg({ connectionString: process.env.DATABASE_URL }) });`,
  pgTable: `import { drizzle } from 'drizzle-orm/node-postgres';
    import { bigint, pgTable, text } from 'drizzle-orm/pg-core';
    const db = drizzle(process.env.DATABASE_URL!);`,
};

let app: NestApp;
let database: PostgresServer;

beforeAll(async () => {
  database = await PostgresServer.start();
  await database.query('CREATE TABLE orders (id bigint PRIMARY KEY, sku text NOT NULL UNIQUE)');
  app = new NestApp(scratchFolder());
  app.write('package.json', '{ "type": "module" }');
  app.write('schema.prisma', SCHEMA);
  const prisma = ['prisma@7', '@prisma/client@7', '@prisma/adapter-pg@7'];
  await app.install(TARBALL, ...prisma, 'drizzle-orm@0', 'pg', '@types/pg', '@types/node@20', 'typescript@5');
  // Prisma downloads each engine for which no file is named, though this client needs none.
  await app.run(['npx', 'prisma', 'generate'], {
    PRISMA_SCHEMA_ENGINE_BINARY: process.execPath,
    PRISMA_QUERY_ENGINE_LIBRARY: process.execPath,
    PRISMA_ENGINES_MIRROR: `http://127.0.0.1:${await freePort()}`,
    CHECKPOINT_DISABLE: '1',
  });
});

test.each(Object.entries(SET_UPS))(
  'the recipe with %s stores an id whole, and an upsert gives it again',
  async (sku, setUp) => {
    const { code } = blocksOf('docs/guides/ids.md').find(
      (block) => block.language === 'js' && block.code.includes(sku),
    )!;
    app.write(
      `${sku}.ts`,
      `import { createDistributed, memory } from 'nestjs-distributed/core';
    ${setUp}
    const { ids } = await createDistributed({ strategy: memory() });
    const sku = '${sku}';
    ${code}
    console.log(JSON.stringify(order));
    process.exit();`,
    );
    await app.run([
      'npx',
      'tsc',
      '--strict',
      '--skipLibCheck',
      '--module',
      'nodenext',
      '--target',
      'es2022',
      `${sku}.ts`,
    ]);
    const upsert = async () => JSON.parse(await app.run(['node', `${sku}.js`], { DATABASE_URL: database.url }));
    const [first, second] = [await upsert(), await upsert()];
    expect([first, second]).toEqual([{ id: expect.stringMatching(/^\d{18,19}$/), sku }, first]);
    expect(await database.query(`SELECT * FROM orders WHERE sku = '${sku}'`)).toEqual([first]);
  },
);
