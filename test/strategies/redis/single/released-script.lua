-- The script of redis() in commit 0ce8195, as that release sends it. Never change it.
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

local lastToken, granted

-- Following the clock keeps tokens growing when the server restarts empty.
local function nextToken()
  lastToken = (lastToken or math.max(micros() - 1, tonumber(call('GET', KEYS[1])) or 0)) + 1
  return lastToken
end

local function finish()
  if granted then call('SET', KEYS[1], whole(lastToken)) end
  return replies
end

local queues = {}
for index = 1, #batch do
  local step = batch[index]
  if not (step[1] == 'acquire' and not step[6] or step[1] == 'release' and (step[3] or 0) == 0) then break end
  queues[index] = before .. KEYS[index + 1] .. after .. 'queue'
end
if queues[1] and attempt('EXISTS', unpack(queues)) == 0 then
  for index = 1, #queues do
    local step, lock = batch[index], KEYS[index + 1]
    if step[1] == 'acquire' then
      local set = attempt('SET', lock, format('nd1 %d %s:%s', nextToken(), step[2], caller), 'NX', 'PX', step[3])
      if not set or set.err then break end
      granted, replies[index] = true, lastToken
    else
      local value = attempt('GET', lock)
      if type(value) ~= 'string' or not value:find(' ' .. step[2] .. ':' .. caller, 1, true) then break end
      call('DEL', lock)
      replies[index] = 0
    end
  end
  if #replies == #batch then return finish() end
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

local SHARED, LIMITED = 'nd1 shared', 'nd1 limited'

local function lastScore(set)
  return tonumber(call('ZRANGE', set, -1, -1, 'WITHSCORES')[2])
end

local function hasShares(value)
  return value == SHARED or value == LIMITED
end

local function exclusiveHolder(value)
  local token, owner = match(value or '', '^nd1 (%d+) (.*)')
  return token and tonumber(token), owner
end

-- The token with which owner holds the lock, if it does.
local function tokenOf(lock, value, owner)
  if hasShares(value) then
    local leaseEnd = tonumber(call('ZSCORE', helper(lock, 'shares'), owner))
    return leaseEnd and leaseEnd > now() and tonumber(call('HGET', helper(lock, 'tokens'), owner))
  end
  local token, holder = exclusiveHolder(value)
  return holder == owner and token
end

local function setHolder(lock, token, owner, ms)
  call('SET', lock, format('nd1 %d %s', token, owner), 'PX', whole(ms))
end

local function dropShare(lock, owner)
  call('ZREM', helper(lock, 'shares'), owner)
  call('HDEL', helper(lock, 'tokens'), owner)
end

-- Makes the lock last exactly as long as its longest share.
local function fitToShares(lock)
  local shares, tokens = helper(lock, 'shares'), helper(lock, 'tokens')
  for _, owner in ipairs(call('ZRANGEBYSCORE', shares, '-inf', whole(now()), 'LIMIT', 0, 8)) do
    dropShare(lock, owner)
  end
  local last = lastScore(shares)
  if not last or last <= now() then
    return call('DEL', lock, shares, tokens)
  end
  for _, key in ipairs({ lock, shares, tokens }) do
    call('PEXPIREAT', key, whole(last))
  end
end

local function leaseShare(lock, owner, ttl)
  call('ZADD', helper(lock, 'shares'), whole(now() + tonumber(ttl) + 1), owner)
  fitToShares(lock)
end

-- Has the owner's grant last for ms more. Returns its token, or nothing if it has none.
local function extend(lock, value, owner, ms)
  local token = tokenOf(lock, value, owner)
  if not token then return nil end
  -- Some servers let a key expire in the middle of a script.
  if not hasShares(value) then return call('PEXPIRE', lock, ms) == 1 and token end
  writeEvenIfFull(lock)
  leaseShare(lock, owner, ms)
  return call('EXISTS', lock) == 1 and token
end

-- Whether the present holders leave room for a request.
local function allows(lock, value, kind, limit)
  if value == LIMITED and kind == 'limited' then
    return call('ZCOUNT', helper(lock, 'shares'), '(' .. whole(now()), '+inf') < tonumber(limit)
  end
  return not value or (value == SHARED and kind == 'shared')
end

