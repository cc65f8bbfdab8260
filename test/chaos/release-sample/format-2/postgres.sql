CREATE SCHEMA IF NOT EXISTS "nestjs_distributed";

CREATE SEQUENCE IF NOT EXISTS "nestjs_distributed".lock_tokens;
CREATE SEQUENCE IF NOT EXISTS "nestjs_distributed".lock_swept_at;

CREATE TABLE IF NOT EXISTS "nestjs_distributed".lock_processes (
  process bigint PRIMARY KEY,
  connection bigint NOT NULL,
  listener bigint,
  seen_at timestamptz NOT NULL,
  pid integer NOT NULL,
  host bytea NOT NULL
) WITH (fillfactor = 50);

CREATE TABLE IF NOT EXISTS "nestjs_distributed".lock_holders (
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
) WITH (fillfactor = 80, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
CREATE INDEX IF NOT EXISTS lock_holders_unread ON "nestjs_distributed".lock_holders (unread_by) WHERE unread_by IS NOT NULL;

CREATE TABLE IF NOT EXISTS "nestjs_distributed".lock_waiters (
  process bigint NOT NULL,
  request bigint NOT NULL,
  place bigint NOT NULL,
  ttl interval NOT NULL,
  max_holders bigint NOT NULL,
  kind text NOT NULL,
  key bytea NOT NULL,
  PRIMARY KEY (process, request)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
CREATE INDEX IF NOT EXISTS lock_waiters_order ON "nestjs_distributed".lock_waiters (key, place);

CREATE TABLE IF NOT EXISTS "nestjs_distributed".once_results (
  key bytea PRIMARY KEY,
  expires_at timestamptz NOT NULL,
  result bytea NOT NULL
);
CREATE INDEX IF NOT EXISTS once_results_expiry ON "nestjs_distributed".once_results (expires_at);

CREATE TABLE IF NOT EXISTS "nestjs_distributed".worker_slots (
  key bytea PRIMARY KEY,
  record bytea NOT NULL
);

-- Unix milliseconds.
CREATE OR REPLACE FUNCTION "nestjs_distributed".lock_millis(moment timestamptz) RETURNS float8 LANGUAGE sql STABLE AS $$
  SELECT date_part('epoch', moment) * 1000
$$;

-- The clock keeps tokens growing when a stale replica is promoted, and the sequence when the clock steps back.
CREATE OR REPLACE FUNCTION "nestjs_distributed".lock_next_token() RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
  counted bigint := nextval('"nestjs_distributed".lock_tokens');
  clock bigint := date_part('epoch', clock_timestamp()) * 1000000;
BEGIN
  RETURN CASE WHEN counted >= clock THEN counted ELSE setval('"nestjs_distributed".lock_tokens', clock) END;
END $$;

-- A waiter is alive while its process keeps in touch, and its listening connection, if it has one, holds its advisory lock.
CREATE OR REPLACE FUNCTION "nestjs_distributed".lock_is_alive(seen_at timestamptz, listener bigint, ttl interval, moment timestamptz)
RETURNS boolean LANGUAGE sql AS $$
  SELECT coalesce(seen_at + greatest(ttl, interval '3 seconds') > moment, false)
    AND (listener IS NULL OR NOT pg_try_advisory_xact_lock_shared(listener))
$$;

-- Whether the key's holders, who are all of one kind, leave room for one more.
CREATE OR REPLACE FUNCTION "nestjs_distributed".lock_has_room(the_key bytea, wanted text, max_holders bigint, moment timestamptz)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
  held text;
BEGIN
  SELECT kind INTO held FROM "nestjs_distributed".lock_holders WHERE key = the_key AND greatest(held_until, kept_until) > moment LIMIT 1;
  IF held IS NULL OR (held = 'shared' AND wanted = 'shared') THEN RETURN true; END IF;
  IF held <> 'limited' OR wanted <> 'limited' THEN RETURN false; END IF;
  RETURN count(*) < max_holders FROM "nestjs_distributed".lock_holders WHERE key = the_key AND held_until > moment;
END $$;

-- Adds a holder, and gives its token.
CREATE OR REPLACE FUNCTION "nestjs_distributed".lock_grant(
  the_key bytea, the_process bigint, the_request bigint, wanted text, ttl interval, moment timestamptz, untold bigint
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
  new_token bigint := "nestjs_distributed".lock_next_token();
  ignored text := set_config('synchronous_commit', 'on', true);
BEGIN
  -- Expired rivals are removed, or a clock that steps back would revive them. A reader among readers has no rivals.
  DELETE FROM "nestjs_distributed".lock_holders WHERE key = the_key AND greatest(held_until, kept_until) <= moment
    AND (wanted <> 'shared' OR NOT EXISTS (SELECT FROM "nestjs_distributed".lock_holders WHERE key = the_key AND held_until > moment));
  INSERT INTO "nestjs_distributed".lock_holders (key, process, request, kind, token, granted_at, held_until, unread_by)
    VALUES (the_key, the_process, the_request, wanted, new_token, moment, moment + ttl, untold);
  RETURN new_token;
END $$;

-- Grants the key to the waiters whose turn it is, and drops the dead ones on the way. Other processes are notified. The
-- caller's own grants are returned, each as [request, token].
CREATE OR REPLACE FUNCTION "nestjs_distributed".lock_advance(the_key bytea, caller bigint, moment timestamptz)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
  head record;
  passed bigint := 0;
  new_token bigint;
  own bigint[];
BEGIN
  LOOP
    SELECT w.*, p.seen_at, p.listener INTO head
      FROM (SELECT ctid AS address, * FROM "nestjs_distributed".lock_waiters WHERE key = the_key AND place > passed ORDER BY place LIMIT 1) w
      LEFT JOIN "nestjs_distributed".lock_processes p USING (process);
    EXIT WHEN NOT FOUND;
    passed := head.place;
    IF head.process <> caller AND NOT "nestjs_distributed".lock_is_alive(head.seen_at, head.listener, head.ttl, moment) THEN
      -- The + 0 has it search the key's waiters, and not all that the process has.
      DELETE FROM "nestjs_distributed".lock_waiters WHERE process + 0 = head.process AND key = the_key AND ttl <= head.ttl;
      CONTINUE;
    END IF;
    EXIT WHEN NOT "nestjs_distributed".lock_has_room(the_key, head.kind, head.max_holders, moment);
    DELETE FROM "nestjs_distributed".lock_waiters WHERE ctid = head.address;
    new_token := "nestjs_distributed".lock_grant(the_key, head.process, head.request, head.kind, head.ttl, moment, head.process);
    IF head.process = caller THEN
      own := own || ARRAY[[head.request, new_token]];
    ELSIF head.listener IS NOT NULL THEN
      PERFORM pg_notify('nestjs_distributed_' || head.process,
        concat_ws(' ', 'granted', head.request, new_token, floor("nestjs_distributed".lock_millis(moment))::bigint));
    END IF;
    -- A crowd of readers is let in over several transactions, so that this one stays short.
    EXIT WHEN head.kind = 'exclusive' OR clock_timestamp() > moment + interval '50 milliseconds';
  END LOOP;
  RETURN own;
END $$;

-- These three give a pair [request, token] for each of the caller's requests that they grant or renew. In place of the
-- token, -1 says that the grant was revoked, and 0 that it has become a lease.
CREATE OR REPLACE FUNCTION "nestjs_distributed".lock_ask(caller bigint, steps jsonb, moment timestamptz)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
  step record;
  grants bigint[];
  granted bigint[];
  its_token bigint;
BEGIN
  WITH added AS (
    INSERT INTO "nestjs_distributed".lock_holders (key, process, request, kind, token, granted_at, held_until)
    SELECT key, caller, request, kind, "nestjs_distributed".lock_next_token(), moment, moment + ttl
    FROM (SELECT DISTINCT ON (key) * FROM (
      SELECT decode(key, 'hex') AS key, request, ms * interval '1 millisecond' AS ttl, kind, max_holders, queue, again, n
      FROM ROWS FROM (jsonb_to_recordset(steps) AS (
        key text, request bigint, ms float8, kind text, max_holders bigint, queue boolean, again boolean
      )) WITH ORDINALITY AS given (key, request, ms, kind, max_holders, queue, again, n)
    ) every ORDER BY key, n) earliest
    WHERE (SELECT true FROM "nestjs_distributed".lock_holders WHERE key = earliest.key LIMIT 1) IS NULL
      AND (SELECT true FROM "nestjs_distributed".lock_waiters WHERE key = earliest.key LIMIT 1) IS NULL
    RETURNING request, token
  )
  SELECT array_agg(ARRAY[request, token]), array_agg(request) INTO grants, granted FROM added;
  IF cardinality(granted) = jsonb_array_length(steps) THEN RETURN grants; END IF;

  FOR step IN SELECT * FROM (
      SELECT decode(key, 'hex') AS key, request, ms * interval '1 millisecond' AS ttl, kind, max_holders, queue, again, n
      FROM ROWS FROM (jsonb_to_recordset(steps) AS (
        key text, request bigint, ms float8, kind text, max_holders bigint, queue boolean, again boolean
      )) WITH ORDINALITY AS given (key, request, ms, kind, max_holders, queue, again, n)
    ) every LOOP
    CONTINUE WHEN step.request = ANY (granted);
    grants := grants || "nestjs_distributed".lock_advance(step.key, caller, moment);
    its_token := NULL;
    -- A request that is sent again may have been granted already.
    IF step.again THEN
      DELETE FROM "nestjs_distributed".lock_holders h WHERE h.key = step.key AND h.process = caller AND h.request = step.request AND greatest(held_until, kept_until) <= moment;
      UPDATE "nestjs_distributed".lock_holders h SET held_until = greatest(held_until, CASE WHEN NOT revoked THEN moment + step.ttl END)
        WHERE h.key = step.key AND h.process = caller AND h.request = step.request RETURNING CASE WHEN revoked THEN -1 ELSE token END INTO its_token;
    END IF;
    IF its_token IS NOT NULL THEN
      grants := grants || ARRAY[[step.request, its_token]];
    ELSIF NOT EXISTS (SELECT FROM "nestjs_distributed".lock_waiters WHERE key = step.key)
      AND "nestjs_distributed".lock_has_room(step.key, step.kind, step.max_holders, moment) THEN
      its_token := "nestjs_distributed".lock_grant(step.key, caller, step.request, step.kind, step.ttl, moment, NULL);
      grants := grants || ARRAY[[step.request, its_token]];
    ELSIF step.queue THEN
      INSERT INTO "nestjs_distributed".lock_waiters (key, process, request, kind, max_holders, ttl, place)
        VALUES (step.key, caller, step.request, step.kind, step.max_holders, step.ttl,
          coalesce((SELECT max(place) FROM "nestjs_distributed".lock_waiters WHERE key = step.key), 0) + 1)
        ON CONFLICT DO NOTHING;
    END IF;
  END LOOP;
  RETURN grants;
END $$;

CREATE OR REPLACE FUNCTION "nestjs_distributed".lock_renew(caller bigint, steps jsonb, moment timestamptz)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
  alike record;
  grants bigint[];
BEGIN
  FOR alike IN SELECT ttl, array_agg((SELECT ctid FROM "nestjs_distributed".lock_holders h WHERE h.key = step.key AND h.process = caller AND h.request = step.request)) AS addresses
    FROM (
      SELECT decode(key, 'hex') AS key, request, ms * interval '1 millisecond' AS ttl, kind, max_holders, queue, again, n
      FROM ROWS FROM (jsonb_to_recordset(steps) AS (
        key text, request bigint, ms float8, kind text, max_holders bigint, queue boolean, again boolean
      )) WITH ORDINALITY AS given (key, request, ms, kind, max_holders, queue, again, n)
    ) step GROUP BY ttl
  LOOP
    WITH renewed AS (
      UPDATE "nestjs_distributed".lock_holders SET unread_by = NULL,
        held_until = CASE WHEN revoked OR held_until IS NULL THEN held_until ELSE greatest(held_until, moment + alike.ttl) END
      WHERE ctid = ANY (alike.addresses) AND greatest(held_until, kept_until) > moment
      RETURNING request, CASE WHEN revoked THEN -1 WHEN held_until IS NULL THEN 0 ELSE token END AS token
    )
    SELECT grants || array_agg(ARRAY[request, token]) INTO grants FROM renewed;
  END LOOP;
  RETURN grants;
END $$;

CREATE OR REPLACE FUNCTION "nestjs_distributed".lock_release(caller bigint, steps jsonb, moment timestamptz)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
  addresses tid[];
  awaited bytea[];
  removed bigint;
  the_key bytea;
  grants bigint[];
BEGIN
  SELECT array_agg((SELECT ctid FROM "nestjs_distributed".lock_holders h WHERE h.key = step.key AND h.process = caller AND h.request = step.request)),
    array_agg(DISTINCT key) FILTER (WHERE (SELECT true FROM "nestjs_distributed".lock_waiters WHERE key = step.key LIMIT 1))
    INTO addresses, awaited FROM (
      SELECT decode(key, 'hex') AS key, request, ms * interval '1 millisecond' AS ttl, kind, max_holders, queue, again, n
      FROM ROWS FROM (jsonb_to_recordset(steps) AS (
        key text, request bigint, ms float8, kind text, max_holders bigint, queue boolean, again boolean
      )) WITH ORDINALITY AS given (key, request, ms, kind, max_holders, queue, again, n)
    ) step;
  DELETE FROM "nestjs_distributed".lock_holders WHERE ctid = ANY (addresses) AND (kept_until IS NULL OR kept_until <= moment);
  GET DIAGNOSTICS removed = ROW_COUNT;
  -- The others are waiters, or keys that stay taken.
  IF removed < cardinality(addresses) THEN
    UPDATE "nestjs_distributed".lock_holders SET held_until = NULL, unread_by = NULL WHERE ctid = ANY (addresses);
    DELETE FROM "nestjs_distributed".lock_waiters WHERE ctid = ANY (ARRAY(
      SELECT (SELECT ctid FROM "nestjs_distributed".lock_waiters WHERE process = caller AND request = (element ->> 'request')::bigint)
      FROM jsonb_array_elements(steps) element
    ));
  END IF;
  FOREACH the_key IN ARRAY coalesce(awaited, '{}') LOOP
    grants := grants || "nestjs_distributed".lock_advance(the_key, caller, moment);
  END LOOP;
  RETURN grants;
END $$;

-- Runs the steps in order. An outcome is null where a step changed nothing. The caller's grants on the way are in handed.
CREATE OR REPLACE FUNCTION "nestjs_distributed".lock_change(
  caller bigint, steps jsonb, moment timestamptz, OUT outcomes text[], OUT handed bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
  step record;
  holder record;
  the_key bytea;
  span interval;
  outcome text;
BEGIN
  FOR step IN SELECT * FROM jsonb_to_recordset(steps) AS (
    action text, key text, request bigint, ms float8, token bigint, value text, expected text
  ) LOOP
    the_key := decode(step.key, 'hex');
    span := step.ms * interval '1 millisecond';
    outcome := NULL;

    CASE step.action
    WHEN 'advance' THEN
      handed := handed || "nestjs_distributed".lock_advance(the_key, caller, moment);
      IF clock_timestamp() > moment + interval '50 milliseconds' THEN outcome := 'unfinished'; END IF;

    WHEN 'keep' THEN
      UPDATE "nestjs_distributed".lock_holders SET kept_until = greatest(kept_until, moment + span)
        WHERE key = the_key AND process = caller AND request = step.request AND held_until IS NOT NULL AND greatest(held_until, kept_until) > moment AND NOT revoked RETURNING 'done' INTO outcome;

    WHEN 'become lease' THEN
      UPDATE "nestjs_distributed".lock_holders SET kind = 'lease', held_until = NULL, kept_until = moment + span, unread_by = NULL
        WHERE key = the_key AND process = caller AND request = step.request AND greatest(held_until, kept_until) > moment AND NOT revoked
          AND (held_until IS NOT NULL OR kind = 'lease')
        RETURNING 'done' INTO outcome;

    WHEN 'change lease' THEN
      UPDATE "nestjs_distributed".lock_holders SET kept_until = CASE WHEN step.ms > 0 THEN moment + span ELSE '-infinity' END
        WHERE key = the_key AND token = step.token AND kind = 'lease' AND kept_until > moment RETURNING 'done' INTO outcome;
      handed := handed || "nestjs_distributed".lock_advance(the_key, caller, moment);

    WHEN 'revoke' THEN
      FOR holder IN
        UPDATE "nestjs_distributed".lock_holders h SET revoked = true, unread_by = process, kept_until = '-infinity'
        WHERE key = the_key AND token = coalesce(step.token, token) AND greatest(held_until, kept_until) > moment
        RETURNING process, request, token, (SELECT listener FROM "nestjs_distributed".lock_processes p WHERE p.process = h.process)
      LOOP
        outcome := concat_ws(' ', outcome, holder.token);
        CONTINUE WHEN holder.listener IS NULL;
        PERFORM pg_notify('nestjs_distributed_' || holder.process, 'revoked ' || holder.request);
      END LOOP;
      handed := handed || "nestjs_distributed".lock_advance(the_key, caller, moment);

    WHEN 'store result' THEN
      INSERT INTO "nestjs_distributed".once_results (key, expires_at, result)
        SELECT the_key, moment + span, decode(step.value, 'hex') FROM "nestjs_distributed".lock_holders
        WHERE key = the_key AND process = caller AND request = step.request AND held_until IS NOT NULL AND greatest(held_until, kept_until) > moment AND NOT revoked
        ON CONFLICT (key) DO UPDATE SET expires_at = excluded.expires_at, result = excluded.result
        RETURNING 'done' INTO outcome;

    WHEN 'delete result' THEN
      DELETE FROM "nestjs_distributed".once_results WHERE key = the_key AND expires_at > moment RETURNING 'done' INTO outcome;

    WHEN 'replace slot' THEN
      IF (SELECT record FROM "nestjs_distributed".worker_slots WHERE key = the_key) IS NOT DISTINCT FROM decode(step.expected, 'hex') THEN
        INSERT INTO "nestjs_distributed".worker_slots (key, record) VALUES (the_key, decode(step.value, 'hex'))
          ON CONFLICT (key) DO UPDATE SET record = excluded.record RETURNING 'done' INTO outcome;
      END IF;
    END CASE;

    outcomes := array_append(outcomes, outcome);
  END LOOP;
END $$;

-- Runs a process's steps. It must be called at READ COMMITTED, so that each statement sees what the last holder of
-- the advisory lock wrote. It gives [the clock, whether the commit is durable, an answer for each of the others, the grants].
CREATE OR REPLACE FUNCTION "nestjs_distributed".lock_steps(
  caller bigint, its_connection bigint, its_listener bigint, its_pid integer, its_host text,
  renewals jsonb, others jsonb, releases jsonb, asks jsonb
) RETURNS json LANGUAGE plpgsql SET lock_timeout = '5s' SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  known record;
  moment timestamptz;
  answers text[];
  grants bigint[];
  ignored text := set_config('synchronous_commit', 'off', true);
BEGIN
  IF current_setting('transaction_read_only')::boolean THEN
    RAISE read_only_sql_transaction USING MESSAGE = 'the database is read-only';
  END IF;
  -- The process comes first, and then the keys in one order, so no two calls wait for each other.
  PERFORM pg_advisory_xact_lock(id) FROM (
    SELECT caller AS id UNION ALL
    (SELECT hashtextextended(element ->> 'key', 0) FROM jsonb_array_elements(renewals || others || releases || asks) element
      ORDER BY 1)
  ) ids;
  moment := clock_timestamp();

  SELECT connection, listener, seen_at INTO known FROM "nestjs_distributed".lock_processes WHERE process = caller;
  IF known.connection > its_connection THEN
    RAISE 'these steps come from a connection that their process has given up';
  ELSIF (known.connection, known.listener) IS DISTINCT FROM (its_connection, its_listener)
    OR known.seen_at NOT BETWEEN moment - interval '250 milliseconds' AND moment THEN
    INSERT INTO "nestjs_distributed".lock_processes (process, connection, listener, seen_at, pid, host)
      VALUES (caller, its_connection, its_listener, moment, its_pid, decode(its_host, 'hex'))
      ON CONFLICT (process) DO UPDATE SET connection = its_connection, listener = its_listener, seen_at = moment;
  END IF;

  IF renewals <> '[]' THEN grants := "nestjs_distributed".lock_renew(caller, renewals, moment); END IF;
  IF others <> '[]' THEN
    SELECT grants || handed, outcomes INTO grants, answers FROM "nestjs_distributed".lock_change(caller, others, moment);
  END IF;
  IF releases <> '[]' THEN grants := grants || "nestjs_distributed".lock_release(caller, releases, moment); END IF;
  IF asks <> '[]' THEN grants := grants || "nestjs_distributed".lock_ask(caller, asks, moment); END IF;

  -- A crash may undo a release or a place in a queue. A process that listens notices the crash, and repeats them.
  IF grants IS NOT NULL OR others <> '[]' OR its_listener IS NULL THEN
    ignored := set_config('synchronous_commit', 'on', true);
  END IF;
  RETURN json_build_array("nestjs_distributed".lock_millis(moment), current_setting('synchronous_commit') = 'on', answers, grants);
END $$;

-- What a process may have missed. It is one statement, so a request that is being granted shows in exactly one list.
CREATE OR REPLACE FUNCTION "nestjs_distributed".lock_news(caller bigint) RETURNS json LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  moment timestamptz := clock_timestamp();
BEGIN
  RETURN (
    WITH awaited AS MATERIALIZED (
      SELECT key, (
        SELECT greatest(held_until, kept_until) FROM "nestjs_distributed".lock_holders h
        WHERE h.key = mine.key AND kind IN ('exclusive', 'lease') AND greatest(held_until, kept_until) > moment LIMIT 1
      ) AS taken_until
      FROM (SELECT DISTINCT key FROM "nestjs_distributed".lock_waiters WHERE process = caller) mine
    )
    SELECT json_build_object(
      'waiting', ARRAY(SELECT request FROM "nestjs_distributed".lock_waiters WHERE process = caller),
      'unread', ARRAY(
        SELECT json_build_array(request, token, "nestjs_distributed".lock_millis(granted_at), revoked, encode(key, 'hex'))
        FROM "nestjs_distributed".lock_holders WHERE unread_by = caller AND held_until > moment
      ),
      'stalled', ARRAY(
        SELECT encode(key, 'hex') FROM awaited WHERE taken_until IS NULL AND (
          SELECT NOT "nestjs_distributed".lock_is_alive(seen_at, listener, ttl, moment) OR "nestjs_distributed".lock_has_room(key, kind, max_holders, moment)
          FROM (SELECT * FROM "nestjs_distributed".lock_waiters w WHERE w.key = awaited.key ORDER BY place LIMIT 1) head
          LEFT JOIN "nestjs_distributed".lock_processes USING (process)
        )
      ),
      'nextExpiry', (SELECT "nestjs_distributed".lock_millis(min(taken_until)) - "nestjs_distributed".lock_millis(moment) FROM awaited)
    )
  );
END $$;

CREATE OR REPLACE FUNCTION "nestjs_distributed".lock_state(the_key bytea) RETURNS json LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  moment timestamptz := clock_timestamp();
BEGIN
  RETURN json_build_object(
    'key', encode(the_key, 'hex'),
    'holders', ARRAY(
      SELECT json_build_object(
        'kind', CASE WHEN held_until > moment OR kind = 'lease' THEN kind ELSE 'holdAtLeast' END,
        'token', token,
        'since', "nestjs_distributed".lock_millis(granted_at),
        'expiresAt', "nestjs_distributed".lock_millis(greatest(held_until, kept_until)),
        'host', encode(host, 'hex'),
        'pid', pid
      )
      FROM "nestjs_distributed".lock_holders h LEFT JOIN "nestjs_distributed".lock_processes p ON p.process = h.process AND held_until > moment
      WHERE key = the_key AND greatest(held_until, kept_until) > moment ORDER BY token
    ),
    'waiting', (
      SELECT coalesce(sum(requests), 0)
      FROM (SELECT process, ttl, count(*) AS requests FROM "nestjs_distributed".lock_waiters WHERE key = the_key GROUP BY 1, 2) w
      JOIN "nestjs_distributed".lock_processes USING (process) WHERE "nestjs_distributed".lock_is_alive(seen_at, listener, ttl, moment)
    )
  );
END $$;

-- The state of the first keys in a range that have any rows.
CREATE OR REPLACE FUNCTION "nestjs_distributed".lock_states(low bytea, high bytea, how_many integer)
RETURNS json LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_hashagg = off AS $$
BEGIN
  RETURN to_json(ARRAY(
    SELECT "nestjs_distributed".lock_state(key) FROM (
      (SELECT DISTINCT key FROM "nestjs_distributed".lock_holders WHERE key >= low AND key < high ORDER BY key LIMIT how_many) UNION
      (SELECT DISTINCT key FROM "nestjs_distributed".lock_waiters WHERE key >= low AND key < high ORDER BY key LIMIT how_many)
      ORDER BY key LIMIT how_many
    ) page
  ));
END $$;

CREATE OR REPLACE FUNCTION "nestjs_distributed".once_result(the_key bytea) RETURNS json LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  RETURN (SELECT to_json(encode(result, 'hex')) FROM "nestjs_distributed".once_results WHERE key = the_key AND expires_at > clock_timestamp());
END $$;

CREATE OR REPLACE FUNCTION "nestjs_distributed".worker_slot(the_key bytea) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
  RETURN json_build_array(
    (SELECT encode(record, 'hex') FROM "nestjs_distributed".worker_slots WHERE key = the_key), "nestjs_distributed".lock_millis(clock_timestamp())
  );
END $$;

-- It waits for no row, so it needs no key's advisory lock. It tells whether there is more to remove.
CREATE OR REPLACE FUNCTION "nestjs_distributed".lock_sweep() RETURNS json LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_sort = off AS $$
DECLARE
  moment timestamptz := clock_timestamp();
  ignored text := set_config('synchronous_commit', 'off', true);
  holders bigint;
  waiters bigint;
  results bigint;
  silent bigint[];
  holding bigint[];
BEGIN
  -- Every process calls it, and one sweep in four seconds is enough for all.
  IF abs("nestjs_distributed".lock_millis(moment) - (SELECT last_value FROM "nestjs_distributed".lock_swept_at)) < 4000
    OR NOT pg_try_advisory_xact_lock(hashtextextended('"nestjs_distributed".lock_sweep', 0)) THEN
    RETURN 'false';
  END IF;

  -- The index is far smaller than the table, which is mostly deleted rows until it is vacuumed.
  DELETE FROM "nestjs_distributed".lock_holders WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM "nestjs_distributed".lock_holders WHERE greatest(held_until, kept_until) <= moment ORDER BY key
    LIMIT 2000 FOR UPDATE SKIP LOCKED
  ));
  GET DIAGNOSTICS holders = ROW_COUNT;

  DELETE FROM "nestjs_distributed".lock_waiters WHERE ctid = ANY (ARRAY(
    SELECT dead.ctid FROM "nestjs_distributed".lock_processes p, LATERAL (
      SELECT ctid FROM "nestjs_distributed".lock_waiters w WHERE w.process = p.process AND p.seen_at + w.ttl <= moment
      LIMIT 2000 FOR UPDATE SKIP LOCKED
    ) dead
    WHERE p.seen_at + interval '3 seconds' <= moment LIMIT 2000
  ));
  GET DIAGNOSTICS waiters = ROW_COUNT;

  DELETE FROM "nestjs_distributed".once_results WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM "nestjs_distributed".once_results WHERE expires_at <= moment ORDER BY expires_at
    LIMIT 2000 FOR UPDATE SKIP LOCKED
  ));
  GET DIAGNOSTICS results = ROW_COUNT;

  silent := ARRAY(SELECT process FROM "nestjs_distributed".lock_processes WHERE seen_at + interval '1 minute' <= moment LIMIT 2000);
  IF cardinality(silent) > 0 THEN
    holding := ARRAY(SELECT DISTINCT process FROM "nestjs_distributed".lock_holders WHERE held_until > moment);
    DELETE FROM "nestjs_distributed".lock_processes WHERE ctid = ANY (ARRAY(
      SELECT ctid FROM "nestjs_distributed".lock_processes p
      WHERE process = ANY (silent) AND process <> ALL (holding) AND seen_at + interval '1 minute' <= moment
        AND (SELECT true FROM "nestjs_distributed".lock_waiters WHERE process = p.process LIMIT 1) IS NULL
      FOR UPDATE SKIP LOCKED
    ));
  END IF;

  IF greatest(holders, waiters, results) = 2000 THEN RETURN 'true'; END IF;
  PERFORM setval('"nestjs_distributed".lock_swept_at', "nestjs_distributed".lock_millis(moment)::bigint);
  RETURN 'false';
END $$;
