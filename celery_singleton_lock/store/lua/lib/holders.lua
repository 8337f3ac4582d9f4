-- Owns the key records (`k:`). A key has holders, each with a deadline and a limit. A record is read
-- once, changed in memory, and written by save_changed_keys() as the script ends.

local context = require('context')
local metadata = require('metadata')
local records = require('records')
local schema = require('schema')

local now = context.now
local M = {}
local key_records, was_stored = {}, {}
local changed_keys, is_changed = {}, {}
local ended_members = {}

function M.mark_changed(key)
  if is_changed[key] then return end
  is_changed[key] = true
  changed_keys[#changed_keys + 1] = key
end

-- Record that `key` has a waiter, which makes its record differ from what its holder expects.
function M.mark_contended(key)
  M.mark_changed(key)
  M.get_record(key).is_wanted = true
  was_stored[key] = true
end

-- False only for a key that has been read and had no record, and so no wait queue.
function M.may_have_waiters(key)
  return was_stored[key] ~= false
end

-- A holder keeps its permit past its lease during a cooldown (lock_min_hold).
local function get_permit_expiry(holder)
  return math.max(holder.expires, holder.cools_until or 0)
end

local function end_lease(holder, ending)
  if require('leases').end_lease(holder, ending) then table.insert(ended_members, holder) end
end

-- End `workflow`, and with a `cause` revoke its running members. Its index entries are swept later.
function M.end_workflow(workflow, cause)
  workflow.over, workflow.expires = true, now
  records.write('f:' .. workflow.id, workflow)
  for _, key in ipairs(workflow.keys) do
    local record, remaining = M.get_record(key), {}
    for _, holder in ipairs(record.holders) do
      if holder.workflow == workflow.id and cause then
        holder.revoked, holder.why = true, cause
      end
      if holder.token ~= workflow.id then table.insert(remaining, holder) end
    end
    record.holders = remaining
    if record.dormant then record.dormant[workflow.id] = nil end
    M.mark_changed(key)
  end
end

-- Remove `member` from its workflow, which ends with its last member.
function M.remove_member(workflow_id, member)
  local workflows = require('workflows')
  local workflow = workflows.read(workflow_id)
  records.remove_prefix(workflows.format_member_prefix(workflow_id, member))
  local has_complete_members = workflow and workflow.epoch == metadata.epoch and not workflow.is_incomplete
  if has_complete_members and workflows.count_members(workflow_id) == 0 then M.end_workflow(workflow) end
end

-- Extend `workflow_holder` on `key`, or remove it if its workflow has been idle for too long. That
-- workflow is then dormant: the key is free, and is the workflow's again unless a contender takes it.
function M.refresh_workflow_holder(key, workflow_holder)
  local workflows = require('workflows')
  local record, workflow = key_records[key], workflows.read(workflow_holder.token)
  if workflow and workflow.epoch ~= metadata.epoch and metadata.get_quiet_time() > 0 then
    workflow_holder.expires = now + metadata.get_quiet_time()
  elseif workflow and (workflow.deadline or math.huge) <= now then
    M.end_workflow(workflow, 'overtime')
  else
    if workflow and workflow.epoch ~= metadata.epoch then workflows.adopt_into_epoch(workflow) end
    local expires, others = workflow and workflows.get_missing_time(workflow) or 0, {}
    for _, holder in ipairs(record.holders) do
      if workflow and holder.workflow == workflow.id and holder.member and holder.expires > now then
        expires = math.max(expires, now + workflow.missing_after)
      end
      if holder ~= workflow_holder then table.insert(others, holder) end
    end
    workflow_holder.expires = math.min(expires, workflow and workflow.deadline or math.huge)
    workflow_holder.epoch = metadata.epoch
    if expires <= now then record.holders = others end
    if expires <= now and workflow then
      record.dormant = record.dormant or {}
      record.dormant[workflow.id] = workflow.expires
    end
  end
  M.mark_changed(key)
end

local function decode_record(json)
  local record = records.decode_object(json)
  if not record or type(record.holders) ~= 'table' then return nil end
  for _, holder in pairs(record.holders) do
    if type(holder) ~= 'table' or type(holder.expires) ~= 'number' then return nil end
    if type(holder.limit) ~= 'number' or type(holder.since) ~= 'number' then return nil end
    if not (holder.token and holder.process and holder.worker and tonumber(holder.fence)) then return nil end
  end
  return record
end

-- A damaged record may have had holders. A placeholder keeps `key` while they reclaim it.
local function replace_damaged_record(key)
  local due = tonumber(redis.call('ZSCORE', schema.DUE, 'k:' .. key)) or 0
  records.write('damaged', { key = key, expires = now + 3000 }) -- for every watchdog to log
  M.mark_changed(key)
  -- stylua: ignore
  local placeholder = {
    token = 'damaged', limit = 1, process = 'damaged', worker = 'unknown', task = 'a damaged record', fence = '0',
    since = now, epoch = metadata.epoch, expires = math.max(due, now + require('settings').MIN_QUIET_PERIOD),
    serial = true,
  }
  local control = records.read('x:' .. key) or {}
  return { holders = { placeholder }, paused_until = control.paused_until, limit_override = control.limit }
end

-- Return the record of `key`. The first call ends its expired leases, and so may end a workflow or
-- start a quiet period.
function M.get_record(key)
  if key_records[key] then return key_records[key] end
  local json = redis.call('HGET', schema.STATE, 'k:' .. key)
  local record = json and (decode_record(json) or replace_damaged_record(key)) or { holders = {} }
  local remaining, to_refresh = {}, {}
  for _, holder in ipairs(record.holders) do
    if holder.anchor then
      if holder.expires <= now or holder.epoch ~= metadata.epoch then table.insert(to_refresh, holder) end
    elseif holder.expires > 0 then
      -- A snapshot restored it: its process has since reclaimed all that it really holds.
      local is_stale = holder.epoch ~= metadata.epoch
        and require('watchdogs').has_checked_in(holder.process, metadata.epoch)
      if is_stale or holder.expires <= now then
        if is_stale or not metadata.extend_after_silence(holder) then end_lease(holder, not is_stale and 'died') end
        M.mark_changed(key)
      end
    end
    local is_live = holder.anchor or get_permit_expiry(holder) > now
    if is_live and holder.token ~= 'paused' then remaining[#remaining + 1] = holder end -- see flow_control.lua
  end
  if record.paused_until and record.paused_until <= now then
    record.paused_until = nil
    M.mark_changed(key)
  end
  record.holders = remaining
  key_records[key], was_stored[key] = record, json and true or false
  for _, holder in ipairs(to_refresh) do
    M.refresh_workflow_holder(key, holder)
  end
  return record
end

-- Return the holder of `key` that has `token`, and its index.
function M.find_holder(key, token)
  for index, holder in ipairs(M.get_record(key).holders) do
    if holder.token == token then return holder, index end
  end
end

-- Add and return a holder of `key`. `json` is the StoredHolder of `request`, and `grant` a Granted.
function M.add_holder(key, request, json, grant)
  local grants = require('grants')
  local holder = cjson.decode(grants.encode_holder(json, grant.fence, grant.since, grant.epoch, now + request.ttl))
  holder.limit, holder.copied = require('requests').get_limit(request, key), request.has_duplicate
  holder.waited = request.ticket and request.attempt and true
  holder.cools_until = request.min_hold and grant.since + request.min_hold
  -- Redis may have lost the record that this message was taken from a worker which was only stalled.
  holder.restored_tag = request.redelivered and now < metadata.epoch_started_at + context.DAY and request.tag or nil
  grants.mark_granted(key)
  table.insert(M.get_record(key).holders, holder)
  M.mark_changed(key)
  return holder
end

-- `request` is a ReleaseRequest (store/messages.py).
function M.release(request)
  for _, key in ipairs(request.keys) do
    local holder, index = M.find_holder(key, request.token)
    if holder then
      local record = M.get_record(key)
      if holder.expires > 0 then end_lease(holder, request.ending) end
      if request.ending == 'unstarted' and holder.uses_rate and record.rates then
        require('rates').cancel_start(record, holder.since)
      end
      if request.ending == 'unstarted' or get_permit_expiry(holder) <= now then table.remove(record.holders, index) end
      M.mark_changed(key)
    end
  end
end

-- Write the changed records. `advance_queue(key)` notifies waiters, and returns when to call it again.
function M.save_changed_keys(advance_queue)
  for _, holder in ipairs(ended_members) do
    M.remove_member(holder.workflow, holder.member)
  end
  for _, key in ipairs(changed_keys) do -- which grows if a waiter with other keys is deactivated
    local record = M.get_record(key)
    local due = M.may_have_waiters(key) and advance_queue(key) or nil
    is_changed[key] = nil
    for _, holder in ipairs(record.holders) do
      due = math.min(due or math.huge, get_permit_expiry(holder))
    end
    for workflow_id, expires in pairs(record.dormant or {}) do
      if expires > now then
        due = math.min(due or math.huge, expires)
      else
        record.dormant[workflow_id] = nil
      end
    end
    if record.paused_until or record.limit_override or record.rates then
      local flow_due = require('flow_control').prepare_record(record)
      due = flow_due and math.min(due or math.huge, flow_due) or due
    end
    if due then
      records.write('k:' .. key, record, due)
      if record.paused_until then table.remove(record.holders) end -- the placeholder
    else
      records.delete('k:' .. key)
    end
  end
end

return M
