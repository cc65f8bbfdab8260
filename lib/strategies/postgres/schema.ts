import { BackendUnavailableError } from '../../core/errors.js';
import type { Connection, ConnectionFailure } from './connection.js';
import { readSchema, type Settings } from './options.js';
import { epochs } from './sql/epoch.sql.js';
import { otherSteps } from './sql/others.sql.js';
import { queue } from './sql/queue.sql.js';
import { reads } from './sql/reads.sql.js';
import { requests } from './sql/requests.sql.js';
import { shortWays } from './sql/single.sql.js';
import { stepsProcedure } from './sql/steps.sql.js';
import { sweep } from './sql/sweep.sql.js';
import { tables } from './sql/tables.sql.js';

/**
 * Every function has the version in its name, so a change to any of them needs the next version. Instances of two versions
 * then each call their own functions on the same tables, and neither can overwrite the other's.
 */
const VERSION = 2;

/** Each gives SQL, from the quoted name of the schema and the prefix of its functions. */
const PARTS = [tables, queue, requests, epochs, otherSteps, sweep, reads, stepsProcedure, shortWays];

/** A server that has to wake up first can be slow. `connectTimeout` still applies. @internal */
export const START_UP_TIMEOUT = 10_000;

const INSUFFICIENT_PRIVILEGE = '42501';

/**
 * The SQL that creates all that `postgres()` needs, or upgrades it, for a migration of your own. It is safe to run again, and
 * holds up no lock, however long its transaction stays open.
 * @param schema As in the options of `postgres()`.
 */
export function postgresSchema(schema?: string): string {
  const name = readSchema("postgresSchema's argument", schema);
  // IF NOT EXISTS would need the right to create a schema, even where it exists.
  return `-- nestjs-distributed, schema version ${VERSION}
DO $$ BEGIN IF to_regnamespace('"${name}"') IS NULL THEN CREATE SCHEMA "${name}"; END IF; END $$;
${PARTS.map((part) => part(`"${name}"`, functionPrefix(name))).join('')}`;
}

/** What the full name of each function begins with. @internal */
export function functionPrefix(schema: string): string {
  return `"${schema}".lock_v${VERSION}_`;
}

/** The default isolation won't do: a standby refuses serializable, and an old snapshot hides another's migration. @internal */
export async function runAtStartUp(connection: Connection, statements: string): Promise<string> {
  return `${await connection.query(`BEGIN ISOLATION LEVEL READ COMMITTED; ${statements}; COMMIT`, START_UP_TIMEOUT)}`;
}

/** What the catalog says about the schema. */
interface Found {
  /** Null if it has none of our functions. */
  readonly version: number | null;
  readonly missing: string[];
  /** A publication that would take in a new table. */
  readonly publication: string | null;
  /** The quoted name of our role, if it lacks a right. */
  readonly lackingRights: string | null;
}

