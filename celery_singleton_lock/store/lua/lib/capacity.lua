-- What workers report about their Celery queues: idle slots (`i:`), so that a full worker forwards its
-- waiters, and waiter counts (`l:`), for autoscalers. Both are hints, which the next reports replace.

local context = require('context')
local records = require('records')
local schema = require('schema')

local now = context.now
local M = {}

-- Record whether `subscriber_id` has an idle slot. Return whether another worker of `queue` has.
-- The record keeps only the last two idle workers, so its cost does not grow with the fleet.
local function exchange_idle_state(subscriber_id, report, queue, expires)
  local field, idle_workers = 'i:' .. schema.format_prefix('', report.app) .. queue, {}
  local record, is_changed = records.read(field), report.has_idle_slot
  for _, worker in ipairs(record and record.workers or {}) do
    if worker.id == subscriber_id then
      is_changed = true
    elseif worker.expires > now then
      table.insert(idle_workers, worker)
    end
  end
  local has_idle_peer = idle_workers[1] ~= nil
  if report.has_idle_slot then idle_workers = { { id = subscriber_id, expires = expires }, idle_workers[1] } end
  if is_changed then records.write(field, { workers = idle_workers, expires = expires }) end
  return has_idle_peer
end

-- Store `report`, a CapacityReport, for `timeout`. Return its queues on which another worker has an idle slot.
function M.record_report(subscriber_id, report, timeout)
  local queues = {}
  for _, queue in ipairs(report.queues) do
    if exchange_idle_state(subscriber_id, report, queue, now + timeout / 2) then table.insert(queues, queue) end
  end
  local field, entry = 'l:' .. subscriber_id, 'w' .. subscriber_id
  if report.loads[1] then
    records.write(field, { loads = report.loads, expires = now + timeout })
    records.add_entry(entry)
  elseif records.remove_entries(entry) > 0 then
    records.delete(field)
  end
  return queues
end

-- Return the QueueLoads of all live workers.
function M.list_loads()
  local loads = {}
  for _, subscriber_id in ipairs(records.list_entries('w', -1)) do
    local record = records.filter_live(records.read('l:' .. subscriber_id))
    if not record then records.remove_entries('w' .. subscriber_id) end
    for _, load in ipairs(record and record.loads or {}) do
      table.insert(loads, load)
    end
  end
  return loads
end

return M
