const AT_ONCE = 2000;
/** How many rows of lock_holders one sweep reads. An index on their expiry would make every renewal dearer. */
const PAGE = 5000;
/** Results can be large, so they go in small portions, for a limited time. */
const RESULTS_AT_ONCE = 100;

/** Removes what has expired, and what dead processes left. Each function tells whether there is more to remove. */
export const sweep = (s: string, f: string): string => `
-- Reads the next page of holders. After the last page it knows which of the silent processes hold nothing, and removes them.
CREATE OR REPLACE FUNCTION ${f}sweep_holders(moment timestamptz) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
  began timestamptz;
  low bytea;
  high bytea;
  seen_holding bigint[];
  silent bigint[];
  removed bigint;
  past_all bytea := decode('ff', 'hex');
BEGIN
  DELETE FROM ${s}.lock_sweep_progress RETURNING began_at, last_key, holding INTO began, low, seen_holding;
  IF NOT FOUND THEN SELECT moment, '', '{}' INTO began, low, seen_holding; END IF;
  high := coalesce((SELECT key FROM ${s}.lock_holders WHERE key > low ORDER BY key OFFSET ${PAGE - 1} LIMIT 1), past_all);

  DELETE FROM ${s}.lock_holders WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM ${s}.lock_holders WHERE key > low AND key <= high AND greatest(held_until, kept_until) <= moment
    LIMIT ${PAGE} FOR UPDATE SKIP LOCKED
  ));
  GET DIAGNOSTICS removed = ROW_COUNT;
  IF removed = ${PAGE} THEN high := low; END IF;

  silent := ARRAY(SELECT process FROM ${s}.lock_processes WHERE seen_at + interval '1 minute' <= began);
  IF cardinality(silent) > 0 THEN
    seen_holding := seen_holding || ARRAY(
      SELECT process FROM ${s}.lock_holders WHERE key > low AND key <= high AND held_until > moment
      INTERSECT SELECT unnest(silent) EXCEPT SELECT unnest(seen_holding)
    );
  END IF;

  IF high <> past_all THEN
    INSERT INTO ${s}.lock_sweep_progress (began_at, last_key, holding) VALUES (began, high, seen_holding);
  ELSIF cardinality(silent) > 0 THEN
    DELETE FROM ${s}.lock_processes WHERE ctid = ANY (ARRAY(
      SELECT ctid FROM ${s}.lock_processes p
      WHERE process = ANY (silent) AND process <> ALL (seen_holding) AND seen_at + interval '1 minute' <= began
        AND (SELECT true FROM ${s}.lock_waiters WHERE process = p.process LIMIT 1) IS NULL
      FOR UPDATE SKIP LOCKED
    ));
  END IF;
  RETURN removed >= ${PAGE / 10};
END $$;

-- A grant's details outlast it by a minute, so that a step which is repeated gets the same answer.
CREATE OR REPLACE FUNCTION ${f}sweep_details(moment timestamptz) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
  due record;
  checked integer := 0;
BEGIN
  FOR due IN
    SELECT ctid AS address, (
      SELECT greatest(held_until, kept_until) + interval '1 minute' FROM ${s}.lock_holders h
      WHERE h.key = d.key AND h.process = d.process AND h.request = d.request
    ) AS needed_until
    FROM ${s}.lock_details d WHERE check_at <= moment ORDER BY check_at LIMIT ${AT_ONCE} FOR UPDATE SKIP LOCKED
  LOOP
    checked := checked + 1;
    IF due.needed_until > moment THEN
      UPDATE ${s}.lock_details SET check_at = due.needed_until WHERE ctid = due.address;
    ELSE
      DELETE FROM ${s}.lock_details WHERE ctid = due.address;
    END IF;
  END LOOP;
  RETURN checked = ${AT_ONCE};
END $$;

-- Trouble with this table must not stop the rest of the sweep. The callers of once hear of it.
CREATE OR REPLACE FUNCTION ${f}sweep_results(moment timestamptz) RETURNS boolean LANGUAGE plpgsql SET lock_timeout = 1 AS $$
DECLARE
  deadline timestamptz := clock_timestamp() + interval '20 milliseconds';
  removed bigint;
BEGIN
  LOOP
    DELETE FROM ${s}.once_results WHERE ctid = ANY (ARRAY(
      SELECT ctid FROM ${s}.once_results WHERE expires_at <= moment ORDER BY expires_at
      LIMIT ${RESULTS_AT_ONCE} FOR UPDATE SKIP LOCKED
    ));
    GET DIAGNOSTICS removed = ROW_COUNT;
    IF removed < ${RESULTS_AT_ONCE} OR clock_timestamp() > deadline THEN RETURN removed = ${RESULTS_AT_ONCE}; END IF;
  END LOOP;
EXCEPTION WHEN OTHERS THEN
  RETURN false;
END $$;

-- It waits for no row, so it needs no key's advisory lock.
CREATE OR REPLACE FUNCTION ${f}sweep() RETURNS boolean LANGUAGE plpgsql SET enable_sort = off AS $$
DECLARE
  moment timestamptz := clock_timestamp();
  waiters bigint;
BEGIN
  -- Every process calls it, and one sweep in four seconds is enough for all.
  IF abs(${f}millis(moment) - (SELECT last_value FROM ${s}.lock_swept_at)) < 4000
    OR NOT pg_try_advisory_xact_lock(hashtextextended('${s}.lock_sweep', 0)) THEN
    RETURN false;
  END IF;

  DELETE FROM ${s}.lock_waiters WHERE ctid = ANY (ARRAY(
    SELECT dead.ctid FROM ${s}.lock_processes p, LATERAL (
      SELECT ctid FROM ${s}.lock_waiters w WHERE w.process = p.process AND p.seen_at + w.ttl <= moment
      LIMIT ${AT_ONCE} FOR UPDATE SKIP LOCKED
    ) dead
    WHERE p.seen_at + interval '3 seconds' <= moment LIMIT ${AT_ONCE}
  ));
  GET DIAGNOSTICS waiters = ROW_COUNT;

  -- OR would stop at the first that is true. With an array, all three functions run.
  IF true = ANY (ARRAY[waiters = ${AT_ONCE}, ${f}sweep_holders(moment), ${f}sweep_details(moment), ${f}sweep_results(moment)]) THEN
    RETURN true;
  END IF;
  PERFORM setval('${s}.lock_swept_at', ${f}millis(moment)::bigint);
  RETURN false;
END $$;
`;
