-- The record (`w:`) of a waiter, and its index entries. With a `call` field it is a registered call,
-- which lasts from the sending to the task's end: for lock_unique, lock_ordered and "supersede".

local context = require('context')
local metadata = require('metadata')
local records = require('records')
local requests = require('requests')
local schema = require('schema')

local now, format_prefix = context.now, schema.format_prefix
local MAX_SHORT_PAUSE = 60000
local M = {}

function M.format_queue_entry(key, waiter)
  return format_prefix('l', key) .. (waiter.position or waiter.ticket) .. waiter.id
end

-- The entries under this prefix count the waiters of one dedup key, for lock_max_waiting.
function M.format_count_prefix(key, dedup_key)
  return format_prefix('t', key) .. format_prefix('j', dedup_key or '')
end

function M.format_count_entry(key, waiter)
  return M.format_count_prefix(key, waiter.job) .. waiter.ticket .. waiter.id
end

-- A waiter is only in the wait queues of keys whose limit is at most its blocking limit, that of the
-- key which blocks it. So one user's backlog takes no permits on a key that all users share.
-- One that a pause blocks leaves its other keys, unless it is ordered. In a short pause it stays on
-- the stricter ones, or each such pause of a shared key would move every backlog twice.
function M.belongs_in_queue(key, waiter)
  local limit, blocking_limit = requests.get_limit(waiter, key), waiter.level or math.huge
  if not waiter.paused_key or M.is_ordered(waiter) then return limit <= blocking_limit end
  return key == waiter.paused_key or (waiter.is_pause_short and limit < blocking_limit)
end

-- Set which key blocks `waiter`, from `denial`, or with nil that none does. Return whether that
-- changes the wait queues that it belongs in.
function M.set_blocking_key(waiter, denial)
  local key = denial and denial.key
  local blocking_limit = key and waiter.limits and requests.get_limit(waiter, key) or nil
  local paused_key = key and denial.outcome == 'paused' and key or nil
  local is_short = paused_key and blocking_limit and (denial.blocked_for or math.huge) <= MAX_SHORT_PAUSE or nil
  local has_changed = blocking_limit ~= waiter.level
    or paused_key ~= waiter.paused_key
    or is_short ~= waiter.is_pause_short
  waiter.level, waiter.paused_key, waiter.is_pause_short = blocking_limit, paused_key, is_short
  return has_changed
end

function M.add_entries(key, waiter)
  records.add_entry(M.format_count_entry(key, waiter))
  if M.belongs_in_queue(key, waiter) then records.add_entry(M.format_queue_entry(key, waiter)) end
end

function M.is_ordered(waiter)
  return waiter.call and waiter.call.ordered
end

-- A call lasts while it runs or a live worker has its message, and until that is missing or expires.
function M.get_call_expiry(call)
  if call.running then return now + call.missing_after end
  -- A snapshot may have restored a call that has ended. Live ones are soon confirmed.
  if call.epoch ~= metadata.epoch then return math.min(call.expected_by, metadata.epoch_started_at + 5000) end
  local earliest = math.max(call.expected_by, require('workers').get_alive_until(call.worker) + call.missing_after)
  if earliest > now or not call.route then return earliest end
  local missing_at = require('routes').get_missing_time(call.route, earliest - call.missing_after)
  return math.min(missing_at, call.deadline or math.huge)
end

-- Set the deadlines of the registered call `waiter`, whose message is in transit to a worker.
function M.expect_message(waiter)
  local call = waiter.call
  call.worker = nil
  call.expected_by = math.min(math.max(call.due, now) + call.missing_after, call.deadline or math.huge)
  waiter.expires = call.expected_by
  if call.route then require('routes').track_route(call.route, call.expected_by) end
  if call.ordered then waiter.arrives_by = call.expected_by end
end

-- Return `record` with its expiry brought up to date, or nil if it is not a valid waiter.
function M.validate(record)
  if not (record and type(record.keys) == 'table' and type(record.limit) == 'number') then return nil end
  if not (tonumber(record.ticket) and record.id) then return nil end
  local call = record.call
  if call and (record.expires <= now or call.epoch ~= metadata.epoch) and (call.ordered or not record.called) then
    record.expires = M.get_call_expiry(call)
  end
  return record
end

function M.read(message_id)
  return M.validate(records.read('w:' .. message_id))
end

-- `entry` is a wait queue's, without its prefix.
function M.read_by_entry(entry)
  return M.read(entry:sub(schema.NUMBER_DIGITS + 1))
end

-- Return the records of those of `message_ids` that are still registered calls.
function M.read_calls(message_ids)
  local calls = {}
  for _, message_id in ipairs(message_ids or {}) do
    local waiter = records.filter_live(M.read(message_id))
    if waiter and waiter.call then table.insert(calls, waiter) end
  end
  return calls
end

function M.save(waiter)
  records.write('w:' .. waiter.id, waiter)
end

return M
