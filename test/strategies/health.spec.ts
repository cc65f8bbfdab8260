import { expect, test } from '@jest/globals';
import { DistributedHealthIndicator } from 'nestjs-distributed';
import { postgres } from 'nestjs-distributed/postgres';
import { startApp } from '../support/app.js';
import { PgBouncer } from '../support/pgbouncer.js';
import { PostgresServer } from '../support/postgres-server.js';
import { until } from '../support/time.js';

test('a health check names the PostgreSQL strategy that polls behind a pooler, and not the one that listens', async () => {
  const server = await PostgresServer.start();
  const pooler = await PgBouncer.start(server.port);
  const { app } = await startApp({
    strategy: postgres({ url: server.url }),
    strategies: { pooled: postgres({ url: pooler.url }) },
    snowflake: false,
  });
  const health = async () => (await app.get(DistributedHealthIndicator).isHealthy('locks', { timeout: '20s' })).locks;
  await until(async () => (await health()).polling);
  expect(await health()).toEqual({ status: 'up', strategies: { default: 'up', pooled: 'up' }, polling: ['pooled'] });
});
