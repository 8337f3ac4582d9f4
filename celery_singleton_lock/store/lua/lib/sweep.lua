-- Deleting the records that have expired, with their index entries.

local context = require('context')
local metadata = require('metadata')
local records = require('records')
local schema = require('schema')

local now, format_prefix = context.now, schema.format_prefix
local PAGE_SIZE = 1000 -- index entries of one workflow
local M = {}

-- `waiter` is due. Save it again if it is still valid, or else deactivate or delete it.
local function sweep_waiter(waiter)
  local holders, wait_queue, waiters = require('holders'), require('wait_queue'), require('waiters')
  local call = waiter.call
  if call and call.running and not holders.find_holder(waiter.keys[1], call.running) then
    waiter = waiters.read(waiter.id) -- find_holder() may just have ended its lease
    return waiter and waiter.call.running and wait_queue.delete_waiter(waiter, true)
  end
  if waiter.expires > now then return waiters.save(waiter) end
  if waiter.called and waiter.life then return wait_queue.deactivate(waiter) end
  if waiter.called and waiter.room then records.delete('r:' .. waiter.room) end
  wait_queue.delete_waiter(waiter, true)
end

-- Remove a page of the index entries under `prefix`. Return whether more may remain.
local function remove_page(prefix)
  local page = records.list_entries(prefix, PAGE_SIZE)
  for i, entry in ipairs(page) do
    page[i] = prefix .. entry
  end
  if page[1] then records.remove_entries(unpack(page)) end
  return #page == PAGE_SIZE
end

-- Handle `field` of the state hash, which is due. The caller must then commit the changed keys.
function M.sweep_field(field)
  local kind, name = field:sub(1, 1), field:sub(3)
  if kind == 'k' then return require('holders').mark_changed(name) end
  local record = records.read(field)
  if kind == 'w' and require('waiters').validate(record) then
    return sweep_waiter(record)
  elseif (kind == 'u' or kind == 'v') and record then
    local pointers = require('pointers')
    local pointer = pointers.read(kind .. ':', name)
    if records.filter_live(pointer) then return records.write(field, pointer) end
    if pointer and kind == 'u' then pointers.delete_claim(pointer) end
  elseif kind == 'e' and record then
    require('holders').remove_member(record.workflow, record.member)
  elseif kind == 'f' then
    if require('workflows').read(name) then require('holders').end_workflow(record) end
    if remove_page(format_prefix('f', name)) or remove_page(format_prefix('g', name)) then return end
  elseif kind == 'o' and record then
    records.remove_entries(format_prefix('o', record.task or '') .. name)
  elseif kind == 'n' and record and record.task then
    records.remove_entries(format_prefix('d', record.task) .. name)
  elseif kind == 'q' and record then
    records.remove_entries(record.entry)
  elseif kind == 'x' and record then
    records.remove_entries(require('controls').format_entry(record))
  elseif kind == 'l' then
    records.remove_entries('w' .. name)
  elseif kind == 's' then
    records.remove_entries('s' .. name)
  elseif kind == 'p' and record then
    require('watchdogs').unregister(name, record.lease)
    if (metadata.get_awaited_until(name) or 0) <= now then metadata.stop_awaiting(name) end
  elseif kind == 'b' and record and record.entry then
    records.remove_entries(record.entry)
    records.remove_prefix(format_prefix('m', name))
  end
  records.delete(field)
end

return M
