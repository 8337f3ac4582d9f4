-- A dedup key is a digest of a task's name and its keys, or its arguments. It may point at two
-- registered calls: its claim (`u:`), which has not started and which others merge into, and its
-- newest call (`v:`). `kind` is one of those two prefixes.

local records = require('records')
local schema = require('schema')
local waiters = require('waiters')

local M = {}

-- Return the pointer, and its call's record. Version 0.1 kept no such record.
function M.read(kind, dedup_key)
  local pointer = records.read(kind .. dedup_key)
  if not (pointer and type(pointer.keys) == 'table' and pointer.job) then return nil end
  local waiter = pointer.attempt and waiters.read(pointer.attempt)
  if not (waiter and waiter.call) then return pointer, nil end
  pointer.expires = waiters.get_call_expiry(waiter.call)
  return pointer, waiter
end

-- Point at `waiter`. newest.lua describes `unordered` and `protected`.
function M.write(kind, waiter, unordered, protected)
  -- stylua: ignore
  records.write(kind .. waiter.job, {
    job = waiter.job, id = waiter.task_id, task = waiter.task, keys = waiter.keys,
    attempt = waiter.id, ticket = waiter.ticket, life = waiter.call.missing_after, expires = waiter.expires,
    unordered = unordered and unordered[1] and unordered, protected = protected,
  })
  for _, key in ipairs(kind == 'u:' and waiter.keys or {}) do
    records.add_entry(schema.format_prefix('u', key) .. waiter.job)
  end
end

function M.delete_claim(claim)
  for _, key in ipairs(claim.keys) do
    records.remove_entries(schema.format_prefix('u', key) .. claim.job)
  end
  records.delete('u:' .. claim.job)
end

-- Delete the claim of `dedup_key` if it belongs to `task_id` and `message_id`.
function M.release_claim(dedup_key, task_id, message_id)
  local claim = dedup_key and M.read('u:', dedup_key)
  if claim and claim.id == task_id and (claim.attempt or message_id) == message_id then M.delete_claim(claim) end
end

return M
