import { CHANNEL, PRELUDE, STEP_TOOLS } from '../prelude.lua.js';

/** Sent to all processes of an application when an epoch begins, and when it opens early. */
export const EPOCH_CHANGED = 'epoch';

/**
 * Keeps the record of an epoch, which is a hash. It is a script of its own, so that a process whose lock script has gone
 * missing can check the server before it loads that again. ARGV[5, 6] are the caller's `Names.audiences`.
 *
 *     id      when it began, in microseconds, and above that of every epoch known before
 *     until   while it is closed, when it opens at the latest
 *     state   JSON with `server` and `marker`, which identify the server, `stale` if it followed another server's epoch,
 *             and while it is closed `earliest`, `strict` and `checkedIn`. From `earliest` on it opens once every
 *             listener has checked in. `strict` says that a process has reported it as broken, so it lasts the whole grace.
 */
export const EPOCH_SCRIPT = `${PRELUDE}${STEP_TOOLS}
local everyone = ARGV[5]

local function info(section, field)
  local text = attempt('INFO', section)
  return type(text) == 'string' and match(text, '\\n' .. field .. ':(%-?%w+)') or ''
end

-- A full server takes an HSET once the script has tried another write.
local function save(record, state, ...)
  call('HDEL', record, '')
  call('HSET', record, 'state', cjson.encode(state), ...)
end

-- A process of another namespace that uses the same locks never checks in here, so the epoch then lasts the whole grace.
local function haveAllCheckedIn(state)
  local members = { [everyone] = {} }
  for process, audience in pairs(state.checkedIn) do
    table.insert(members[everyone], process)
    if audience ~= everyone then
      members[audience] = members[audience] or {}
      table.insert(members[audience], process)
    end
  end
  for audience, checkedIn in pairs(members) do
    local allowed, counts = pcall(call, 'PUBSUB', 'NUMSUB', '${CHANNEL}' .. audience)
    local missing = allowed and tonumber(counts[2]) or 0
    if missing == 0 then missing = publish(audience, '') or 0 end
    if #checkedIn < missing then return false end
    for _, process in ipairs(checkedIn) do
      if isSeenListening(process) then missing = missing - 1 end
    end
    if missing > 0 then return false end
  end
  return true
end

-- Opens the epoch if it is time. Returns for how long it stays closed at most, and until when.
local function openIfDue(record, state)
  local latest = tonumber(call('HGET', record, 'until'))
  if not latest then return 0, 0 end
  if latest - now() > state.grace then
    -- The clock has stepped back.
    state.earliest, latest = state.earliest - latest + now() + state.grace, now() + state.grace
    save(record, state, 'until', whole(latest))
  end
  if now() < latest and (now() < state.earliest or not haveAllCheckedIn(state)) then return latest - now(), latest end
  call('HDEL', record, 'until')
  save(record, { server = state.server, marker = state.marker, stale = state.stale })
  publish(everyone, '${EPOCH_CHANGED}')
  return 0, 0
end

-- Returns { id, closed for, closed until, stale, server, marker, this server's run id }.
function steps.read(record, withInfo)
  local id, runId = call('HGET', record, 'id'), withInfo == 1 and info('server', 'run_id') or ''
  if not id then return { '', 0, 0, 0, '', '', runId } end
  local state = cjson.decode(call('HGET', record, 'state'))
  local closedFor, latest = openIfDue(record, state)
  return { id, closedFor, latest, state.stale, state.server, state.marker, runId }
end

-- Returns { seconds since the server started, 1 if it was a replica, 1 if tokens have been issued }.
function steps.history()
  return {
    tonumber(info('server', 'uptime_in_seconds')) or 0,
    (tonumber(info('replication', 'second_repl_offset')) or -1) >= 0 and 1 or 0,
    (tonumber(call('GET', KEYS[1])) or 0) > 0 and 1 or 0,
  }
end

-- Replaces the epoch that was found, unless another process has done so.
function steps.begin(record, found, known, server, marker, grace, closedAtLeast)
  if (call('HGET', record, 'id') or '') ~= found then return 1 end
  call('HDEL', record, '')
  local id = math.max(micros(), (tonumber(found) or 0) + 1, (tonumber(known) or 0) + 1)
  local state = {
    server = server, marker = marker, stale = found == '' and 0 or 1,
    grace = grace, earliest = now() + closedAtLeast, checkedIn = {},
  }
  save(record, state, 'id', whole(id), 'until', whole(now() + grace))
  publish(everyone, '${EPOCH_CHANGED}')
  return 1
end

-- Adds what a process knows to a closed epoch: 'intact' if its connections never broke, 'broken' if they did, or 'checkedIn'.
function steps.report(record, id, news)
  local latest = call('HGET', record, 'id') == id and tonumber(call('HGET', record, 'until'))
  if not latest then return 1 end
  local state = cjson.decode(call('HGET', record, 'state'))
  if news == 'checkedIn' then
    state.checkedIn[caller] = ARGV[6] or everyone
  elseif news == 'broken' then
    state.earliest, state.strict = latest, 1
  elseif not state.strict then
    state.earliest = 0
  end
  save(record, state)
  return 1
end

runSteps()
return replies
`;
