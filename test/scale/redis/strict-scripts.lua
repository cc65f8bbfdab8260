-- Runs scripts for a server that is written in Node. Each line in is a Lua expression, and each line out is JSON.

local function read()
  return load('return ' .. (io.read() or os.exit()))()
end

local function json(value)
  if type(value) == 'string' then
    return '"' .. value:gsub('[%c"\\]', function(byte) return ('\\u%04x'):format(byte:byte()) end) .. '"'
  end
  if type(value) == 'number' then return ('%d'):format(value // 1) end
  if type(value) ~= 'table' then return value and '1' or 'null' end
  local items = {}
  for index, item in ipairs(value) do items[index] = json(item) end
  return '[' .. table.concat(items, ',') .. ']'
end

local function write(...)
  io.write(json({ ... }), '\n')
  io.flush()
end

local function ask(...)
  write(...)
  return read()
end

redis, cjson = {}, {}

-- A number is sent as Lua prints it, so a float such as 100.0 is refused where Redis wants an integer.
function redis.pcall(...)
  local command = { ... }
  for index, argument in ipairs(command) do command[index] = tostring(argument) end
  return ask('call', command)
end

function redis.call(...)
  local reply = redis.pcall(...)
  if type(reply) == 'table' and reply.err then error(reply) end
  return reply
end

function redis.sha1hex(text)
  return ask('sha1hex', text)
end

-- Scripts encode only objects.
function cjson.encode(value)
  if type(value) ~= 'table' then return json(value) end
  local fields = {}
  for name, item in pairs(value) do fields[#fields + 1] = json(name) .. ':' .. cjson.encode(item) end
  return '{' .. table.concat(fields, ',') .. '}'
end

function cjson.decode(text)
  return ask('decode', text)
end

while true do
  local request = read()
  KEYS, ARGV = request[2], request[3]
  local ok, result = pcall(function() return assert(load(request[1]))() end)
  write(ok and 'result' or 'error', not ok and type(result) == 'table' and result.err or result or false)
end
