import { CHANNEL } from './tables.sql.js';

/** Every process that has a `grace` listens here, and checks the epoch when it hears something. */
export const EPOCH_CHANNEL = `${CHANNEL}all`;

/** Whether this transaction runs in a closed epoch. The batch sets it. */
export const CLOSED_SETTING = `'nestjs_distributed.closed'`;
export const IS_CLOSED = `(current_setting(${CLOSED_SETTING}, true) = 'on') IS TRUE`;

const listenersOf = (s: string): string => `(hashtextextended('${s} listeners', 0) & 2147483647)::integer`;
const TAGS = 2 ** 31;

/** A listening connection holds this lock, so `pg_locks` still knows the processes when the tables have been emptied. */
export const enrolment = (schema: string, process: number): string =>
  `LISTEN "${EPOCH_CHANNEL}"; SELECT pg_advisory_lock_shared(${listenersOf(`"${schema}"`)}, ${process % TAGS})`;

/** Noticing a loss of data, and putting back what was lost. */
export const epochs = (s: string, f: string): string => `
-- A promotion begins a new timeline, and a restart doesn't. Where the server won't tell, each restart counts as a failover.
CREATE OR REPLACE FUNCTION ${f}identity() RETURNS text LANGUAGE plpgsql AS $$
BEGIN
  RETURN system_identifier || '/' || left(pg_walfile_name('1/1'), 8) FROM pg_control_system();
EXCEPTION WHEN OTHERS THEN
  RETURN ${f}millis(pg_postmaster_start_time());
END $$;

-- Gives the epoch. It begins a closed one if data may have been lost, and opens one whose time has come.
CREATE OR REPLACE FUNCTION ${f}epoch(caller bigint, step jsonb, OUT answer json, OUT began boolean)
LANGUAGE plpgsql SET lock_timeout = '800ms' AS $$
DECLARE
  known bigint := step ->> 'known';
  started timestamptz := pg_postmaster_start_time();
  moment timestamptz := clock_timestamp();
  clock bigint := ${f}millis(moment) * 1000;
  epoch ${s}.lock_epoch;
  stored ${s}.lock_epoch;
BEGIN
  IF (step ->> 'polling')::boolean THEN PERFORM setval('${s}.lock_polled_at', clock / 1000); END IF;
  SELECT * INTO epoch FROM ${s}.lock_epoch;
  IF (epoch.id = coalesce(known, epoch.id) AND epoch.started_at = started AND epoch.closed_until IS NULL) IS NOT TRUE THEN
    PERFORM pg_advisory_xact_lock(hashtextextended('${s}.lock_epoch', 0));
    SELECT * INTO stored FROM ${s}.lock_epoch;
    epoch := stored;
    epoch.started_at := started;
    IF stored.started_at IS DISTINCT FROM started THEN epoch.server := ${f}identity(); END IF;

    began := stored.id IS NULL OR stored.id < known OR stored.server <> epoch.server;
    IF began AND stored.id IS NULL AND known IS NULL AND NOT (SELECT is_called FROM ${s}.lock_epochs) THEN
      -- The first epoch is open. Its id is negative, so a process that remembers a dropped schema takes it for a loss of data.
      epoch.id := -clock;
    ELSIF began THEN
      epoch.id := greatest(clock, known + 1, stored.id + 1);
      epoch.closed_until := clock_timestamp() + (step ->> 'ms')::float8 * interval '1 millisecond';
      -- If only the tables were emptied, the listening connections are still there, and show who has to check in.
      epoch.checked_in := CASE WHEN stored.id IS NULL
        AND (step ->> 'started' IS NULL OR (step ->> 'started')::bigint = ${f}millis(started)::bigint) THEN '{}'::bigint[] END;
    ELSIF step -> 'checkIn' IS NOT NULL AND known = epoch.id AND epoch.checked_in IS NOT NULL THEN
      epoch.checked_in := epoch.checked_in || caller % ${TAGS};
    END IF;

    -- The new server's clock may be behind the tokens that the old one gave out.
    IF (epoch.id <> known OR epoch.closed_until IS NOT NULL)
      AND (SELECT last_value FROM ${s}.lock_tokens) < (step ->> 'token')::bigint THEN
      PERFORM setval('${s}.lock_tokens', (step ->> 'token')::bigint);
    END IF;

    -- A process that polls has no listening connection, so nobody knows whether it has checked in.
    IF epoch.closed_until <= moment OR (
      cardinality(epoch.checked_in) > 0 AND (SELECT last_value FROM ${s}.lock_polled_at) < epoch.id / 1000 - 15000
      AND NOT EXISTS (
        SELECT FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 2 AND classid::bigint = ${listenersOf(s)}
          AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND objid::bigint <> ALL (epoch.checked_in)
      )
    ) THEN
      epoch.closed_until := NULL;
      epoch.checked_in := NULL;
    END IF;

    IF epoch IS DISTINCT FROM stored THEN
      DELETE FROM ${s}.lock_epoch WHERE id = stored.id;
      INSERT INTO ${s}.lock_epoch SELECT epoch.*;
    END IF;
    IF began THEN PERFORM nextval('${s}.lock_epochs'); END IF;
    IF epoch.closed_until IS DISTINCT FROM stored.closed_until THEN PERFORM pg_notify('${EPOCH_CHANNEL}', 'epoch'); END IF;
  END IF;
  answer := json_build_object(
    'id', epoch.id::text,
    'started', ${f}millis(started)::bigint,
    'closedFor', coalesce(ceil(${f}millis(epoch.closed_until) - ${f}millis(moment)), 0)
  );
END $$;

-- Puts a grant back while the epoch is closed, and otherwise only renews it. It answers as a renewal does. Of two grants that
-- exclude each other, the one with the lower token had ended before the other was made.
CREATE OR REPLACE FUNCTION ${f}reclaim(
  the_key bytea, caller bigint, the_request bigint, wanted text, the_token bigint, expiry timestamptz, moment timestamptz
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
  answer bigint;
BEGIN
  IF EXISTS (SELECT FROM ${s}.lock_epoch WHERE closed_until IS NOT NULL) THEN
    -- A key's rows are all of one kind, unless some have expired. So a reader among readers reads one row, and not all.
    IF wanted = 'exclusive'
      OR (SELECT kind FROM ${s}.lock_holders WHERE key = the_key AND greatest(held_until, kept_until) > moment LIMIT 1)
        IS DISTINCT FROM wanted THEN
      PERFORM FROM ${s}.lock_holders WHERE key = the_key AND token > the_token AND (kind <> wanted OR kind = 'exclusive');
      IF FOUND THEN RETURN NULL; END IF;
      DELETE FROM ${s}.lock_holders WHERE key = the_key AND token < the_token AND (kind <> wanted OR kind = 'exclusive');
    END IF;
    DELETE FROM ${s}.lock_waiters WHERE process = caller AND request = the_request;
    INSERT INTO ${s}.lock_holders AS h (key, process, request, kind, token, granted_at, held_until)
      VALUES (the_key, caller, the_request, wanted, the_token, moment, expiry)
      ON CONFLICT (key, process, request) DO UPDATE SET token = the_token, held_until = greatest(h.held_until, expiry)
        WHERE h.held_until IS NOT NULL AND NOT h.revoked;
  END IF;
  UPDATE ${s}.lock_holders
    SET held_until = CASE WHEN revoked OR held_until IS NULL THEN held_until ELSE greatest(held_until, expiry) END
    WHERE key = the_key AND process = caller AND request = the_request AND greatest(held_until, kept_until) > moment
    RETURNING CASE WHEN revoked THEN -1 WHEN held_until IS NULL THEN 0 ELSE token END INTO answer;
  RETURN answer;
END $$;
`;