local function grant(lock, owner, ttl, kind)
  local token = nextToken()
  if kind == 'exclusive' then
    setHolder(lock, token, owner, tonumber(ttl))
  else
    if call('SET', lock, 'nd1 ' .. kind, 'NX', 'PX', ttl) then
      call('DEL', helper(lock, 'shares'), helper(lock, 'tokens'))
    end
    call('HSET', helper(lock, 'tokens'), owner, whole(token))
    leaseShare(lock, owner, ttl)
  end
  granted = true
  return token
end

local budget, GRANT_COST = 4000, 40
local lastReply = #batch

local function isSeen(lock, name)
  return (tonumber(call('ZSCORE', helper(lock, 'seen'), name)) or 0) > now()
end

local function processOf(entry)
  return match(entry, '^[^:]*:(.*)')
end

-- Returns 'listens', 'polls' or 'gone'. A killed process has stopped listening or polling. A frozen one hasn't been seen.
local function presenceOf(lock, process)
  if process == caller then return 'listens' end
  if not isSeen(lock, process) then return 'gone' end
  local pollsUntil = tonumber(call('ZSCORE', helper(lock, 'seen'), 'polls:' .. process))
  if pollsUntil and pollsUntil > now() then return 'polls' end
  local listening = isSeenListening(process)
  if listening then return 'listens' end
  -- The caller may have fewer rights than that process, which then finds its turn at its next look.
  return listening == nil and not pollsUntil and 'polls' or 'gone'
end

-- Forgets processes that are no longer seen, and returns whether there were any.
local function forgetUnseen(lock)
  local seen, found = helper(lock, 'seen'), false
  for _, name in ipairs(call('ZRANGEBYSCORE', seen, '-inf', whole(now()), 'LIMIT', 0, 1000)) do
    local poller = match(name, '^polls:(.*)')
    if not (poller and isSeen(lock, poller)) then call('ZREM', seen, name) end
    found = found or not poller
  end
  return found
end

-- An expiry wakes nobody. A process looks again within a third of the time for which it is seen, so those who
-- would sleep through the end of a lease of ms are told.
local function announceExpiry(lock, ms)
  for _, process in ipairs(call('ZRANGEBYSCORE', helper(lock, 'seen'), whole(now() + 3 * ms), '+inf')) do
    if not match(process, '^polls:') then publish(process, format('0 %d ', ms) .. lock) end
  end
end

-- Returns the entries that follow the score from, and the score to go on from, or -1 at the end of the queue.
local function pageOf(queue, from)
  local size = math.max(budget, 16)
  local entries = call('ZRANGEBYSCORE', queue, '(' .. whole(from), '+inf', 'LIMIT', 0, whole(size))
  budget = budget - #entries
  return entries, #entries == size and tonumber(call('ZSCORE', queue, entries[size])) or -1
end

