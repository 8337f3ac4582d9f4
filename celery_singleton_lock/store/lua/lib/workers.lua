-- Worker liveness, from the heartbeat records (`b:`).

local context = require('context')
local records = require('records')
local schema = require('schema')

local SUBSCRIBER_ID_LENGTH = 16 -- a delivery id starts with that of its worker
local M = {}

-- Return until when the worker `subscriber_id` counts as alive, or 0.
function M.get_alive_until(subscriber_id)
  local worker = subscriber_id and records.read('b:' .. subscriber_id)
  return worker and worker.alive_until or 0
end

-- Whether the worker of `delivery_id` is shutting down, and so has returned its waiters to the broker.
function M.is_draining(delivery_id)
  local worker = records.read('b:' .. delivery_id:sub(1, SUBSCRIBER_ID_LENGTH))
  return worker and worker.is_draining
end

-- Let another worker restore the message of `unacked_entry`. Call it only once the lease has ended:
-- a worker that is only disconnected may finish the task, and acknowledge it.
function M.offer_for_restoring(unacked_entry)
  local length, rest = unacked_entry:match('^m(%d+):(.*)')
  local subscriber_id = rest:sub(1, length)
  local worker = records.read('b:' .. subscriber_id)
  if not (worker and worker.entry) then return end
  -- The body may have just finished, with its acknowledgement behind a release that will time out.
  local restore_at = math.max(worker.alive_until, context.now + require('settings').CALL_TIMEOUT)
  local prefix = worker.entry:sub(1, -#subscriber_id - schema.TIME_DIGITS - 1)
  records.remove_entries(worker.entry)
  worker.entry = string.format('%s%d%s', prefix, restore_at, subscriber_id)
  records.write('b:' .. subscriber_id, worker)
  redis.call('ZADD', schema.INDEX, 0, unacked_entry, 0, worker.entry)
end

return M
