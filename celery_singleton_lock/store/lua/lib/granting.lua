-- Everything that a grant does on the slow path.

local context = require('context')
local holders = require('holders')
local metadata = require('metadata')
local records = require('records')

local now = context.now
local M = {}

-- `request` is granted, so `waiter` no longer waits. A registered call lasts while its body runs.
local function end_wait(request, waiter)
  if request.job then require('pointers').release_claim(request.job, request.id, request.attempt) end
  if not waiter then return end
  local wait_queue = require('wait_queue')
  if not (waiter.call and request.noted) then return wait_queue.delete_waiter(waiter) end
  if request.supersedes then require('newest').end_protection(request, true) end
  if request.max_debounce then records.delete('z:' .. request.job) end
  if request.ordered then require('calls').record_started_ticket(waiter) end
  wait_queue.detach(waiter)
  waiter.delivery, waiter.expires = request.delivery, now + waiter.call.missing_after
  waiter.call.running = request.token
  require('waiters').save(waiter)
end

-- Update the moving average of the interval between grants, in which one long interval decays quickly.
local function update_mean_grant_interval(record)
  local interval = record.granted_at and now - record.granted_at
  if not interval then return end
  record.pace = math.min(math.ceil(((record.pace or interval) + interval) / 2), 4 * interval + 4)
end

-- Grant the admitted `request` its keys, and return a Granted. `waiter` is its stored waiter, if any,
-- and `holder_json` its StoredHolder. A member passes the `workflow` whose permit it shares.
-- The caller must then commit the changed keys.
function M.grant_keys(request, waiter, holder_json, workflow)
  local grant = { since = now, epoch = metadata.epoch }
  if not workflow then end_wait(request, waiter) end
  grant.fence = workflow and workflow.fence or records.increment_counter()
  for _, key in ipairs(workflow and {} or request.keys) do
    local record = holders.get_record(key)
    record.dormant = nil
    if record.rates or request.rates then require('rates').record_start(record, request, key) end
  end
  if request.workflow and not workflow then require('members').start_workflow(request, grant) end
  local tick = request.tick and not workflow and require('periodic_calls').record_start(request, grant.fence) or nil
  for _, key in ipairs(request.keys) do
    local holder, record = holders.add_holder(key, request, holder_json, grant), holders.get_record(key)
    holder.tick, holder.uses_rate = tick, not workflow and record.rates and true or nil
    if not request.workflow then update_mean_grant_interval(record) end
    record.granted_at = not request.workflow and now or nil
  end
  return grant
end

return M
