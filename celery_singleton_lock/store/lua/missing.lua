-- Find what waits for a message that no worker has, as after a purge, and stop waiting for it. That is
-- what the end of lock_missing_after would do. The caller checks the queues that the reply names.
--
-- ARGV:   'new' on a new connection; {cursor, broker_delays} to find, or {clear}, a list of Missing.
-- Reply:  {missing, cursor, cleared}.
-- Repeat: clears nothing more, since each record must match its version, so `cleared` is then too low.

local context = require('context')
local holders = require('holders')
local members = require('members')
local metadata = require('metadata')
local notifications = require('notifications')
local pointers = require('pointers')
local records = require('records')
local routes = require('routes')
local schema = require('schema')
local wait_queue = require('wait_queue')
local waiters = require('waiters')
local workers = require('workers')
local workflows = require('workflows')

local now = context.now
local PAGE_SIZE = 250
local request = cjson.decode(ARGV[2])

-- Return the queues of those of `message_routes` that may still have a message sent at `sent_at`.
local function list_unpassed_queues(message_routes, sent_at)
  local names = {}
  for _, route in pairs(message_routes) do
    for _, name in ipairs(not routes.get_passed_time(route, sent_at) and route.queues or {}) do
      table.insert(names, name)
    end
  end
  return names
end

-- By a field's prefix. If its record is missing, each returns a description and a function to clear it.
local finders = {}

function finders.w(message_id)
  local waiter = records.filter_live(waiters.read(message_id))
  local call = waiter and waiter.call
  -- A superseding call blocks no other. A dead worker's message on a Redis broker will be restored.
  if not call or call.supersedes or call.running or waiter.unacked then return nil end
  local alive_until = workers.get_alive_until(call.worker)
  if alive_until > now or (call.due > now and request.broker_delays) then return nil end
  local queues = list_unpassed_queues({ call.route }, math.max(call.expected_by - call.missing_after, alive_until))
  local kind = call.ordered and 'place' or 'claim'
  local missing = { kind, waiter.task, waiter.task_id, waiter.keys, waiter.ticket, queues }
  return missing, function()
    wait_queue.delete_waiter(waiter, true)
  end
end

function finders.u(dedup_key) -- a claim of version 0.1, which has no call
  local claim, waiter = pointers.read('u:', dedup_key)
  if not records.filter_live(claim) or waiter then return nil end
  return { 'claim', claim.task, claim.id, claim.keys, claim.id, {} }, function()
    pointers.delete_claim(claim)
  end
end

function finders.f(workflow_id)
  local workflow = workflows.read(workflow_id)
  if not (workflow and members.is_idle(workflow, not request.broker_delays)) then return nil end
  local sent_at = math.max(workflow.active_until - workflow.missing_after, workflows.get_workers_alive_until(workflow))
  local queues, version = list_unpassed_queues(workflow.routes or {}, sent_at), tostring(workflow.active_until)
  local function clear_workflow()
    workflows.abandon_members(workflow)
    for _, key in ipairs(workflow.keys) do
      local workflow_holder = holders.find_holder(key, workflow_id)
      if workflow_holder then holders.refresh_workflow_holder(key, workflow_holder) end
    end
  end
  return { 'workflow', workflow.task, workflow.task_id or '', workflow.keys, version, queues }, clear_workflow
end

local function find_missing(field)
  return finders[field:sub(1, 1)](field:sub(3))
end

records.allow_when_full()
metadata.check_server()
local reply = { missing = {}, cleared = 0 }
if request.cursor then
  local page = redis.call('HSCAN', schema.STATE, request.cursor, 'MATCH', '[wuf]:*', 'COUNT', PAGE_SIZE)
  for i = 1, #page[2], 2 do
    reply.missing[page[2][i]] = find_missing(page[2][i])
  end
  reply.cursor = page[1]
end
for _, expected in ipairs(request.clear or {}) do
  local missing, clear_record = find_missing(expected.field)
  if missing and missing[5] == expected.version then
    clear_record()
    reply.cleared = reply.cleared + 1
  end
end
notifications.commit_changes()
return cjson.encode(reply)
