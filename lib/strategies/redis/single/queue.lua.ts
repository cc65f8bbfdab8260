/** How many entries of queues one script goes through, give or take a few for each step. It takes a few milliseconds. */
const SCRIPT_BUDGET = 4000;

/** The part of the lock script that serves a lock's queue, and clears the dead from it. */
export const QUEUE = `
local budget, GRANT_COST = ${SCRIPT_BUDGET}, 40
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
  -- The caller may have fewer rights than that process, which then finds its turn at its next recheck.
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

-- Tells waiters that the lock expires in ms, since an expiry wakes nobody. A process rechecks within a third of the
-- time for which it is seen, so only those that are seen for three times as long need telling.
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
      -- Its next recheck then tells it that its places are gone.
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
-- dead one never gets a whole ttl. Returns true if it stopped to let other scripts in.
local function advance(lock)
  if isClosed then return false end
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

-- When a waiter should recheck. Behind shares, that is when the first of them expires.
local function nextRecheck(lock, value)
  if not hasShares(value) then return msUntilFree(lock, value) end
  local first = call('ZRANGEBYSCORE', helper(lock, 'shares'), '(' .. whole(now()), '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
  return (tonumber(first[2]) or now()) - now() + 1
end
`;
