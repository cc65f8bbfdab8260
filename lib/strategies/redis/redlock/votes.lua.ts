/** What `extend` answers to a holder whose lock was revoked. */
export const REVOKED = 2;

/** One node's part in a lock: its vote, and what holders and operators do with it. */
export const VOTES = `
-- Returns { 0, what is in the way } or { 1, token, clock }. The token is the proposed one if that has been recorded.
-- Otherwise it is a higher one, which the caller must write back.
function steps.acquire(lock, id, ttl, proposed, rank)
  assertVote()
  local value = call('GET', lock)
  if not value then
    if offer(lock, 0, rank) then return { 0, 'a waiter' } end
    setHolder(lock, proposed, id .. ':' .. caller, ttl)
  elseif select(2, exclusiveHolder(value)) ~= id .. ':' .. caller then
    return { 0, string.sub(value, 1, 200) }
  end
  -- If the nodes forget their tokens, their clocks stand in. So a token may lag the clock by only a small part of maxTtl.
  if tonumber(proposed) <= math.max(lastToken(), micros() - math.min(maxTtl * 200, 1000000)) then
    return { 1, math.max(lastToken() + 1, micros()), micros() }
  end
  recordToken(proposed)
  return { 1, tonumber(proposed), micros() }
end

-- Renews the grant and records its token. Returns 1, or 0 if the lock isn't the caller's here.
function steps.extend(lock, id, ttl, token)
  local stored, owner = exclusiveHolder(call('GET', lock))
  if owner ~= id .. ':' .. caller then return owner == id .. ':revoked:' .. caller and ${REVOKED} or 0 end
  -- A full server takes this write, and any that follow it.
  call('PEXPIRE', lock, ttl)
  if stored ~= tonumber(token) then setHolder(lock, token, owner, ttl) end
  recordToken(token)
  return 1
end

-- Copies a lock that is held to this node. Returns 1 if it is here now.
function steps.spread(lock, id, ttl, token)
  if call('GET', lock) then return steps.extend(lock, id, ttl, token) end
  if quarantine() then return 0 end
  setHolder(lock, token, id .. ':' .. caller, ttl)
  recordToken(token)
  return 1
end

-- The key stays taken for keepFor ms, unless it was revoked. The caller wakes its own waiters.
function steps.release(lock, id, keepFor)
  local token, owner = exclusiveHolder(call('GET', lock))
  if owner == id .. ':revoked:' .. caller then
    keepFor = 0
  elseif owner ~= id .. ':' .. caller then
    return 0
  end
  if keepFor > 0 then
    writeEvenIfFull(lock)
    -- No attempt has the id 0, so a renewal that arrives late can't extend it.
    setHolder(lock, token, '0:' .. caller, keepFor)
  else
    call('DEL', lock)
  end
  offer(lock, keepFor)
  return 1
end

-- Returns { how many wait }, followed by the lock's value and when it ends, if it has one.
function steps.inspect(lock)
  assertVote()
  local value = call('GET', lock)
  if not value then return { countWaiting(lock) } end
  return { countWaiting(lock), string.sub(value, 1, 500), now() + call('PTTL', lock) }
end

-- Marks the attempt that inspect has shown, and tells it. Its grant stands until it lets go. Returns 1.
function steps.revoke(lock, token, id, process)
  local stored, owner = exclusiveHolder(call('GET', lock))
  local revoked = id .. ':revoked:' .. process
  if owner == '0:' .. process then
    if stored ~= tonumber(token) then return 1 end
    call('DEL', lock)
    -- offer leaves the caller out, but here its own waiters don't know that the key is free.
    if not offer(lock, 0) then publish(caller, '0 ' .. lock) end
  elseif owner == id .. ':' .. process or owner == revoked then
    writeEvenIfFull(lock)
    local left = call('PTTL', lock)
    if left == -1 then return 'it has no expiry, so a holder that is out of reach would never lose it' end
    if left >= 0 then setHolder(lock, stored, revoked, left + 1) end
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
`;
