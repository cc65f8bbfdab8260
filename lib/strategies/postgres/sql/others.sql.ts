import { LONGEST_ADVANCE } from './queue.sql.js';

/** The last token that a turn has reserved, for the row `h` of lock_holders. */
export const lastToken = (s: string): string =>
  `(SELECT last_token FROM ${s}.lock_details d WHERE d.key = h.key AND d.process = h.process AND d.request = h.request)`;
const STANDS = 'held_until IS NOT NULL AND greatest(held_until, kept_until) > moment';

// These read a field of the step where it is used. Reading every field of each step would make replays a tenth slower.
const bytes = (field: string): string => `decode(step ->> '${field}', 'hex')`;
const integer = (field: string): string => `(step ->> '${field}')::bigint`;
const float = (field: string): string => `(step ->> '${field}')::float8`;
const after = (field: string): string => `moment + ${float(field)} * interval '1 millisecond'`;
const EXPIRY = after('ms');
const REQUEST = integer('request');
const MINE = `key = the_key AND process = caller AND request = ${REQUEST}`;

/** How many bytes of results one batch returns, apart from the last result. Renewals wait while an answer is on its way. */
const MAX_RESULT_BYTES = 1_000_000;

const replaceRecord = (table: string): string => `
      IF (SELECT record FROM ${table} WHERE key = the_key) IS NOT DISTINCT FROM ${bytes('expected')} THEN
        INSERT INTO ${table} (key, record) VALUES (the_key, ${bytes('value')})
          ON CONFLICT (key) DO UPDATE SET record = excluded.record RETURNING to_json(true) INTO answer;
      END IF;`;

