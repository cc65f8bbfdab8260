import { IS_CLOSED } from './epoch.sql.js';

const HOLDER = 'h.key = step.key AND h.process = caller AND h.request = step.request';
const ENDS = 'greatest(held_until, kept_until)';

/** The JSON array `steps` as rows. */
const STEPS = `(
      SELECT decode(key, 'hex') AS key, request, ms * interval '1 millisecond' AS ttl, kind, max_holders, queue, again, held, n
      FROM ROWS FROM (jsonb_to_recordset(steps) AS (
        key text, request bigint, ms float8, kind text, max_holders bigint, queue boolean, again boolean, held boolean
      )) WITH ORDINALITY AS given (key, request, ms, kind, max_holders, queue, again, held, n)
    )`;

/**
 * Asking, renewing and releasing. Each function deals with all the uncontended keys in one statement, and with the rest one by
 * one. Rows are looked up in subqueries, since a join that was planned for an empty table would read all of a full one.
 */
export const requests = (s: string, f: string): string => `
-- These three return a [request, token, process] for each request that they grant or renew, as advance does. In place of the
-- token, -1 says that the grant was revoked, 0 that it has become a lease, and -2 that its first release didn't find it.
CREATE OR REPLACE FUNCTION ${f}ask(caller bigint, steps jsonb, moment timestamptz)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
  step record;
  grants bigint[];
  granted bigint[];
  its_token bigint;
BEGIN
  WITH added AS (
    INSERT INTO ${s}.lock_holders (key, process, request, kind, token, granted_at, held_until)
    SELECT key, caller, request, kind, ${f}next_token(), moment, moment + ttl
    FROM (SELECT DISTINCT ON (key) * FROM ${STEPS} every ORDER BY key, n) earliest
    WHERE (SELECT true FROM ${s}.lock_holders WHERE key = earliest.key LIMIT 1) IS NULL
      AND (SELECT true FROM ${s}.lock_waiters WHERE key = earliest.key LIMIT 1) IS NULL
    RETURNING request, token
  )
  SELECT array_agg(ARRAY[request, token, 0]), array_agg(request) INTO grants, granted FROM added;
  IF cardinality(granted) = jsonb_array_length(steps) THEN RETURN grants; END IF;

  FOR step IN SELECT * FROM ${STEPS} every LOOP
    CONTINUE WHEN step.request = ANY (granted);
    grants := grants || ${f}advance(step.key, caller, moment);
    its_token := NULL;
    -- A request that is sent again may have been granted already.
    IF step.again THEN
      DELETE FROM ${s}.lock_holders h WHERE ${HOLDER} AND ${ENDS} <= moment;
      UPDATE ${s}.lock_holders h SET held_until = greatest(held_until, CASE WHEN NOT revoked THEN moment + step.ttl END)
        WHERE ${HOLDER} RETURNING CASE WHEN revoked THEN -1 ELSE token END INTO its_token;
    END IF;
    IF its_token IS NOT NULL THEN
      grants := grants || ARRAY[[step.request, its_token, 0]];
    ELSIF NOT EXISTS (SELECT FROM ${s}.lock_waiters WHERE key = step.key)
      AND ${f}has_room(step.key, step.kind, step.max_holders, moment) THEN
      its_token := ${f}grant(step.key, caller, step.request, step.kind, step.ttl, moment, NULL);
      grants := grants || ARRAY[[step.request, its_token, 0]];
    ELSIF step.queue THEN
      INSERT INTO ${s}.lock_waiters (key, process, request, kind, max_holders, ttl, place)
        VALUES (step.key, caller, step.request, step.kind, step.max_holders, step.ttl,
          coalesce((SELECT max(place) FROM ${s}.lock_waiters WHERE key = step.key), 0) + 1)
        ON CONFLICT DO NOTHING;
    END IF;
  END LOOP;
  RETURN grants;
END $$;

CREATE OR REPLACE FUNCTION ${f}renew(caller bigint, steps jsonb, moment timestamptz)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
  alike record;
  grants bigint[];
BEGIN
  FOR alike IN SELECT ttl, array_agg((SELECT ctid FROM ${s}.lock_holders h WHERE ${HOLDER})) AS addresses
    FROM ${STEPS} step GROUP BY ttl
  LOOP
    WITH renewed AS (
      UPDATE ${s}.lock_holders SET unread_by = NULL,
        held_until = CASE WHEN revoked OR held_until IS NULL THEN held_until ELSE greatest(held_until, moment + alike.ttl) END
      WHERE ctid = ANY (alike.addresses) AND ${ENDS} > moment
      RETURNING request, CASE WHEN revoked THEN -1 WHEN held_until IS NULL THEN 0 ELSE token END AS token
    )
    SELECT grants || array_agg(ARRAY[request, token, 0]) INTO grants FROM renewed;
  END LOOP;
  RETURN grants;
END $$;

CREATE OR REPLACE FUNCTION ${f}release(caller bigint, steps jsonb, moment timestamptz)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
  addresses tid[];
  awaited bytea[];
  removed bigint;
  the_key bytea;
  grants bigint[];
BEGIN
  SELECT array_agg(address),
    array_agg(ARRAY[request, -2, 0]) FILTER (WHERE address IS NULL AND held AND again IS NULL AND NOT ${IS_CLOSED}),
    array_agg(DISTINCT key) FILTER (WHERE (SELECT true FROM ${s}.lock_waiters WHERE key = step.key LIMIT 1))
    INTO addresses, grants, awaited
    FROM (SELECT *, (SELECT ctid FROM ${s}.lock_holders h WHERE ${HOLDER}) AS address FROM ${STEPS} step OFFSET 0) step;
  DELETE FROM ${s}.lock_holders WHERE ctid = ANY (addresses) AND (kept_until IS NULL OR kept_until <= moment);
  GET DIAGNOSTICS removed = ROW_COUNT;
  -- The others are waiters, or keys that stay taken.
  IF removed < cardinality(addresses) THEN
    UPDATE ${s}.lock_holders SET held_until = NULL, unread_by = NULL WHERE ctid = ANY (addresses);
    DELETE FROM ${s}.lock_waiters WHERE ctid = ANY (ARRAY(
      SELECT (SELECT ctid FROM ${s}.lock_waiters WHERE process = caller AND request = (element ->> 'request')::bigint)
      FROM jsonb_array_elements(steps) element
    ));
  END IF;
  FOREACH the_key IN ARRAY coalesce(awaited, '{}') LOOP
    grants := grants || ${f}advance(the_key, caller, moment);
  END LOOP;
  RETURN grants;
END $$;
`;
