import { beforeAll } from '@jest/globals';
import { loadCases } from '../strategies/postgres/load-cases.js';
import { PostgresServer } from '../support/postgres-server.js';

let server: PostgresServer;
beforeAll(async () => void (server = await PostgresServer.start({ shared_buffers: '128MB' })));

loadCases(() => server, { keys: 1_000_000, leases: 1_000_000, locks: 100_000, waiters: 50_000 });
