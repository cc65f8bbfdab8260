/** For how long a process that can't be woken keeps its turn without polling. */
export const POLL_GRACE = 2000;
const SEEN_SLACK = 100;
/** How long a request that tries once waits for holders to say that they have let go long ago. */
const ANSWER_TIMEOUT = 250;

/** The bits of a release's reply. */
export const UNFINISHED = 1;
export const NO_GRANT = 2;

/** The steps of a request, from the queue to its release. */
export const LOCK_STEPS = `
-- Has the caller count as waiting for about seenFor ms, and as polling for pollFor. Returns whether it was seen before.
local function markSeen(lock, seenFor, pollFor, isNewQueue)
  local seen, wanted = helper(lock, 'seen'), now() + seenFor
  local known = tonumber(call('ZSCORE', seen, caller)) or 0
  if pollFor > 0 then call('ZADD', seen, whole(now() + pollFor), 'polls:' .. caller) end
  -- Skip the write if the stored time is within ${SEEN_SLACK} ms of the new one. It must never be later, or a frozen process
  -- would count as seen after its grant has expired, and get another.
  local isDue = known < wanted - ${SEEN_SLACK}
  if isDue then call('ZADD', seen, whole(wanted), caller) end
  if isDue or isNewQueue then
    local allGone = whole(lastScore(seen))
    call('PEXPIREAT', helper(lock, 'queue'), allGone)
    call('PEXPIREAT', seen, allGone)
  end
  return known > now()
end

-- A server with old data has locks that were released since. Each holder from before the epoch is sent its grant once more,
-- and a process gives back a grant that it has no use for. Returns whether answers may still be on their way.
local function askStaleHolders(lock, value)
  local token, owner = exclusiveHolder(value)
  local firstFresh, tokens = tonumber(ARGV[8]), helper(lock, 'tokens')
  if not (hasShares(value) or token and token < firstFresh) then return false end
  local epoch, deadline = match(call('HGET', tokens, 'asked') or '', '^(%d+) (%d+)')
  if epoch == ARGV[8] then return now() < tonumber(deadline) end
  local owners, wasHeard = { owner }, false
  if not token then owners = call('ZRANGEBYSCORE', helper(lock, 'shares'), whole(now()), '+inf', 'LIMIT', 0, 1000) end
  for _, holder in ipairs(owners) do
    local its = token or tonumber(call('HGET', tokens, holder)) or firstFresh
    local id, process = match((holder:gsub(':revoked:', ':', 1)), '^([1-9]%d*):([^:/]*/.*)')
    if id and its < firstFresh then
      wasHeard = (publish(process, format('%s %d ', id, its) .. lock) or 0) > 0 or wasHeard
    end
  end
  local left = call('PTTL', lock)
  if left < 0 then return false end
  call('HDEL', tokens, 'asked')
  call('HSET', tokens, 'asked', format('%s %d', ARGV[8], wasHeard and now() + ${ANSWER_TIMEOUT} or 0))
  call('PEXPIRE', tokens, whole(left + 1))
  return wasHeard
end

-- Returns the token of a new grant, or { 'held', token }, { 'busy' }, { 'again' }, { 'soon' }, { 'closed' }, or
--   { 'queued', ms to the next recheck, 1 if no message would reach the caller, where to go on sweeping or -1 }.
-- It is 'joined' instead of 'queued' if the caller's other places may be gone. With no seenFor, it only tries.
local function acquire(isRecheck, lock, id, ttl, seenFor, pollFor, kind, limit)
  if isClosedToCaller then return { 'closed' } end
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
  local mayBeStale = ARGV[8] and askStaleHolders(lock, value)
  if seenFor == 0 then return { unfinished and 'again' or mayBeStale and 'soon' or 'busy' } end

  if isRecheck then writeEvenIfFull(queue) end
  local entry = kind .. ' ' .. limit .. ' ' .. ttl .. ' ' .. owner
  local added = call('ZADD', queue, 'NX', whole((last or 0) + 1), entry) == 1
  local unheard = not isSeenListening(caller)
  if unheard then pollFor = math.max(pollFor, ${POLL_GRACE}) end
  local joined = not markSeen(lock, seenFor, pollFor, not last) or (isRecheck and added)
  local someLeft = (joined or isRecheck) and forgetUnseen(lock)
  return {
    joined and 'joined' or 'queued',
    unfinished and 0 or nextRecheck(lock, value),
    unheard and 1 or 0,
    someLeft and sweep(lock, 0) or -1,
  }
end

function steps.acquire(...)
  return acquire(false, ...)
end

-- The same for a request that should have its place already.
function steps.recheck(...)
  return acquire(true, ...)
end

steps.sweep = sweep

-- A turn is "<the grant's token> <the first reserved> <the last>".
local function noteTurn(lock, turn, ms)
  call('HSET', helper(lock, 'tokens'), 'turn', turn)
  call('PEXPIRE', helper(lock, 'tokens'), ms)
end

-- Returns the token. If the lock isn't this owner's, it returns 0 or { 'revoked' }.
function steps.renew(lock, id, ttl, keepFor, turn)
  local value, isKept = call('GET', lock), keepFor and keepFor > tonumber(ttl)
  local token = extend(lock, value, id .. ':' .. caller, isKept and whole(keepFor) or ttl)
  if not token then return tokenOf(lock, value, id .. ':revoked:' .. caller) and { 'revoked' } or 0 end
  if isKept then
    call('HSET', helper(lock, 'tokens'), whole(token), whole(now() + tonumber(ttl) + 1))
    call('PEXPIRE', helper(lock, 'tokens'), whole(keepFor))
  elseif turn then
    noteTurn(lock, turn, ttl)
  elseif keepFor then
    call('DEL', helper(lock, 'tokens'))
  end
  return token
end

-- Removes the owner's grant, leaving the key taken for keepFor ms if given, or else its place, if the request is given.
-- Returns the sum of ${UNFINISHED} if it must be called again, and ${NO_GRANT} if the owner had no grant. While the
-- epoch is closed that is no loss, since nobody else can have had the key.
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
  return (advance(lock) and ${UNFINISHED} or 0) + ((token or isClosed) and 0 or ${NO_GRANT})
end

-- A turn's release has a name of its own, so that no short cut takes it. A short cut would leave the reserved tokens behind.
steps.endTurn = steps.release
`;
