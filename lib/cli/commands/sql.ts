import { InvalidOptionsError } from '../../core/errors.js';
import { fenceSchema } from '../../core/fence/statements.js';
import { oneOf } from '../../core/option-checks.js';
import { dialectOf } from '../../core/transaction/sql.js';
import { postgresSchema } from '../../postgres.js';
import { print, printJson } from '../output.js';
import type { CommonFlags } from '../target.js';

type Flags = CommonFlags & { schema?: string; dialect?: string; table?: string };

export async function printSql(flags: Flags, what = 'postgres'): Promise<void> {
  const fence = oneOf("sql's argument", what, ['postgres', 'fence']) === 'fence';
  const stray = (fence ? (['schema'] as const) : (['dialect', 'table'] as const)).find((flag) => flag in flags);
  if (stray) throw new InvalidOptionsError(`--${stray} belongs to "sql ${fence ? 'postgres' : 'fence'}".`);
  const sql = fence
    ? fenceSchema(dialectOf('--dialect', flags.dialect ?? 'postgres'), flags.table)
    : postgresSchema(flags.schema);
  if (flags.json) printJson({ sql });
  else print(sql.trim());
}
