import { IS_CLOSED } from './epoch.sql.js';

export const LONGEST_ADVANCE = "interval '50 milliseconds'";

/** The rules of a key's queue. A function that changes a key is only called under that key's advisory lock. */
export const queue = (s: string, f: string): string => `
-- Unix milliseconds.
CREATE OR REPLACE FUNCTION ${f}millis(moment timestamptz) RETURNS float8 LANGUAGE sql STABLE AS $$
  SELECT date_part('epoch', moment) * 1000
$$;

-- The clock keeps tokens growing when a stale replica is promoted, and the sequence when the clock steps back.
CREATE OR REPLACE FUNCTION ${f}next_token() RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
  counted bigint := nextval('${s}.lock_tokens');
  clock bigint := date_part('epoch', clock_timestamp()) * 1000000;
BEGIN
  RETURN CASE WHEN counted >= clock THEN counted ELSE setval('${s}.lock_tokens', clock) END;
END $$;

-- A waiter is alive while its process keeps in touch, and its listening connection, if it has one, holds its advisory lock.
CREATE OR REPLACE FUNCTION ${f}is_alive(seen_at timestamptz, listener bigint, ttl interval, moment timestamptz)
RETURNS boolean LANGUAGE sql AS $$
  SELECT coalesce(seen_at + greatest(ttl, interval '3 seconds') > moment, false)
    AND (listener IS NULL OR NOT pg_try_advisory_xact_lock_shared(listener))
$$;

-- Whether the key's holders, who are all of one kind, leave room for one more.
CREATE OR REPLACE FUNCTION ${f}has_room(the_key bytea, wanted text, max_holders bigint, moment timestamptz)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
  held text;
BEGIN
  SELECT kind INTO held FROM ${s}.lock_holders WHERE key = the_key AND greatest(held_until, kept_until) > moment LIMIT 1;
  IF held IS NULL OR (held = 'shared' AND wanted = 'shared') THEN RETURN true; END IF;
  IF held <> 'limited' OR wanted <> 'limited' THEN RETURN false; END IF;
  RETURN count(*) < max_holders FROM ${s}.lock_holders WHERE key = the_key AND held_until > moment;
END $$;

-- Adds a holder, and gives its token.
CREATE OR REPLACE FUNCTION ${f}grant(
  the_key bytea, the_process bigint, the_request bigint, wanted text, ttl interval, moment timestamptz, unread bigint
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
  new_token bigint := ${f}next_token();
BEGIN
  -- Expired rivals are removed, or a clock that steps back would revive them. A reader among readers has no rivals.
  DELETE FROM ${s}.lock_holders WHERE key = the_key AND greatest(held_until, kept_until) <= moment
    AND (wanted <> 'shared' OR NOT EXISTS (SELECT FROM ${s}.lock_holders WHERE key = the_key AND held_until > moment));
  INSERT INTO ${s}.lock_holders (key, process, request, kind, token, granted_at, held_until, unread_by)
    VALUES (the_key, the_process, the_request, wanted, new_token, moment, moment + ttl, unread);
  RETURN new_token;
END $$;

-- Grants the key to the waiters whose turn it is, and drops the dead ones on the way. It returns a [request, token, process]
-- for each grant that somebody must be told of. The process is 0 for the caller, and any other has yet to be notified.
CREATE OR REPLACE FUNCTION ${f}advance(the_key bytea, caller bigint, moment timestamptz)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
  head record;
  passed bigint := 0;
  new_token bigint;
  grants bigint[];
BEGIN
  IF ${IS_CLOSED} THEN RETURN NULL; END IF;
  LOOP
    SELECT w.*, p.seen_at, p.listener INTO head
      FROM (SELECT ctid AS address, * FROM ${s}.lock_waiters WHERE key = the_key AND place > passed ORDER BY place LIMIT 1) w
      LEFT JOIN ${s}.lock_processes p USING (process);
    EXIT WHEN NOT FOUND;
    passed := head.place;
    IF head.process <> caller AND NOT ${f}is_alive(head.seen_at, head.listener, head.ttl, moment) THEN
      -- The + 0 makes the planner use the index of the key's waiters, and not that of all the process's waiters.
      DELETE FROM ${s}.lock_waiters WHERE process + 0 = head.process AND key = the_key AND ttl <= head.ttl;
      CONTINUE;
    END IF;
    EXIT WHEN NOT ${f}has_room(the_key, head.kind, head.max_holders, moment);
    DELETE FROM ${s}.lock_waiters WHERE ctid = head.address;
    -- A negative unread_by hides the grant from the polls of version 1, which would trust it before it is on disk.
    new_token := ${f}grant(the_key, head.process, head.request, head.kind, head.ttl, moment, -head.process);
    IF head.process = caller OR head.listener IS NOT NULL THEN
      grants := grants || ARRAY[[head.request, new_token, CASE head.process WHEN caller THEN 0 ELSE head.process END]];
    END IF;
    -- A crowd of readers is let in over several transactions, so that this one stays short.
    EXIT WHEN head.kind = 'exclusive' OR clock_timestamp() > moment + ${LONGEST_ADVANCE};
  END LOOP;
  RETURN grants;
END $$;
`;
