-- A worker reports that it is alive, and what it has observed of routes. It is given the messages of
-- a dead worker on its Redis broker, the lost calls whose failure it must store, and routes to probe.
--
-- ARGV:   'new' on a new connection; a Heartbeat.
-- Reply:  JSON for a HeartbeatReply.
-- Repeat: returns the same messages and lost calls, until a later request confirms them. It does not
--         return the same probes: those go to a worker again after PROBE_TIMEOUT (lib/probes.lua).

local context = require('context')
local metadata = require('metadata')
local probes = require('probes')
local records = require('records')
local requests = require('requests')
local schema = require('schema')
local settings = require('settings')

local now, format_prefix, to_milliseconds = context.now, schema.format_prefix, requests.to_milliseconds
local PAGE_SIZE = 100
local RESTORER_TIMEOUT = 10000 -- between two pages
local request = cjson.decode(ARGV[2])
local timeout = to_milliseconds(request.expires_in)
-- The workers of one Redis broker, by deadline, so the first entry shows whether any is overdue.
local broker_prefix = request.broker and format_prefix('b', request.broker)
local restoring_field = 'y:' .. request.subscriber

local function save_worker()
  local previous = records.read('b:' .. request.subscriber)
  if previous and previous.entry then records.remove_entries(previous.entry) end
  local worker = { expires = now + context.DAY, alive_until = now + timeout, since = now }
  worker.is_draining = request.is_draining
  if previous and previous.alive_until > now then worker.since = previous.since end
  worker.entry = broker_prefix and string.format('%s%d%s', broker_prefix, worker.alive_until, request.subscriber)
  if worker.entry then records.add_entry(worker.entry) end
  records.write('b:' .. request.subscriber, worker)
  return worker
end

-- Return the messages that this worker is restoring, unless `restore_count` confirms them.
local function read_unconfirmed_restore()
  local restoring = records.read(restoring_field)
  if not restoring or restoring.number > (request.restore_count or 0) then return restoring end
  records.remove_entries(unpack(restoring.entries))
  records.delete(restoring_field)
end

-- Return true if this worker may restore the messages of `overdue_entry`. Two would reorder its pages.
local function claim_restore(overdue_entry)
  local field = 'b:' .. overdue_entry:sub(schema.TIME_DIGITS + 1)
  local dead = records.read(field)
  if not dead then return true end
  local is_claimed = dead.restorer and dead.restorer ~= request.subscriber and dead.restorer_until > now
  if is_claimed and require('workers').get_alive_until(dead.restorer) > now then return false end
  dead.restorer, dead.restorer_until = request.subscriber, now + RESTORER_TIMEOUT
  records.write(field, dead)
  return true
end

-- Move a page of the messages of the worker `overdue_entry` to this worker, in case it dies too.
local function start_restore(overdue_entry)
  local prefix, tags, own_entries = format_prefix('m', overdue_entry:sub(schema.TIME_DIGITS + 1)), {}, {}
  for i, entry in ipairs(records.list_entries(prefix, PAGE_SIZE)) do
    local length, rest = entry:match('^(%d+):(.*)', schema.NUMBER_DIGITS + 1)
    local tag, message_id = rest:sub(1, length), rest:sub(length + 1)
    tags[i], own_entries[i] = tag, format_prefix('m', request.subscriber) .. entry
    records.add_entry(own_entries[i])
    records.remove_entries(prefix .. entry)
    records.write('c:' .. message_id, { expires = now + context.DAY, tag = tag }) -- that worker may only be slow
    local waiter = require('waiters').read(message_id)
    if waiter and waiter.unacked == prefix .. entry then require('wait_queue').await_redelivery(waiter) end
  end
  if #tags < PAGE_SIZE then records.remove_entries(broker_prefix .. overdue_entry) end
  if not tags[1] then return nil end
  local number = (request.restore_count or 0) + 1
  local restoring = { number = number, tags = tags, entries = own_entries, expires = now + context.DAY }
  records.write(restoring_field, restoring)
  require('notifications').commit_changes()
  return restoring
end

-- Add to `lost_calls` the calls of `task` that others were merged into.
local function add_merged_calls(lost_calls, task)
  local prefix = format_prefix('o', task)
  for _, task_id in ipairs(records.list_entries(prefix, PAGE_SIZE)) do
    local record = records.read('o:' .. task_id)
    table.insert(lost_calls, { task, task_id, record and record.started or false, true, prefix .. task_id })
  end
end

-- Add the executions of `task` that died with their worker. A worker that outlives a body stores its
-- failure itself, and a silent one may only be disconnected. Reuse of a task id deletes its record.
local function add_dead_executions(lost_calls, task, missing_after)
  local prefix = format_prefix('d', task)
  for _, message_id in ipairs(records.list_entries(prefix, PAGE_SIZE)) do
    local execution = records.read('n:' .. message_id)
    local alive_until = execution and execution.subscriber and require('workers').get_alive_until(execution.subscriber)
    if not alive_until or alive_until > execution.since + settings.MAX_HEARTBEAT_TIMEOUT then
      records.remove_entries(prefix .. message_id)
    elseif execution.since + math.max(missing_after, 2 * settings.MAX_HEARTBEAT_TIMEOUT) <= now then
      table.insert(lost_calls, { task, execution.id, true, false, prefix .. message_id })
    end
  end
end

records.allow_when_full()
metadata.check_server()
local worker, restoring = save_worker(), read_unconfirmed_restore()

if request.has_drained and not restoring then records.remove_prefix(format_prefix('m', request.subscriber)) end

for _, call in ipairs(request.reported_calls or {}) do
  records.remove_entries(call.entry)
  if call.was_merged_into then records.delete('o:' .. call.task_id) end
end
local lost_calls = {}
for _, entry in ipairs(records.count_entries('o') + records.count_entries('d') > 0 and request.tasks or {}) do
  add_merged_calls(lost_calls, entry[1])
  add_dead_executions(lost_calls, entry[1], to_milliseconds(entry[2]))
end

for route_id, sent_at in pairs(request.fetched or {}) do
  probes.record_fetch(route_id, sent_at)
end
for _, result in ipairs(request.probe_results or {}) do
  probes.record_probe(result)
end
if request.blocked_queues then probes.discard_samples(request.blocked_queues, to_milliseconds(request.blocked_for)) end

local first = broker_prefix and records.list_entries(broker_prefix, 1)[1]
-- After an outage every worker is overdue, so each gives the others one timeout to reconnect.
local is_overdue = first and tonumber(first:sub(1, schema.TIME_DIGITS)) <= now and now - worker.since >= timeout
if is_overdue and request.takes and not restoring and claim_restore(first) then restoring = start_restore(first) end
return cjson.encode({
  overdue = (is_overdue or restoring) and true or false,
  tags = restoring and restoring.tags or {},
  lost_calls = lost_calls,
  probes = not request.takes and probes.take_due_probes() or {},
  idle_peer_queues = request.capacity
      and require('capacity').record_report(request.subscriber, request.capacity, timeout)
    or {},
  epoch = metadata.epoch,
  now = now,
})
