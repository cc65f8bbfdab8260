// Prisma 7 and TypeORM 1.
import 'reflect-metadata';
import { DataSource, type EntityManager } from 'typeorm';
import { serve } from '../../fixtures/serve.js';
import { byCallback, openBanks } from '../../transactions/bank.js';
import { PRISMA } from './prisma.js';

serve((urls) =>
  openBanks(urls, {
    ...PRISMA,
    async 'TypeORM 1'({ postgres }) {
      const source = await new DataSource({ type: 'postgres', url: postgres }).initialize();
      const { Transactional, tx } = byCallback<EntityManager>((work, parent) => (parent ?? source).transaction(work));
      const metadata = { providers: [{ provide: DataSource, useValue: source }] };
      return { metadata, Transactional, query: (sql) => (tx() ?? source).query(sql) };
    },
  }),
);
