-- One attempt of an AcquireRequest: the checks of its message, its admission, and its waiter.

local admission = require('admission')
local context = require('context')
local duplicates = require('duplicates')
local holders = require('holders')
local metadata = require('metadata')
local records = require('records')
local requests = require('requests')
local schema = require('schema')
local wait_queue = require('wait_queue')
local waiters = require('waiters')

local now = context.now
local IS_BLOCKED = { busy = true, paused = true, rate_limited = true } -- by a denial's reason
local M = {}

-- Return the id of the task that the periodic call `request` is coalesced into, or nil.
local function find_coalescing_id(request)
  if request.tick then return require('periodic_calls').find_coalescing_run(request) end
  if not request.covered_by then return nil end
  -- The beat of version 0.2 names an earlier call instead. If no worker has that one, it may be lost.
  local earlier = waiters.read(request.covered_by)
  if not (earlier and earlier.call and not earlier.call.worker) then
    return request.covered_by:match('^(.*)/%d+/%d+$') or request.covered_by
  end
  require('pointers').release_claim(earlier.job, earlier.task_id, earlier.id)
end

-- Whether a holder is the task that `request` retries or replaces, or the task that sent it.
local function is_held_by_parent(request)
  for _, key in ipairs(request.keys) do
    for _, holder in ipairs(holders.get_record(key).holders) do
      if holder.id and (holder.id == request.id or holder.id == request.parent) then return true end
    end
  end
end

local function is_queue_full(request, waiter)
  local was_queued = request.ticket or (waiter and (waiter.refusals or not waiter.call))
  if not request.max_waiting or was_queued or request.never_drop then return false end
  return records.count_entries(waiters.format_count_prefix(request.keys[1], request.job)) >= request.max_waiting
end

-- Return a denial unless `request` may have its keys now, and its stored waiter.
function M.check_request(request)
  local denial, waiter = duplicates.check_duplicates(request)
  denial = denial or require('cancellations').find_denial(request)
  if denial then return denial, waiter end
  local coalescing_id = find_coalescing_id(request)
  if coalescing_id then return { outcome = 'covered', other = coalescing_id }, waiter end
  if request.noted then
    denial, waiter = require('registration').receive_call(request, waiter)
  end
  if denial then return denial, waiter end
  if request.preempts and metadata.get_quiet_time() == 0 then require('newest').preempt(request, math.huge) end

  local ticket = waiter and waiter.ticket or request.ticket
  if request.priority or request.group then
    request.position = require('positions').compute_position(request, ticket, waiter)
  end
  denial = admission.find_denial(request, ticket)
  if denial and IS_BLOCKED[denial.outcome] then
    local is_busy = denial.outcome == 'busy'
    denial.holder = is_busy and holders.get_record(denial.key).holders[1] or nil
    if request.supersedes and (denial.holder or not is_busy) then require('newest').end_protection(request) end
    if is_busy and is_held_by_parent(request) then
      denial.outcome = 'held_by_parent'
    elseif is_queue_full(request, waiter) then
      denial.outcome = 'full'
    end
  end
  return denial, waiter
end

-- Enqueue `request` in place of its `previous` waiter, if any, and add its queue position to `reply`.
function M.enqueue_request(request, previous, reply, subscriber_id)
  local call = previous and previous.call
  if call and call.running then return end -- this request was overtaken by its own grant
  if not previous and not require('memory').has_room_for_waiter() then
    reply.is_store_full = true
    return
  end
  -- Well above the longest delay between two attempts: of a message, or of a caller that blocks.
  local retention = request.delivery and context.DAY / 24 or 65000
  -- stylua: ignore
  local waiter = {
    id = request.attempt, keys = request.keys, limit = request.limit, limits = request.limits,
    task = request.task, task_id = request.id, job = request.job, delivery = request.delivery, room = subscriber_id,
    ticket = previous and previous.ticket or request.ticket or records.increment_counter(),
    refusals = math.max(request.refusals or 0, previous and previous.refusals or 0),
    may_stand_by = request.may_stand_by, life = retention, call = call,
    checksum = request.checksum, publish_id = request.publish_id, rates = request.rates, serial = request.serial,
    priority = request.priority, group = request.group, turn = previous and previous.turn,
    arrives_by = now + require('settings').GRACE_PERIOD, expires = now + (call and call.missing_after or retention),
  }
  waiters.set_blocking_key(waiter, reply)
  if reply.outcome == 'quiet' then waiter.level = requests.get_strictest_limit(request) end
  if call then
    call.expected_by, call.worker, call.epoch = waiter.expires, request.subscriber, metadata.epoch
  end
  waiter.unacked = schema.format_unacked_entry(request, waiter.ticket)
  if previous then
    wait_queue.detach(previous, previous.group == waiter.group and previous.priority == waiter.priority)
  end
  wait_queue.enqueue(waiter)
  if waiter.unacked then records.add_entry(waiter.unacked) end

  local key = reply.key or request.keys[1]
  local first, own = schema.format_prefix('l', key), waiters.format_queue_entry(key, waiter)
  reply.ticket, reply.refusals, reply.pace = waiter.ticket, waiter.refusals, holders.get_record(key).pace
  reply.ahead = redis.call('ZLEXCOUNT', schema.INDEX, '[' .. first, '(' .. own)
end

-- Enqueue the denied `request` if it is going to wait, or else delete its `waiter`.
function M.apply_denial(request, waiter, denial, subscriber_id)
  local reason = denial.outcome
  -- Under lock_max_waiting, a new request is counted at its first attempt after the quiet period.
  local is_counted = waiter and waiter.refusals or request.ticket or not request.max_waiting
  local will_wait = (IS_BLOCKED[reason] and request.waits)
    or (reason == 'paused' and request.has_max_retries) -- a pause does not make this its last attempt
    or (reason == 'held_by_parent' and (request.waits or request.delivery))
    or (reason == 'quiet' and request.waits and is_counted)
  if will_wait then return M.enqueue_request(request, waiter, denial, subscriber_id) end
  local will_retry = reason == 'quiet' or reason == 'duplicate'
  if reason == 'superseded' and request.delivery and not waiter.call.running then
    -- Its worker withdraws it. Until then, a repeat must not treat it as a new or a missing call.
    wait_queue.detach(waiter)
    waiter.delivery = request.delivery
    waiters.save(waiter)
  elseif waiter and not (waiter.call and (will_retry or waiter.call.running)) then
    wait_queue.delete_waiter(waiter)
  end
  if IS_BLOCKED[reason] then denial.waiter_count = records.count_entries(schema.format_prefix('t', denial.key)) end
  if request.delivery and not will_retry then
    require('pointers').release_claim(request.job, request.id, request.attempt)
  end
end

return M
