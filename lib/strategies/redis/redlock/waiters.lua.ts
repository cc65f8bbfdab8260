/** The processes that wait for a lock, and whose turn it is. */
export const WAITERS = `
-- For how many ms a free lock is saved for the process whose turn it is.
local TURN_TIMEOUT = 500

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

-- Tells a process to recheck within ms. One that has stopped listening loses its place.
local function tell(lock, waiter, ms)
  if waiter.polls or publish(waiter.process, whole(ms) .. ' ' .. lock) ~= 0 then return true end
  forget(lock, waiter.process)
end

-- Offers a lock that is free in ms to the first process that is ahead of the caller's rank. The second one rechecks in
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
      stands = math.min(waiter.goneAt - now(), ms + TURN_TIMEOUT)
      waiter.goneAt = now() + stands
      remember(lock, waiter)
    end
  end
  return stands
end

-- Notes for ms that count callers of this process wait. Returns { in how many ms it may be their turn, 1 if the
-- process wasn't noted before }.
function steps.wait(lock, rank, count, ms, polls)
  if count == 0 then
    if forget(lock, caller) == 1 and not call('GET', lock) then offer(lock, 0) end
    return { 0, 0 }
  end
  assertVote()
  local waiters = helper(lock, 'waiters')
  local isNew = remember(lock, { process = caller, rank = tonumber(rank), count = count, goneAt = now() + ms, polls = polls })
  if call('PTTL', waiters) < ms then call('PEXPIRE', waiters, whole(ms)) end
  -- Each newcomer clears the dead away, so they can't pile up behind a holder that stays.
  if isNew == 1 then waitersOf(lock) end
  local value = call('GET', lock)
  return { value and msUntilFree(lock, value) or offer(lock, 0, rank) or 0, isNew }
end

local function countWaiting(lock)
  local count = 0
  for _, waiter in ipairs(waitersOf(lock)) do
    if waiter.polls or isSeenListening(waiter.process) ~= false then count = count + waiter.count end
  end
  return count
end
`;
