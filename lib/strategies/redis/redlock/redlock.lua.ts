import { PRELUDE, STEP_TOOLS } from '../prelude.lua.js';
import { QUARANTINE, UNDECIDED } from './quarantine.lua.js';
import { VOTES } from './votes.lua.js';
import { WAITERS } from './waiters.lua.js';

const RECORDS = `
local function parseRegister(value)
  local promised, accepted, written, state = match(value or '0 0 0 ', '^(%d+) (%d+) (%d+) (.*)')
  return tonumber(promised), accepted, written, state
end

local function setRegister(hash, field, ...)
  -- A full server takes the HSET once the script has tried another write.
  call('HDEL', hash, '')
  call('HSET', hash, field, table.concat({ ... }, ' '))
end

-- Promises to ignore lower ballots. Returns { the ballot promised before, the accepted one, its state, intact, now }.
-- A register is intact, 1, on a founder, and once it has been written in this generation.
function steps.prepare(hash, field, ballot)
  assertVote()
  local promised, accepted, written, state = parseRegister(call('HGET', hash, field))
  if tonumber(ballot) > promised then setRegister(hash, field, ballot, accepted, written, state) end
  return { promised, tonumber(accepted), state, tonumber(written) == since and 1 or 0, now() }
end

-- Only a node that still remembers this very promise accepts. Returns 1 if it did.
function steps.accept(hash, field, ballot, state)
  readMarker()
  if parseRegister(call('HGET', hash, field)) ~= tonumber(ballot) then return 0 end
  setRegister(hash, field, ballot, ballot, whole(since), state)
  return 1
end

-- Returns { field, the accepted ballot, its state } for each register that has a state.
function steps.records(hash)
  assertVote()
  local fields, registers = call('HGETALL', hash), {}
  for index = 1, #fields, 2 do
    local _, accepted, _, state = parseRegister(fields[index + 1])
    if state ~= '' then registers[#registers + 1] = { fields[index], tonumber(accepted), state } end
  end
  return registers
end
`;

/**
 * Runs a batch of steps on one node. Each is safe to repeat, and one that returns a string has failed. Beyond what the
 * prelude lists, the last key is the node's marker, and ARGV[5] is maxTtl.
 *
 * docs/formats/redlock.md describes what is stored, and the messages.
 */
export const REDLOCK_SCRIPT = `${PRELUDE}${STEP_TOOLS}${QUARANTINE}${WAITERS}${VOTES}${RECORDS}
runSteps()
if counterRaised then call('SET', KEYS[1], whole(counter)) end
if isUndecided then replies[#batch + 1] = '${UNDECIDED}' end
return replies
`;
