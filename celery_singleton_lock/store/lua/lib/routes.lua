-- Whether a message is missing, or only late. It is missing once its queue has been seen to move
-- past it, and lock_missing_after has elapsed since that observation.
--
-- A `route` is a Route (store/messages.py): the queues and the priority that a message was sent to.
-- Its progress record (`q:`) has `samples` of {passed, at}: at time `at` it was known that every
-- message sent before `passed` had left those queues. Workers probe each route that is in use.

local context = require('context')
local records = require('records')
local requests = require('requests')
local schema = require('schema')

local now, to_milliseconds = context.now, requests.to_milliseconds
local PROBES_PER_TIMEOUT = 10
local M = {}

function M.schedule_probe(progress, due)
  if progress.entry then records.remove_entries(progress.entry) end
  progress.entry = string.format('q%d%s', due, progress.route.id)
  records.add_entry(progress.entry)
  records.write('q:' .. progress.route.id, progress)
end

function M.get_probe_interval(route)
  return math.ceil(to_milliseconds(route.missing_after) / PROBES_PER_TIMEOUT)
end

-- Have `route` probed until the time `deadline`, at least. `is_overdue`: a message on it is late.
function M.track_route(route, deadline, is_overdue)
  local field = 'q:' .. route.id
  if not is_overdue and (tonumber(redis.call('ZSCORE', schema.DUE, field)) or 0) >= deadline then return end
  local progress = records.read(field) or { route = route, samples = {}, fetched = 0, expires = 0 }
  if progress.expires >= deadline and progress.is_overdue then return end
  progress.expires = math.max(progress.expires, deadline + to_milliseconds(route.missing_after))
  progress.is_overdue = progress.is_overdue or is_overdue
  if progress.entry then return records.write(field, progress) end
  M.schedule_probe(progress, now + M.get_probe_interval(route))
end

-- Return when `route` was first seen to have moved past a message sent at `sent_at`, or nil.
function M.get_passed_time(route, sent_at)
  -- A message is published a moment after it is registered.
  local published_at = sent_at + math.min(1000, to_milliseconds(route.missing_after) / 4)
  for _, sample in ipairs((records.read('q:' .. route.id) or {}).samples or {}) do
    if sample.passed > published_at then return sample.at end
  end
end

-- Return when a message sent on `route` at `sent_at` is missing, or else the earliest that it can be.
function M.get_missing_time(route, sent_at)
  local passed_at = M.get_passed_time(route, sent_at)
  local missing_at = (passed_at or now) + to_milliseconds(route.missing_after)
  if not passed_at then M.track_route(route, missing_at, true) end
  return missing_at
end

return M
