// The oldest and the newest PostgreSQL that the package supports, from conda-forge.
import { dirname } from 'node:path';
import { beforeAll, describe, expect, test } from '@jest/globals';
import { postgres } from 'nestjs-distributed/postgres';
import { strategyContract } from 'nestjs-distributed/testing';
import { PostgresServer } from '../support/postgres-server.js';
import { processScenarios } from '../support/scenarios.js';
import { condaProgram } from './redis/conda.js';

describe.each([12, 18])('PostgreSQL %i', (version) => {
  let server: PostgresServer;
  beforeAll(async () => {
    process.env.POSTGRES_BIN = dirname(condaProgram(`postgresql=${version}`, 'postgres'));
    // Under these defaults a careless lock grants twice.
    const hazards = { default_transaction_isolation: 'repeatable read', synchronous_commit: 'off' };
    server = await PostgresServer.start({ max_connections: 300, ...hazards });
  });

  test('is the server that runs', async () => {
    expect((await server.query('SHOW server_version'))[0].server_version).toMatch(new RegExp(`^${version}\\.`));
  });

  for (const { name, run } of strategyContract(() => postgres({ url: server.url }))) test(name, () => run());

  processScenarios(
    () => [server.port],
    ([port]) => ({ kind: 'postgres', options: { host: '127.0.0.1', port, user: 'postgres' } }),
  );
});
