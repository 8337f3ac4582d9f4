-- The operator commands: inspecting and revoking locks.
--
-- ARGV:   'new' on a new connection; {action, ...}: 'show' or 'revoke' with `keys`, 'list' with a
--         `cursor` and perhaps a `task`, 'gauges' with a `cursor` and `keys`, or 'newer' with a
--         dedup key and a message id.
-- Reply:  JSON for store/status.py. For 'revoke', it has the state before the revocation.
-- Repeat: reads again. 'revoke' is not idempotent: it also revokes a holder that was granted the key
--         since the first run, and its reply lacks what the first run removed.

local context = require('context')
local holders = require('holders')
local metadata = require('metadata')
local notifications = require('notifications')
local pointers = require('pointers')
local records = require('records')
local schema = require('schema')
local waiters = require('waiters')

local now, format_prefix = context.now, schema.format_prefix
local MAX_LISTED = 20 -- waiters, claims and members of one key
local PAGE_SIZE = 250
local request = cjson.decode(ARGV[2])

local function read_workflow(holder)
  return holder.anchor and require('workflows').read(holder.token)
end

-- Return the live waiters among the first `maximum` in the wait queue of `key`.
local function list_waiters(key, maximum)
  local live_waiters = {}
  for _, entry in ipairs(records.list_entries(format_prefix('l', key), maximum)) do
    live_waiters[#live_waiters + 1] = records.filter_live(waiters.read_by_entry(entry))
  end
  return live_waiters
end

local function get_summary(key)
  local status = { key = key, holders = {}, claims = {}, members = {}, member_count = 0, heard = {} }
  status.flow = require('flow_control').get_state(holders.get_record(key))
  local queue_length = records.count_entries(format_prefix('l', key))
  status.waiting = math.max(queue_length, records.count_entries(format_prefix('t', key)))
  for _, holder in ipairs(holders.get_record(key).holders) do
    local workflow = read_workflow(holder)
    if workflow then
      local workflows = require('workflows')
      status.member_count = status.member_count + workflows.count_members(workflow.id)
      if require('members').is_idle(workflow) then status.members_expected_by = workflows.get_missing_time(workflow) end
    end
    local watchdog = holder.process and records.read('p:' .. holder.process)
    if watchdog then status.heard[holder.process] = watchdog.expires - (watchdog.lease or 0) end
    if not (holder.member and holders.find_holder(key, holder.workflow)) then table.insert(status.holders, holder) end
  end
  status.waiters = status.holders[1] and {} or list_waiters(key, 1) -- what a free key is reserved for
  for _, dedup_key in ipairs(records.list_entries(format_prefix('u', key), MAX_LISTED)) do
    status.claims[#status.claims + 1] = records.filter_live(pointers.read('u:', dedup_key))
  end
  return status
end

local function get_details(key)
  local status = get_summary(key)
  for _, holder in ipairs(status.holders) do
    local workflow = read_workflow(holder)
    local prefix = workflow and require('workflows').format_member_prefix(workflow.id)
    for _, entry in ipairs(prefix and records.list_entries(prefix, MAX_LISTED) or {}) do
      table.insert(status.members, entry:match(' (.*)'))
    end
  end
  status.waiters = list_waiters(key, MAX_LISTED)
  return status
end

local function is_in_use(status)
  for _, rate in ipairs(status.flow.rates or {}) do
    if rate.blocked_for then return true end
  end
  return status.flow.is_paused or status.flow.limit_override or #status.holders + status.waiting + #status.claims > 0
end

local function is_used_by_task(key, task)
  for _, holder in ipairs(holders.get_record(key).holders) do
    if holder.task == task then return true end
  end
  for _, entry in ipairs(records.list_entries(format_prefix('l', key), MAX_LISTED)) do
    if (waiters.read_by_entry(entry) or {}).task == task then return true end
  end
end

-- A running holder keeps its permit until it has stopped, or its lease ends.
local function revoke_key(key)
  for _, holder in ipairs(holders.get_record(key).holders) do
    local workflow = read_workflow(holder)
    if workflow then holders.end_workflow(workflow, 'revoked') end
  end
  local record, running = holders.get_record(key), {}
  for _, holder in ipairs(record.holders) do
    holder.revoked, holder.why, holder.cools_until = true, nil, nil
    if holder.token == 'damaged' then
      holder.expires = math.min(holder.expires, now + require('settings').MIN_QUIET_PERIOD)
    end
    if holder.expires > now then table.insert(running, holder) end
  end
  record.holders, record.dormant = running, nil
  holders.mark_changed(key)
  for _, entry in ipairs(records.list_entries(format_prefix('l', key), PAGE_SIZE)) do
    local waiter = waiters.read_by_entry(entry)
    if not (waiter and waiters.is_ordered(waiter)) or waiter.call.worker then break end
    require('wait_queue').delete_waiter(waiter, true) -- the wait queue is blocked on its message
  end
  for _, dedup_key in ipairs(records.list_entries(format_prefix('u', key), -1)) do
    pointers.delete_claim(pointers.read('u:', dedup_key) or { job = dedup_key, keys = { key } })
  end
end

require('memory').probe()
local reply = { identified_by = metadata.check_server(true), statuses = {}, now = now }
if request.action == 'newer' then
  local newest = pointers.read('v:', request.job)
  local waiter = request.attempt and waiters.read(request.attempt)
  reply.newer = newest and newest.id or (waiter and waiter.call and waiter.call.newer)
elseif request.action == 'list' then
  local page = redis.call('HSCAN', schema.STATE, request.cursor, 'MATCH', '[ku]:*', 'COUNT', PAGE_SIZE)
  for i = 1, #page[2], 2 do
    local name = page[2][i]:sub(3)
    local claim = page[2][i]:sub(1, 1) == 'u' and pointers.read('u:', name)
    for _, key in ipairs(claim and claim.keys or { name }) do
      local is_match = not request.task or (claim and claim.task == request.task) or is_used_by_task(key, request.task)
      local status = is_match and get_summary(key)
      if status and is_in_use(status) then table.insert(reply.statuses, status) end
    end
  end
  reply.cursor = page[1]
elseif request.action == 'gauges' then
  local controls, sequence = require('controls').list_changes(request.cursor ~= '0' and request.cursor or nil, 50)
  for _, control in ipairs(controls) do
    if control.limit or (control.paused_until or 0) > now then
      table.insert(reply.statuses, get_summary(control.key))
    end
  end
  for _, key in ipairs(request.cursor == '0' and request.keys or {}) do
    table.insert(reply.statuses, get_summary(key))
  end
  reply.cursor, reply.is_full = sequence or '0', require('memory').is_full()
else
  for i, key in ipairs(request.keys) do
    reply.statuses[i] = get_details(key)
  end
end
reply.quiet_for = metadata.get_quiet_time()
local json = cjson.encode(reply)
if request.action == 'revoke' then revoke_key(request.keys[1]) end
notifications.commit_changes()
return json
