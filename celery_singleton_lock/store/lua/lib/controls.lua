-- Owns the control records (`x:`, a KeyControl in store/messages.py): the last pause, resume and limit
-- override of a key, each with a version. Watchdogs keep copies, and merge them in after a loss of
-- data. Merging in any order gives the same result, so a stale copy undoes nothing.

local context = require('context')
local records = require('records')
local schema = require('schema')

local now = context.now
local RESET_RETENTION = context.DAY -- for which a resume or a reset overrules an older copy
local M = {}

local function is_later(version, other_version)
  return (tonumber(version) or 0) > (tonumber(other_version) or 0)
end

function M.format_entry(control)
  return 'x' .. control.sequence .. control.key
end

-- Merge `change`, a KeyControl, into the control record of its key, and apply that to the key record.
function M.merge(change)
  local holders, key = require('holders'), change.key
  local control = records.read('x:' .. key) or { key = key }
  if control.sequence then records.remove_entries(M.format_entry(control)) end
  if is_later(change.resume_version, control.resume_version) then control.resume_version = change.resume_version end
  if not is_later(control.pause_version, control.resume_version) then control.paused_until = nil end
  local is_longer = (change.paused_until or 0) > (control.paused_until or 0)
  if is_longer and is_later(change.pause_version, control.resume_version) then
    control.paused_until, control.pause_version = change.paused_until, change.pause_version
  end
  if is_later(change.limit_version, control.limit_version) then
    control.limit, control.limit_version = change.limit, change.limit_version
  end

  local reset_at = math.max(tonumber(control.resume_version) or 0, tonumber(control.limit_version) or 0) / 1000
  control.expires = math.max(control.paused_until or 0, math.floor(reset_at) + RESET_RETENTION)
  if control.limit then control.expires = context.FOREVER end
  control.sequence = records.increment_counter()
  records.write('x:' .. key, control)
  records.add_entry(M.format_entry(control))
  redis.call('HSET', schema.STATE, 'controls', control.sequence)

  local record = holders.get_record(key)
  record.paused_until = (control.paused_until or 0) > now and control.paused_until or nil
  record.limit_override = control.limit
  holders.mark_contended(key)
  return control
end

-- Return at most `maximum` control records that changed after `sequence`, and the last one's sequence.
function M.list_changes(sequence, maximum)
  local changes = {}
  local entries = records.list_entries('x', maximum, sequence and sequence .. '\255')
  for _, entry in ipairs(entries) do
    local control = records.read('x:' .. entry:sub(schema.NUMBER_DIGITS + 1))
    if not control then records.remove_entries('x' .. entry) end -- version 0.2 has swept it
    changes[#changes + 1], sequence = control, entry:sub(1, schema.NUMBER_DIGITS)
  end
  return changes, #entries == maximum and sequence or nil
end

return M
