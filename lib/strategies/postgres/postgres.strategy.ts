import { messageOf } from '../../core/caught.js';
import { BackendUnavailableError, InvalidOptionsError } from '../../core/errors.js';
import type { Strategy, StrategyContext } from '../../core/strategy.js';
import { untilReady, type Diagnosis } from '../shared/start-up.js';
import { Connection, ConnectionFailure, loadDriver, type Driver } from './connection.js';
import { readOptions, type PostgresOptions, type Settings } from './options.js';
import { PostgresBackend } from './postgres.backend.js';
import { prepareSchema, runAtStartUp, START_UP_TIMEOUT } from './schema.js';

/** Locks, leases, results and worker slots in tables of a PostgreSQL database. It needs the `pg` package. */
export function postgres(options: PostgresOptions): Strategy {
  const settings = readOptions(options);
  return {
    name: 'postgres',
    offers: ['shared', 'limit', 'holdAtLeast', 'once', 'lease', 'list', 'revoke', 'ticks', 'turns'],
    async connect(context) {
      if (settings.needsNamespace && context.namespace === undefined) {
        throw new InvalidOptionsError(
          "The URL of postgres() has Prisma's ?schema=, which doesn't apply to locks: all apps on this database would share " +
            'their locks and results. Give each app its own namespace, or its own schema in postgres(). To keep those that ' +
            "are stored already, set schema: 'nestjs_distributed'.",
        );
      }
      return startUp(await loadDriver(), settings, context);
    },
  };
}

const PASSWORD = 'Check the user name and password.';
const DATABASE = "Check the database's name, or create it.";

/** Failures that may pass, by their code, with what to do if they haven't by the deadline. */
const PASSING: [RegExp, string][] = [
  [/^53300$/, 'Each process needs two connections: raise max_connections, or use a pooler.'],
  [/^53...$/, "Free the server's disk or memory."],
  // A lock timeout, a deadlock, or the same object made twice.
  [
    /^(55P03|40...|23505|42P0[67]|42710|42723)$/,
    'Wait for the session that is changing or locking the schema, or raise connectTimeout.',
  ],
  [/^57014$/, "Raise the role's statement_timeout."],
];

/** Failures that waiting won't change, by their code. */
const FINAL: [RegExp, string][] = [
  [/^28P01$/, PASSWORD],
  [/^28000$/, 'Check the user name, and that pg_hba.conf allows this client. If it allows only TLS, set ssl.'],
  [/^3D000$/, DATABASE],
  [/^42501$/, 'Give the role the rights that the manual lists.'],
  [
    /CERT|^UNABLE_TO_VERIFY_LEAF_SIGNATURE$|^INVALID_CA$/,
    'Check the host name, or pass the certificate of its authority as ssl.ca.',
  ],
  // Any other SQLSTATE, but those of a broken connection, a server that is starting or stopping, and a failing disk.
  [
    /^(?!08|57|58)(\d.|P0|XX|F0|HV)...$/,
    'The address is right, and the server refused a statement or a setting: mend what it names.',
  ],
];

/** `pg` gives its own refusals no code, and PgBouncer gives all of its own the same one, so these are told by their words. */
const FINAL_WITHOUT_CODE: [RegExp, string][] = [
  [/^SASL: |^(password|SASL) authentication failed|^no such user/, PASSWORD],
  [/^no such database/, DATABASE],
  [/^The server does not support SSL/, 'Turn ssl on in the server, or leave out ssl and sslmode.'],
  [/^SSL required/, 'Set ssl.'],
  [/^unsupported startup parameter/, 'A pooler refuses it: take it out of the URL and the options.'],
];
const UNREACHABLE = 'Check its address and that it is running, or raise connectTimeout.';

function diagnose(error: unknown): Diagnosis {
  if (!(error instanceof ConnectionFailure)) throw error;
  const { message, driverCode: code, driverMessage } = error;
  const find = (table: [RegExp, string][], text: string): string | undefined =>
    table.find(([pattern]) => pattern.test(text))?.[1];
  const passing = find(PASSING, code);
  if (passing) return { message, advice: passing };
  const final = code === '' || code === '08P01' ? find(FINAL_WITHOUT_CODE, driverMessage) : find(FINAL, code);
  return { message, advice: final ?? UNREACHABLE, final: final !== undefined };
}

/** Tries until both connections work. */
async function startUp(driver: Driver, settings: Settings, context: StrategyContext): Promise<PostgresBackend> {
  let connection: Connection | undefined;
  let backend: PostgresBackend | undefined;
  const close = (): void => {
    connection?.close();
    void backend?.close();
  };
  const attempt = async (): Promise<PostgresBackend> => {
    backend = undefined;
    try {
      connection = open(driver, settings);
      await connection.connect(START_UP_TIMEOUT);
      await refuseUnfitServer(connection);
      await prepareSchema(connection, settings);
      if (connection.failure) throw connection.failure;
      backend = new PostgresBackend(driver, connection, settings, context);
      await backend.listener.start(START_UP_TIMEOUT);
      return backend;
    } catch (error) {
      close();
      throw error;
    }
  };
  const silence = (): Diagnosis => ({
    message: `${backend?.listener.server ?? connection?.server ?? 'PostgreSQL'} gave no answer.`,
    advice: UNREACHABLE,
  });
  return untilReady(context.signal, { attempt, diagnose, silence }).catch((error: unknown) => {
    close();
    throw error;
  });
}

function open(driver: Driver, settings: Settings): Connection {
  try {
    return new Connection(driver, settings.commands);
  } catch (error) {
    throw new InvalidOptionsError(`pg refuses the options of postgres(): ${messageOf(error)}`);
  }
}

async function refuseUnfitServer(connection: Connection): Promise<void> {
  const refusal = (why: string): Error => new BackendUnavailableError(`${connection.server} ${why}`);

  const version = await runAtStartUp(connection, 'SELECT version()');
  const other = version.startsWith('CockroachDB') ? 'CockroachDB' : version.includes('-YB-') && 'YugabyteDB';
  if (other) {
    throw refusal(
      `is ${other}, whose advisory locks and commits are not PostgreSQL's. Keep the locks in PostgreSQL, Redis or ZooKeeper.`,
    );
  }
  const facts = `SELECT json_build_array(
    pg_is_in_recovery(), current_setting('transaction_read_only'), current_setting('server_version_num'))`;
  const [standby, readOnly, number] = JSON.parse(await runAtStartUp(connection, facts)) as [boolean, string, string];
  if (standby) throw refusal('is a read-only standby. Give the address of the primary.');
  if (readOnly === 'on') throw refusal('is read-only. Turn default_transaction_read_only off for this role.');
  if (Number(number) < 120_000) throw refusal('is older than version 12. Upgrade it.');
}
