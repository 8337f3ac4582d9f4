-- The watchdog registry: every worker's watchdog, with its longest lease.

local records = require('records')
local schema = require('schema')

local M = {}

local function format_entry(process, lease)
  return string.format('p%s:%d', process, lease)
end

local function increment_version()
  redis.call('HSET', schema.STATE, 'roster', records.increment_counter())
end

function M.register(process, lease)
  if redis.call('ZADD', schema.INDEX, 0, format_entry(process, lease)) == 1 then increment_version() end
end

function M.unregister(process, lease)
  if records.remove_entries(format_entry(process, lease or 0)) == 1 then increment_version() end
end

-- Return the longest lease of each registered watchdog, by process.
function M.read_registry()
  local leases = {}
  for _, entry in ipairs(records.list_entries('p', -1)) do
    local process, lease = entry:match('(.*):(%d+)')
    leases[process] = tonumber(lease)
  end
  return leases
end

-- Whether the watchdog `process` has reclaimed all its leases in `epoch`.
function M.has_checked_in(process, epoch)
  local watchdog = records.read('p:' .. process)
  return watchdog and watchdog.epoch == epoch
end

return M