/** Creates or upgrades the schema where that is needed and allowed, and checks the role's rights. @internal */
export async function prepareSchema(connection: Connection, { schema, migrate }: Settings): Promise<void> {
  const sql = postgresSchema(schema);
  const objects = Array.from(sql.matchAll(/^CREATE (?:OR REPLACE )?(\w+) (?:IF NOT EXISTS )?(?:".*?"\.)?(\w+)/gm));
  const query = catalogQuery(schema, objects.map(([, , name]) => name).join());
  const find = async (): Promise<Found> => JSON.parse(await runAtStartUp(connection, query)) as Found;

  let found = await find();
  if (found.missing.length > 0) {
    const problem = `${connection.server} ${describe(schema, found, objects.length)}`;
    const [argument, flag] = schema === 'nestjs_distributed' ? ['', ''] : [`'${schema}'`, ` --schema=${schema}`];
    const byHand = `the SQL from postgresSchema(${argument}), which "npx nestjs-distributed sql${flag}" prints too`;
    if (found.version !== null && found.version > VERSION)
      throw new BackendUnavailableError(`${problem}. Upgrade the package nestjs-distributed.`);
    if (found.publication && objects.some(([, kind, name]) => kind === 'TABLE' && found.missing.includes(name!))) {
      throw new BackendUnavailableError(
        `${problem}. The publication ${found.publication} would take in the new tables, and a subscriber that lacks them ` +
          `stops replicating. Run ${byHand}, first on each subscriber and then here. Or have the publication list its tables.`,
      );
    }
    if (!migrate) throw new BackendUnavailableError(`${problem}, and migrate is false. Run ${byHand}.`);

    // Instances that boot together take turns, and all but the first find nothing to do.
    const migration = `SET LOCAL synchronous_commit = on; SET LOCAL lock_timeout = ${START_UP_TIMEOUT / 2};
      SELECT pg_advisory_xact_lock(hashtextextended('"${schema}" migration', 0));
      DO $migration$ BEGIN IF json_array_length((${query}) -> 'missing') > 0 THEN ${sql} END IF; END $migration$`;
    await runAtStartUp(connection, migration).catch((failure: ConnectionFailure) => {
      if (failure.driverCode !== INSUFFICIENT_PRIVILEGE) throw failure;
      throw new BackendUnavailableError(
        `${problem}, and this role may not create it. Have an administrator run ${byHand}.`,
      );
    });
    found = await find();
  }

  const role = found.lackingRights;
  if (role) {
    throw new BackendUnavailableError(
      `The role ${role} lacks rights on the schema "${schema}" of ${connection.server}. Have an administrator run: ` +
        `GRANT USAGE ON SCHEMA "${schema}" TO ${role}; ` +
        `GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA "${schema}" TO ${role}; ` +
        `GRANT SELECT, UPDATE ON ALL SEQUENCES IN SCHEMA "${schema}" TO ${role}; ` +
        `GRANT EXECUTE ON ALL ROUTINES IN SCHEMA "${schema}" TO ${role};`,
    );
  }
}

function describe(schema: string, { version, missing }: Found, total: number): string {
  if (version === null && missing.length === total) return `lacks the schema "${schema}", or all that is in it`;
  const lacks = `lacks ${missing.filter((name) => version === VERSION || !name.startsWith(`lock_v${VERSION}_`)).join(', ')}`;
  if (version === null || version === VERSION) return `${lacks} in the schema "${schema}"`;
  const versions = `has version ${version} of the schema "${schema}", and this instance needs version ${VERSION}`;
  return version > VERSION ? versions : `${versions}: it ${lacks} and the functions lock_v${VERSION}_*`;
}

/** It gives a `Found`. Version 1 had no number in its names, and only PostgreSQL 15 and later can publish a schema. */
function catalogQuery(schema: string, names: string): string {
  const namespace = `to_regnamespace('"${schema}"')`;
  return `SELECT json_build_object(
    'version', (
      SELECT max(coalesce(substring(proname FROM '[0-9]+')::integer, 1)) FROM pg_proc
      WHERE pronamespace = ${namespace} AND proname ~ '^lock_(v[0-9]+_)?steps$'
    ),
    'missing', ARRAY(
      SELECT wanted FROM unnest('{${names}}'::name[]) wanted
      WHERE NOT EXISTS (SELECT FROM pg_class WHERE relname = wanted AND relnamespace = ${namespace})
        AND NOT EXISTS (SELECT FROM pg_proc WHERE proname = wanted AND pronamespace = ${namespace})
    ),
    'publication', (
      SELECT quote_ident(pubname) FROM pg_publication p WHERE puballtables OR EXISTS (
        SELECT FROM pg_depend schema_side JOIN pg_depend publication_side USING (classid, objid)
        WHERE classid = to_regclass('pg_catalog.pg_publication_namespace')
          AND schema_side.refobjid = ${namespace} AND publication_side.refobjid = p.oid
      ) LIMIT 1
    ),
    'lackingRights', (
      SELECT quote_ident(current_user) WHERE NOT has_schema_privilege(${namespace}, 'USAGE') OR EXISTS (
        SELECT FROM pg_class,
          unnest(CASE relkind WHEN 'r' THEN '{SELECT,INSERT,UPDATE,DELETE}' WHEN 'S' THEN '{SELECT,UPDATE}' END::text[]) needed
        WHERE relnamespace = ${namespace} AND relname = ANY ('{${names}}') AND NOT has_table_privilege(oid, needed)
      ) OR EXISTS (
        SELECT FROM pg_proc
        WHERE pronamespace = ${namespace} AND proname = ANY ('{${names}}') AND NOT has_function_privilege(oid, 'EXECUTE')
      )
    )
  )`;
}
