-- A message id is the same each time that the broker delivers a message. A delivery id names one of
-- those times. Any other delivery of the message is its duplicate.

local context = require('context')
local holders = require('holders')
local records = require('records')
local schema = require('schema')
local waiters = require('waiters')

local M = {}

-- `record` is a holder, a waiter or an execution record with the message id of `request`. A field
-- that either lacks counts as equal.
local function is_same_message(record, request)
  local is_other_publish = record.publish_id and request.publish_id and record.publish_id ~= request.publish_id
  return (record.checksum or request.checksum) == request.checksum and not is_other_publish
end

local function find_running_duplicate(request)
  for _, key in ipairs(request.keys) do
    for _, holder in ipairs(holders.get_record(key).holders) do
      local is_other_delivery = holder.attempt == request.attempt and holder.delivery ~= request.delivery
      if is_other_delivery and is_same_message(holder, request) and holder.expires > context.now then
        return holder, key
      end
    end
  end
end

-- Whether `waiter` is another delivery of the message of `request`, which its worker still has.
local function is_waiting_elsewhere(waiter, request)
  if not (waiter and waiter.delivery and waiter.checksum and is_same_message(waiter, request)) then return false end
  if waiter.delivery == request.delivery then return false end
  if request.tag and request.redelivered then return true end
  -- A worker withdraws a waiter after it has returned its message, and at shutdown only its first ones.
  return waiter.delivery ~= request.returned_by and not require('workers').is_draining(waiter.delivery)
end

-- Return a denial if another delivery of the message of `request` runs or has run, and its waiter.
function M.check_duplicates(request)
  local message_id = request.attempt
  if not message_id then return nil end
  local holder, key = find_running_duplicate(request) -- first: an expired holder leaves an execution record
  local fields = redis.call('HMGET', schema.STATE, 'w:' .. message_id, 'c:' .. message_id, 'n:' .. message_id)
  local waiter = waiters.validate(records.decode(fields[1]))
  local duplicate_flag, execution = records.decode(fields[2]), records.decode(fields[3])
  local is_outdated = holder and execution and execution.delivery ~= holder.delivery
  if is_outdated or (execution and not is_same_message(execution, request)) then
    records.delete('n:' .. message_id) -- of another call with this task id, whose result is being replaced
    execution = nil
  end
  if holder then
    holder.copied = true
    holders.mark_changed(key)
    return { outcome = 'duplicate', key = key, holder = holder }, waiter
  end
  -- A task id may be used again, so an execution record alone does not make this a duplicate.
  local is_duplicate = duplicate_flag and (request.ticket or (request.tag and request.tag == duplicate_flag.tag))
  if records.filter_live(execution) and execution.delivery ~= request.delivery then
    local is_repeated = is_duplicate or request.has_duplicate
    if execution.died and (is_repeated or request.redelivered) then return { outcome = 'died' }, waiter end
    local was_unacked = execution.unacked and request.redelivered
    if execution.tag and request.tag then was_unacked = execution.tag == request.tag end
    if not execution.died and (is_repeated or was_unacked) then return { outcome = 'done' }, waiter end
  end
  if is_duplicate then
    request.has_duplicate = true
  elseif not (waiter or request.ticket) then
    if duplicate_flag then records.delete('c:' .. message_id) end
    if execution then records.delete('n:' .. message_id) end
  end
  -- A delivery whose republish had no reply stays in its worker, and its successor does not know that.
  local is_unconfirmed = request.has_duplicate and waiter and waiter.delivery == request.delivery
  if not duplicate_flag and (is_unconfirmed or is_waiting_elsewhere(waiter, request)) then
    records.write('c:' .. message_id, { expires = context.now + context.DAY })
    request.has_duplicate = true
  end
  return nil, waiter
end

return M
