-- A cancelled waiter leaves a tombstone (`j:`), by which each later attempt of its message is denied.
-- That outlasts the denial, because the message is redelivered if its worker stops before it has
-- stored the drop.

local context = require('context')
local records = require('records')

local now = context.now
local M = {}

-- Write the tombstone of `waiter`. Return false if it already has one.
function M.cancel_waiter(waiter, key)
  local previous = records.read('j:' .. waiter.id)
  if previous and previous.ticket == waiter.ticket then return false end
  local expires = math.max(waiter.call and waiter.call.due or now, now) + context.RESUME_WINDOW
  -- stylua: ignore
  records.write('j:' .. waiter.id, {
    key = key, task = waiter.task, task_id = waiter.task_id,
    ticket = waiter.ticket, checksum = waiter.checksum, expires = expires,
  })
  return true
end

-- Return the denial of `request` if its message was cancelled, and not another with its task id.
function M.find_denial(request)
  local tombstone = request.attempt and records.read('j:' .. request.attempt)
  if not tombstone then return nil end
  if request.sender_ticket and request.sender_ticket ~= tombstone.ticket then return nil end
  if not request.sender_ticket and request.checksum ~= tombstone.checksum then return nil end
  tombstone.expires = now + context.DAY
  records.write('j:' .. request.attempt, tombstone)
  return { outcome = 'cancelled', key = tombstone.key }
end

return M
