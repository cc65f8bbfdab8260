import { BY_INDEX } from './steps.sql.js';

/** The short ways wait for no lock. They leave that to the batch that follows a miss. */
const SETTINGS = `SET lock_timeout = 1 ${BY_INDEX}`;

/** A snapshot that is older than the key's advisory lock would not show what its last holder wrote. */
const LOCK_KEY = `current_setting('transaction_isolation') = 'read committed'
    AND pg_try_advisory_xact_lock(hashtextextended(hex, 0)) AND set_config('synchronous_commit', 'off', true) = 'off'`;

/** A failure is not raised, so no row's contents reach the server's log. The batch that follows meets it again, and reports it. */
const END = `EXCEPTION WHEN OTHERS THEN
  RETURN NULL;
END $$;`;

/**
 * The short ways, for a step that travels alone and meets nobody. Each is one statement on the tables. In any other case it
 * gives null, and the process sends the step again in a batch. Each expression costs about a microsecond, so there are few.
 */
export const shortWays = (s: string, f: string): string => `
-- It need not read the epoch: another server has another start time, and emptied tables lack the process's row.
CREATE OR REPLACE FUNCTION ${f}take_free(
  caller bigint, hex text, the_request bigint, its_connection bigint, started bigint, wanted text, ms float8
) RETURNS bigint LANGUAGE plpgsql ${SETTINGS} AS $$
DECLARE
  the_key bytea := decode(hex, 'hex');
  new_token bigint;
BEGIN
  IF pg_try_advisory_xact_lock(caller) AND ${LOCK_KEY}
    AND (started <> ${f}millis(pg_postmaster_start_time())::bigint) IS NOT TRUE THEN
    INSERT INTO ${s}.lock_holders (key, process, request, kind, token, granted_at, held_until)
      SELECT the_key, caller, the_request, wanted, ${f}next_token(), clock_timestamp(), clock_timestamp() + ms * interval '1 millisecond'
      FROM ${s}.lock_processes WHERE process = caller AND connection = its_connection
        AND NOT EXISTS (SELECT FROM ${s}.lock_holders WHERE key = the_key)
        AND NOT EXISTS (SELECT FROM ${s}.lock_waiters WHERE key = the_key)
      RETURNING token INTO new_token;
  END IF;
  RETURN new_token;
${END}

-- As in steps, the key is unlocked again before the commit that waits for the disk.
CREATE OR REPLACE PROCEDURE ${f}take(
  caller bigint, hex text, the_request bigint, its_connection bigint, started bigint, wanted text, ms float8, INOUT token bigint
) LANGUAGE plpgsql AS $$
BEGIN
  token := ${f}take_free(caller, hex, the_request, its_connection, started, wanted, ms);
  COMMIT;
  token := CASE WHEN token IS NOT NULL AND pg_try_advisory_xact_lock(caller)
    AND set_config('synchronous_commit', 'on', true) = 'on' AND setval('${s}.lock_flushes', 1) = 1 THEN token END;
END $$;

CREATE OR REPLACE FUNCTION ${f}give_back(caller bigint, hex text, the_request bigint)
RETURNS boolean LANGUAGE plpgsql ${SETTINGS} AS $$
DECLARE
  the_key bytea := decode(hex, 'hex');
BEGIN
  IF ${LOCK_KEY} THEN
    DELETE FROM ${s}.lock_holders WHERE key = the_key AND process = caller AND request = the_request AND kept_until IS NULL
      AND NOT EXISTS (SELECT FROM ${s}.lock_waiters WHERE key = the_key);
  END IF;
  RETURN nullif(FOUND, false);
${END}

-- Gives a result that is known to be on disk, in hex digits.
CREATE OR REPLACE FUNCTION ${f}replay(hex text, flushed_below xid) RETURNS text LANGUAGE plpgsql ${SETTINGS} AS $$
DECLARE
  the_key bytea := decode(hex, 'hex');
BEGIN
  RETURN encode(result, 'hex') FROM ${s}.once_results
    WHERE key = the_key AND expires_at > clock_timestamp() AND age(flushed_below) BETWEEN 0 AND age(xmin) - 1;
${END}
`;
