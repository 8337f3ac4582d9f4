-- A subscriber reports that it is alive, which of its requests wait, and which have left.
-- Nothing is granted here. A request that could have its keys is enqueued, and so is notified.
--
-- ARGV:   'new' on a new connection; a Batch.
-- Reply:  JSON for a BatchReply.
-- Repeat: each waiter keeps its ticket, and may be notified again. Each request is decided again, as
--         in acquire.lua. The other updates set a state, so at most their deadlines move.

local context = require('context')
local metadata = require('metadata')
local notifications = require('notifications')
local records = require('records')
local requests = require('requests')
local schema = require('schema')
local waiters = require('waiters')

local now = context.now
local SUBSCRIBER_TIMEOUT = 3000
local batch = cjson.decode(ARGV[2])

local function record_arrival(arrival)
  local waiter = waiters.read(arrival.attempt)
  if not (waiter and waiter.call) or waiter.call.running or waiter.delivery then return end
  if waiter.unacked then records.remove_entries(waiter.unacked) end
  waiter.call.epoch, waiter.call.worker = metadata.epoch, arrival.subscriber
  waiter.unacked = schema.format_unacked_entry(arrival, waiter.ticket)
  if waiter.unacked then records.add_entry(waiter.unacked) end
  waiters.save(waiter)
end

-- Whether `waiter` is the record of a later call with the same id, or of a delivery that a worker has.
local function is_another_call(withdrawal, waiter)
  if withdrawal.call_token then return withdrawal.call_token ~= waiter.call.token end
  return withdrawal.ticket and (withdrawal.ticket ~= waiter.ticket or (waiter.delivery and not withdrawal.delivery))
end

local function apply_withdrawal(withdrawal)
  local wait_queue, waiter = require('wait_queue'), waiters.read(withdrawal.attempt)
  -- Another delivery of the message may have taken over the queue position.
  if waiter and waiter.delivery and withdrawal.delivery and waiter.delivery ~= withdrawal.delivery then waiter = nil end
  local is_replaced = waiter and waiter.call and is_another_call(withdrawal, waiter)
  if is_replaced then waiter = nil end
  if withdrawal.has_run then
    local execution = { expires = now + context.DAY, delivery = withdrawal.delivery, unacked = true }
    execution.tag, execution.checksum = withdrawal.tag, withdrawal.checksum
    records.write('n:' .. withdrawal.attempt, execution)
  elseif waiter and withdrawal.handed_back then
    wait_queue.await_redelivery(waiter)
  elseif waiter and (withdrawal.ends_call or not waiter.call) and not (withdrawal.unsent and waiter.delivery) then
    wait_queue.delete_waiter(waiter, withdrawal.unsent)
  end
  if withdrawal.ends_call and not is_replaced then
    require('pointers').release_claim(withdrawal.job, withdrawal.id, withdrawal.attempt)
  end
end

local function submit_request(request, subscriber_id)
  local attempts = require('attempts')
  local denial, waiter = attempts.check_request(requests.inherit_spec(request))
  local reply = denial or { outcome = 'free' }
  if denial then
    attempts.apply_denial(request, waiter, denial, subscriber_id)
  else
    attempts.enqueue_request(request, waiter, reply, subscriber_id)
  end
  reply.now = now
  return reply
end

require('memory').probe()
metadata.check_server()
for _, update in ipairs(batch.members or {}) do
  require('members').update_member(update)
end
for _, arrival in ipairs(batch.arrivals or {}) do
  record_arrival(arrival)
end
for _, withdrawal in ipairs(batch.withdrawals or {}) do
  apply_withdrawal(withdrawal)
end
for _, message_id in ipairs(batch.recalls or {}) do
  local waiter = waiters.read(message_id)
  if waiter and waiter.standby then notifications.end_standby(waiter) end
end

-- A subscriber that is no longer registered must send `registers`, and then all its waiters again.
local field = 'r:' .. batch.subscriber
local is_registered = batch.subscribed and (batch.registers or records.filter_live(records.read(field)) ~= nil) or false
if is_registered then records.write(field, { expires = now + SUBSCRIBER_TIMEOUT }) end

local replies = {}
for i, request in ipairs(batch.requests or {}) do
  replies[i] = submit_request(request, is_registered and batch.subscriber or nil)
end
notifications.commit_changes()
return cjson.encode({ is_registered = is_registered, replies = replies, now = now })