/** Every step but asking, renewing and releasing. */
export const otherSteps = (s: string, f: string): string => `
-- Runs the steps in order, and gives an answer for each. The grants in handed are as advance returns them. The steps that ask
-- for the result or the lock, and have found no result, are returned in asks.
CREATE OR REPLACE FUNCTION ${f}others(
  caller bigint, steps jsonb, moment timestamptz, flushed_below xid,
  OUT answers json[], OUT handed bigint[], OUT asks jsonb[], OUT needs_flush boolean
) LANGUAGE plpgsql AS $$
DECLARE
  step jsonb;
  action text;
  holder record;
  the_key bytea;
  answer json;
  must_flush boolean;
  last_reserved bigint;
  reclaimed bigint;
  revoked_tokens bigint[];
  result_found text;
  room bigint := ${MAX_RESULT_BYTES};
BEGIN
  FOR step IN SELECT jsonb_array_elements(steps) LOOP
    action := step ->> 'action';
    the_key := ${bytes('key')};
    answer := NULL;
    -- The reply waits for the disk, unless the step says that it need not.
    must_flush := true;

    CASE action
    WHEN 'ask unless result', 'read result' THEN
      -- A result may not be on disk yet, unless its transaction is older than flushed_below.
      SELECT CASE WHEN room > 0 THEN encode(result, 'hex') ELSE 'later' END, (age(flushed_below) BETWEEN 0 AND age(xmin) - 1) IS NOT TRUE
        INTO result_found, must_flush FROM ${s}.once_results WHERE key = the_key AND expires_at > moment;
      room := room - coalesce(octet_length(result_found) / 2, 0);
      answer := to_json(result_found);
      IF action = 'read result' THEN
        DELETE FROM ${s}.lock_details WHERE ${MINE} AND secret IS NULL;
      ELSIF result_found IS NULL THEN
        asks := array_append(asks, step);
      END IF;

    WHEN 'store result' THEN
      IF (SELECT result = ${bytes('value')} FROM ${s}.once_results WHERE key = the_key) THEN
        answer := to_json(text 'stored');
      ELSIF (SELECT forgotten FROM ${s}.lock_details WHERE ${MINE}) THEN
        answer := to_json(text 'forgotten');
      ELSE
        INSERT INTO ${s}.once_results (key, expires_at, result)
          SELECT the_key, ${EXPIRY}, ${bytes('value')} FROM ${s}.lock_holders WHERE ${MINE} AND ${STANDS} AND NOT revoked
          ON CONFLICT (key) DO UPDATE SET expires_at = excluded.expires_at, result = excluded.result;
        answer := to_json(CASE WHEN FOUND THEN 'stored' ELSE 'lost' END);
      END IF;

    WHEN 'forget result' THEN
      DELETE FROM ${s}.once_results WHERE key = the_key RETURNING to_json(expires_at > moment) INTO answer;
      INSERT INTO ${s}.lock_details (key, process, request, check_at, forgotten)
        SELECT key, process, request, held_until + interval '1 minute', true FROM ${s}.lock_holders
        WHERE key = the_key AND kind = 'exclusive' AND ${STANDS}
        ON CONFLICT (key, process, request) DO UPDATE SET forgotten = true;

    WHEN 'advance' THEN
      handed := handed || ${f}advance(the_key, caller, moment);
      -- The answer is true if advance may have stopped for lack of time. The process then sends the step again.
      answer := to_json(clock_timestamp() > moment + ${LONGEST_ADVANCE});
      must_flush := false;

    WHEN 'keep' THEN
      UPDATE ${s}.lock_holders SET kept_until = greatest(kept_until, ${EXPIRY}) WHERE ${MINE} AND ${STANDS} AND NOT revoked;
      answer := to_json(FOUND);

    WHEN 'reserve' THEN
      INSERT INTO ${s}.lock_details AS d (key, process, request, check_at, last_token)
        SELECT key, process, request, moment, token + ${integer('count')} FROM ${s}.lock_holders
        WHERE ${MINE} AND ${STANDS} AND NOT revoked
        ON CONFLICT (key, process, request) DO UPDATE SET last_token = coalesce(d.last_token + ${integer('count')}, excluded.last_token)
        RETURNING last_token INTO last_reserved;
      answer := to_json(last_reserved - ${integer('count')} + 1);
      -- Draws the tokens one by one. Setting the sequence could take it back, past those that other keys have drawn meanwhile.
      WHILE ${f}next_token() < last_reserved LOOP END LOOP;
      -- Once the clock has passed them, not even a crash brings them back.
      must_flush := last_reserved >= ${f}millis(clock_timestamp()) * 1000;

    WHEN 'reclaim' THEN
      reclaimed := ${f}reclaim(the_key, caller, ${REQUEST}, step ->> 'kind', ${integer('token')}, ${EXPIRY}, moment);
      answer := to_json(reclaimed);
      IF reclaimed > 0 AND ${float('kept_ms')} > 0 THEN
        UPDATE ${s}.lock_holders SET kept_until = greatest(kept_until, ${after('kept_ms')}) WHERE ${MINE};
      END IF;
      IF reclaimed > 0 AND ${integer('last_token')} IS NOT NULL THEN
        INSERT INTO ${s}.lock_details (key, process, request, check_at, last_token)
          VALUES (the_key, caller, ${REQUEST}, moment, ${integer('last_token')})
          ON CONFLICT (key, process, request) DO UPDATE SET last_token = excluded.last_token;
      END IF;

    WHEN 'make lease' THEN
      UPDATE ${s}.lock_holders SET kind = 'lease', held_until = NULL, kept_until = ${EXPIRY}, unread_by = NULL
        WHERE ${MINE} AND greatest(held_until, kept_until) > moment AND NOT revoked
          AND (held_until IS NOT NULL OR kind = 'lease');
      answer := to_json(FOUND);
      IF FOUND THEN
        INSERT INTO ${s}.lock_details (key, process, request, check_at, secret)
          VALUES (the_key, caller, ${REQUEST}, ${EXPIRY} + interval '1 minute', ${bytes('secret')})
          ON CONFLICT (key, process, request) DO UPDATE SET secret = excluded.secret;
      END IF;

    WHEN 'change lease' THEN
      UPDATE ${s}.lock_holders h SET kept_until = CASE WHEN ${float('ms')} > 0 THEN ${EXPIRY} ELSE '-infinity' END
        WHERE key = the_key AND token = ${integer('token')} AND kind = 'lease' AND kept_until > moment AND (
          SELECT secret <> coalesce(${bytes('secret')}, '') FROM ${s}.lock_details d
          WHERE d.key = the_key AND d.process = h.process AND d.request = h.request
        ) IS NOT TRUE
        RETURNING process, request INTO holder;
      answer := to_json(FOUND);
      IF FOUND AND ${float('ms')} = 0 THEN
        DELETE FROM ${s}.lock_details WHERE key = the_key AND process = holder.process AND request = holder.request;
      END IF;
      handed := handed || ${f}advance(the_key, caller, moment);

    WHEN 'revoke' THEN
      revoked_tokens := '{}';
      FOR holder IN
        UPDATE ${s}.lock_holders h SET revoked = true, unread_by = process, kept_until = '-infinity'
        WHERE key = the_key AND greatest(held_until, kept_until) > moment
          AND coalesce(${integer('token')}, token) BETWEEN token AND coalesce(${lastToken(s)}, token)
        RETURNING process, request, token, (SELECT listener FROM ${s}.lock_processes p WHERE p.process = h.process)
      LOOP
        revoked_tokens := revoked_tokens || holder.token;
        IF holder.listener IS NOT NULL THEN handed := handed || ARRAY[[holder.request, -1, holder.process]]; END IF;
      END LOOP;
      answer := to_json(revoked_tokens);
      handed := handed || ${f}advance(the_key, caller, moment);

    WHEN 'replace slot' THEN${replaceRecord(`${s}.worker_slots`)}

    WHEN 'replace tick' THEN${replaceRecord(`${s}.tick_records`)}

    WHEN 'epoch' THEN
      SELECT * INTO answer, must_flush FROM ${f}epoch(caller, step);

    ELSE
      answer := ${f}read(caller, step, moment);
      -- The process acts on a record that it has read, so a crash must not undo that record.
      must_flush := action IN ('read slot', 'read tick');
    END CASE;

    answers := array_append(answers, answer);
    IF must_flush THEN needs_flush := true; END IF;
  END LOOP;
END $$;
`;
