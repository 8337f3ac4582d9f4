-- What the end of a lease changes outside its key record.

local context = require('context')
local metadata = require('metadata')
local records = require('records')
local schema = require('schema')

local now = context.now
local DEAD_MEMBER_TIMEOUT = 15000 -- for its worker to remove it from its workflow
local M = {}

-- Write an execution record if the message of `holder` may be delivered again, and must not run again.
local function record_execution(holder, ending)
  local has_died = ending == 'died' and holder.once and holder.attempt
  local has_duplicate = (holder.copied or holder.waited)
    and redis.call('HEXISTS', schema.STATE, 'c:' .. holder.attempt) == 1
  local is_final = ending == 'finished' or (ending == 'unfinished' and holder.once and has_duplicate)
  local execution = { expires = now + context.DAY, delivery = holder.delivery, died = has_died or nil }
  -- The acknowledgement follows the grant, so a waiter's worker may have been unable to send it.
  execution.unacked = is_final and holder.once or nil
  if not (has_died or (is_final and (has_duplicate or holder.copied or holder.restored_tag))) then
    if not (execution.unacked and holder.waited) then return end
    execution.expires = now + context.REDELIVERY_WINDOW
  end
  execution.checksum, execution.publish_id, execution.tag = holder.checksum, holder.publish_id, holder.restored_tag
  -- If its worker has died too, another stores its failure. A snapshot's holder may have succeeded.
  if has_died and holder.subscriber and holder.epoch == metadata.epoch then
    execution.task, execution.id, execution.subscriber, execution.since = holder.task, holder.id, holder.subscriber, now
    records.add_entry(schema.format_prefix('d', holder.task) .. holder.attempt)
  end
  records.write('n:' .. holder.attempt, execution)
end

-- End the lease of `holder`. `ending` is an Ending (store/messages.py), or false if it is unknown.
-- Return true if `holder` is a member that the caller must remove from its workflow.
function M.end_lease(holder, ending)
  if holder.listed then require('external_leases').remove_lease(holder) end
  if holder.unacked and ending == 'died' then require('workers').offer_for_restoring(holder.unacked) end
  record_execution(holder, ending)
  if holder.noted then require('calls').end_execution(holder, ending) end
  if holder.tick and ending == 'finished' then require('periodic_calls').record_end(holder) end
  holder.expires = 0
  if not holder.member then return false end
  local is_root = holder.member == 'root'
  if holder.ends_with_body or (is_root and ending == 'unstarted') then return true end
  -- Its worker removes a member, after any error callbacks, unless that worker has died too.
  if ending == 'died' and (is_root or holder.once) then
    local dead_member = { workflow = holder.workflow, member = holder.member, expires = now + DEAD_MEMBER_TIMEOUT }
    records.write('e:' .. holder.token, dead_member)
  end
  return false
end

return M
