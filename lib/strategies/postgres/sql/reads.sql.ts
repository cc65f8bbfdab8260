import { lastToken } from './others.sql.js';
import { CHANNEL } from './tables.sql.js';

/** The steps that wait for no key. Each gives JSON. */
export const reads = (s: string, f: string): string => `
-- What a process may have missed.
CREATE OR REPLACE FUNCTION ${f}news(caller bigint, moment timestamptz) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
  RETURN (
    WITH awaited AS MATERIALIZED (
      SELECT key, (
        SELECT greatest(held_until, kept_until) FROM ${s}.lock_holders h
        WHERE h.key = mine.key AND kind IN ('exclusive', 'lease') AND greatest(held_until, kept_until) > moment LIMIT 1
      ) AS taken_until
      FROM (SELECT DISTINCT key FROM ${s}.lock_waiters WHERE process = caller) mine
    )
    SELECT json_build_object(
      'waiting', ARRAY(SELECT request FROM ${s}.lock_waiters WHERE process = caller),
      'unread', ARRAY(
        SELECT json_build_array(request, revoked, encode(key, 'hex'))
        FROM ${s}.lock_holders WHERE unread_by IN (caller, -caller) AND held_until > moment
      ),
      'stalled', ARRAY(
        SELECT encode(key, 'hex') FROM awaited WHERE taken_until IS NULL AND (
          SELECT NOT ${f}is_alive(seen_at, listener, ttl, moment) OR ${f}has_room(key, kind, max_holders, moment)
          FROM (SELECT * FROM ${s}.lock_waiters w WHERE w.key = awaited.key ORDER BY place LIMIT 1) head
          LEFT JOIN ${s}.lock_processes USING (process)
        )
      ),
      'nextExpiry', (SELECT ${f}millis(min(taken_until)) - ${f}millis(moment) FROM awaited)
    )
  );
END $$;

CREATE OR REPLACE FUNCTION ${f}state(the_key bytea, moment timestamptz) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
  RETURN json_build_object(
    'key', encode(the_key, 'hex'),
    'holders', ARRAY(
      SELECT json_strip_nulls(json_build_object(
        'kind', CASE WHEN held_until > moment OR kind = 'lease' THEN kind ELSE 'holdAtLeast' END,
        'host', encode(host, 'hex'),
        'pid', pid,
        'since', ${f}millis(granted_at),
        'expiresAt', ${f}millis(greatest(held_until, kept_until)),
        'fencingToken', token,
        'turn', CASE WHEN ${lastToken(s)} IS NOT NULL THEN true END
      ))
      FROM ${s}.lock_holders h LEFT JOIN ${s}.lock_processes p ON p.process = h.process AND held_until > moment
      WHERE key = the_key AND greatest(held_until, kept_until) > moment ORDER BY token
    ),
    'waiting', (
      SELECT coalesce(sum(requests), 0)
      FROM (SELECT process, ttl, count(*) AS requests FROM ${s}.lock_waiters WHERE key = the_key GROUP BY 1, 2) w
      JOIN ${s}.lock_processes USING (process) WHERE ${f}is_alive(seen_at, listener, ttl, moment)
    )
  );
END $$;

-- The state of the first keys in a range that have a waiter's row or, unless only_awaited, a holder's.
CREATE OR REPLACE FUNCTION ${f}states(low bytea, high bytea, how_many integer, only_awaited boolean, moment timestamptz)
RETURNS json LANGUAGE plpgsql SET enable_hashagg = off AS $$
BEGIN
  RETURN to_json(ARRAY(
    SELECT ${f}state(key, moment) FROM (
      (SELECT DISTINCT key FROM ${s}.lock_holders WHERE key >= low AND key < high AND NOT only_awaited
        ORDER BY key LIMIT how_many) UNION
      (SELECT DISTINCT key FROM ${s}.lock_waiters WHERE key >= low AND key < high ORDER BY key LIMIT how_many)
      ORDER BY key LIMIT how_many
    ) page
  ));
END $$;

-- What any role may read about the server. Only a logical subscriber's sender belongs to a database.
CREATE OR REPLACE FUNCTION ${f}server() RETURNS json LANGUAGE sql AS $$
  SELECT json_build_object(
    'fsync', current_setting('fsync'),
    'synchronousNames', current_setting('synchronous_standby_names'),
    'replicas', ARRAY(
      SELECT json_build_object('name', r.application_name, 'logical', datid IS NOT NULL, 'syncState', sync_state)
      FROM pg_stat_replication r JOIN pg_stat_activity USING (pid)
      WHERE r.application_name NOT IN ('pg_basebackup', 'pg_receivewal')
    ),
    'connections', (SELECT count(*) FROM pg_stat_activity WHERE datid IS NOT NULL),
    'allowed', current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
  )
$$;

-- Runs a step that needs no key's advisory lock.
CREATE OR REPLACE FUNCTION ${f}read(caller bigint, step jsonb, moment timestamptz) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
  target bytea := decode(step ->> 'target', 'hex');
  low bytea := decode(step ->> 'low', 'hex');
  high bytea := decode(step ->> 'high', 'hex');
BEGIN
  CASE step ->> 'action'
  WHEN 'news' THEN RETURN ${f}news(caller, moment);
  WHEN 'state' THEN RETURN ${f}state(target, moment);
  WHEN 'states' THEN RETURN ${f}states(low, high, (step ->> 'count')::integer, (step ->> 'awaited')::boolean, moment);
  WHEN 'own rows' THEN
    RETURN to_json(ARRAY(
      SELECT json_build_array(encode(key, 'hex'), request) FROM ${s}.lock_holders WHERE process = caller AND held_until IS NOT NULL
      UNION ALL SELECT json_build_array(encode(key, 'hex'), request) FROM ${s}.lock_waiters WHERE process = caller
    ));
  WHEN 'server' THEN RETURN ${f}server();
  WHEN 'sweep' THEN RETURN to_json(${f}sweep());
  WHEN 'notify' THEN PERFORM pg_notify('${CHANNEL}' || caller, step ->> 'payload');
  WHEN 'ping' THEN NULL;
  WHEN 'result expiry' THEN
    RETURN (SELECT to_json(${f}millis(expires_at)) FROM ${s}.once_results WHERE key = target AND expires_at > moment);
  WHEN 'read slot' THEN
    RETURN json_build_array((SELECT encode(record, 'hex') FROM ${s}.worker_slots WHERE key = target), ${f}millis(moment));
  WHEN 'read tick' THEN
    RETURN json_build_array((SELECT encode(record, 'hex') FROM ${s}.tick_records WHERE key = target), ${f}millis(moment));
  WHEN 'list ticks' THEN
    RETURN to_json(ARRAY(
      SELECT json_build_array(encode(key, 'hex'), encode(record, 'hex')) FROM ${s}.tick_records WHERE key >= low AND key < high
    ));
  END CASE;
  RETURN NULL;
END $$;
`;
