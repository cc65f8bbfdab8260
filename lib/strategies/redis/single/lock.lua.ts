import { PRELUDE, STEP_TOOLS } from '../prelude.lua.js';
import { HOLDERS } from './holders.lua.js';
import { LOCK_STEPS } from './lock-steps.lua.js';
import { OTHER_STEPS } from './other-steps.lua.js';
import { QUEUE } from './queue.lua.js';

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
 *     result     what `once` has stored
 *
 * A revoked holder is "<id>:revoked:<process>", and a lease "<id>:lease:<secret>:<process>". No version of this script
 * takes either for the owner, so every renewal is refused. A 0 before the token says that `forget` came during this grant.
 *
 * A process is sent "<id> <token> <lock>" for a grant, "0 <ms> <lock>" to recheck within that time, and "revoked <id>".
 * The caller's own grants aren't published: they follow the replies to its steps, which is quicker.
 */
export const LOCK_SCRIPT = `${PRELUDE}${TOKENS}${SHORT_CUT}${STEP_TOOLS}${HOLDERS}${QUEUE}${LOCK_STEPS}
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
