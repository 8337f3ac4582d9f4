-- List or cancel one page of the waiters and registered calls of a key. The pages cover its wait
-- queue in order, and then the whole state hash, because a waiter can be in no index.
--
-- ARGV:   'new' on a new connection; {key, task, cancel_before, cursor}. `cancel_before` is a ticket:
--         without it nothing is cancelled. `cursor` is '0' at first, and then the last reply's.
-- Reply:  {waiters, cancelled_count, cursor, now}. `cursor` is '0' after the last page.
-- Repeat: cancels nothing more, so `cancelled_count` is then too low.

local context = require('context')
local metadata = require('metadata')
local records = require('records')
local schema = require('schema')
local waiters = require('waiters')

local PAGE_SIZE = 32
local SCAN_COUNT = 16 -- a hint: Redis returns whole buckets
local MAX_SCANS = 16
local request = cjson.decode(ARGV[2])

local function is_match(waiter)
  if not waiter or (waiter.call and waiter.call.running) then return false end
  if request.task and waiter.task ~= request.task then return false end
  if request.cancel_before and tonumber(waiter.ticket) >= tonumber(request.cancel_before) then return false end
  for _, key in ipairs(waiter.keys) do
    if key == request.key then return true end
  end
end

-- Each of these two returns the matching waiters of one page, and the next cursor.
local function read_queue_page(after)
  local page, entries = {}, records.list_entries(schema.format_prefix('l', request.key), PAGE_SIZE, after)
  for _, entry in ipairs(entries) do
    local waiter = waiters.read_by_entry(entry)
    if is_match(waiter) then table.insert(page, waiter) end
  end
  return page, entries[PAGE_SIZE] and 'l' .. entries[PAGE_SIZE] or 's0'
end

local function read_state_page(cursor)
  local page, encoded_key = {}, cjson.encode(request.key)
  for _ = 1, MAX_SCANS do
    local fields
    cursor, fields = unpack(redis.call('HSCAN', schema.STATE, cursor, 'MATCH', 'w:*', 'COUNT', SCAN_COUNT))
    for i = 2, #fields, 2 do
      local waiter = fields[i]:find(encoded_key, 1, true) and waiters.validate(records.decode(fields[i]))
      if is_match(waiter) then table.insert(page, waiter) end
    end
    if cursor == '0' then return page, '0' end
    if #page >= PAGE_SIZE - SCAN_COUNT then break end
  end
  return page, 's' .. cursor
end

records.allow_when_full()
metadata.check_server()
local is_state_page, position = request.cursor:sub(1, 1) == 's', request.cursor:sub(2)
local page, cursor = (is_state_page and read_state_page or read_queue_page)(position)
local reply = { waiters = {}, cancelled_count = 0, cursor = cursor, now = context.now }
for _, waiter in ipairs(page) do
  if not request.cancel_before then
    reply.waiters[#reply.waiters + 1] = records.filter_live(waiter)
  elseif require('cancellations').cancel_waiter(waiter, request.key) then
    reply.cancelled_count = reply.cancelled_count + 1
  end
  -- Until the whole wait queue has tombstones, each waiter stays in it, and blocks those behind it.
  if request.cancel_before and is_state_page then
    if waiter.room then redis.pcall('PUBLISH', schema.STATE .. ':' .. waiter.room .. ':cancelled', waiter.id) end
    require('wait_queue').delete_waiter(waiters.read(waiter.id) or waiter) -- an earlier deletion may have moved it
  end
end
require('notifications').commit_changes()
return cjson.encode(reply)
