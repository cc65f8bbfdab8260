-- The script of redlock() in commit 0ce8195, as that release sends it. Never change it.
local call, attempt, format, match = redis.call, redis.pcall, string.format, string.match
local unpack = table.unpack or unpack
local caller, before, after = ARGV[2], ARGV[3], ARGV[4]
local batch, replies = cjson.decode(ARGV[1]), {}

local function whole(number)
  return format('%d', number)
end

local clock

-- The time in microseconds, read once. Without TIME, it follows from what is left of an expiry in the year 2109.
local function micros()
  if clock then return clock end
  local allowed, time = pcall(call, 'TIME')
  if allowed then
    clock = tonumber(time[1]) * 1000000 + tonumber(time[2])
  else
    local counter = call('GET', KEYS[1])
    if not counter then call('SET', KEYS[1], '0') end
    call('PEXPIREAT', KEYS[1], '4400000000000')
    clock = (4400000000000 - call('PTTL', KEYS[1])) * 1000
    call('SET', KEYS[1], counter or '0')
  end
  return clock
end

local steps = {}

local function now()
  return math.floor(micros() / 1000)
end

local function helper(lock, name)
  return before .. lock .. after .. name
end

-- Returns how many listeners this server knows to have got the message, or nothing if it may not be sent.
local function publish(process, message)
  local sent, count = pcall(call, 'PUBLISH', 'nestjs-distributed:' .. process, message)
  return sent and tonumber(count) or nil
end

local listeners = {}

-- Whether a script can see that a process listens, or nil if it may not look. Behind a proxy it may see no listener,
-- even though messages arrive.
local function isSeenListening(process)
  if listeners[process] == nil then
    local allowed, counts = pcall(call, 'PUBSUB', 'NUMSUB', 'nestjs-distributed:' .. process)
    local count = allowed and tonumber(counts[2]) or nil
    listeners[process] = count ~= 0 and count or publish(process, '') or count or false
  end
  if listeners[process] then return listeners[process] > 0 end
  return nil
end

-- A full server refuses SET and ZADD only as a script's first write. A holder's step makes this write first.
local function writeEvenIfFull(lock)
  local left = call('PTTL', lock)
  if left >= 0 then call('PEXPIRE', lock, whole(left + 1)) end
end

