import { backOff } from '../../core/server/back-off.js';
import { InvalidOptionsError } from '../../core/errors.js';
import type { StrategyContext } from '../../core/strategy.js';
import { BEGIN, Connection, ConnectionFailure, type Driver } from './connection.js';
import { prepareSchema, START_UP_PATIENCE } from './migration.js';
import type { Settings } from './options.js';
import { PostgresBackend } from './postgres.backend.js';
import { clearTimeout, setTimeout } from './timers.js';

/** Answers that waiting won't change, with what to do about each. They are matched against the code and the message. */
const REFUSALS: [RegExp, string][] = [
  [/no pg_hba\.conf entry.*(no encryption|SSL off)/, 'Set ssl, or allow this client in pg_hba.conf.'],
  [/pg_hba\.conf/, 'Allow this client in pg_hba.conf.'],
  [/^28|password|authentication failed/, 'Check the user name and password.'],
  [/^3D000|no such database/, "Check the database's name, or create it."],
  [/does not support SSL/, 'Turn ssl on in the server, or leave out ssl and sslmode.'],
  [/certificate/, 'Check the host name, or pass the certificate of its authority as ssl.ca.'],
  [/unsupported startup parameter/, 'A pooler refuses it: take it out of the URL and the options.'],
  [/^42501/, 'Give the role the rights that the manual lists.'],
];

/** What to do about problems that may pass, if they haven't by the deadline. */
const ADVICE: [RegExp, string][] = [
  [/^53300/, 'Each process needs two connections: raise max_connections, or use a pooler.'],
  [/^/, 'Check its address and that it is running, or raise connectTimeout.'],
];

const remedyFor = ({ code, message }: ConnectionFailure, remedies: [RegExp, string][]): string | undefined =>
  remedies.find(([pattern]) => pattern.test(`${code} ${message}`))?.[1];

/** Tries until both connections work. It gives up on a refusal, or when the signal aborts, with the last problem. */
export async function startUp(driver: Driver, settings: Settings, context: StrategyContext): Promise<PostgresBackend> {
  const { signal } = context;
  let problem: ConnectionFailure | undefined;
  let interrupt: (() => void) | undefined;
  const onAbort = (): void => interrupt?.();
  signal.addEventListener('abort', onAbort);
  try {
    for (let failures = 1; !signal.aborted; failures++) {
      const connection = open(driver, settings);
      let backend: PostgresBackend | undefined;
      interrupt = () => {
        problem ??= new ConnectionFailure(`${backend?.listener.server ?? connection.server} gave no answer.`);
        connection.close();
        void backend?.close();
      };
      try {
        await connection.connect(START_UP_PATIENCE);
        await refuseUnfitServer(connection);
        await prepareSchema(connection, settings);
        backend = new PostgresBackend(driver, connection, settings, context);
        await backend.listener.start(START_UP_PATIENCE);
        if (!signal.aborted) return backend;
      } catch (error) {
        if (signal.aborted) break;
        interrupt();
        if (!(error instanceof ConnectionFailure)) throw error;
        problem = error;
        const remedy = remedyFor(error, REFUSALS);
        if (remedy) throw error.toError(remedy);
        await new Promise<void>((resolve) => {
          const timer = setTimeout(resolve, backOff(failures, 20, 500));
          interrupt = () => resolve(clearTimeout(timer));
        });
      }
    }
  } finally {
    signal.removeEventListener('abort', onAbort);
  }
  problem ??= new ConnectionFailure('PostgreSQL gave no answer.');
  throw problem.toError(remedyFor(problem, ADVICE));
}

function open(driver: Driver, settings: Settings): Connection {
  try {
    return new Connection(driver, settings.commands);
  } catch (error) {
    throw new InvalidOptionsError(`pg refuses the options of postgres(): ${(error as Error).message}`);
  }
}

async function refuseUnfitServer(connection: Connection): Promise<void> {
  const [standby, readOnly, version] = await connection.query(
    `${BEGIN}; SELECT pg_is_in_recovery(); SHOW transaction_read_only; SHOW server_version_num; COMMIT`,
    START_UP_PATIENCE,
  );
  const refusal = (problem: string, remedy: string): Error =>
    new ConnectionFailure(`${connection.server} ${problem}.`).toError(remedy);
  if (standby === 't') throw refusal('is a read-only standby', 'Give the address of the primary.');
  if (readOnly === 'on') throw refusal('is read-only', 'Turn default_transaction_read_only off for this role.');
  if (Number(version) < 120_000) throw refusal('is older than version 12', 'Upgrade it.');
}
