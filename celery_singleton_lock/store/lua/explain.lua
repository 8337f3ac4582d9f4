-- Why calls are not running: the first waiters of a key, or the records of a task id.
--
-- ARGV:   'new' on a new connection; {key}, or {task_id, cursor} for one page of the state hash.
-- Reply:  {calls, cursor, now}, for store/calls.py.
-- Repeat: reads again.

local admission = require('admission')
local context = require('context')
local holders = require('holders')
local metadata = require('metadata')
local records = require('records')
local schema = require('schema')
local waiters = require('waiters')

local format_prefix = schema.format_prefix
local MAX_LISTED = 20
local PAGE_SIZE = 250
local request = cjson.decode(ARGV[2])
local reply = { calls = {}, now = context.now }

local function explain_waiter(waiter)
  local denial = admission.find_denial(waiter, waiter.ticket)
  local key = denial and denial.key or request.key or waiter.keys[1]
  local call = { waiter = waiter, denial = denial }
  if denial then
    denial.now, denial.holder = context.now, denial.key and holders.get_record(key).holders[1]
  end
  local prefix, entry = format_prefix('l', key), waiters.format_queue_entry(key, waiter)
  if redis.call('ZSCORE', schema.INDEX, entry) then
    call.position = redis.call('ZLEXCOUNT', schema.INDEX, '[' .. prefix, '[' .. entry)
  end
  local first_entry = records.list_entries(prefix, 1)[1]
  if first_entry and call.position ~= 1 then call.first_waiter = waiters.read_by_entry(first_entry) end
  table.insert(reply.calls, call)
end

-- A waiter that a stricter key blocks is counted on `key`, but is not in its wait queue.
local function explain_key(key)
  local listed, is_listed = {}, {}
  local function add_waiter(waiter)
    if not records.filter_live(waiter) or is_listed[waiter.id] or #listed == MAX_LISTED then return end
    listed[#listed + 1], is_listed[waiter.id] = waiter, true
  end
  for _, entry in ipairs(records.list_entries(format_prefix('l', key), MAX_LISTED)) do
    add_waiter(waiters.read_by_entry(entry))
  end
  for _, entry in ipairs(records.list_entries(format_prefix('t', key), MAX_LISTED)) do
    local length, rest = entry:match('^j(%d+):(.*)')
    add_waiter(waiters.read(rest:sub(length + schema.NUMBER_DIGITS + 1)))
  end
  for _, waiter in ipairs(listed) do
    explain_waiter(waiter)
  end
end

local function explain_field(field, json)
  local kind, name = field:sub(1, 1), field:sub(3)
  if kind == 'k' then
    for _, holder in ipairs(holders.get_record(name).holders) do
      local is_running = holder.id == request.task_id and holder.expires > context.now
      if is_running then table.insert(reply.calls, { holder = holder, key = name }) end
    end
    return
  end
  local record = records.decode(json)
  if not record or record.task_id ~= request.task_id then return end
  if kind == 'j' then return table.insert(reply.calls, { tombstone = record }) end
  local waiter = records.filter_live(waiters.validate(record))
  if waiter and not (waiter.call and waiter.call.running) then explain_waiter(waiter) end
end

records.allow_when_full()
metadata.check_server()
if request.key then
  explain_key(request.key)
else
  local cursor, fields =
    unpack(redis.call('HSCAN', schema.STATE, request.cursor, 'MATCH', '[jkw]:*', 'COUNT', PAGE_SIZE))
  local encoded_id = cjson.encode(request.task_id)
  for i = 1, #fields, 2 do
    local json = fields[i + 1]
    -- The fast path stores a holder as Python encoded it, in which a slash is not escaped.
    if json:find(encoded_id, 1, true) or json:find(request.task_id, 1, true) then explain_field(fields[i], json) end
  end
  reply.cursor = cursor
end
require('notifications').commit_changes()
return cjson.encode(reply)
