-- Notifying the waiters that may start. A notification is not a grant: the waiter then acquires.

local context = require('context')
local holders = require('holders')
local metadata = require('metadata')
local schema = require('schema')
local settings = require('settings')

local now = context.now
local SHORT_INTERVAL = 250 -- between grants, below which the next waiters stand by
local MAX_RECHECK_DELAY = 30000
local M = {}

-- Unblock `waiter`, which stands by. If an ACL denies these commands, it acquires at its timeout.
function M.end_standby(waiter)
  local standby_key = require('wait_queue').format_standby_key(waiter)
  redis.pcall('ZADD', standby_key, 0, '')
  redis.pcall('PEXPIRE', standby_key, 2 * settings.GRACE_PERIOD)
end

function M.publish_to_waiter(waiter)
  if waiter.room then redis.pcall('PUBLISH', schema.STATE .. ':' .. waiter.room, waiter.id) end
end

local function request_standby(waiter)
  if not (waiter.may_stand_by and waiter.room) or waiter.standby or waiter.called then return end
  waiter.standby = true
  redis.call('HSET', schema.STATE, 'w:' .. waiter.id, cjson.encode(waiter))
  redis.pcall('PUBLISH', schema.STATE .. ':' .. waiter.room .. ':standby', waiter.id)
end

-- A busy worker takes longer to dispatch a waiter than a very short body runs, so those need two.
local function get_standby_count(record)
  local interval, granted_at = record.pace, record.granted_at
  if not (interval and granted_at and interval < SHORT_INTERVAL and now - granted_at < SHORT_INTERVAL) then return 0 end
  return interval < 50 and 2 or 1
end

-- Have the subscriber of `waiter` advance the wait queue of `key` at `time` (store/timers.py), and
-- return `time`. If it does not, a watchdog's sweep does, up to a second later.
local function set_timer(key, waiter, time)
  local record = holders.get_record(key)
  local timer = waiter.room and time < context.FOREVER and string.format('%s %.0f', waiter.room, time) or nil
  if timer and timer ~= record.timer then
    redis.pcall('PUBLISH', schema.STATE .. ':' .. waiter.room .. ':timer', string.format('%.0f %s', time - now, key))
  end
  record.timer = timer
  return time
end

local function notify_waiter(waiter)
  local waiters = require('waiters')
  waiter.called = true
  if not waiters.is_ordered(waiter) then
    waiter.expires = waiter.room and now + settings.GRACE_PERIOD or waiter.arrives_by
  end
  waiters.save(waiter)
  if waiter.standby then M.end_standby(waiter) end
  M.publish_to_waiter(waiter)
end

-- Return when to check that a waiter which `blocking_key` blocks is still present. That is later if many
-- wait there, so that the sweep's cost does not grow with the number of their other keys.
local function get_recheck_time(blocking_key)
  local waiter_count = require('records').count_entries(schema.format_prefix('l', blocking_key))
  return now + math.max(settings.GRACE_PERIOD, math.min(10 * waiter_count, MAX_RECHECK_DELAY))
end

-- Notify the waiters of `key` that now have a permit. Return when to advance its queue again, if ever.
local function advance_queue(key, standby_count)
  local paused_until = holders.get_record(key).paused_until
  local has_permit_for, find_rate_denial, take_permit = require('permits').create_counter(key)
  local has_permit = has_permit_for()
  if not has_permit and standby_count == 0 and not paused_until then return nil end
  local wait_queue, waiters = require('wait_queue'), require('waiters')
  local grace_end, is_full, due = has_permit and now + settings.GRACE_PERIOD or nil, false, nil
  for waiter in wait_queue.iterate_waiters(key) do
    if waiter == wait_queue.BACKLOG then return now end
    if paused_until then return set_timer(key, waiter, paused_until) end
    if metadata.get_quiet_time() > 0 then return grace_end end
    local denial = find_rate_denial(waiter)
    if denial then return math.min(set_timer(key, waiter, now + denial.blocked_for), due or math.huge) end
    is_full = is_full or not has_permit_for(waiter)
    if is_full then
      if standby_count > 0 then request_standby(waiter) end
      standby_count, due = standby_count - 1, due or grace_end
      if standby_count <= 0 then break end
    elseif waiter.called then
      due = grace_end
      take_permit(waiter)
    else
      denial = require('admission').find_denial(waiter, waiter.ticket, key)
      local must_move = waiters.set_blocking_key(waiter, denial)
      if must_move and not wait_queue.relocate(waiter, key) then return set_timer(key, waiter, now) end
      if not denial then notify_waiter(waiter) end
      due = denial and math.min(due or math.huge, get_recheck_time(denial.key)) or grace_end
      if waiters.belongs_in_queue(key, waiter) then take_permit(waiter) end
    end
  end
  return due
end

-- Advance the wait queue of each changed key, and write its record. A script that reads a key record
-- must end with this. With `is_after_grant`, no standby is requested.
function M.commit_changes(is_after_grant)
  holders.save_changed_keys(function(key)
    return advance_queue(key, is_after_grant and 0 or get_standby_count(holders.get_record(key)))
  end)
end

return M
