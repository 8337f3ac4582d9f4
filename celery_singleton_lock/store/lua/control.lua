-- Pause, resume or resize a key, restore such changes after a loss of data, or end a timed wait.
--
-- ARGV:   'new' on a new connection; {action, ...}, with the fields that the function `action` reads.
-- Reply:  '{}'.
-- Repeat: makes the same change with a later version, so a pause counts from the repeat.
--         'advance_clock', which only memory:// runs, advances it again.

local context = require('context')
local holders = require('holders')
local metadata = require('metadata')
local notifications = require('notifications')
local records = require('records')
local schema = require('schema')

local request = cjson.decode(ARGV[2])
local actions = {}

local function apply_change(change)
  change.key = request.key
  local control = require('controls').merge(change)
  redis.pcall('PUBLISH', schema.STATE .. ':controls', cjson.encode(control)) -- sooner than a check-in
end

function actions.pause()
  local paused_until = request.duration and context.now + request.duration or context.FOREVER
  apply_change({ paused_until = paused_until, pause_version = records.increment_counter() })
end

function actions.resume()
  apply_change({ resume_version = records.increment_counter() })
end

-- With no `limit`, remove the override.
function actions.set_limit()
  apply_change({ limit = request.limit, limit_version = records.increment_counter() })
end

function actions.restore()
  for _, control in ipairs(request.controls) do
    if control.expires > context.now then require('controls').merge(control) end
  end
end

-- The timers that notifications.lua set for `keys` have fired.
function actions.advance_queues()
  for _, key in ipairs(request.keys) do
    holders.get_record(key).timer = nil
    holders.mark_changed(key)
  end
end

-- Bring the end of each pause, rate window, cooldown and debounce period closer by `duration`.
function actions.advance_clock()
  local duration = request.duration
  for _, field in ipairs(redis.call('HKEYS', schema.STATE)) do
    local kind, record = field:sub(1, 2), records.decode_object(redis.call('HGET', schema.STATE, field))
    if kind == 'k:' or kind == 'x:' or kind == 'z:' then
      if (record.paused_until or context.FOREVER) < context.FOREVER then
        record.paused_until = record.paused_until - duration
      end
      record.since = record.since and record.since - duration
      if record.rates then require('rates').shift_times(record, duration) end
      for _, holder in ipairs(record.holders or {}) do
        holder.cools_until = holder.cools_until and holder.cools_until - duration
      end
      redis.call('HSET', schema.STATE, field, cjson.encode(record))
      if kind == 'k:' then holders.mark_changed(field:sub(3)) end
    end
  end
end

records.allow_when_full()
metadata.check_server()
actions[request.action]()
notifications.commit_changes()
return '{}'
