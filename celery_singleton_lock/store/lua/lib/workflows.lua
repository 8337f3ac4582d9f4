-- lock_scope="workflow". A workflow has a record (`f:`), a set of members that have been sent and
-- have not ended, and a workflow holder on each of its keys. Each running member is a holder too,
-- so a workflow that is lost still keeps its keys until those have stopped. All share one permit.

local context = require('context')
local metadata = require('metadata')
local records = require('records')
local schema = require('schema')

local now, format_prefix = context.now, schema.format_prefix
local M = {}

function M.read(workflow_id)
  local workflow = records.read('f:' .. workflow_id)
  return workflow and not workflow.over and type(workflow.keys) == 'table' and workflow or nil
end

local function save_workflow(workflow)
  workflow.expires = math.max(workflow.active_until, now) + context.RESUME_WINDOW
  records.write('f:' .. workflow.id, workflow)
end

function M.record_activity(workflow, due)
  workflow.active_until = math.max(workflow.active_until or 0, (due or now) + workflow.missing_after)
  save_workflow(workflow)
end

-- Return the index prefix of one `member`, or without it of all members.
function M.format_member_prefix(workflow_id, member)
  return format_prefix('f', workflow_id) .. (member and format_prefix('', member) or '')
end

function M.count_members(workflow_id)
  return records.count_entries(M.format_member_prefix(workflow_id))
end

-- Return the subscriber ids of the workers that have fetched any member of `workflow`.
function M.list_workers(workflow)
  local subscriber_ids, prefix, after = {}, format_prefix('g', workflow.id), nil
  while true do
    local entry = records.list_entries(prefix, 1, after)[1]
    if not entry then return subscriber_ids end
    table.insert(subscriber_ids, entry:match('^%S*'))
    after = subscriber_ids[#subscriber_ids] .. '!' -- sorts after the space in that worker's entries
  end
end

-- Return until when any of those workers counts as alive, or 0.
function M.get_workers_alive_until(workflow)
  local latest = 0
  for _, subscriber_id in ipairs(M.list_workers(workflow)) do
    latest = math.max(latest, require('workers').get_alive_until(subscriber_id))
  end
  return latest
end

-- Return when the outstanding members of `workflow` are missing, or else the earliest that they can be.
function M.get_missing_time(workflow)
  local earliest = math.max(workflow.active_until, M.get_workers_alive_until(workflow) + workflow.missing_after)
  local missing_at = earliest
  for _, route in pairs(earliest <= now and workflow.routes or {}) do
    missing_at = math.max(missing_at, require('routes').get_missing_time(route, earliest - workflow.missing_after))
  end
  return missing_at
end

-- Stop waiting for the members of `workflow`. It is dormant from when its holders are next refreshed.
function M.abandon_members(workflow)
  workflow.active_until, workflow.routes = now, nil
  -- A snapshot may record that a live worker has a member which has since ended.
  records.remove_prefix(format_prefix('g', workflow.id))
  save_workflow(workflow)
end

-- After a loss of data, the outstanding members are unknown. So `workflow` lasts until it is idle.
function M.adopt_into_epoch(workflow)
  workflow.epoch, workflow.is_incomplete = metadata.epoch, true
  M.abandon_members(workflow)
end

return M
