/** The steps for reclaims, turns, results, leases, operators, start-up and records. */
export const OTHER_STEPS = `
-- Returns the request's id, 'revoked' or 'lease' if it is either, and the process.
local function partsOf(owner)
  local id, rest = match(owner, '^(%d+):(.*)')
  local state, process = match(rest or '', '^(%l+):(.*)')
  return id, state, process or rest
end

-- When the exclusive holder's own ttl ends, if holdAtLeast has the key outlast it.
local function ownExpiry(lock, token)
  return tonumber(call('HGET', helper(lock, 'tokens'), whole(token)))
end

-- Returns 'lease' or 'holdAtLeast' if no process holds the key, which is only kept taken.
local function keptAs(lock, token, owner)
  local id, state = partsOf(owner)
  if state == 'lease' then return state end
  if id == '0' or (ownExpiry(lock, token) or math.huge) <= now() then return 'holdAtLeast' end
  return nil
end

-- Frees a key that no process holds. The waiters finish what this script doesn't.
local function free(lock)
  call('DEL', lock, helper(lock, 'tokens'))
  if advance(lock) then announceExpiry(lock, 0) end
end

-- A forget marks the exclusive holder with a 0 before its token. The mark so lasts exactly as long as the grant, and every
-- version of this script still reads the same token.
local function isMarked(value)
  return match(value, '^nd1 0') ~= nil
end

local function setMark(lock, value, isWanted)
  if isMarked(value) == isWanted then return end
  writeEvenIfFull(lock)
  local left, changed = call('PTTL', lock), (isWanted and 'nd1 0' or 'nd1 ') .. match(value, '^nd1 0?(.*)')
  if left >= 0 then
    call('SET', lock, changed, 'PX', whole(left + 1))
  else
    call('SET', lock, changed, 'XX')
  end
end

local function holdsAlone(value, id)
  return select(2, exclusiveHolder(value)) == id .. ':' .. caller
end

-- Whether all that the server has of the lock was granted before token. It has then been released, since token was granted.
local function isOlder(lock, value, token)
  if not hasShares(value) then return (exclusiveHolder(value) or token) < token end
  for _, sharer in ipairs(call('ZRANGEBYSCORE', helper(lock, 'shares'), '(' .. whole(now()), '+inf')) do
    if (tonumber(call('HGET', helper(lock, 'tokens'), sharer)) or 0) >= token then return false end
  end
  return true
end

-- Puts a grant back while the epoch is closed. Then it renews, and answers so.
function steps.reclaim(lock, id, ttl, kind, limit, digits, keepFor, turn)
  local owner, value, token = id .. ':' .. caller, call('GET', lock), tonumber(digits)
  call('ZREM', helper(lock, 'queue'), kind .. ' ' .. limit .. ' ' .. ttl .. ' ' .. owner)
  lastToken, granted = math.max(nextToken(), tonumber(match(turn or digits, '%d+$'))), true
  local isThere = tokenOf(lock, value, owner) == token or tokenOf(lock, value, id .. ':revoked:' .. caller) == token
  if not isThere and isClosed then
    if value == 'nd1 ' .. kind then
      setGrant(lock, owner, ttl, kind, token)
    elseif not value or isOlder(lock, value, token) then
      call('DEL', lock, helper(lock, 'shares'), helper(lock, 'tokens'))
      setGrant(lock, owner, ttl, kind, token)
    end
  end
  return steps.renew(lock, id, ttl, keepFor, turn)
end

-- Returns the first of count tokens, or 0 if the lock isn't this owner's.
function steps.reserve(lock, id, count)
  local value, left = call('GET', lock), call('PTTL', lock)
  if not holdsAlone(value, id) or left < 0 then return 0 end
  writeEvenIfFull(lock)
  local first = nextToken()
  lastToken, granted = first + count - 1, true
  noteTurn(lock, format('%d %d %d', exclusiveHolder(value), first, lastToken), whole(left + 1))
  return first
end

-- Returns { 'found', result }, or else what acquire returns for a single try.
function steps.resultOrLock(lock, id, ttl)
  local result = call('GET', helper(lock, 'result'))
  return result and { 'found', result } or steps.acquire(lock, id, ttl, 0)
end

function steps.readResult(lock, id)
  local value = call('GET', lock)
  if holdsAlone(value, id) then setMark(lock, value, false) end
  return { call('GET', helper(lock, 'result')) or nil }
end

-- Returns { 'stored', 'forgotten' or 'lost' }. Given the arguments of a release, it also releases, and adds that reply.
function steps.storeResult(lock, id, result, ms, ...)
  local value, name, outcome = call('GET', lock), helper(lock, 'result'), 'stored'
  if not holdsAlone(value, id) then
    -- A repeat writes too, since replicas confirm only a write.
    if call('GET', name) == result then writeEvenIfFull(name) else outcome = 'lost' end
  elseif isMarked(value) then
    outcome = 'forgotten'
  else
    writeEvenIfFull(lock)
    call('SET', name, result, 'PX', whole(ms))
  end
  return { outcome, ... and steps.release(lock, id, ...) }
end

-- Returns 1 if there was a result.
function steps.forget(lock)
  local count, value = call('DEL', helper(lock, 'result')), call('GET', lock)
  local _, owner = exclusiveHolder(value)
  if owner and not select(2, partsOf(owner)) then setMark(lock, value, true) end
  return count
end

-- Returns when the result ends, or 0 if there is none.
function steps.resultExpiry(lock)
  local left = call('PTTL', helper(lock, 'result'))
  return left >= 0 and now() + left or 0
end

-- Returns 1, or 0 if the lock isn't this owner's. A repeat writes too, since replicas confirm only a write.
function steps.makeLease(lock, id, secret, ms)
  local value, lease = call('GET', lock), id .. ':lease:' .. secret .. ':' .. caller
  local token = tokenOf(lock, value, id .. ':' .. caller)
  if not token and not tokenOf(lock, value, lease) then return 0 end
  writeEvenIfFull(lock)
  if token then
    setHolder(lock, token, lease, ms)
    announceExpiry(lock, ms)
  end
  return 1
end

-- Returns 1, or 0 if the key doesn't have the lease with that token and secret. One that was stored with no secret needs none.
function steps.changeLease(lock, token, secret, ms)
  local stored, rest = match(call('GET', lock) or '', '^nd1 (%d+) %d+:lease:(.*)')
  if stored ~= token or (match(rest, '^(%x+):') or secret) ~= secret then return 0 end
  if ms == 0 then
    free(lock)
  elseif call('PEXPIRE', lock, whole(ms)) == 1 then
    announceExpiry(lock, ms)
  else
    return 0
  end
  return 1
end

-- Marks the holder that inspect has shown, and tells it. Its grant stands until it lets go.
function steps.revoke(lock, token, owner)
  local value, id, _, process = call('GET', lock), partsOf(owner)
  local revoked = id .. ':revoked:' .. process
  token = tonumber(token)
  writeEvenIfFull(lock)
  if hasShares(value) then
    if tokenOf(lock, value, owner) ~= token then return 1 end
    local expiry = tonumber(call('ZSCORE', helper(lock, 'shares'), owner))
    dropShare(lock, owner)
    call('ZADD', helper(lock, 'shares'), whole(expiry), revoked)
    call('HSET', helper(lock, 'tokens'), revoked, whole(token))
    fitToShares(lock)
  else
    local present, holder = exclusiveHolder(value)
    if present ~= token then return 1 end
    local left = call('PTTL', lock)
    if left == -2 or keptAs(lock, token, holder) then
      free(lock)
      return 1
    end
    local expiry = ownExpiry(lock, token)
    if expiry then left = expiry - now() end
    if left < 0 then return 'it has no expiry, so a holder that is out of reach would never lose it' end
    if expiry then call('DEL', helper(lock, 'tokens')) end
    setHolder(lock, token, revoked, left + 1)
    if expiry then announceExpiry(lock, left + 1) end
  end
  publish(process, 'revoked ' .. id)
  return 1
end

local function countWaiting(lock, from)
  local count, present = 0, {}
  local entries, onward = pageOf(helper(lock, 'queue'), from)
  for _, entry in ipairs(entries) do
    local process = processOf(entry)
    present[process] = present[process] or presenceOf(lock, process)
    if present[process] ~= 'gone' then count = count + 1 end
  end
  return count, onward
end

-- Returns a page of the owners of a shared or limited lock, and the cursor of the next, or '0'.
local function sharers(lock, cursor)
  local shares = helper(lock, 'shares')
  if cursor ~= '0' or call('ZCARD', shares) > 100 then
    local allowed, page = pcall(call, 'HSCAN', helper(lock, 'tokens'), cursor, 'COUNT', 100)
    if allowed then
      local owners = {}
      for index = 1, #page[2], 2 do owners[#owners + 1] = page[2][index] end
      return owners, page[1]
    end
  end
  return call('ZRANGEBYSCORE', shares, '(' .. whole(now()), '+inf', 'LIMIT', 0, 1000), '0'
end

-- Returns { live waiters, where to go on counting or -1, the next cursor or '0', holder, ... }. A holder is
-- { kind, when it ends, token, owner }, with a turn's first and last token after that, or {} for another client.
-- A from of -1, or a cursor of '', skips that part.
function steps.inspect(lock, from, cursor)
  local state, value = { 0, -1, '0' }, cursor ~= '' and call('GET', lock)
  if from >= 0 then state[1], state[2] = countWaiting(lock, from) end
  local token, owner = exclusiveHolder(value)
  if token then
    local kept = keptAs(lock, token, owner)
    state[4] = { kept or 'exclusive', now() + call('PTTL', lock), token, owner }
    local own, first, last = match(call('HGET', helper(lock, 'tokens'), 'turn') or '', '^(%d+) (%d+) (%d+)')
    if tonumber(own) == token then state[4][5], state[4][6] = tonumber(first), tonumber(last) end
  elseif hasShares(value) then
    local owners
    owners, state[3] = sharers(lock, cursor)
    for _, sharer in ipairs(owners) do
      local expiry = tonumber(call('ZSCORE', helper(lock, 'shares'), sharer)) or 0
      local shareToken = expiry > now() and tonumber(call('HGET', helper(lock, 'tokens'), sharer))
      if shareToken then state[#state + 1] = { value:sub(5), expiry, shareToken, sharer } end
    end
  elseif value then
    state[4] = {}
  end
  return state
end

-- Writes, so that it fails wherever a grant would.
function steps.ping(lock)
  call('EXISTS', lock, helper(lock, 'queue'))
  call('SET', KEYS[1], whole(nextToken()))
  return lastToken
end

-- Tries each command that locks need, on a lock of no use, so that none is found missing under contention.
function steps.rehearse(lock)
  local set, hash = helper(lock, 'shares'), helper(lock, 'tokens')
  return tryCommands({
    { 'EXISTS', lock }, { 'GET', lock }, { 'PTTL', lock }, { 'PEXPIRE', lock, 1 }, { 'PEXPIREAT', lock, 1 },
    { 'SET', lock, '', 'XX', 'PX', 1 }, { 'ZADD', set, 1, '' }, { 'ZCARD', set }, { 'ZSCORE', set, '' },
    { 'ZCOUNT', set, 0, 1 }, { 'ZRANGE', set, 0, 1 }, { 'ZRANGEBYSCORE', set, 0, 1 }, { 'ZREM', set, '' },
    { 'HSET', hash, '', '' }, { 'HGET', hash, '' }, { 'HDEL', hash, '' },
    { 'DEL', lock, set, hash },
  })
end

-- Given a record, stores it if the field still has the expected one, and returns 1. Otherwise returns { now, stored }.
function steps.swap(hash, field, expected, record)
  local stored = call('HGET', hash, field) or ''
  if not record or stored ~= expected then return { now(), stored } end
  -- A full server takes the HSET once the script has tried another write.
  if stored ~= '' then call('HDEL', hash, '') end
  call('HSET', hash, field, record)
  return 1
end

-- The same for a worker slot that is not the caller's, whose holder may yet put its record back.
function steps.swapIfOpen(...)
  return isClosedToCaller and 0 or steps.swap(...)
end

-- Returns { the next cursor or '0', { field, record, ... } }.
function steps.records(hash, cursor)
  return call('HSCAN', hash, cursor, 'COUNT', 100)
end
`;
