-- "supersede" and "preempt": a call is dropped in favour of one that is known to be newer, and to
-- have been published. A superseded call has the field `newer`. The pointer `v:` names the newest
-- call, and also has:
--   unordered: the message ids of calls that are not known to be older than that one.
--   protected: the message id of a superseded call that may still start. Without it, calls that are
--              sent faster than their queue delivers them would all be dropped.

local context = require('context')
local holders = require('holders')
local notifications = require('notifications')
local pointers = require('pointers')
local records = require('records')
local waiters = require('waiters')

local M = {}

local function is_known_newer(waiter, other)
  local call, other_call = waiter.call, other.call
  if call.is_unpublished then return false end
  local fetch, other_fetch = call.fetch, other_call.fetch
  local is_same_stream = fetch and other_fetch and fetch.stream == other_fetch.stream
  if is_same_stream and (call.is_unregistered or other_call.is_unregistered) then
    return fetch.index > other_fetch.index
  end
  -- The ticket of a call that its sender did not register is that of its arrival.
  return not call.is_unregistered and tonumber(waiter.ticket) > tonumber(other.ticket)
end

-- Compare `waiter` with the other calls of its dedup key, and mark the older of each pair.
function M.supersede(waiter)
  local pointer, newest = pointers.read('v:', waiter.job)
  if pointer and not newest and tonumber(pointer.ticket) > tonumber(waiter.ticket) then
    waiter.call.newer = pointer.id -- which has ended
  end
  local others, unordered = waiters.read_calls(pointer and pointer.unordered), {}
  others[#others + 1] = newest
  for _, other in ipairs(others) do
    if is_known_newer(other, waiter) then waiter.call.newer = other.task_id end
  end
  if waiter.call.newer then return end
  for _, other in ipairs(others) do
    if is_known_newer(waiter, other) then
      other.call.newer = waiter.task_id
      waiters.save(other)
      if pointer.protected ~= other.id then notifications.publish_to_waiter(other) end
    elseif other.ticket ~= waiter.ticket then -- a retry has the ticket of the message that it retries
      table.insert(unordered, other.id)
    end
  end
  pointers.write('v:', waiter, unordered, pointer and pointer.protected)
end

function M.confirm_published(waiter)
  if not waiter.call.is_unpublished then return end
  waiter.call.is_unpublished = nil
  M.supersede(waiter)
  waiters.save(waiter)
end

-- Return the delay of the new call `request` under lock_max_debounce. `z:` has since when calls of its
-- dedup key have replaced each other, until one starts.
function M.limit_debounce(request)
  local now, field = context.now, 'z:' .. request.job
  local newest = select(2, pointers.read('v:', request.job))
  local period = newest and not newest.call.running and records.read(field)
  local since, delay = period and period.since or now, request.due_in
  records.write(field, { since = since, expires = now + (delay or 0) + request.missing_after })
  if not (period and delay) then return delay end
  return math.min(delay, math.max(since + require('requests').to_milliseconds(request.max_debounce) - now, 0))
end

local function is_dedup_key_running(waiter)
  for _, holder in ipairs(holders.get_record(waiter.keys[1]).holders) do
    if holder.job == waiter.job then return true end
  end
end

-- Return the task id in whose favour the superseded call `waiter` is dropped, or nil if it is protected.
function M.find_superseding_id(waiter)
  local pointer, newest = pointers.read('v:', waiter.job)
  if not newest or newest.call.running then return pointer and pointer.id or waiter.call.newer end
  if pointer.protected == waiter.id then return nil end
  local protected = waiters.read_calls({ pointer.protected })[1]
  -- One that a later call has overtaken, and that no worker has, may be lost.
  local is_protecting = protected and (protected.call.worker or tonumber(protected.ticket) > tonumber(waiter.ticket))
  if not (is_protecting or waiter.refusals or newest.call.due > context.now or is_dedup_key_running(waiter)) then
    pointer.protected = newest.id
    records.write('v:' .. waiter.job, pointer)
  end
  return pointer.id
end

-- `request` has been granted its keys, or has found them held: the protected call is no longer needed.
function M.end_protection(request, is_granted)
  local pointer = pointers.read('v:', request.job)
  if not (pointer and pointer.protected) then return end
  local protected = pointer.protected ~= request.attempt and waiters.read(pointer.protected)
  if protected then notifications.publish_to_waiter(protected) end
  if protected or is_granted then
    pointer.protected = nil
    records.write('v:' .. request.job, pointer)
  end
end

-- A retry has the task id and the ticket of the message that it retries. A new call with that id has
-- a later ticket.
local function is_older_call(holder, request, waiter)
  local running = holder.attempt and waiters.read(holder.attempt)
  if holder.id == request.id then return running and waiter and tonumber(running.ticket) < tonumber(waiter.ticket) end
  return not (running and running.call) or running.call.newer
end

-- A body may send its own next run. One that was called directly has no task id, only its token.
local function is_sender(holder, request, waiter)
  for _, token in ipairs(waiter and waiter.call and waiter.call.within or {}) do
    if token == holder.token then return true end
  end
  return holder.id and holder.id == request.parent
end

-- Revoke the holders that are older calls with the dedup key of `request`, granted before `ticket`.
-- While a key is paused they may finish, since no newer call can start.
function M.preempt(request, ticket)
  for _, key in ipairs(request.keys) do
    if holders.get_record(key).paused_until then return end
  end
  for _, key in ipairs(request.keys) do
    for _, holder in ipairs(holders.get_record(key).holders) do
      -- A direct call is in no wait queue, so it may have started after this call was sent.
      local before = holder.id and ticket or tonumber(request.published or request.sender_ticket) or 0
      local is_older = holder.job == request.job and tonumber(holder.fence) < before and not holder.revoked
      local waiter = is_older and waiters.read(request.attempt)
      if is_older and is_older_call(holder, request, waiter) and not is_sender(holder, request, waiter) then
        holder.revoked, holder.why = true, 'preempted'
        local workflow = holder.anchor and require('workflows').read(holder.token)
        if workflow then holders.end_workflow(workflow, 'preempted') end
        holders.mark_changed(key)
      end
    end
  end
end

return M
