-- The end of a registered call, and the order of calls that went missing.

local context = require('context')
local metadata = require('metadata')
local pointers = require('pointers')
local records = require('records')
local requests = require('requests')
local schema = require('schema')
local waiters = require('waiters')

local now = context.now
local M = {}

-- For each key on which ordered calls went missing, `m:` has the first of their tickets, and the
-- last ticket that has started since. A call that arrives late may still run if that keeps the order.
local function record_missing_ticket(waiter)
  for _, key in ipairs(waiter.keys) do
    local record = records.read('m:' .. key) or { first = waiter.ticket, started = '0' }
    if tonumber(waiter.ticket) < tonumber(record.first) then record.first = waiter.ticket end
    record.expires = now + context.RESUME_WINDOW
    records.write('m:' .. key, record)
  end
end

function M.record_started_ticket(waiter)
  for _, key in ipairs(waiter.keys) do
    local record = records.read('m:' .. key)
    if record and tonumber(record.started) < tonumber(waiter.ticket) then
      record.started = waiter.ticket
      records.write('m:' .. key, record)
    end
  end
end

-- Whether the missing call `request` may still run. A key whose limit is above 1 has no order.
function M.is_still_in_order(request, ticket)
  for _, key in ipairs(request.keys) do
    local record = records.read('m:' .. key)
    local is_overtaken = record and requests.get_limit(request, key) == 1 and tonumber(record.started) >= ticket
    if not record or ticket < tonumber(record.first) or is_overtaken then return false end
  end
  return true
end

-- Delete the registered call `waiter`. With `is_lost`, it will never end by itself, so a worker must
-- store its failure for the callers that were merged into it.
function M.delete_call(waiter, is_lost)
  local call = waiter.call
  pointers.release_claim(waiter.job, waiter.task_id, waiter.id)
  local newest = call.supersedes and pointers.read('v:', waiter.job)
  if newest and newest.attempt == waiter.id then
    local others = waiters.read_calls(newest.unordered)
    local successor, unordered = table.remove(others), {}
    for index, other in ipairs(others) do
      unordered[index] = other.id
    end
    if successor then
      pointers.write('v:', successor, unordered, newest.protected)
    elseif call.reruns or call.running then
      -- An older call's message may be redelivered, and would run or fail instead of being dropped.
      newest.attempt, newest.expires = nil, now + (call.reruns and call.missing_after or context.REDELIVERY_WINDOW)
      records.write('v:' .. waiter.job, newest)
    else
      records.delete('v:' .. waiter.job)
    end
  end
  if is_lost and call.ordered and not call.running and (call.deadline or math.huge) > now then
    record_missing_ticket(waiter)
  end
  if is_lost and call.merged and call.epoch == metadata.epoch then
    local lost_call = { task = waiter.task, started = call.running and true, expires = now + context.DAY }
    records.write('o:' .. waiter.task_id, lost_call)
    records.add_entry(schema.format_prefix('o', waiter.task) .. waiter.task_id)
  end
  records.delete('w:' .. waiter.id)
end

-- The body of `holder` has ended. If its message may be redelivered, the call keeps its queue position.
function M.end_execution(holder, ending)
  local waiter = waiters.read(holder.attempt)
  local call = waiter and waiter.call
  if not (call and call.running == holder.token) then return end
  if not ending or ending == 'finished' or (ending == 'died' and holder.once) then
    return M.delete_call(waiter, ending == 'died')
  end
  local worker = call.worker
  call.running, call.deadline, call.epoch = nil, nil, metadata.epoch
  waiters.expect_message(waiter)
  call.worker, waiter.level = worker, requests.get_strictest_limit(waiter)
  waiters.save(waiter)
  for _, key in ipairs(call.ordered and waiter.keys or {}) do
    waiters.add_entries(key, waiter)
  end
end

return M
