import type { PostgresBackend } from '../../strategies/postgres/postgres.backend.js';
import type { Finding } from './finding.js';

export function checkPostgres(backend: PostgresBackend): Promise<Finding[]> {
  return backend.operating.check();
}
