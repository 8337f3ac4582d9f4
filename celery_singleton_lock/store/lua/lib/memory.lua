-- A Redis at its maxmemory. Grants go on, because the slots bound their number. Waiters are unbounded,
-- so a new one is not stored, and retries later.

local records = require('records')
local schema = require('schema')

-- Redis may be the broker and the result backend too, and a worker exits if their writes fail.
local MAX_SHARE_OF_FREE_MEMORY = 0.5
local BYTES_PER_ENTRY = 600 -- of the index, with its part of a waiter's record
local RESERVED_ENTRY_COUNT = 600
local M = {}
local is_write_refused, is_full = false, nil

-- As records.allow_when_full(), and record whether it was necessary. Call it before any other write.
function M.probe()
  is_write_refused = type(redis.pcall('HINCRBY', schema.STATE, '', 0)) == 'table'
  records.allow_when_full()
end

-- Return true if there is no memory for another waiter. A Redis that evicts is full only if it refuses writes.
function M.is_full()
  if is_full == nil then
    local info = redis.pcall('INFO', 'memory')
    local maximum = type(info) == 'string'
      and info:find('maxmemory_policy:noeviction', 1, true)
      and tonumber(info:match('\nmaxmemory:(%d+)'))
    local used = maximum and maximum > 0 and tonumber(info:match('\nused_memory:(%d+)'))
    local waiter_bytes = used and BYTES_PER_ENTRY * redis.call('ZCARD', schema.INDEX)
    is_full = is_write_refused or (used and waiter_bytes > MAX_SHARE_OF_FREE_MEMORY * (maximum - used)) or false
  end
  return is_full
end

-- Return true if a new waiter may be stored. Some always may, so that released keys have a next waiter.
function M.has_room_for_waiter()
  return redis.call('ZCARD', schema.INDEX) < RESERVED_ENTRY_COUNT or not M.is_full()
end

return M
