/** Rows come and go all the time, so the number of live ones says nothing about when to vacuum. */
const VACUUM = 'autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000';

/** `CREATE INDEX IF NOT EXISTS` would stop all writes to the table until the commit, even if the index exists. */
const index = (s: string, name: string, on: string): string => `DO $$ BEGIN IF to_regclass('${s}.${name}') IS NULL THEN
CREATE INDEX ${name} ON ${s}.${on};
END IF; END $$;`;

/**
 * What is stored, as docs/formats/postgres.md describes it. `s` is the quoted name of the schema. A version only adds tables:
 * altering one would stop every lock for as long as the user's migration runs, and break the user's logical subscribers.
 */
export const tables = (s: string): string => `
CREATE SEQUENCE IF NOT EXISTS ${s}.lock_tokens;
CREATE SEQUENCE IF NOT EXISTS ${s}.lock_swept_at;

CREATE TABLE IF NOT EXISTS ${s}.lock_processes (
  process bigint PRIMARY KEY,
  connection bigint NOT NULL,
  listener bigint,
  seen_at timestamptz NOT NULL,
  pid integer NOT NULL,
  host bytea NOT NULL
) WITH (fillfactor = 50);

CREATE TABLE IF NOT EXISTS ${s}.lock_holders (
  process bigint NOT NULL,
  request bigint NOT NULL,
  token bigint NOT NULL,
  granted_at timestamptz NOT NULL,
  held_until timestamptz,
  kept_until timestamptz,
  unread_by bigint,
  revoked boolean NOT NULL DEFAULT false,
  kind text NOT NULL,
  key bytea NOT NULL,
  PRIMARY KEY (key, process, request)
) WITH (fillfactor = 80, ${VACUUM});
${index(s, 'lock_holders_unread', 'lock_holders (unread_by) WHERE unread_by IS NOT NULL')}

CREATE TABLE IF NOT EXISTS ${s}.lock_waiters (
  process bigint NOT NULL,
  request bigint NOT NULL,
  place bigint NOT NULL,
  ttl interval NOT NULL,
  max_holders bigint NOT NULL,
  kind text NOT NULL,
  key bytea NOT NULL,
  PRIMARY KEY (process, request)
) WITH (${VACUUM});
${index(s, 'lock_waiters_order', 'lock_waiters (key, place)')}

CREATE TABLE IF NOT EXISTS ${s}.once_results (
  key bytea PRIMARY KEY,
  expires_at timestamptz NOT NULL,
  result bytea NOT NULL
);
${index(s, 'once_results_expiry', 'once_results (expires_at)')}

CREATE TABLE IF NOT EXISTS ${s}.worker_slots (
  key bytea PRIMARY KEY,
  record bytea NOT NULL
);

-- Since version 2.
CREATE SEQUENCE IF NOT EXISTS ${s}.lock_flushes;
CREATE SEQUENCE IF NOT EXISTS ${s}.lock_epochs;
CREATE SEQUENCE IF NOT EXISTS ${s}.lock_polled_at;

CREATE TABLE IF NOT EXISTS ${s}.lock_epoch (
  id bigint PRIMARY KEY,
  server text NOT NULL,
  started_at timestamptz NOT NULL,
  closed_until timestamptz,
  checked_in bigint[]
);

CREATE TABLE IF NOT EXISTS ${s}.lock_details (
  process bigint NOT NULL,
  request bigint NOT NULL,
  check_at timestamptz NOT NULL,
  forgotten boolean NOT NULL DEFAULT false,
  last_token bigint,
  secret bytea,
  key bytea NOT NULL,
  PRIMARY KEY (key, process, request)
);
${index(s, 'lock_details_check', 'lock_details (check_at)')}

CREATE TABLE IF NOT EXISTS ${s}.lock_sweep_progress (
  began_at timestamptz PRIMARY KEY,
  last_key bytea NOT NULL,
  holding bigint[] NOT NULL
);

CREATE TABLE IF NOT EXISTS ${s}.tick_records (
  key bytea PRIMARY KEY,
  record bytea NOT NULL
);
`;

/** The start of the name of each process's channel. */
export const CHANNEL = 'nestjs_distributed_';
