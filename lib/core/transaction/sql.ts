import { InvalidOptionsError } from '../errors.js';
import { invalid, oneOf, text } from '../option-checks.js';

// Our statements have no `?`, `:` or `$`, which clients take for parameters, and of users' text only hashes and base64.

/** `'mysql'` is also for MariaDB. */
export type FenceDialect = 'postgres' | 'mysql';

/** Runs one SQL statement in a transaction, and resolves to what the client answers. */
export type RunSql = (sql: string) => PromiseLike<unknown>;

/** A transaction may sit idle for its lock's ttl, but at least this long, so that a short ttl doesn't end a healthy one. */
const MIN_IDLE_LIMIT = 5000;

export function dialectOf(name: string, value: unknown): FenceDialect {
  return oneOf(name, value, ['postgres', 'mysql']);
}

/** Only a name that can't be anything but a name gets through. @internal */
export function tableOf(name: string, value: unknown): string {
  const table = text(name, value);
  if (!/^([a-z_]\w{0,62}\.)?[a-z_]\w{0,62}$/i.test(table))
    throw invalid(name, value, "a name of letters, digits and _, such as 'fence' or 'billing.fence'");
  return table;
}

/** @internal */
export function quoteTable(table: string, dialect: FenceDialect): string {
  return table.replace(/\w+/g, dialect === 'mysql' ? '`$&`' : '"$&"');
}

/**
 * An expression that has PostgreSQL end this transaction once it sits idle for `ttl`, so that a frozen process can't
 * keep our row locked for ever. A shorter limit of the user's stays; theirs is 0 if they have none.
 * @internal
 */
export function limitIdleTime(ttl: number): string {
  const setting = "'idle_in_transaction_session_timeout'";
  const theirs = `CAST(1000 * EXTRACT(EPOCH FROM CAST(current_setting(${setting}) AS INTERVAL)) AS BIGINT)`;
  return `set_config(${setting}, CAST(LEAST(${Math.max(MIN_IDLE_LIMIT, ttl)}, NULLIF(${theirs}, 0)) AS TEXT), true)`;
}

/** By MySQL connection. Checks on one connection take turns, since releasing a savepoint also removes all later ones. */
const lastCheck = new Map<string, Promise<void>>();

/** One of our tables in the user's database, as one transaction reaches it. @internal */
export class Table {
  /** For use in SQL. */
  readonly quoted: string;

  constructor(
    /** Whose table it is, for messages: `fenceSchema` makes that of `fence`. */
    private readonly owner: 'fence' | 'once',
    readonly name: string,
    readonly dialect: FenceDialect,
    private readonly query: RunSql,
  ) {
    this.quoted = quoteTable(name, dialect);
  }

  /** Fails unless statements run in a transaction. Each statement goes alone, since two in one text would pass. */
  async requireTransaction(): Promise<void> {
    if (this.dialect === 'postgres') return void (await this.run(`LOCK TABLE ${this.quoted} IN ROW EXCLUSIVE MODE`));
    const connection = await this.ask('SELECT CONCAT(CONNECTION_ID()) AS `answer`');
    const check = async (): Promise<void> => {
      await this.run('SAVEPOINT distributed_check');
      await this.run('RELEASE SAVEPOINT distributed_check');
    };
    const mine = lastCheck.get(connection)?.then(check, check) ?? check();
    lastCheck.set(connection, mine);
    await mine.finally(() => lastCheck.get(connection) === mine && lastCheck.delete(connection));
  }

  async run(sql: string): Promise<unknown> {
    const { query } = this;
    try {
      return await query(sql);
    } catch (cause) {
      const problem = diagnose(cause);
      const remedy = problem && this.#remedies[problem];
      throw remedy ? new InvalidOptionsError(remedy, { cause }) : cause;
    }
  }

  /** Runs a statement whose first row has a column `answer`. Without that answer, we can't know that anything ran. */
  async ask(sql: string): Promise<string> {
    // Clients answer with rows, with { rows }, or with [rows, fields].
    const result = await this.run(sql);
    let row = (result as { rows?: unknown } | null | undefined)?.rows ?? result;
    while (Array.isArray(row) && typeof row[0] === 'object' && !Buffer.isBuffer(row[0])) row = row[0];
    const answer = Array.isArray(row) ? row[0] : (row as { answer?: unknown } | null | undefined)?.answer;
    if (typeof answer === 'string' || Buffer.isBuffer(answer)) return String(answer);
    throw new InvalidOptionsError(
      `The function that runs SQL for ${this.owner}() gave back no rows, so it may have run nothing. Have it return ` +
        'what the client answers, as (sql) => manager.query(sql) does.',
    );
  }

  get #remedies(): { [_ in Problem]?: string } {
    const { owner, name, dialect } = this;
    return {
      noTable:
        `The table ${name} of ${owner}() doesn't exist. Run the SQL of ` +
        `${owner}Schema('${dialect}'${name === `distributed_${owner}` ? '' : `, '${name}'`}) in a migration.`,
      noTransaction:
        `The SQL of ${owner}() ran outside a transaction, where it protects nothing. Begin a transaction, and run ` +
        "the SQL on that transaction's connection, not on the pool.",
      syntax: `The database can't read the SQL of ${owner}(), which is written for ${dialect}. Set dialect to 'postgres' or 'mysql'.`,
      notPreparable: `MySQL can't prepare the SQL of ${owner}(). Run it with the client's query(), not with execute().`,
    };
  }
}

/** What our statements can fail with: by PostgreSQL's or MySQL's code, or by text that the statements themselves lack. */
const PROBLEMS = {
  overtaken: /overtaken by token \d|^(1690|ER_DATA_OUT_OF_RANGE)$|BIGINT UNSIGNED value is out of range/,
  noTable: /^(42P01|3F000|1146|ER_NO_SUCH_TABLE)$/,
  noTransaction: /^(25P01|1305|ER_SP_DOES_NOT_EXIST)$/,
  syntax: /^(42601|1064|ER_PARSE_ERROR)$/,
  notPreparable: /^(1295|ER_UNSUPPORTED_PS)$/,
};

type Problem = keyof typeof PROBLEMS;

/** Clients wrap the driver's error, each under a name of its own. */
const WRAPPED_IN = ['cause', 'driverError', 'original', 'meta', 'driverAdapterError'];

/** @internal */
export function diagnose(error: unknown, depth = 0): Problem | undefined {
  if (typeof error !== 'object' || error === null || depth > 4) return undefined;
  const fields = error as Record<string, unknown>;
  const clues = [fields.message, fields.code, fields.originalCode, fields.errno]
    .filter((clue) => typeof clue !== 'object')
    .map(String);
  return (
    (Object.keys(PROBLEMS) as Problem[]).find((name) => clues.some((clue) => PROBLEMS[name].test(clue))) ??
    WRAPPED_IN.map((name) => diagnose(fields[name], depth + 1)).find(Boolean)
  );
}
