import { CLOSED_SETTING } from './epoch.sql.js';
import { CHANNEL } from './tables.sql.js';

/**
 * A plan is kept for as long as the connection, and one that was made while the tables were empty would read them whole once
 * they are full. For the same reason, no two indexes of a table share a column.
 */
export const BY_INDEX = `SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan`;

/**
 * Less than the silence after which a process replaces its connection, so that a locked table leaves no backend behind. It is
 * also less than the default `deadlock_timeout`, so a batch gives way before a `TRUNCATE` of several tables is cancelled.
 */
const LOCK_TIMEOUT = `SET lock_timeout = '800ms'`;

const CALLER = 'caller bigint, its_connection bigint, its_listener bigint, its_pid integer, its_host text';

/** The operator `?` says the same, but Knex would take it for a placeholder in the user's migration. */
const has = (field: string): string => `batch -> '${field}' IS NOT NULL`;

/** The procedure through which a process does everything. */
export const stepsProcedure = (s: string, f: string): string => `
-- Runs one batch, at READ COMMITTED, so that each statement sees what the last holder of the advisory lock wrote. A failure is
-- returned and not raised: the other batches go on, and no row's contents reach the server's log.
CREATE OR REPLACE FUNCTION ${f}batch(
  ${CALLER}, flushed_below xid, batch jsonb,
  OUT reply json, OUT grants bigint[], OUT moment timestamptz, OUT needs_flush boolean, OUT stage text
) LANGUAGE plpgsql ${LOCK_TIMEOUT} ${BY_INDEX} AS $$
DECLARE
  ignored text := set_config('synchronous_commit', 'off', true);
  known record;
  asks jsonb := batch -> 'asks';
  answers json[];
  closed boolean;
BEGIN
  -- The process comes first, and then the keys in one order, so no two batches wait for each other.
  stage := 'process';
  ignored := pg_advisory_xact_lock(caller);

  stage := 'tables';
  IF current_setting('transaction_read_only')::boolean THEN
    RAISE read_only_sql_transaction USING MESSAGE = 'the database is read-only';
  END IF;
  LOCK TABLE ${s}.lock_processes, ${s}.lock_holders, ${s}.lock_waiters, ${s}.lock_epoch IN ROW EXCLUSIVE MODE;
  moment := clock_timestamp();
  SELECT connection, listener, seen_at INTO known FROM ${s}.lock_processes WHERE process = caller;
  IF known.connection > its_connection THEN
    RAISE 'these steps come from a connection that their process has given up';
  ELSIF (known.connection, known.listener) IS DISTINCT FROM (its_connection, its_listener)
    OR known.seen_at NOT BETWEEN moment - interval '250 milliseconds' AND moment THEN
    INSERT INTO ${s}.lock_processes (process, connection, listener, seen_at, pid, host)
      VALUES (caller, its_connection, its_listener, moment, its_pid, decode(its_host, 'hex'))
      ON CONFLICT (process) DO UPDATE SET connection = its_connection, listener = its_listener, seen_at = moment;
  END IF;

  -- Behind a pooler the server can change while the connection stays, so each batch checks the epoch.
  IF ${has('epoch')} THEN
    stage := 'epoch';
    SELECT closed_until IS NOT NULL INTO STRICT closed FROM ${s}.lock_epoch
      WHERE id = (batch ->> 'epoch')::bigint AND started_at = pg_postmaster_start_time();
    IF closed THEN ignored := set_config(${CLOSED_SETTING}, 'on', true); END IF;
  END IF;

  IF ${has('resultsTimeout')} THEN
    stage := 'results';
    ignored := set_config('lock_timeout', batch ->> 'resultsTimeout', true);
    LOCK TABLE ${s}.once_results IN ROW EXCLUSIVE MODE;
  END IF;

  stage := 'steps';
  ignored := set_config('lock_timeout', batch ->> 'lockTimeout', true);
  PERFORM pg_advisory_xact_lock(id)
    FROM (SELECT hashtextextended(key, 0) AS id FROM jsonb_array_elements_text(batch -> 'keys') key ORDER BY 1) ids;
  moment := clock_timestamp();
  IF ${has('renewals')} THEN grants := ${f}renew(caller, batch -> 'renewals', moment); END IF;
  IF ${has('others')} THEN
    SELECT o.answers, grants || o.handed, coalesce(batch -> 'asks', to_jsonb(o.asks)), o.needs_flush
      INTO answers, grants, asks, needs_flush FROM ${f}others(caller, batch -> 'others', moment, flushed_below) o;
  END IF;
  IF ${has('releases')} THEN grants := grants || ${f}release(caller, batch -> 'releases', moment); END IF;
  IF asks IS NOT NULL THEN grants := grants || ${f}ask(caller, asks, moment); END IF;
  -- A crash may undo a release or a place in a queue. A process that listens notices the crash, and repeats its releases.
  needs_flush := needs_flush OR grants IS NOT NULL OR (its_listener IS NULL AND ${has('releases')});
  reply := json_build_object('now', ${f}millis(moment), 'answers', answers, 'grants', grants);
EXCEPTION WHEN OTHERS THEN
  grants := NULL;
  needs_flush := false;
  reply := json_build_object('failure', json_build_object('stage', stage, 'code', SQLSTATE, 'message', SQLERRM));
END $$;

-- Writes to the log, so that this transaction's commit takes all earlier ones to the disk and to a synchronous standby. While
-- that commit hangs, the process's advisory lock keeps its next connection from hanging too. It returns the id
-- below which all transactions have ended.
CREATE OR REPLACE FUNCTION ${f}flush(caller bigint) RETURNS bigint LANGUAGE plpgsql ${LOCK_TIMEOUT} AS $$
DECLARE
  ignored text := set_config('synchronous_commit', 'on', true);
BEGIN
  ignored := pg_advisory_xact_lock(caller);
  ignored := setval('${s}.lock_flushes', 1);
  RETURN txid_snapshot_xmin(txid_current_snapshot()) % 4294967296;
END $$;

-- Each batch commits without waiting for the disk, so a key's advisory lock is never held through a slow commit. One flush
-- follows for all of them, and only then is anybody told of a grant. It replies [what flush returned or null, each batch's reply].
CREATE OR REPLACE PROCEDURE ${f}steps(
  ${CALLER}, flushed_below xid, work text, INOUT reply text
) LANGUAGE plpgsql AS $$
DECLARE
  batches jsonb := work;
  done record;
  replies json[];
  grants bigint[];
  earliest timestamptz;
  needs_flush boolean := false;
  flushed bigint;
BEGIN
  IF current_setting('transaction_isolation') <> 'read committed' THEN
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
  END IF;
  FOR n IN 0 .. jsonb_array_length(batches) - 1 LOOP
    done := ${f}batch(caller, its_connection, its_listener, its_pid, its_host, flushed_below, batches -> n);
    COMMIT AND CHAIN;
    replies := array_append(replies, done.reply);
    EXIT WHEN done.stage IN ('process', 'tables', 'epoch');
    grants := grants || done.grants;
    earliest := least(earliest, done.moment);
    needs_flush := needs_flush OR coalesce(done.needs_flush, false);
  END LOOP;

  IF needs_flush THEN
    flushed := ${f}flush(caller);
    COMMIT AND CHAIN;
    -- A statement_timeout ends the wait for a standby with no more than a warning.
    IF current_setting('statement_timeout') <> '0' THEN
      IF clock_timestamp() > statement_timestamp() + current_setting('statement_timeout')::interval * 0.9 THEN
        RAISE query_canceled USING MESSAGE = 'the commit took longer than statement_timeout allows';
      END IF;
    END IF;
  END IF;

  -- This has a transaction of its own, since all the server's transactions that notify commit one after another.
  IF 0 <> ANY (grants[:][3:3]) THEN
    PERFORM set_config('synchronous_commit', 'off', true), pg_notify('${CHANNEL}' || grants[n][3], CASE grants[n][2]
        WHEN -1 THEN 'revoked ' || grants[n][1]
        ELSE concat_ws(' ', 'granted', grants[n][1], grants[n][2], floor(${f}millis(earliest))::bigint)
      END)
      FROM generate_subscripts(grants, 1) n WHERE grants[n][3] <> 0;
    COMMIT;
  END IF;
  reply := json_build_array(flushed, replies);
END $$;
`;
