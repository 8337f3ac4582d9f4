-- What workers observe of routes (routes.lua), and which routes they are to probe next.

local context = require('context')
local records = require('records')
local requests = require('requests')
local schema = require('schema')

local now, to_milliseconds = context.now, requests.to_milliseconds
local MAX_PROBES = 20 -- in one reply
local PROBE_TIMEOUT = 1000 -- after which the probe goes to another worker, if no result has come
local M = {}

-- Iterate over at most `maximum` progress records whose index entry is below `upper_bound`.
local function iterate_progress(upper_bound, maximum)
  local entries, index = redis.call('ZRANGEBYLEX', schema.INDEX, '[q', '(' .. upper_bound, 'LIMIT', 0, maximum), 0
  return function()
    while index < #entries do
      index = index + 1
      local progress = records.read('q:' .. entries[index]:sub(schema.TIME_DIGITS + 2))
      if progress and progress.entry == entries[index] then return progress end
      records.remove_entries(entries[index])
    end
  end
end

-- Record that a worker has fetched a message that was sent on `route_id` at `sent_at`.
function M.record_fetch(route_id, sent_at)
  local progress = records.read('q:' .. route_id)
  if progress and progress.fetched < sent_at and sent_at <= now then
    progress.fetched = sent_at
    records.write('q:' .. route_id, progress)
  end
end

-- `result` is a ProbeResult (store/messages.py).
function M.record_probe(result)
  local routes = require('routes')
  local progress = records.read('q:' .. result.route_id)
  if not progress then return end
  local samples, passed = progress.samples, math.max(progress.fetched, result.empty_at or 0)
  local last_passed = samples[1] and samples[#samples].passed or 0
  if passed > last_passed then table.insert(samples, { passed = passed, at = now }) end
  if result.is_marked then
    progress.is_overdue, progress.marked_at = nil, now
  end
  while samples[2] and samples[2].at + to_milliseconds(progress.route.missing_after) <= now do
    table.remove(samples, 1)
  end
  routes.schedule_probe(progress, now + routes.get_probe_interval(progress.route))
end

-- A worker that has not read its broker connection for `duration` may have messages of the queues
-- `queue_names` in its socket, where neither it nor the broker counts them.
function M.discard_samples(queue_names, duration)
  local is_blocked = {}
  for _, name in ipairs(queue_names) do
    is_blocked[name] = true
  end
  for progress in iterate_progress('r', 1000) do
    local interval = require('routes').get_probe_interval(progress.route)
    for _, name in ipairs(progress.route.queues) do
      if is_blocked[name] and duration > interval and progress.samples[1] then
        progress.samples = {}
        records.write('q:' .. progress.route.id, progress)
      end
    end
  end
end

-- Return a Probe (store/messages.py) for each route that is due.
function M.take_due_probes()
  local probes = {}
  for progress in iterate_progress(string.format('q%d', now), MAX_PROBES) do
    local may_mark = (progress.marked_at or 0) + to_milliseconds(progress.route.missing_after) <= now
    table.insert(probes, { route = progress.route, needs_marker = progress.is_overdue and may_mark })
    require('routes').schedule_probe(progress, now + PROBE_TIMEOUT)
  end
  return probes
end

return M
