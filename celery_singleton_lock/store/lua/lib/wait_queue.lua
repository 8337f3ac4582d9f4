-- The wait queue of each key. Only the order is stored here: losing it costs time, never a task.
-- A waiter has one sort key, its ticket or its position (positions.lua), on all its keys: no deadlock.

local context = require('context')
local holders = require('holders')
local records = require('records')
local schema = require('schema')
local waiters = require('waiters')

local now = context.now
local PAGE_SIZE = 4
local M = {}
local deactivation_budget = 100 -- for one script, which blocks Redis
local is_subscribed = {}

-- Stands for the absent waiters that this script had no budget to deactivate.
M.BACKLOG = { ticket = '0', limit = 1, serial = true, called = true }

function M.is_budget_exhausted()
  return deactivation_budget == 0
end

-- Return the Redis key on which `waiter` blocks while it stands by.
function M.format_standby_key(waiter)
  return schema.STATE .. ':turn:' .. waiter.id
end

-- Save `waiter`, and add it to the wait queues of its keys.
function M.enqueue(waiter)
  if waiter.priority or waiter.group then require('positions').assign_position(waiter) end
  waiters.save(waiter)
  for _, key in ipairs(waiter.keys) do
    waiters.add_entries(key, waiter)
    holders.mark_contended(key)
  end
end

-- Save the enqueued `waiter`, whose blocking key has changed, and update which wait queues it is in.
-- Return false, and do nothing, if it would leave that of `key` and the script has no budget left.
function M.relocate(waiter, key)
  if not waiters.belongs_in_queue(key, waiter) then
    if deactivation_budget == 0 then return false end
    deactivation_budget = deactivation_budget - 1
  end
  waiters.save(waiter)
  for _, each in ipairs(waiter.keys) do
    local update_index = waiters.belongs_in_queue(each, waiter) and records.add_entry or records.remove_entries
    update_index(waiters.format_queue_entry(each, waiter))
    holders.mark_contended(each)
  end
  return true
end

local function dequeue(waiter, stays_in_group)
  for _, key in ipairs(waiter.keys) do
    records.remove_entries(waiters.format_queue_entry(key, waiter), waiters.format_count_entry(key, waiter))
    holders.mark_changed(key)
  end
  if waiter.group and not stays_in_group then require('positions').leave_group(waiter) end
  if waiter.standby then redis.pcall('UNLINK', M.format_standby_key(waiter)) end
end

-- Remove all index entries of `waiter`, and clear the fields that tie it to a subscriber.
-- With `stays_in_group`, the caller must enqueue it again.
function M.detach(waiter, stays_in_group)
  dequeue(waiter, stays_in_group)
  if waiter.unacked then records.remove_entries(waiter.unacked) end
  waiter.room, waiter.unacked, waiter.called, waiter.standby = nil, nil, nil, nil
end

-- calls.delete_call() describes `is_lost`.
function M.delete_waiter(waiter, is_lost)
  M.detach(waiter)
  if waiter.call then return require('calls').delete_call(waiter, is_lost) end
  records.delete('w:' .. waiter.id)
end

-- The message of `waiter` is in transit to another worker. Keep its queue position for three grace
-- periods, or for as long as its call lasts if that is ordered.
function M.await_redelivery(waiter)
  if waiter.call then waiters.expect_message(waiter) end
  if waiter.call and waiter.call.running then return waiters.save(waiter) end
  local was_queued = waiter.refusals or not waiter.call or waiters.is_ordered(waiter)
  M.detach(waiter, was_queued)
  waiter.delivery = nil
  if not waiter.call then
    waiter.life, waiter.expires = context.DAY / 24, now + context.DAY / 24
  end
  if not waiters.is_ordered(waiter) then waiter.arrives_by = now + 3 * require('settings').GRACE_PERIOD end
  if was_queued then return M.enqueue(waiter) end
  waiters.save(waiter)
end

-- Remove the absent `waiter` from the wait queues. It keeps its ticket for its next attempt.
function M.deactivate(waiter)
  if waiters.is_ordered(waiter) then return M.delete_waiter(waiter, true) end
  -- One missed notification unregisters the subscriber, or each of its waiters would cost a grace period.
  if waiter.called and waiter.room then records.delete('r:' .. waiter.room) end
  dequeue(waiter)
  waiter.room, waiter.called, waiter.standby, waiter.arrives_by = nil, nil, nil, 0
  waiter.expires, waiter.life = waiter.call and now or now + (waiter.life or 0), nil
  waiters.save(waiter)
end

local function is_present(waiter)
  if waiter.expires <= now then return false end
  if waiters.is_ordered(waiter) then return true end
  if not waiter.room then return (waiter.arrives_by or 0) > now end
  if waiter.called then return true end
  if is_subscribed[waiter.room] == nil then
    is_subscribed[waiter.room] = records.filter_live(records.read('r:' .. waiter.room)) ~= nil
  end
  return is_subscribed[waiter.room]
end

-- Iterate over the present waiters of `key` in order, and deactivate the absent ones.
function M.iterate_waiters(key)
  local prefix, page, index, entry = schema.format_prefix('l', key), nil, 1, nil
  return function()
    while holders.may_have_waiters(key) do
      if not page or index > PAGE_SIZE then
        page, index = records.list_entries(prefix, PAGE_SIZE, entry), 1
      end
      entry, index = page[index], index + 1
      if not entry then return nil end
      local waiter = waiters.read_by_entry(entry)
      local is_waiting = waiter and is_present(waiter)
      if is_waiting and entry:sub(1, schema.NUMBER_DIGITS) == (waiter.position or waiter.ticket) then return waiter end
      if deactivation_budget == 0 then return M.BACKLOG end
      deactivation_budget = deactivation_budget - 1
      records.remove_entries(prefix .. entry)
      if is_waiting then -- version 0.2 has moved it, and knows only its ticket
        if waiter.refusals and not (waiter.call and waiter.call.running) then waiters.add_entries(key, waiter) end
      elseif waiter then
        if waiter.called and waiter.room and not waiters.is_ordered(waiter) then is_subscribed[waiter.room] = false end
        M.deactivate(waiter)
      end
      if waiter and waiter.position then page = nil end -- another entry may have moved
    end
  end
end

return M
