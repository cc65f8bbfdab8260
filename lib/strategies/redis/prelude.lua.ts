/** A process listens on this prefix followed by its own name. */
export const CHANNEL = 'nestjs-distributed:';

/**
 * The start of every script. A script runs a batch of steps, and all its times are the server's.
 *
 *     KEYS[1]       the token counter
 *     KEYS[1 + n]   the key of step n; after those, every other key that a step may touch
 *     ARGV[1]       the steps as JSON: [[name, argument, ...], ...]
 *     ARGV[2]       the calling process: "<random>/<pid>/<host>"
 *     ARGV[3, 4]    what a helper key has before and after its lock's name
 *
 * Some servers run Lua 5.4. There a string doesn't compare with a number, and a number may print as "100.0". So call
 * `tonumber` on what is compared, and `whole` on a number that becomes text or an argument.
 */
export const PRELUDE = `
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
`;

/** What the steps of every script are written with. It follows `PRELUDE`. */
export const STEP_TOOLS = `
local steps = {}

local function now()
  return math.floor(micros() / 1000)
end

local function helper(lock, name)
  return before .. lock .. after .. name
end

-- Returns how many listeners this server knows to have got the message, or nothing if it may not be sent.
local function publish(process, message)
  local sent, count = pcall(call, 'PUBLISH', '${CHANNEL}' .. process, message)
  return sent and tonumber(count) or nil
end

local listeners = {}

-- Whether a script can see that a process listens, or nil if it may not ask. Behind a proxy it may see no listener,
-- even though messages arrive.
local function isSeenListening(process)
  if listeners[process] == nil then
    local allowed, counts = pcall(call, 'PUBSUB', 'NUMSUB', '${CHANNEL}' .. process)
    local count = allowed and tonumber(counts[2]) or nil
    -- NUMSUB may be refused, or miss a listener that a message would reach, so an empty message gives a second count.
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

-- The token and the owner of an exclusive lock. Shares, and another client's lock, have neither.
local function exclusiveHolder(value)
  local token, owner = match(value or '', '^nd1 (%d+) (.*)')
  return token and tonumber(token), owner
end

local function setHolder(lock, token, owner, ms)
  call('SET', lock, format('nd1 %d %s', tonumber(token), owner), 'PX', whole(tonumber(ms)))
end

-- When a waiter should recheck a lock: at its expiry, or soon if it is another client's, whose release wakes nobody.
local function msUntilFree(lock, value)
  local left = call('PTTL', lock)
  if value and match(value, '^nd1 ') and left >= 0 then return left + 1 end
  return left >= 0 and math.min(left + 1, 400) or 400
end

-- Returns 1, or { those of the commands that a script may not run, the server's error }.
local function tryCommands(commands)
  local missing, cause = {}, nil
  for _, command in ipairs(commands) do
    local allowed, problem = pcall(call, unpack(command))
    if not allowed then
      missing[#missing + 1], cause = command[1], type(problem) == 'table' and problem.err or tostring(problem)
    end
  end
  return cause and { table.concat(missing, ', '), cause } or 1
end

-- Runs the steps that have no reply yet. One that fails has its error as its reply, and doesn't stop the others.
local function runSteps()
  for index = #replies + 1, #batch do
    local step = batch[index]
    local ok, reply = pcall(steps[step[1]], KEYS[index + 1], unpack(step, 2))
    replies[index] = ok and reply or (type(reply) == 'table' and reply.err or tostring(reply))
  end
end
`;
