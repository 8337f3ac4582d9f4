-- Starting a workflow, resuming it for a member, and tracking its members.

local context = require('context')
local holders = require('holders')
local metadata = require('metadata')
local records = require('records')
local requests = require('requests')
local schema = require('schema')
local workflows = require('workflows')

local now = context.now
local M = {}

local function add_member(workflow_id, member, label)
  records.add_entry(workflows.format_member_prefix(workflow_id, member) .. ' ' .. (label or ''))
end

local function format_fetched_entry(workflow_id, subscriber_id, member)
  return schema.format_prefix('g', workflow_id) .. subscriber_id .. ' ' .. member
end

local function add_workflow_holders(workflow, request, since)
  for _, key in ipairs(workflow.keys) do
    local record = holders.get_record(key)
    if record.dormant then record.dormant[workflow.id] = nil end
    if not holders.find_holder(key, workflow.id) then
      -- stylua: ignore
      table.insert(record.holders, {
        token = workflow.id, workflow = workflow.id, anchor = true, limit = requests.get_limit(request, key),
        process = 'workflow', worker = request.worker, task = workflow.task, id = workflow.task_id,
        job = workflow.job, fence = workflow.fence, since = since, epoch = metadata.epoch, serial = request.serial,
        expires = math.min(now + workflow.missing_after, workflow.deadline or math.huge),
      })
    end
    holders.mark_changed(key)
  end
end

function M.start_workflow(request, grant)
  local max_hold = requests.to_milliseconds(request.workflow_max_hold)
  -- stylua: ignore
  local workflow = {
    id = request.workflow, keys = request.keys, task = request.task, task_id = request.id,
    job = request.job, fence = grant.fence, epoch = metadata.epoch, missing_after = request.missing_after,
    deadline = max_hold and grant.since + max_hold,
  }
  workflows.record_activity(workflow)
  add_member(workflow.id, request.member, request.task .. '[' .. (request.id or '') .. ']')
  add_workflow_holders(workflow, request, grant.since)
  return workflow
end

function M.reclaim_workflow(request, grant)
  local workflow = records.read('f:' .. request.workflow)
  if workflow and (workflow.over or workflow.epoch == metadata.epoch) then return end
  workflow = workflow or M.start_workflow(request, grant)
  workflows.adopt_into_epoch(workflow)
  workflows.record_activity(workflow)
  add_workflow_holders(workflow, request, grant.since)
end

-- Whether none of `keys` has been granted since Redis was last empty.
local function are_untouched(keys)
  local grants = require('grants')
  for _, key in ipairs(keys) do
    if redis.pcall('GETBIT', grants.BITMAP, grants.get_key_bit(key)) ~= 0 then return false end
    if holders.get_record(key).holders[1] then return false end
  end
  return redis.pcall('GETBIT', grants.BITMAP, grants.SENTINEL_BIT) == 1
end

-- Return the workflow of the member `request`, unless it has ended or a contender has taken its keys.
function M.resume_workflow(request)
  -- Its own grant would have touched its keys. So Redis has lost it, and no contender has come since.
  -- After a second loss of data, nothing shows who had them between the two.
  local is_first_loss = ((request.member_sent_at or 0) + 1) * 1000 > metadata.get_previous_epoch()
  if is_first_loss and not records.read('f:' .. request.workflow) and are_untouched(request.keys) then
    M.reclaim_workflow(request, { fence = records.increment_counter(), since = now })
  end
  local workflow = workflows.read(request.workflow)
  if not workflow then return nil end
  for _, key in ipairs(workflow.keys) do
    local has_key = holders.find_holder(key, workflow.id) or (holders.get_record(key).dormant or {})[workflow.id]
    if not has_key or (workflow.deadline or math.huge) <= now then return holders.end_workflow(workflow) end
  end
  if workflow.epoch ~= metadata.epoch then workflows.adopt_into_epoch(workflow) end
  workflows.record_activity(workflow)
  add_workflow_holders(workflow, request, now)
  return workflow
end

-- Whether `workflow` has its keys although no member runs, is with a live worker, or is yet to be
-- due. With `ignores_due_time`, a member that is yet to be due does not count.
function M.is_idle(workflow, ignores_due_time)
  for _, holder in ipairs(holders.get_record(workflow.keys[1]).holders) do
    if holder.workflow == workflow.id and holder.member and holder.expires > now then return false end
  end
  return holders.find_holder(workflow.keys[1], workflow.id)
    and workflows.get_workers_alive_until(workflow) <= now
    and (ignores_due_time or workflow.active_until - workflow.missing_after <= now)
end

local function is_fetched(workflow, member)
  for _, subscriber_id in ipairs(workflows.list_workers(workflow)) do
    if redis.call('ZSCORE', schema.INDEX, format_fetched_entry(workflow.id, subscriber_id, member)) then return true end
  end
end

-- `update` is a MemberUpdate (store/messages.py).
function M.update_member(update)
  local workflow = workflows.read(update.workflow)
  if not workflow then return end
  local fetched_entry = update.subscriber and format_fetched_entry(workflow.id, update.subscriber, update.member)
  if update.event == 'sent' or update.event == 'fetched' then add_member(workflow.id, update.member, update.label) end
  -- A member that only polls for the others must not keep the workflow alive for them.
  if not update.polls then
    if update.event == 'fetched' then records.add_entry(fetched_entry) end
    if update.route then
      workflow.routes = workflow.routes or {}
      workflow.routes[update.route.id] = update.route
    end
    workflows.record_activity(workflow, now + (requests.to_milliseconds(update.due_in) or 0))
    if update.route then require('routes').track_route(update.route, workflow.active_until) end
  end
  if fetched_entry and update.event ~= 'fetched' then records.remove_entries(fetched_entry) end
  local is_last_delivery = update.event == 'discarded' and not is_fetched(workflow, update.member)
  if update.event == 'ended' or is_last_delivery then holders.remove_member(workflow.id, update.member) end
end

return M
