import { dialectOf, limitIdleTime, quoteTable, tableOf, type FenceDialect, type Table } from '../transaction/sql.js';

/** One key of a lock, as the fence sees it. */
export interface FencedKey {
  readonly hash: string;
  readonly token: number;
  readonly exclusive: boolean;
}

export const FENCE_TABLE = 'distributed_fence';

/** The SQL that makes the table for `locks.fence`, for a migration. It is one statement, and safe to repeat. */
export function fenceSchema(dialect: FenceDialect, table: string = FENCE_TABLE): string {
  const checked = dialectOf('dialect', dialect);
  const mysql = checked === 'mysql';
  return `CREATE TABLE IF NOT EXISTS ${quoteTable(tableOf('table', table), checked)} (
  key_hash ${mysql ? 'CHAR(64) CHARACTER SET ascii' : 'TEXT COLLATE "C"'} PRIMARY KEY,
  generation BIGINT NOT NULL,
  token BIGINT NOT NULL,
  exclusive_token BIGINT NOT NULL,
  used_at ${mysql ? 'DATETIME' : 'TIMESTAMPTZ'} NOT NULL
)${mysql ? ' ENGINE = InnoDB' : ''};`;
}

const COLUMNS = '(key_hash, generation, token, exclusive_token, used_at)';

/** Records each key's token, and fails if a later holder has recorded its own. @internal */
export async function recordTokens(
  table: Table,
  keys: readonly FencedKey[],
  generation: number,
  ttl: number,
): Promise<void> {
  const rows = keys.map(
    ({ hash, token, exclusive }) => `('${hash}', ${generation}, ${token}, ${exclusive ? token : 0}, now())`,
  );
  const insert = `${COLUMNS} VALUES ${rows.join(', ')}`;
  if (table.dialect === 'mysql') {
    await table.run(`INSERT INTO ${table.quoted} ${insert}
ON DUPLICATE KEY UPDATE ${assignments('', (column) => `VALUES(${column})`, MYSQL_FAILURE)}`);
  } else {
    await table.ask(`INSERT INTO ${table.quoted} AS fence ${insert}
ON CONFLICT (key_hash) DO UPDATE SET ${assignments('fence.', (column) => `excluded.${column}`, POSTGRES_FAILURE)}
RETURNING ${limitIdleTime(ttl)} AS answer`);
  }
}

/**
 * Whether MySQL shows this transaction the data as it was before an exclusive holder of these keys committed. A locking
 * read gives the rows as they are, and a plain one gives them as the transaction's snapshot has them.
 * @internal
 */
export async function hasStaleSnapshot(table: Table, keys: readonly FencedKey[]): Promise<boolean> {
  // This locks the rows without changing them. A locking read of a missing row would lock a gap, and so other keys.
  const rows = keys.map(({ hash }) => `('${hash}', 0, 0, 0, now())`).join(', ');
  await table.run(`INSERT INTO ${table.quoted} ${COLUMNS} VALUES ${rows} ON DUPLICATE KEY UPDATE token = token`);
  // A generation only grows, and a token only grows within one, so equal sums mean equal rows.
  const read = `SELECT CONCAT_WS(' ', COUNT(*), SUM(generation), SUM(exclusive_token)) AS answer
FROM ${table.quoted} FORCE INDEX (PRIMARY) WHERE key_hash IN (${keys.map(({ hash }) => `'${hash}'`).join(', ')})`;
  return (await table.ask(`${read} FOR UPDATE`)) !== (await table.ask(read));
}

// Each fails in any SQL mode and needs no constraint, which a table made by an ORM may lack. Each reads the row, so that
// the planner can't work it out beforehand.
const POSTGRES_FAILURE = "CAST('overtaken by token ' || fence.token AS BIGINT)";
const MYSQL_FAILURE = '18446744073709551615 + token';

/** An exclusive holder is checked against every earlier token, and a shared one against those of exclusive holders. */
function assignments(row: string, ours: (column: string) => string, failure: string): string {
  const afresh = `${ours('generation')} > ${row}generation`;
  const highest = (column: string): string => `GREATEST(${row}${column}, ${ours(column)})`;
  // MySQL assigns from left to right, so no column is read after it has been assigned.
  return `
  exclusive_token = CASE
    WHEN ${afresh} THEN ${ours('exclusive_token')}
    WHEN ${ours('generation')} < ${row}generation
      OR ${ours('token')} < ${row}exclusive_token
      OR (${ours('exclusive_token')} > 0 AND ${ours('token')} < ${row}token) THEN ${failure}
    ELSE ${highest('exclusive_token')} END,
  token = CASE WHEN ${afresh} THEN ${ours('token')} ELSE ${highest('token')} END,
  generation = ${ours('generation')},
  used_at = ${ours('used_at')}`;
}
