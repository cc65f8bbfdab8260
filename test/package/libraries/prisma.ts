import { createRequire } from 'node:module';
import { ClsPluginTransactional, Propagation, Transactional, TransactionHost } from '@nestjs-cls/transactional';
import { TransactionalAdapterPrisma } from '@nestjs-cls/transactional-adapter-prisma';
import { Global, Module } from '@nestjs/common';
import { PrismaPg } from '@prisma/adapter-pg';
import { ClsModule } from 'nestjs-cls';
import { byCallback, type Library } from '../../transactions/bank.js';

// The bundle of this file lies beside the generated client.
const { PrismaClient } = createRequire(import.meta.url)('./generated');

class PrismaService extends PrismaClient {
  constructor(connectionString: string) {
    super({ adapter: new PrismaPg({ connectionString }), transactionOptions: { timeout: 30_000, maxWait: 30_000 } });
  }
}

const accessOf = (client: () => any) => ({
  query: async (sql: string) => client().$queryRawUnsafe(sql),
  async increment(name: string) {
    const { total } = await client().counters.findUnique({ where: { name } });
    await client().counters.update({ where: { name }, data: { total: total + 1 } });
  },
});

function direct(client: any, ...others: unknown[]): Library {
  // Prisma 7 makes a savepoint of a transaction inside another, and Prisma 6 has none.
  const { Transactional, tx } = byCallback<any>((work, parent) =>
    !parent ? client.$transaction(work) : parent.$transaction ? parent.$transaction(work) : work(parent),
  );
  const providers = [...others, client].map((useValue, index) => ({ provide: `client ${index}`, useValue }));
  return { metadata: { providers }, Transactional, ...accessOf(() => tx() ?? client) };
}

const extend = (client: any) => client.$extends({ query: { $allOperations: ({ args, query }: any) => query(args) } });

export const PRISMA: Record<string, (urls: Record<string, string>) => Promise<Library>> = {
  Prisma: async ({ postgres }) => direct(new PrismaService(postgres!)),
  'Prisma, extended': async ({ postgres }) => direct(extend(new PrismaService(postgres!))),
  async 'Prisma, extended beside its base'({ postgres }) {
    const base = new PrismaService(postgres!);
    return direct(extend(base), base);
  },
  async 'Prisma, extended from an extended provider'({ postgres }) {
    const useValue = extend(new PrismaService(postgres!));
    return { ...direct(extend(useValue)), metadata: { providers: [{ provide: 'client', useValue }] } };
  },
  async 'Prisma with @nestjs-cls/transactional'({ postgres }) {
    @Global()
    @Module({ providers: [{ provide: 'Prisma', useValue: new PrismaService(postgres!) }], exports: ['Prisma'] })
    class DatabaseModule {}
    const adapter = new TransactionalAdapterPrisma({ prismaInjectionToken: 'Prisma', sqlFlavor: 'postgresql' });
    const { Required, Nested, RequiresNew, NotSupported } = Propagation;
    const propagations = { join: Required, savepoint: Nested, new: RequiresNew, none: NotSupported };
    return {
      metadata: {
        imports: [DatabaseModule, ClsModule.forRoot({ plugins: [new ClsPluginTransactional({ adapter })] })],
      },
      Transactional: (name) => Transactional(propagations[name]),
      ...accessOf(() => TransactionHost.getInstance().tx),
    };
  },
};
