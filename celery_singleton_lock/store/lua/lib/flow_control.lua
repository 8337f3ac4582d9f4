-- The flow control fields of a key record (holders.lua). They keep the record in the store,
-- and so keep the key off the fast path:
--   paused_until     context.FOREVER for a pause with no duration
--   limit_override   from Locks.set_limit
--   rates            see rates.lua

local context = require('context')

local now = context.now
local M = {}

-- Return the denial of a request for `key`, whose `record` has a pause.
function M.build_pause_denial(key, record)
  local blocked_for = record.paused_until < context.FOREVER and record.paused_until - now or nil
  return { outcome = 'paused', key = key, blocked_for = blocked_for }
end

-- Return the state of `record` for display. Durations are milliseconds, and what is not set is absent.
--   is_paused, paused_for   the latter only if the pause has a duration
--   limit_override
--   rates                   a list of {count, period, used, blocked_for}; the last only if `used` >= `count`
function M.get_state(record)
  return {
    is_paused = record.paused_until and true,
    paused_for = record.paused_until and M.build_pause_denial(nil, record).blocked_for,
    limit_override = record.limit_override,
    rates = record.rates and require('rates').list_usage(record),
  }
end

-- Prepare `record` to be written. Return when it must next be swept, or nil if it need not be kept.
function M.prepare_record(record)
  local due = record.rates and require('rates').prune(record) or (record.limit_override and context.FOREVER)
  if not record.paused_until then return due end
  -- Version 0.2 treats this as a cooldown, so it obeys the pause and keeps the record.
  -- stylua: ignore
  table.insert(record.holders, {
    token = 'paused', limit = 1, process = 'paused', worker = 'all workers', task = 'a pause', fence = '0',
    since = now, expires = 0, cools_until = record.paused_until,
  })
  return math.min(due or math.huge, record.paused_until)
end

return M