-- Returns 1, or an error that names those of the commands that a script may not run.
local function tryCommands(commands)
  local missing, cause = {}, nil
  for _, command in ipairs(commands) do
    local allowed, problem = pcall(call, unpack(command))
    if not allowed then
      missing[#missing + 1], cause = command[1], type(problem) == 'table' and problem.err or tostring(problem)
    end
  end
  return cause and 'scripts may not run ' .. table.concat(missing, ', ') .. ': ' .. cause or 1
end

-- Runs the steps that have no reply yet. One that fails has its error as its reply, and doesn't stop the others.
local function runSteps()
  for index = #replies + 1, #batch do
    local step = batch[index]
    local ok, reply = pcall(steps[step[1]], KEYS[index + 1], unpack(step, 2))
    replies[index] = ok and reply or (type(reply) == 'table' and reply.err or tostring(reply))
  end
end

local marker, maxTtl = KEYS[#KEYS], tonumber(ARGV[5])
local since, origin

local function startLife(newOrigin)
  since, origin = now(), newOrigin
  local id = redis.sha1hex(caller .. whole(micros()))
  call('HSET', marker, 'id', id, 'since', whole(since), 'origin', origin, 'founders', '')
end

local function readLife()
  if since then return end
  local fields = call('HMGET', marker, 'since', 'origin')
  since, origin = tonumber(fields[1]), fields[2]
  if not since then
    startLife('unknown')
  elseif since > now() then
    -- The clock has stepped back, which must not prolong the quarantine.
    since = now()
    call('HSET', marker, 'since', whole(since))
  end
end

-- Why this node has no vote, if it has none: a lock that it forgot may still be held.
local function quarantine()
  readLife()
  local left = since + maxTtl - now()
  if left > 0 then
    return origin == 'unknown' and format('it is empty, and has no vote for another %d ms, unless all nodes turn out to be new', left)
      or format('it may have lost data, and has no vote for another %d ms', left)
  end
  -- A node that has voted is evidence that the set isn't new.
  if origin == 'unknown' then
    origin = 'latecomer'
    call('HSET', marker, 'origin', origin)
  end
end

local counter, counterRaised

local function lastToken()
  counter = counter or tonumber(call('GET', KEYS[1])) or 0
  return counter
end

local function recordToken(token)
  if tonumber(token) > lastToken() then counter, counterRaised = tonumber(token), true end
end

-- Writes, so that it fails wherever a grant would.
function steps.ping()
  recordToken(lastToken() + 1)
  return quarantine() or 1
end

-- Returns 1 if the node has a vote.
function steps.votes()
  return quarantine() or 1
end

-- Opens each connection. A server that has restarted may have loaded old data, unless it is durable.
function steps.greet(_, run, durable)
  readLife()
  local lastRun = call('HGET', marker, 'run')
  if run ~= '' and run ~= lastRun then
    if lastRun and not durable then startLife(origin == 'unknown' and origin or 'latecomer') end
    call('HSET', marker, 'run', run)
  end
  local fields = call('HMGET', marker, 'id', 'founders')
  return { fields[1], origin, fields[2], lastToken(), micros() }
end

-- Decides the origin of the life with that id, once: it is a founder if founders are given. Passes a token on too.
function steps.settle(_, id, founders, token)
  readLife()
  recordToken(token)
  if origin ~= 'unknown' or call('HGET', marker, 'id') ~= id then return 0 end
  since, origin = founders == '' and since or 0, founders == '' and 'latecomer' or 'founder'
  call('HSET', marker, 'since', whole(since), 'origin', origin, 'founders', founders)
  return 1
end

-- For how many ms a free lock is saved for the process whose turn it is.
local PATIENCE = 500

local function comesFirst(a, b)
  return a.rank < b.rank or (a.rank == b.rank and a.process < b.process)
end

local function remember(lock, waiter)
  local entry = format('%d %d %d%s', waiter.rank, waiter.count, waiter.goneAt, waiter.polls and ' polls' or '')
  return call('HSET', helper(lock, 'waiters'), waiter.process, entry)
end

local function forget(lock, process)
  return call('HDEL', helper(lock, 'waiters'), process)
end

-- The waiting processes in order. Each chooses its own rank, so all nodes agree on who is first.
local function waitersOf(lock)
  local fields, waiters = call('HGETALL', helper(lock, 'waiters')), {}
  for index = 1, #fields, 2 do
    local rank, count, goneAt, polls = match(fields[index + 1], '^(%d+) (%d+) (%d+)(.*)')
    rank, count, goneAt = tonumber(rank), tonumber(count), tonumber(goneAt)
    if goneAt > now() then
      waiters[#waiters + 1] = { process = fields[index], rank = rank, count = count, goneAt = goneAt, polls = polls ~= '' }
    else
      forget(lock, fields[index])
    end
  end
  table.sort(waiters, comesFirst)
  return waiters
end

-- Tells a process to look within ms. One that has stopped listening loses its place.
local function tell(lock, waiter, ms)
  if waiter.polls or publish(waiter.process, whole(ms) .. ' ' .. lock) ~= 0 then return true end
  forget(lock, waiter.process)
end

-- Offers a lock that is free in ms to the first process that is ahead of the caller's rank. The second one looks in
-- case the first is frozen. Returns for how long the offer stands, or nothing if nobody is ahead.
local function offer(lock, ms, rank)
  local own, stands = { rank = tonumber(rank) or math.huge, process = caller }, nil
  for _, waiter in ipairs(waitersOf(lock)) do
    if waiter.process == caller then
      if not rank then break end
    elseif not comesFirst(waiter, own) then
      break
    elseif stands then
      if tell(lock, waiter, stands) then break end
    elseif tell(lock, waiter, ms) then
      stands = math.min(waiter.goneAt - now(), ms + PATIENCE)
      waiter.goneAt = now() + stands
      remember(lock, waiter)
    end
  end
  return stands
end

local function msUntilTurn(lock, rank)
  local value = call('GET', lock)
  if not value then return offer(lock, 0, rank) or 0 end
  local left = call('PTTL', lock)
  if left >= 0 and match(value, '^nd1 ') then return left + 1 end
  -- Another client's release wakes nobody.
  return left >= 0 and math.min(left + 1, 400) or 400
end

-- Notes for ms that count callers of this process wait. Returns { in how many ms it may be their turn, 1 if the
-- process wasn't noted before }.
function steps.wait(lock, rank, count, ms, polls)
  if count == 0 then
    if forget(lock, caller) == 1 and not call('GET', lock) then offer(lock, 0) end
    return { 0, 0 }
  end
  local refusal = quarantine()
  if refusal then return refusal end
  local waiters = helper(lock, 'waiters')
  local isNew = remember(lock, { process = caller, rank = tonumber(rank), count = count, goneAt = now() + ms, polls = polls })
  if call('PTTL', waiters) < ms then call('PEXPIRE', waiters, whole(ms)) end
  -- Each newcomer clears the dead away, so they can't pile up behind a holder that stays.
  if isNew == 1 then waitersOf(lock) end
  return { msUntilTurn(lock, rank), isNew }
end

local function countWaiting(lock)
  local count = 0
  for _, waiter in ipairs(waitersOf(lock)) do
    if waiter.polls or isSeenListening(waiter.process) ~= false then count = count + waiter.count end
  end
  return count
end

local function store(lock, token, owner, ms)
  call('SET', lock, 'nd1 ' .. token .. ' ' .. owner, 'PX', ms)
end

-- The token and the owner in a lock's value. Another client's has neither.
local function parse(value)
  return match(value or '', '^nd1 (%d+) (.*)')
end

-- Returns { 0, what is in the way } or { 1, token, clock }. The token is the proposed one if that has been recorded.
-- Otherwise it is a higher one, which the caller must write back.
function steps.acquire(lock, id, ttl, proposed, rank)
  local refusal = quarantine()
  if refusal then return refusal end
  local value = call('GET', lock)
  if not value then
    if offer(lock, 0, rank) then return { 0, 'a waiter' } end
    store(lock, proposed, id .. ':' .. caller, ttl)
  elseif select(2, parse(value)) ~= id .. ':' .. caller then
    return { 0, string.sub(value, 1, 200) }
  end
  -- When nodes have forgotten their tokens, their clocks stand in. So a token lags by a small part of maxTtl at most.
  if tonumber(proposed) <= math.max(lastToken(), micros() - math.min(maxTtl * 200, 1000000)) then
    return { 1, math.max(lastToken() + 1, micros()), micros() }
  end
  recordToken(proposed)
  return { 1, tonumber(proposed), micros() }
end

-- Renews the lease and records its token. Returns 1, or 0 if the lock isn't the caller's here.
function steps.extend(lock, id, ttl, token)
  local stored, owner = parse(call('GET', lock))
  if owner ~= id .. ':' .. caller then return owner == id .. ':revoked:' .. caller and 2 or 0 end
  -- A full server takes this write, and any that follow it.
  call('PEXPIRE', lock, ttl)
  if stored ~= token then store(lock, token, owner, ttl) end
  recordToken(token)
  return 1
end

-- Copies a lock that is held to this node. Returns 1 if it is here now.
function steps.spread(lock, id, ttl, token)
  if call('GET', lock) then return steps.extend(lock, id, ttl, token) end
  if quarantine() then return 0 end
  store(lock, token, id .. ':' .. caller, ttl)
  recordToken(token)
  return 1
end

-- The key stays taken for keepFor ms, unless it was revoked. The caller wakes its own waiters.
function steps.release(lock, id, keepFor)
  local token, owner = parse(call('GET', lock))
  if owner == id .. ':revoked:' .. caller then
    keepFor = 0
  elseif owner ~= id .. ':' .. caller then
    return 0
  end
  if keepFor > 0 then
    writeEvenIfFull(lock)
    -- No attempt has the id 0, so a renewal that arrives late can't extend it.
    store(lock, token, '0:' .. caller, whole(keepFor))
  else
    call('DEL', lock)
  end
  offer(lock, keepFor)
  return 1
end

-- Returns { how many wait }, followed by the lock's value and when it ends, if it has one.
function steps.inspect(lock)
  local refusal = quarantine()
  if refusal then return refusal end
  local value = call('GET', lock)
  if not value then return { countWaiting(lock) } end
  return { countWaiting(lock), string.sub(value, 1, 500), now() + call('PTTL', lock) }
end

-- Marks the attempt that inspect has shown, and tells it. Its lease stands until it lets go. Returns 1.
function steps.revoke(lock, token, id, process)
  local stored, owner = parse(call('GET', lock))
  local revoked = id .. ':revoked:' .. process
  if owner == '0:' .. process then
    if stored ~= token then return 1 end
    call('DEL', lock)
    -- As no waiter of the caller's own knows of this, it is told like any other.
    if not offer(lock, 0) then publish(caller, '0 ' .. lock) end
  elseif owner == id .. ':' .. process or owner == revoked then
    writeEvenIfFull(lock)
    local left = call('PTTL', lock)
    if left == -1 then return 'it has no expiry, so a holder that is out of reach would never lose it' end
    if left >= 0 then store(lock, stored, revoked, whole(left + 1)) end
    publish(process, 'revoked ' .. id)
  end
  return 1
end

-- Tries each command that locks need, on a lock of no use, so that none is found missing under contention.
function steps.rehearse(lock)
  local hash = helper(lock, 'waiters')
  return tryCommands({
    { 'DEL', lock }, { 'GET', lock }, { 'PTTL', lock }, { 'PEXPIRE', lock, 1 }, { 'SET', lock, '', 'XX', 'PX', 1 },
    { 'HSET', hash, '', '' }, { 'HGET', hash, '' }, { 'HMGET', hash, '' }, { 'HGETALL', hash }, { 'HDEL', hash, '' },
  })
end

local function slotOf(slots, slot)
  local promised, accepted, life, state = match(call('HGET', slots, slot) or '0 0 0 ', '^(%d+) (%d+) (%d+) (.*)')
  return tonumber(promised), accepted, life, state
end

local function setSlot(slots, slot, ...)
  -- A full server takes the HSET once the script has tried another write.
  call('HDEL', slots, '')
  call('HSET', slots, slot, table.concat({ ... }, ' '))
end

-- Promises to ignore lower ballots. Returns { the ballot promised before, the accepted one, its state, intact, now }.
-- A slot is intact, 1, on a founder, and once it has been written in this life.
function steps.prepare(slots, slot, ballot)
  local refusal = quarantine()
  if refusal then return refusal end
  local promised, accepted, life, state = slotOf(slots, slot)
  if tonumber(ballot) > promised then setSlot(slots, slot, ballot, accepted, life, state) end
  return { promised, tonumber(accepted), state, tonumber(life) == since and 1 or 0, now() }
end

-- Only a node that still remembers this very promise accepts. Returns 1 if it did.
function steps.accept(slots, slot, ballot, state)
  readLife()
  if slotOf(slots, slot) ~= tonumber(ballot) then return 0 end
  setSlot(slots, slot, ballot, ballot, whole(since), state)
  return 1
end

runSteps()
if counterRaised then call('SET', KEYS[1], whole(counter)) end
return replies
