-- Registering a call: by its sender, or else at its first attempt, as also if Redis has lost it.

local context = require('context')
local metadata = require('metadata')
local pointers = require('pointers')
local records = require('records')
local requests = require('requests')
local waiters = require('waiters')

local M = {}

-- Return the record of a new call, which is still to be saved with register_call().
-- `earlier` is the record of the message that it retries or replaces.
function M.create_call(request, ticket, earlier)
  local now, inherited = context.now, earlier and earlier.call or {}
  -- stylua: ignore
  local waiter = {
    id = request.attempt, keys = request.keys, limit = request.limit, task = request.task,
    task_id = request.id, job = request.job, ticket = ticket or records.increment_counter(), arrives_by = 0,
    limits = request.limits, level = requests.get_strictest_limit(request),
    call = {
      ordered = request.ordered, supersedes = request.supersedes, due = now + (request.due_in or 0),
      deadline = request.expires_in and now + request.expires_in, ignores_result = request.ignores_result,
      missing_after = request.missing_after, route = request.route, token = request.call_token,
      within = request.within, epoch = metadata.epoch, merged = inherited.merged, newer = inherited.newer,
      fetch = inherited.fetch, is_unregistered = inherited.is_unregistered,
    },
  }
  waiters.expect_message(waiter)
  return waiter
end

function M.register_call(waiter)
  if waiter.call.ordered then return require('wait_queue').enqueue(waiter) end
  waiters.save(waiter)
end

-- For a call with no record: whether it has ended before, or a later one has overtaken it.
local function has_lost_position(request)
  local ticket = request.sender_ticket and tonumber(request.sender_ticket)
  if not (request.fails_if_missed and ticket and ticket > tonumber(metadata.epoch)) then return false end
  if request.supersedes then
    local pointer = pointers.read('v:', request.job)
    return not pointer or (not pointer.attempt and tonumber(pointer.ticket) <= ticket)
  end
  return not require('calls').is_still_in_order(request, ticket)
end

-- Record that a worker has the call `request`, whose record is `waiter` if it has one. Return a denial
-- if the call must never run, and its record.
function M.receive_call(request, waiter)
  local is_new = not (waiter and waiter.call)
  if is_new then
    if has_lost_position(request) then return { outcome = 'missed' }, waiter end
    if waiter then require('wait_queue').delete_waiter(waiter) end
    waiter = M.create_call(request, request.sender_ticket or (waiter and waiter.ticket))
    waiter.call.is_unregistered = not request.sender_ticket or nil
  end
  local call = waiter.call
  call.worker, call.epoch, call.fetch = request.subscriber, metadata.epoch, call.fetch or request.fetch
  call.reruns = not request.fails_if_missed or nil
  if is_new then
    if request.supersedes then require('newest').supersede(waiter) end
    M.register_call(waiter)
    local needs_claim = request.unique and not records.filter_live(pointers.read('u:', request.job))
    if needs_claim then pointers.write('u:', waiter) end
  end
  if call.is_unpublished then require('newest').confirm_published(waiter) end
  local superseding_id = call.newer and require('newest').find_superseding_id(waiter)
  return superseding_id and { outcome = 'superseded', other = superseding_id }, waiter
end

return M
