/** The message that follows a node's replies while nobody knows whether it is new or has lost its data. */
export const UNDECIDED = 'undecided';

/**
 * What a node knows of itself: whether it may vote, and the highest token that it has recorded. It begins a new generation
 * whenever it may have lost data.
 */
export const QUARANTINE = `
local marker, maxTtl = KEYS[#KEYS], tonumber(ARGV[5])
local since, origin, isUndecided

local function startGeneration(newOrigin)
  since, origin = now(), newOrigin
  local id = redis.sha1hex(caller .. whole(micros()))
  call('HSET', marker, 'id', id, 'since', whole(since), 'origin', origin, 'founders', '')
end

local function readMarker()
  if since then return end
  local fields = call('HMGET', marker, 'since', 'origin')
  since, origin = tonumber(fields[1]), fields[2]
  if not since then
    startGeneration('unknown')
  elseif since > now() then
    -- The clock has stepped back, which must not prolong the quarantine.
    since = now()
    call('HSET', marker, 'since', whole(since))
  end
end

-- Why this node has no vote, if it has none: a lock that it forgot may still be held.
local function quarantine()
  readMarker()
  local left = since + maxTtl - now()
  if left > 0 then
    isUndecided = origin == 'unknown'
    return isUndecided and format('it is empty, and has no vote for another %d ms, unless all nodes turn out to be new', left)
      or format('it may have lost data, and has no vote for another %d ms', left)
  end
  -- A node that has voted is evidence that the set isn't new.
  if origin == 'unknown' then
    origin = 'latecomer'
    call('HSET', marker, 'origin', origin)
  end
end

-- Fails the step, with the reason as its reply, unless this node has a vote.
local function assertVote()
  local refusal = quarantine()
  if refusal then error(refusal, 0) end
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
  readMarker()
  local lastRun = call('HGET', marker, 'run')
  if run ~= '' and run ~= lastRun then
    if lastRun and durable ~= 1 then startGeneration(origin == 'unknown' and origin or 'latecomer') end
    call('HSET', marker, 'run', run)
  end
  local fields = call('HMGET', marker, 'id', 'founders')
  return { fields[1], origin, fields[2], lastToken(), micros() }
end

-- Decides the origin of the generation with that id, once: it is a founder if founders are given. It also records a token.
function steps.settle(_, id, founders, token)
  readMarker()
  recordToken(token)
  if origin ~= 'unknown' or call('HGET', marker, 'id') ~= id then return 0 end
  since, origin = founders == '' and since or 0, founders == '' and 'latecomer' or 'founder'
  call('HSET', marker, 'since', whole(since), 'origin', origin, 'founders', founders)
  return 1
end
`;
