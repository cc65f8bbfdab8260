/** The part of the lock script that knows who holds a lock. */
export const HOLDERS = `
local SHARED, LIMITED = 'nd1 shared', 'nd1 limited'

local function lastScore(set)
  return tonumber(call('ZRANGE', set, -1, -1, 'WITHSCORES')[2])
end

local function hasShares(value)
  return value == SHARED or value == LIMITED
end

-- The token with which owner holds the lock, if it does.
local function tokenOf(lock, value, owner)
  if hasShares(value) then
    local expiry = tonumber(call('ZSCORE', helper(lock, 'shares'), owner))
    return expiry and expiry > now() and tonumber(call('HGET', helper(lock, 'tokens'), owner))
  end
  local token, holder = exclusiveHolder(value)
  return holder == owner and token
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

local function extendShare(lock, owner, ttl)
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
  extendShare(lock, owner, ms)
  return call('EXISTS', lock) == 1 and token
end

-- Whether the present holders leave room for a request.
local function allows(lock, value, kind, limit)
  if value == LIMITED and kind == 'limited' then
    return call('ZCOUNT', helper(lock, 'shares'), '(' .. whole(now()), '+inf') < tonumber(limit)
  end
  return not value or (value == SHARED and kind == 'shared')
end

local function setGrant(lock, owner, ttl, kind, token)
  if kind == 'exclusive' then
    setHolder(lock, token, owner, ttl)
  else
    if call('SET', lock, 'nd1 ' .. kind, 'NX', 'PX', ttl) then
      call('DEL', helper(lock, 'shares'), helper(lock, 'tokens'))
    end
    call('HSET', helper(lock, 'tokens'), owner, whole(token))
    extendShare(lock, owner, ttl)
  end
end

local function grant(lock, owner, ttl, kind)
  local token = nextToken()
  setGrant(lock, owner, ttl, kind, token)
  granted = true
  return token
end
`;
