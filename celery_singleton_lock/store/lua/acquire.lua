-- Grant all the keys of a request, or none.
--
-- ARGV:   'new' on a new connection; an AcquireRequest; its StoredHolder. If it is eligible for the
--         fast path, also its lease in milliseconds, its message id, its dedup key and its keys.
-- Reply:  a denial as JSON, or 'FENCE SINCE EPOCH EXPECTED_RECORD'. Only the fast path fills in the
--         expected record, for release.lua.
-- Repeat: returns the same grant while its lease lasts, with no expected record. A denied request is
--         decided again, and a waiter keeps its ticket.

local context = require('context')
local grants = require('grants')
local schema = require('schema')
local settings = require('settings')

local now = context.now

-- The fast path: the store has no record of the keys, the dedup key or the message, and has lost no data.
if ARGV[4] and not context.is_new_connection then
  local STATE, message_id, fields = schema.STATE, ARGV[5], {}
  for i = 7, #ARGV do
    fields[i - 6] = 'k:' .. ARGV[i]
  end
  -- stylua: ignore
  local values = redis.call('HMGET', STATE, 'open', 'counter', 'used',
    'w:' .. message_id, 'c:' .. message_id, 'n:' .. message_id, 'u:' .. ARGV[6], unpack(fields))
  local open, counter, used_at = values[1], values[2], values[3]
  local is_free = open and open:sub(schema.NUMBER_DIGITS + 1) == context.heap and not context.is_after_silence(used_at)
  for i = 4, #values do
    is_free = is_free and not values[i]
  end
  if is_free then
    local fence, epoch = context.compute_next_number(counter), open:sub(1, schema.NUMBER_DIGITS)
    local since = string.format('%d', now)
    local expires = string.format('%d', now + math.max(tonumber(ARGV[4]), settings.MIN_QUIET_PERIOD))
    local record = '{"holders":[' .. grants.encode_holder(ARGV[3], fence, since, epoch, expires) .. ']}'
    local field_values, due_entries = {}, {}
    for i, field in ipairs(fields) do
      field_values[2 * i - 1], field_values[2 * i] = field, record
      due_entries[2 * i - 1], due_entries[2 * i] = expires, field
    end
    -- A full Redis refuses this write, and the slow path then grants the keys.
    if type(redis.pcall('HSET', STATE, 'counter', fence, unpack(field_values))) == 'number' then
      redis.call('ZADD', schema.DUE, unpack(due_entries))
      for i = 7, #ARGV do
        grants.mark_granted(ARGV[i])
      end
      return fence .. ' ' .. since .. ' ' .. epoch .. ' ' .. record
    end
  end
end

local holders = require('holders')
local metadata = require('metadata')
local notifications = require('notifications')
local requests = require('requests')

local request = requests.inherit_spec(cjson.decode(ARGV[2]))

-- Each of these two returns a grant, or nil and a denial.
local function start_member()
  local duplicates = require('duplicates')
  local denial = duplicates.check_duplicates(request) or require('admission').find_denial(request)
  if denial then return nil, denial end
  local workflow = require('members').resume_workflow(request)
  if workflow then return require('granting').grant_keys(request, nil, ARGV[3], workflow) end
  -- Another delivery of this very member may be what ended the workflow.
  denial = request.message and duplicates.check_duplicates(request.message)
  return nil, denial or { outcome = 'missed', key = request.keys[1] }
end

local function start_task()
  local attempts = require('attempts')
  local denial, waiter = attempts.check_request(request)
  if waiter then require('permits').record_limit_change(request, waiter) end
  if not denial then return require('granting').grant_keys(request, waiter, ARGV[3]) end
  attempts.apply_denial(request, waiter, denial)
  return nil, denial
end

local function format_grant(grant)
  return string.format('%s %d %s ', grant.fence, grant.since, grant.epoch)
end

require('memory').probe()
metadata.check_server()
for _, key in ipairs(request.keys) do
  holders.get_record(key)
end -- which may start a quiet period
local own_holder = holders.find_holder(request.keys[1], request.token)
if own_holder and own_holder.expires > now then return format_grant(own_holder) end -- a repeat

local start = request.member and request.member ~= 'root' and start_member or start_task
local grant, denial = start()
if denial then
  denial.now = now
  notifications.commit_changes()
  return cjson.encode(denial)
end

notifications.commit_changes(true)
metadata.enable_fast_path()
return format_grant(grant)
