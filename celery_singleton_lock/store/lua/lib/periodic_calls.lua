-- Beat's periodic calls. One is redundant if another with the same dedup key and keys has started
-- since it was sent. Under "drop" it is also redundant if that one was running as it was sent.
-- The record `t:` has the message id of the last such run, and the tickets of its start and its end.

local context = require('context')
local records = require('records')

local M = {}

local function get_field(request)
  return 't:' .. redis.sha1hex(request.job .. cjson.encode(request.keys))
end

local function save_run(field, run)
  run.expires = context.now + run.retention
  records.write(field, run)
end

-- Return the task id of the run that the periodic call `request` is coalesced into, or nil.
function M.find_coalescing_run(request)
  local field = get_field(request)
  local run = records.read(field)
  if not run or run.attempt == request.attempt then return nil end
  if tonumber(request.drops and run.ended or run.started) < tonumber(request.tick) then return nil end
  save_run(field, run) -- more of the backlog may follow
  return run.id
end

-- Return the holder's `tick` field, which record_end() reads.
function M.record_start(request, fence)
  local field, retention = get_field(request), request.missing_after
  save_run(field, { attempt = request.attempt, id = request.id, started = fence, retention = retention })
  return { field = field, retention = retention }
end

function M.record_end(holder)
  local run = records.read(holder.tick.field) or { attempt = holder.attempt, id = holder.id, started = holder.fence }
  run.ended, run.retention = records.increment_counter(), holder.tick.retention
  save_run(holder.tick.field, run)
end

return M
