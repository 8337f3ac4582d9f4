-- A process outside a worker starts and exits without notice, so it is not in the watchdog registry.
-- Each of its leases has an index entry instead, and the watchdogs remember those that last.

local schema = require('schema')

local M = {}

local function format_entry(holder)
  return string.format('h%d:%s:%d:%s', holder.since, holder.process, holder.listed, holder.token)
end

function M.add_lease(holder)
  redis.call('ZADD', schema.INDEX, 0, format_entry(holder))
end

function M.remove_lease(holder)
  if require('context').now - holder.since >= require('settings').REMEMBERED_AFTER then
    redis.pcall('PUBLISH', schema.STATE .. ':released', holder.token)
  end
  redis.call('ZREM', schema.INDEX, format_entry(holder))
end

return M