-- Removes the entries of processes that are no longer seen from one page of the queue. Returns where to go on.
local function sweep(lock, from)
  local queue, present, dead = helper(lock, 'queue'), {}, {}
  local entries, onward = pageOf(queue, from)
  for _, entry in ipairs(entries) do
    local process = processOf(entry)
    if present[process] == nil then
      present[process] = isSeen(lock, process)
      -- Its next look then tells it that its places are gone.
      if not present[process] then call('ZREM', helper(lock, 'seen'), process) end
    end
    if not present[process] then dead[#dead + 1] = entry end
  end
  if dead[1] then call('ZREM', queue, unpack(dead)) end
  return onward
end

local function isAnyoneLeft(lock)
  for _, process in ipairs(call('ZRANGEBYSCORE', helper(lock, 'seen'), '(' .. whole(now()), '+inf')) do
    if not match(process, '^polls:') and presenceOf(lock, process) ~= 'gone' then return true end
  end
  return false
end

-- Removes the dead from the head of the queue, as far as the budget goes.
local function dropDeadHead(lock)
  local queue, gone, size = helper(lock, 'queue'), {}, 16
  if call('ZCARD', queue) > size and not isAnyoneLeft(lock) then
    if not pcall(call, 'UNLINK', queue) then call('DEL', queue) end
    return
  end
  repeat
    local dead = {}
    for _, entry in ipairs(call('ZRANGE', queue, 0, whole(size - 1))) do
      local process = processOf(entry)
      if not gone[process] then
        if presenceOf(lock, process) ~= 'gone' then break end
        gone[process] = call('ZREM', helper(lock, 'seen'), process)
      end
      dead[#dead + 1] = entry
    end
    if dead[1] then call('ZREM', queue, unpack(dead)) end
    local more = #dead == size
    budget = budget - #dead - GRANT_COST
    size = math.min(8 * size, budget)
  until not more or size <= 0
end

local function handOver(lock, id, process, ttl, kind)
  local message = format('%s %d ', id, grant(lock, id .. ':' .. process, ttl, kind)) .. lock
  if process ~= caller then return publish(process, message) end
  lastReply = lastReply + 1
  replies[lastReply] = message
end

-- Hands the lock on from the head of the queue, dropping the dead. A process that polls takes its turn itself, so a
-- dead one never gets a whole lease. Returns true if it stopped to let other scripts in.
local function advance(lock)
  local queue, shortest, unfinished = helper(lock, 'queue'), math.huge, false
  local turns = 0
  while true do
    local value = call('GET', lock)
    if value and not hasShares(value) then break end
    local head = call('ZRANGE', queue, 0, 1)
    if not head[1] then
      call('DEL', helper(lock, 'seen'))
      break
    end
    turns = turns + 1
    unfinished = turns > 2 and budget <= 0
    if unfinished then break end
    local kind, limit, ttl, id, process = match(head[1], '^(%a+) (%d+) (%d+) (%d+):(.*)')
    local presence = presenceOf(lock, process)
    if presence == 'gone' then
      dropDeadHead(lock)
    elseif not allows(lock, value, kind, limit) then
      break
    elseif presence == 'polls' then
      publish(process, '0 0 ' .. lock)
      break
    else
      call('ZREM', queue, head[1])
      handOver(lock, id, process, ttl, kind)
      if not head[2] then
        call('DEL', helper(lock, 'seen'))
        return false
      end
      budget, shortest = budget - GRANT_COST, math.min(shortest, tonumber(ttl))
      if kind == 'exclusive' then break end
    end
  end
  if shortest < math.huge then announceExpiry(lock, shortest) end
  return unfinished
end

-- When a waiter should look again: at the next expiry, or soon behind another client, whose release wakes nobody.
local function nextLook(lock, value)
  if hasShares(value) then
    local first = call('ZRANGEBYSCORE', helper(lock, 'shares'), '(' .. whole(now()), '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
    return (tonumber(first[2]) or now()) - now() + 1
  end
  local left = call('PTTL', lock)
  if value and match(value, '^nd1 ') and left >= 0 then return left + 1 end
  return left >= 0 and math.min(left + 1, 400) or 400
end

-- Has the caller count as waiting for about seenFor ms, and as polling for pollFor. Returns whether it was seen before.
local function markSeen(lock, seenFor, pollFor, isNewQueue)
  local seen, wanted = helper(lock, 'seen'), now() + seenFor
  local known = tonumber(call('ZSCORE', seen, caller)) or 0
  if pollFor > 0 then call('ZADD', seen, whole(now() + pollFor), 'polls:' .. caller) end
  -- A little less will do, which spares most writes. With any more, a frozen process would outlast its grant and get another.
  local isDue = known < wanted - 100
  if isDue then call('ZADD', seen, whole(wanted), caller) end
  if isDue or isNewQueue then
    local allGone = whole(lastScore(seen))
    call('PEXPIREAT', helper(lock, 'queue'), allGone)
    call('PEXPIREAT', seen, allGone)
  end
  return known > now()
end

-- Returns the token of a new grant, or { 'held', token }, { 'busy' }, { 'again' }, or
--   { 'queued', ms to the next look, 1 if no message would reach the caller, where to go on sweeping or -1 }.
-- It is 'joined' instead of 'queued' if the caller's other places may be gone. With no seenFor, it only tries.
local function acquire(isLook, lock, id, ttl, seenFor, pollFor, kind, limit)
  local owner, queue = id .. ':' .. caller, helper(lock, 'queue')
  pollFor, kind, limit = pollFor or 0, kind or 'exclusive', limit or '1'
  local value, unfinished = call('GET', lock), false
  local last = lastScore(queue)
  if last and (not value or hasShares(value)) then
    unfinished = advance(lock)
    value, last = call('GET', lock), lastScore(queue)
  end
  local token = extend(lock, value, owner, ttl)
  if token then return { 'held', token } end
  if not last and allows(lock, value, kind, limit) then return grant(lock, owner, ttl, kind) end
  if seenFor == 0 then return { unfinished and 'again' or 'busy' } end

  if isLook then writeEvenIfFull(queue) end
  local entry = kind .. ' ' .. limit .. ' ' .. ttl .. ' ' .. owner
  local added = call('ZADD', queue, 'NX', whole((last or 0) + 1), entry) == 1
  local unheard = not isSeenListening(caller)
  if unheard then pollFor = math.max(pollFor, 2000) end
  local joined = not markSeen(lock, seenFor, pollFor, not last) or (isLook and added)
  local someLeft = (joined or isLook) and forgetUnseen(lock)
  return {
    joined and 'joined' or 'queued',
    unfinished and 0 or nextLook(lock, value),
    unheard and 1 or 0,
    someLeft and sweep(lock, 0) or -1,
  }
end

function steps.acquire(...)
  return acquire(false, ...)
end

-- The same for a request that should have its place already.
function steps.look(...)
  return acquire(true, ...)
end

steps.sweep = sweep

-- Returns the token. If the lock isn't this owner's, it returns 0, or { 'revoked' } or { 'lease' }.
function steps.renew(lock, id, ttl, keepFor)
  local value, isKept = call('GET', lock), keepFor and keepFor > tonumber(ttl)
  local token = extend(lock, value, id .. ':' .. caller, isKept and whole(keepFor) or ttl)
  if not token then
    for _, state in ipairs({ 'revoked', 'lease' }) do
      if tokenOf(lock, value, id .. ':' .. state .. ':' .. caller) then return { state } end
    end
    return 0
  end
  if isKept then
    call('HSET', helper(lock, 'tokens'), whole(token), whole(now() + tonumber(ttl) + 1))
    call('PEXPIRE', helper(lock, 'tokens'), whole(keepFor))
  elseif keepFor then
    call('DEL', helper(lock, 'tokens'))
  end
  return token
end

-- Removes the owner's grant, leaving the key taken for keepFor ms if given, or else its place, if the request is given.
-- Returns 1 if it must be called again.
function steps.release(lock, id, keepFor, ttl, kind, limit)
  local owner, value, queue = id .. ':' .. caller, call('GET', lock), helper(lock, 'queue')
  local token = tokenOf(lock, value, owner)
  if not token then
    local left = kind and call('ZREM', queue, kind .. ' ' .. limit .. ' ' .. ttl .. ' ' .. owner) == 1
    if left and call('EXISTS', queue) == 0 then call('DEL', helper(lock, 'seen')) end
    owner, keepFor = id .. ':revoked:' .. caller, 0
    token = tokenOf(lock, value, owner)
  end
  if token and hasShares(value) then
    dropShare(lock, owner)
    fitToShares(lock)
  elseif token and (keepFor or 0) > 0 then
    call('DEL', helper(lock, 'tokens'))
    -- No request has the id 0, so a renewal that arrives late can't extend it.
    setHolder(lock, token, '0:' .. caller, keepFor)
    announceExpiry(lock, keepFor)
  elseif token then
    call('DEL', lock, helper(lock, 'tokens'))
  end
  return advance(lock) and 1 or 0
end

-- Every run makes its functions anew, so these are only made when a step needs them.
for index = #replies + 1, #batch do
  if not steps[batch[index][1]] then
    
-- Returns the request's id, 'revoked' or 'lease' if it is either, and the process.
local function partsOf(owner)
  local id, rest = match(owner, '^(%d+):(.*)')
  local state, process = match(rest or '', '^(%l+):(.*)')
  return id, state, process or rest
end

-- When the exclusive holder's own lease ends, if holdAtLeast has the key outlast it.
local function ownLeaseEnd(lock, token)
  return tonumber(call('HGET', helper(lock, 'tokens'), whole(token)))
end

-- Returns 'lease' or 'holdAtLeast' if no process holds the key, which is only kept taken.
local function keptAs(lock, token, owner)
  local id, state = partsOf(owner)
  if state == 'lease' then return state end
  if id == '0' or (ownLeaseEnd(lock, token) or math.huge) <= now() then return 'holdAtLeast' end
  return nil
end

-- Frees a key that no process holds. The waiters finish what this script doesn't.
local function free(lock)
  call('DEL', lock, helper(lock, 'tokens'))
  if advance(lock) then announceExpiry(lock, 0) end
end

-- Returns 1, or 0 if the lock isn't this owner's.
function steps.storeResult(lock, id, result, ms)
  if not tokenOf(lock, call('GET', lock), id .. ':' .. caller) then return 0 end
  writeEvenIfFull(lock)
  call('SET', helper(lock, 'result'), result, 'PX', whole(ms))
  return 1
end

function steps.readResult(lock)
  return { call('GET', helper(lock, 'result')) or nil }
end

function steps.deleteResult(lock)
  return call('DEL', helper(lock, 'result'))
end

-- Returns 1, or 0 if the lock isn't this owner's. A repeat writes too, since replicas confirm only a write.
function steps.becomeLease(lock, id, ms)
  local value, lease = call('GET', lock), id .. ':lease:' .. caller
  local token = tokenOf(lock, value, id .. ':' .. caller)
  if not token and not tokenOf(lock, value, lease) then return 0 end
  writeEvenIfFull(lock)
  if token then
    setHolder(lock, token, lease, ms)
    announceExpiry(lock, ms)
  end
  return 1
end

-- Returns 1, or 0 if the key doesn't have the lease with that token.
function steps.changeLease(lock, token, ms)
  if match(call('GET', lock) or '', '^nd1 (%d+) %d+:lease:') ~= token then return 0 end
  if ms == 0 then
    free(lock)
  elseif call('PEXPIRE', lock, whole(ms)) == 1 then
    announceExpiry(lock, ms)
  else
    return 0
  end
  return 1
end

-- Marks the holder that inspect has shown, and tells it. Its lease stands until it lets go.
function steps.revoke(lock, token, owner)
  local value, id, _, process = call('GET', lock), partsOf(owner)
  local revoked = id .. ':revoked:' .. process
  token = tonumber(token)
  writeEvenIfFull(lock)
  if hasShares(value) then
    if tokenOf(lock, value, owner) ~= token then return 1 end
    local leaseEnd = tonumber(call('ZSCORE', helper(lock, 'shares'), owner))
    dropShare(lock, owner)
    call('ZADD', helper(lock, 'shares'), whole(leaseEnd), revoked)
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
    local leaseEnd = ownLeaseEnd(lock, token)
    if leaseEnd then left = leaseEnd - now() end
    if left < 0 then return 'it has no expiry, so a holder that is out of reach would never lose it' end
    call('DEL', helper(lock, 'tokens'))
    setHolder(lock, token, revoked, left + 1)
    if leaseEnd then announceExpiry(lock, left + 1) end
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
-- { kind, when it ends, token, owner }, or {} for another client. A from of -1, or a cursor of '', skips that part.
function steps.inspect(lock, from, cursor)
  local state, value = { 0, -1, '0' }, cursor ~= '' and call('GET', lock)
  if from >= 0 then state[1], state[2] = countWaiting(lock, from) end
  local token, owner = exclusiveHolder(value)
  if token then
    local kept = keptAs(lock, token, owner)
    state[4] = { kept or 'exclusive', now() + call('PTTL', lock), token, owner }
  elseif hasShares(value) then
    local owners
    owners, state[3] = sharers(lock, cursor)
    for _, sharer in ipairs(owners) do
      local leaseEnd = tonumber(call('ZSCORE', helper(lock, 'shares'), sharer)) or 0
      local shareToken = leaseEnd > now() and tonumber(call('HGET', helper(lock, 'tokens'), sharer))
      if shareToken then state[#state + 1] = { value:sub(5), leaseEnd, shareToken, sharer } end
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

-- Given a record, stores it if the slot still has the expected one, and returns 1. Otherwise returns { now, stored }.
function steps.swap(workers, slot, expected, record)
  local stored = call('HGET', workers, slot) or ''
  if not record or stored ~= expected then return { now(), stored } end
  -- A full server takes the HSET once the script has tried another write.
  if stored ~= '' then call('HDEL', workers, '') end
  call('HSET', workers, slot, record)
  return 1
end

    break
  end
end
runSteps()
return finish()
