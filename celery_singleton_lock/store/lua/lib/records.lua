-- Reading and writing records and index entries.

local context = require('context')
local schema = require('schema')

local STATE, INDEX, DUE, now = schema.STATE, schema.INDEX, schema.DUE, context.now
local END_OF_PREFIX = '\255' -- sorts after any UTF-8 text
local M = {}

-- Return nil for what is not a JSON object, so that one damaged record fails no other.
function M.decode_object(json)
  local is_parsed, record = pcall(cjson.decode, json)
  return is_parsed and type(record) == 'table' and record or nil
end

function M.decode(json)
  local record = json and M.decode_object(json)
  return record and type(record.expires) == 'number' and record or nil
end

function M.read(field)
  return M.decode(redis.call('HGET', STATE, field))
end

-- Return `record` unless it is nil or has expired.
function M.filter_live(record)
  return record and record.expires > now and record or nil
end

-- Store `record`, to be swept at `due`, or else when it expires.
function M.write(field, record, due)
  redis.call('HSET', STATE, field, cjson.encode(record))
  redis.call('ZADD', DUE, due or record.expires, field)
end

function M.delete(field)
  redis.call('HDEL', STATE, field)
  redis.call('ZREM', DUE, field)
end

function M.add_entry(entry)
  redis.call('ZADD', INDEX, 0, entry)
end

function M.remove_entries(...)
  return redis.call('ZREM', INDEX, ...)
end

function M.remove_prefix(prefix)
  redis.call('ZREMRANGEBYLEX', INDEX, '[' .. prefix, '(' .. prefix .. END_OF_PREFIX)
end

function M.count_entries(prefix)
  return redis.call('ZLEXCOUNT', INDEX, '[' .. prefix, '(' .. prefix .. END_OF_PREFIX)
end

-- Return at most `maximum` index entries under `prefix`, without it. `after` is an exclusive lower bound.
function M.list_entries(prefix, maximum, after)
  local start = after and '(' .. prefix .. after or '[' .. prefix
  local entries = redis.call('ZRANGEBYLEX', INDEX, start, '(' .. prefix .. END_OF_PREFIX, 'LIMIT', 0, maximum)
  for i, entry in ipairs(entries) do
    entries[i] = entry:sub(#prefix + 1)
  end
  return entries
end

-- Return a new fencing token, ticket or epoch, which is also above `floor`.
function M.increment_counter(floor)
  local last = tonumber(redis.call('HGET', STATE, 'counter')) or 0
  local number = context.compute_next_number(math.max(last, tonumber(floor) or 0))
  redis.call('HSET', STATE, 'counter', number)
  return number
end

-- A full Redis rejects a script's first write if that may use memory, but never a later write.
function M.allow_when_full()
  redis.call('HDEL', STATE, '')
end

return M
