import { PRELUDE, STEP_TOOLS } from '../prelude.lua.js';
import { HOLDERS } from './holders.lua.js';
import { LOCK_STEPS } from './lock-steps.lua.js';
import { OTHER_STEPS } from './other-steps.lua.js';
import { QUEUE } from './queue.lua.js';

/** What the script answers, in place of all replies, if the caller must check the epoch first. */
const OTHER_EPOCH = 0;
export const UNUSED_HASH_SLOT = 1;

/**
 * A lone caller sends one step at a time, which takes or releases an exclusive lock that nobody waits for. That is done
 * before any JSON is parsed or any function is made.
 */
const SINGLE_STEP = `
local isSameEpoch, hasQueue
if (ARGV[7] or '') == '' then
  local attempt, lock = redis.pcall, KEYS[2]
  local id, ttl = ARGV[1]:match('^%[%["acquire","(%d+)","(%d+)",%d+%]%]$')
  id = id or ARGV[1]:match('^%[%["release","(%d+)"%]%]$')
  hasQueue = id and attempt('EXISTS', ARGV[3] .. lock .. ARGV[4] .. 'queue') ~= 0
  if id and not hasQueue then
    local owner = ' ' .. id .. ':' .. ARGV[2]
    isSameEpoch = ttl and (not ARGV[5] or ARGV[5] ~= '' and attempt('HGET', ARGV[5], 'id') == ARGV[6])
    if isSameEpoch then
      local time, last = attempt('TIME'), attempt('GET', KEYS[1])
      if time[1] and type(last) == 'string' then
        local token = math.max(time[1] * 1000000 + time[2], (tonumber(last) or 0) + 1)
        local digits = string.format('%d', token)
        local set = attempt('SET', lock, 'nd1 ' .. digits .. owner, 'NX', 'PX', ttl)
        if set and not set.err then
          redis.call('SET', KEYS[1], digits)
          return { token }
        end
      end
    elseif not ttl then
      -- Deleting the caller's own lock is right in any epoch.
      local value = attempt('GET', lock)
      if type(value) == 'string' and value:find(owner, 1, true) then
        redis.call('DEL', lock)
        return { 0 }
      end
    end
  end
end
`;

/**
 * Refuses the batch unless the server is in the caller's epoch. There are no such arguments with a grace of 0.
 *
 *     ARGV[5, 6]   the record of the epoch, and the id that the caller knows
 *     ARGV[7]      if the caller knows the epoch as closed, when it opens at the latest; or 'vetted' (see below)
 *     ARGV[8]      locks with a lower token than this may have been brought back by a server with old data
 *
 * A shard may be unable to read the record. It then goes by a key that says that the hash slot is in use. If that is missing,
 * the server may have been flushed, so the caller checks the epoch and comes back as 'vetted'.
 *
 * The caller may not have heard of the opening yet. It is granted nothing while `isClosedToCaller`, but may put locks back only
 * while the epoch really `isClosed`.
 */
const EPOCH_CHECK = `
local isClosedToCaller = tonumber(ARGV[7] or '') ~= nil
local isClosed = isClosedToCaller and micros() < 1000 * tonumber(ARGV[7])
if ARGV[5] and not isSameEpoch then
  local id = ARGV[5] == '' and {} or attempt('HGET', ARGV[5], 'id')
  if type(id) ~= 'table' then
    if id ~= ARGV[6] then return ${OTHER_EPOCH} end
    isClosed = isClosed and call('HGET', ARGV[5], 'until')
  elseif not isClosedToCaller then
    local used, onlyLooks = KEYS[1]:sub(1, -6) .. 'used', true
    for _, step in ipairs(batch) do onlyLooks = onlyLooks and (step[1] == 'inspect' or step[1] == 'ping') end
    if not onlyLooks and call('EXISTS', used) == 0 then
      if ARGV[7] ~= 'vetted' then return ${UNUSED_HASH_SLOT} end
      attempt('SET', used, '')
    end
  end
end
`;

const TOKENS = `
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
`;

/**
 * The usual steps take or release an exclusive lock that nobody waits for. Those at the head of the batch are done here,
 * with few calls and before the functions of the other parts are made. Whatever is unusual is left to those.
 */
const SHORT_CUT = `
local queues = {}
for index = 1, (isClosedToCaller or hasQueue) and 0 or #batch do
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
`;

/**
 * Runs a batch of steps. Each step checks its owner and is safe to repeat. An owner is "<id>:<process>". For each lock
 * there are, while they are needed:
 *
 *     the lock   "nd1 <token> <owner>", "nd1 shared" or "nd1 limited"; anything else is another client's lock
 *     queue      "<kind> <limit> <ttl> <owner>", scored in order of arrival
 *     seen       the processes that wait, scored by when each counts as gone; "polls:<process>" for one that can't be woken
 *     shares     the owners of a shared or limited lock, scored by when each expires
 *     tokens     their fencing tokens; or, for a holder with a long holdAtLeast, its token and when its own ttl ends
 *                "turn" has the tokens that an exclusive holder has reserved, and "asked" is for `askStaleHolders`
 *     result     what `once` has stored
 *
 * A revoked holder is "<id>:revoked:<process>", and a lease "<id>:lease:<secret>:<process>". No version of this script
 * takes either for the owner, so every renewal is refused. A 0 before the token says that `forget` came during this grant.
 *
 * A process is sent "<id> <token> <lock>" for a grant, "0 <ms> <lock>" to recheck within that time, and "revoked <id>".
 * The caller's own grants aren't published: they follow the replies to its steps, which is quicker.
 */
export const LOCK_SCRIPT = `${SINGLE_STEP}${PRELUDE}${EPOCH_CHECK}${TOKENS}${SHORT_CUT}${STEP_TOOLS}${HOLDERS}${QUEUE}${LOCK_STEPS}
-- Every run makes its functions anew, so these are only made when a step needs them.
for index = #replies + 1, #batch do
  if not steps[batch[index][1]] then
    ${OTHER_STEPS}
    break
  end
end
runSteps()
return finish()
`;
